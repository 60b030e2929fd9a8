import copy

import pytest
import torch

import repyolo
from repyolo import load_model
from repyolo.compression.pruning import prune
from repyolo.models.cfg import flatten, read_cfg
from repyolo.models.checkpoints.native import save_checkpoint
from repyolo.models.common import BatchNorm
from repyolo.models.detector import Detector
from tests.helpers import history, randomise

GROUPED = {
    "anchors": 1,
    "backbone": [
        [-1, 1, "Conv", [64, 3, 8]],
        [-1, 1, "Conv", [64, 3, 1, None, 64]],
        [-1, 1, "RepConv", [64, 3, 1, None, 4]],
    ],
    "head": [[-1, 1, "Conv", [64]], [[-1], 1, "IDetect", ["nc", "anchors"]]],
}
CFGS = {
    "default": lambda: read_cfg("repyolo-n") | {"repconv": "repvgg"},
    "qarepvgg": lambda: read_cfg("repyolo-n") | {"repconv": "qarepvgg"},
    "tiny": lambda: read_cfg("yolov7-tiny"),
    "auxiliary": lambda: read_cfg("yolov7-w6") | {"width_multiple": 0.25},
    "shortcuts": lambda: read_cfg("yolov7-e6e") | {"width_multiple": 0.2},
    "grouped": lambda: flatten(GROUPED, "grouped"),
}


@pytest.mark.parametrize("name", CFGS)
def test_removing_dead_channels_changes_no_answer_and_the_result_loads(name):
    torch.manual_seed(0)
    model = randomise(Detector(CFGS[name](), ["a", "b"], 128))
    with torch.no_grad():  # every second channel, everywhere
        for module in model.model[:-1].modules():
            for parameter in (
                module.parameters(recurse=False) if isinstance(module, BatchNorm | torch.nn.Conv2d) else ()
            ):
                parameter[1::2] = 0
            if isinstance(module, BatchNorm):
                module.weight[::2] = module.weight[::2].abs() + 0.5
        for addend in model.head.ia.parameters():
            addend[:, 1::2] = 0
    x, whole = torch.rand(1, 3, 128, 128), copy.deepcopy(model)

    prune(model, 0.25)
    assert model.parameter_count() < 0.8 * whole.parameter_count()
    for form in (model, copy.deepcopy(model).fuse()):
        save_checkpoint(form, "pruned.pt")
        torch.testing.assert_close(load_model("pruned.pt")(x), whole(x), atol=0.02, rtol=1e-3)


def test_a_pruned_run_keeps_its_ap_resumes_and_exports(best, trained_run, shapes):
    job = {"data": shapes, "weights": best, "prune": 0.3, "epochs": 6, "plots": False, "device": "cpu"}
    run = repyolo.train(**job)
    pruned = run / "weights" / "best.pt"
    assert load_model(pruned).parameter_count() < 0.75 * load_model(best).parameter_count()
    assert max(float(row["ap"]) for row in history(run)) > 0.9 * float(history(trained_run)[-1]["ap"])
    assert len(history(repyolo.train(resume=True, epochs=7))) == 7
    assert len(repyolo.export(weights=pruned, opset=17)) == 2
    other = repyolo.train(data=shapes, weights=pruned, single_cls=True, epochs=1, plots=False)
    assert load_model(other / "weights" / "best.pt").cfg["widths"] == load_model(pruned).cfg["widths"]


def test_mistakes(best, shapes, refusal):
    train = ("train", "--data", shapes)
    assert "Give --weights" in refusal(*train, "--prune", 0.2)
    assert "Prune first" in refusal(*train, "--weights", best, "--prune", 0.2, "--qat")
    assert "removes nothing" in refusal(*train, "--weights", best, "--prune", 0.01)
    assert "must be from 0 to 0.9" in refusal(*train, "--weights", best, "--prune", 20)
    assert "Fine-tune it first" in refusal(*train, "--weights", best, "--prune", 0.3, "--single-cls")
    assert "cannot teach classes that it does not know: item" in refusal(*train, "--teacher", best, "--single-cls")
