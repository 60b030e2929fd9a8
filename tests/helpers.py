import csv
import importlib.util
import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

from repyolo.formats.agreement import probe_images
from repyolo.models.cfg import read_cfg
from repyolo.models.common import BatchNorm
from repyolo.models.detector import Detector
from repyolo.utils.datasets.records import BOX, Split, Texts

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"
PT2 = ["pt2"] if torch.__version__ >= "2.9" else []
RUN_HERE = [
    "onnx",
    "openvino",
    "torchscript",
    *PT2,
    "ncnn",
    *(["tflite"] if importlib.util.find_spec("litert_torch") else []),
]
needs_shared = pytest.mark.skipif(
    not SHARED.is_dir(), reason="the real datasets and checkpoints are not beside the clone"
)


def randomise(module, seed=0):
    """A fresh BatchNorm is the identity, which would hide most mistakes in folding it."""
    random = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for norm in (one for one in module.modules() if isinstance(one, BatchNorm)):
            norm.weight.uniform_(-1.2, 1.2, generator=random)
            norm.bias.normal_(0, 0.5, generator=random)
            norm.running_mean.normal_(0, 0.5, generator=random)
            norm.running_var.uniform_(0.3, 2, generator=random)
    return module.eval()


@torch.no_grad()
def responsive(model, seed=0):
    """With statistics that do not fit its layers, a deep network forgets its input, and no test of it can fail."""
    norms = [one for one in randomise(model, seed).modules() if isinstance(one, BatchNorm)]
    random, momenta = torch.Generator().manual_seed(seed), [norm.momentum for norm in norms]
    for norm in norms:
        norm.weight.add_(0.3 * norm.weight.sign()).mul_(0.5)
        norm.bias.add_(0.5)
        norm.momentum = 1
    model.train()(torch.from_numpy(probe_images(128, 128, 4, model.bands)).permute(0, 3, 1, 2) / 255)
    for norm, momentum in zip(norms, momenta, strict=True):
        norm.running_var.mul_(torch.empty_like(norm.weight).uniform_(1, 1.5, generator=random))
        norm.momentum = momentum
    return model.eval()


def narrow_model(name, names=("a", "b", "c"), width=0.0625, img_size=128, seed=0):
    torch.manual_seed(seed)
    return responsive(Detector(read_cfg(name) | {"width_multiple": width}, names, img_size), seed)


def narrow_cfg(name, folder, width=0.0625):
    cfg = yaml.safe_load((ROOT / "cfg" / "training" / f"{name}.yaml").read_text()) | {"width_multiple": width}
    path = folder / f"narrow-{name}.yaml"
    path.write_text(yaml.safe_dump(cfg))
    return path


def command(script, *arguments):
    return [sys.executable, str(ROOT / script), *map(str, arguments)]


def run_script(script, *arguments, **settings):
    return subprocess.run(command(script, *arguments), capture_output=True, text=True, timeout=600, **settings)


def read_json(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def history(run):
    with (run / "results.csv").open() as file:
        return list(csv.DictReader(file))


def assert_same_weights(first, second):
    first, second = (torch.load(run / "weights" / "last.pt", weights_only=True) for run in (first, second))
    torch.testing.assert_close(first["weights"], second["weights"], rtol=0, atol=0)
    torch.testing.assert_close(first["training"]["weights"], second["training"]["weights"], rtol=0, atol=0)


def assert_same_boxes(first, second, pixels=0.05):
    """Corner boxes, in any order."""
    first, second = np.asarray(first).reshape(-1, 4), np.asarray(second).reshape(-1, 4)
    assert len(first) == len(second) > 0
    gaps = np.abs(first[:, None] - second).max(2)
    assert max(gaps.min(0).max(), gaps.min(1).max()) <= pixels


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def split_of(*images):
    boxes = np.array([(xywh, xywh[2] * xywh[3], cls, kind) for image in images for xywh, cls, kind in image], BOX)
    ids = Texts.of([str(index) for index in range(len(images))][::-1])
    return Split(ids, ids, np.full((len(images), 2), 400, np.int32), np.array([len(image) for image in images]), boxes)


def rows(*detections):
    return np.array(detections, np.float32).reshape(-1, 6)
