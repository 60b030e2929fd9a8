"""Models pickled under the class and attribute names that YOLOv7's and YOLOv5's files have, made of our own layers."""

import copy
import sys
from contextlib import contextmanager
from types import MethodType, ModuleType
from unittest.mock import patch

import torch
from torch import nn

from repyolo.models.cfg import flatten
from repyolo.models.detector import Detector
from tests.helpers import responsive

YAML = {
    "nc": 2,
    "depth_multiple": 1.0,
    "width_multiple": 1.0,
    "anchors": [[10, 13, 16, 30], [30, 61, 62, 45]],
    "backbone": [[-1, 1, "Conv", [8, 3, 4]], [-1, 1, "MP", []], [-1, 1, "RepConv", [8, 3, 1]]],
    "head": [[-1, 1, "Conv", [8, 3, 2]], [[2, 3], 1, "IDetect", ["nc", "anchors"]]],
}


def fuseforward(self):
    """Only its name is pickled."""


_THEIRS = {"Conv": "common", "RepConv": "common", "Implicit": "common", "Detect": "yolo", "Detector": "yolo"}
_RENAMED = {"Implicit": "ImplicitA", "Detect": "IDetect", "Detector": "Model"}
CLASSES = {
    ours: type(_RENAMED.get(ours, ours), (nn.Module,), {"__module__": f"models.{home}"})
    for ours, home in _THEIRS.items()
}


@contextmanager
def yolo_classes():
    """While pickling, which looks each class up by its name."""
    modules = {name: ModuleType(name) for name in ("models", "models.common", "models.yolo")}
    for kind in CLASSES.values():
        setattr(modules[kind.__module__], kind.__name__, kind)
    with patch.dict(sys.modules, modules):
        yield


def small_model():
    torch.manual_seed(0)
    model = responsive(Detector(flatten(YAML, "small"), ["cat", "小狗"]))
    model.head.anchors *= 1.5  # as fitting them does, which leaves the `yaml` as it was
    return model


def as_yolov7_has_it(model):
    theirs = copy.deepcopy(model)
    head, anchors = theirs.head, theirs.head.anchors
    head.nc, head.stride = head.class_count, torch.tensor(head.strides)
    head.register_buffer("anchors", anchors / head.stride.view(-1, 1, 1))
    head.register_buffer("anchor_grid", anchors.view(len(anchors), 1, -1, 1, 1, 2))
    theirs._buffers.clear()
    theirs.yaml = YAML
    for module in theirs.modules():
        public = (one for one in type(module).__mro__ if one.__module__.startswith("torch."))
        module.__class__ = CLASSES.get(type(module).__name__) or next(public)
    return theirs


@torch.no_grad()
def fused_as_yolov7_does(theirs):
    """It folds the implicit vectors in but keeps them, and rebinds `forward`."""
    fused, head = as_yolov7_has_it(small_model().fuse()), theirs.model[-1]
    fused.model[-1].ia, fused.model[-1].im = head.ia, head.im
    fused.model[-1].forward = MethodType(fuseforward, fused.model[-1])
    return fused


def as_yolov5_has_it(theirs):
    del theirs.model[-1].anchor_grid
    theirs.names = dict(enumerate(theirs.names))
    return theirs
