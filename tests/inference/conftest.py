import pytest


@pytest.fixture
def images(shapes):
    return sorted((shapes.parent / "images" / "val").iterdir())
