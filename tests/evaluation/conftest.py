import pytest

from repyolo.evaluation import speed


@pytest.fixture(autouse=True)
def _brief_timing(monkeypatch):
    monkeypatch.setattr(speed, "SECONDS_TO_COMPARE", 0)
    monkeypatch.setattr(speed, "SECONDS_ALONE", 0)
