"""Reading YOLOv7's checkpoints, which are pickled model objects, without running anything in them.

torch's restricted unpickler does the reading. Each class that such a file may name is mapped to an inert stand-in
that only holds attributes, and every other name is refused.
"""

import pickle
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from repyolo.models.cfg import DEFAULTS, REQUIRED, Cfg, flatten
from repyolo.models.graph import ACTIVATIONS, MODULES
from repyolo.utils.system.console import log
from repyolo.utils.system.errors import UserError


class StandIn:
    """Keeps the attributes of a pickled object, and none of its behaviour."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state if isinstance(state, dict) else {}


_CLASSES = {
    "models.yolo": ["Model", "Detect", "IDetect", "IAuxDetect"],
    "models.common": [*MODULES, "ImplicitA", "ImplicitM"],
    "torch.nn.modules.activation": ACTIVATIONS,
    "torch.nn.modules.batchnorm": ["BatchNorm2d", "SyncBatchNorm"],
    "torch.nn.modules.container": ["ModuleList", "Sequential"],
    "torch.nn.modules.conv": ["Conv2d"],
    "torch.nn.modules.linear": ["Identity"],
    "torch.nn.modules.pooling": ["MaxPool2d"],
    "torch.nn.modules.upsampling": ["Upsample"],
    # Scores and optimiser settings of a run in progress; never read.
    "numpy": ["dtype", "ndarray"],
    "numpy.core.multiarray": ["_reconstruct", "scalar"],
    "numpy._core.multiarray": ["_reconstruct", "scalar"],
}
_STAND_INS: list[Any] = [
    (type(name, (StandIn,), {}), f"{module}.{name}") for module, names in _CLASSES.items() for name in names
]


def load_inertly(path: Path) -> Any:
    """`torch.load` of tensors, plain data and YOLOv7's classes, and of nothing else."""
    if not path.is_file():
        raise UserError(f"{path}: no such file.")
    try:
        with torch.serialization.safe_globals(_STAND_INS):
            return torch.load(path, map_location="cpu", weights_only=True)
    except PermissionError as error:
        raise UserError(f"{path}: cannot be read: {error.strerror}.") from error
    except Exception as error:  # a damaged archive or pickle can raise nearly anything
        asked = re.search(r"GLOBAL (\S+)", str(error)) if isinstance(error, pickle.UnpicklingError) else None
        if asked:
            raise UserError(
                f"{path}: refused: loading it would run '{asked[1]}', which is no part of a known YOLOv7 model."
            ) from error
        raise UserError(f"{path}: truncated, damaged or not a checkpoint. Copy or download it again.") from error


def holds_model(content: Any) -> bool:
    return isinstance(content, StandIn) or (isinstance(content, dict) and isinstance(content.get("model"), StandIn))


def convert(content: Any, path: Path) -> dict[str, Any]:
    """The plain data of a repyolo checkpoint."""
    model = content if isinstance(content, StandIn) else content["model"]
    if isinstance(content, dict) and isinstance(content.get("ema"), StandIn):
        log.info(f"{path} was saved during training: using its EMA weights.")
        model = content["ema"]
    try:
        return _plain_data(model, path)
    except (AttributeError, KeyError, IndexError, TypeError, ValueError, RuntimeError) as error:
        raise UserError(f"{path}: not a YOLOv7 detection model ({type(error).__name__}: {error}).") from error


def _plain_data(model: StandIn, path: Path) -> dict[str, Any]:
    modules = dict(_walk(model, ""))
    weights: dict[str, Tensor] = {
        f"{prefix}.{name}": tensor.detach()
        for prefix, module in modules.items()
        for name, tensor in (module.state["_parameters"] | module.state["_buffers"]).items()
        if tensor is not None
    }
    cfg = flatten({key: value for key, value in model.state["yaml"].items() if key in (*DEFAULTS, *REQUIRED)}, path)
    cfg["activation"] = _default_activation(cfg, modules, path)

    # Training may have fitted the anchors, and the `yaml` keeps the old ones. `anchor_grid` is what decoding used.
    head = f"model.{len(cfg['layers']) - 1}"
    anchors = weights.pop(f"{head}.anchor_grid").float().reshape(weights.pop(f"{head}.anchors").shape)
    cfg["anchors"] = anchors.flatten(1).tolist()
    names = model.state.get("names") or range(modules[head].state["nc"])
    return {
        "cfg": cfg,
        "names": [str(name) for name in (names.values() if isinstance(names, dict) else names)],
        "anchors": anchors.tolist(),
        "img_size": None,
        "rewrites": [],
        "bn_eps": {name: float(module.state["eps"]) for name, module in modules.items() if "eps" in module.state},
        "weights": weights,
    }


def _walk(module: StandIn, prefix: str) -> Iterator[tuple[str, StandIn]]:
    for name, child in module.state["_modules"].items():
        if child is not None:
            yield prefix + name, child
            yield from _walk(child, f"{prefix}{name}.")


def _default_activation(cfg: Cfg, modules: dict[str, StandIn], path: Path) -> str:
    """The activation of layers whose cfg row names none. People change it in YOLOv7's source, to suit an NPU."""
    found = set()
    for name, module in modules.items():
        if name.endswith(".act"):
            args = cfg["layers"][int(name.split(".")[1])][3]
            if len(args) < 6 or args[5] is True:
                found.add(f"{type(module).__name__}({module.state.get('negative_slope', '')})")
    if len(found) > 1:
        raise UserError(f"{path}: it mixes {' and '.join(sorted(found))}, but its cfg does not say where.")
    return found.pop() if found else str(cfg["activation"])
