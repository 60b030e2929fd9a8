"""Runs the real jobs on the simulated GPU, and prints what they gave and cost. `test_simulated.py` judges that."""

import json
import sys
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import torch

from repyolo.utils.system import machine
from tests.devices import simulated

real_select = machine.select_device
machine.select_device = lambda text="", rank=0: real_select(text) if text == "cpu" else simulated.DEVICE
machine.synchronize = lambda _: None


@contextmanager
def counted(costs):
    before = Counter(simulated.launches), Counter(simulated.waits)
    yield
    costs.append({"launches": simulated.launches - before[0], "waits": simulated.waits - before[1]})


def main(weights, data):
    import repyolo
    from repyolo.evaluation import speed
    from repyolo.training.step import TrainingStep

    speed.SECONDS_TO_COMPARE = 0
    results, real_step = {"steps": [], "batches": [], "boxes": []}, TrainingStep.__call__

    def step(*given):
        with counted(results["steps"]):
            return real_step(*given)

    quick = {"data": data, "img_size": 64, "batch_size": 4, "epochs": 1, "plots": False, "workers": 0, "amp": False}
    TrainingStep.__call__ = step
    results["run"] = repyolo.train(**quick, cfg="repyolo-n")
    TrainingStep.__call__ = real_step
    results["on_cpu"] = repyolo.train(**quick, cfg="repyolo-n", device="cpu")
    results["resumed"] = repyolo.train(resume=repyolo.train(**quick, weights=weights) / "weights/last.pt", epochs=2)
    results["quantised"] = repyolo.train(**quick, weights=weights, qat="onnx")
    results["published"] = repyolo.train(**quick, weights=weights, hyp="hyp.scratch.tiny")
    results["exports"] = repyolo.export(weights=results["resumed"] / "weights" / "best.pt")

    images = sorted(Path(data).parent.glob("images/val/*"))
    results["ap"] = [
        repyolo.validate(weights=weights, data=data, device=device, plots=False)["models"][1]["ap"]
        for device in ("", "cpu")
    ]
    for settings in ({}, {"classes": [1]}):
        for device in ("", "cpu"):
            predictor = repyolo.Predictor(
                weights, device=device, precision="float32", batch_size=len(images), **settings
            )
            with counted([] if device else results["batches"]):
                results["boxes"].append([row for found in predictor(images) for row in found.rows.tolist()])
    print(json.dumps(results, default=str))


if __name__ == "__main__":
    torch.autograd.set_multithreading_enabled(False)
    with simulated.Simulation():
        main(*sys.argv[1:])
