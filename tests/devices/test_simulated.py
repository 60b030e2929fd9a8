import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch.utils.backend_registration

from repyolo import load_model
from tests.helpers import ROOT, history

pytestmark = pytest.mark.skipif(
    not hasattr(torch.utils.backend_registration, "_setup_privateuseone_for_python_backend"),
    reason="this torch cannot have a device that is written in Python",
)


def python(*arguments):
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, env=environment)


def test_the_jobs_give_the_cpus_answers_within_the_counts(best, quick):
    finished = python("-m", "tests.devices.simulated_jobs", best, quick["data"])
    assert finished.returncode == 0, finished.stderr
    results = json.loads(finished.stdout)

    for step in results["steps"][1:]:  # the first also makes the optimisers' state
        assert sum(step["launches"].values()) <= 800, step["launches"]
        assert sum(step["waits"].values()) == 1, step["waits"]
    assert [sum(batch["waits"].values()) for batch in results["batches"]] == [1, 1], results["batches"]

    on_device, on_cpu = (history(Path(results[run]))[0] for run in ("run", "on_cpu"))
    assert float(on_device["box_loss"]) == pytest.approx(float(on_cpu["box_loss"]), rel=0.02)
    assert [len(history(Path(results[run]))) for run in ("resumed", "quantised", "published")] == [2, 1, 1]
    assert load_model(results["exports"][0]).fused
    assert results["ap"][0] == pytest.approx(results["ap"][1], abs=1e-4)
    assert results["ap"][0] > 0.5
    for found, expected in zip(results["boxes"][::2], results["boxes"][1::2], strict=True):
        assert expected
        np.testing.assert_allclose(found, expected, atol=0.01)


def test_the_simulation_refuses_mixed_devices_and_sees_waits():
    code = """
import torch
from tests.devices.simulated import DEVICE, Simulation, launches, waits
with Simulation():
    x = torch.ones(3, device=DEVICE) * 2
    x.view(1, 3), x[x > 0], x.sum().item(), x.cpu(), torch.ones(3).to(DEVICE, non_blocking=True)
    print(waits.total(), launches.total())
    x + torch.ones(3)
"""
    finished = python("-c", code)
    assert finished.stdout.split() == ["3", "8"]
    assert "on the same device" in finished.stderr
