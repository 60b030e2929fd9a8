"""Reading YOLOv7's and YOLOv5's checkpoints, which are pickled model objects, without running anything in them.

torch's restricted unpickler does the reading. Each class that such a file may name is mapped to an inert stand-in
that only holds attributes, and every other name is refused.
"""

import re
import threading
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from repyolo.models.cfg import DEFAULTS, REQUIRED, Cfg, flatten
from repyolo.utils.system.console import log
from repyolo.utils.system.errors import UserError


class StandIn:
    """Keeps what a pickled object was given, and none of its behaviour."""

    given: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.given = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


# The models, those of forks too; what wraps them; and the options, names and scores of a run.
_EXPECTED = re.compile(
    r"(models|utils|ultralytics|timm|torch\.nn\.(modules|parallel)|pathlib|__main__)\..+"
    r"|numpy(\._?core\.multiarray)?\.(dtype|ndarray|scalar|_reconstruct)|argparse\.Namespace|builtins\.getattr"
)
_OLD_FORMAT = b"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19"
_ALLOWING = threading.Lock()  # torch keeps one list of what is allowed, for the whole process


def load_inertly(path: Path) -> Any:
    """`torch.load` of tensors, plain data and stand-ins, and of nothing else."""
    if not path.is_file():
        raise UserError(f"{path}: no such file.")
    try:
        names = _named_globals(path)
        stand_ins: list[Any] = [(type(name.rpartition(".")[2], (StandIn,), {}), name) for name in names]
        with _ALLOWING, torch.serialization.safe_globals(stand_ins):
            return torch.load(path, map_location="cpu", weights_only=True)
    except UserError:
        raise
    except PermissionError as error:
        raise UserError(f"{path}: cannot be read: {error.strerror}.") from error
    except Exception as error:  # a damaged archive or pickle can raise nearly anything
        raise UserError(f"{path}: {_what_it_is(path)}") from error


def _named_globals(path: Path) -> list[str]:
    if not zipfile.is_zipfile(path):
        return []
    with zipfile.ZipFile(path) as archive:
        if any(name.endswith("/constants.pkl") for name in archive.namelist()):
            raise UserError(
                f"{path}: this is a TorchScript program, such as the traced_model.pt that YOLOv7 leaves behind, and no "
                "checkpoint. Give the .pt file that it was made from."
            )
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    if unexpected := [name for name in names if not _EXPECTED.fullmatch(name)]:
        raise UserError(f"{path}: refused: loading it would run '{unexpected[0]}', which is no part of a YOLO model.")
    if any(name.startswith("ultralytics.nn.tasks.") for name in names):
        raise UserError(
            f"{path}: this is a model of the ultralytics package (YOLOv8, YOLOv5u or later), which is not read."
        )
    return names


def _what_it_is(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(len(_OLD_FORMAT))
    if start[:1] == b"\x80":
        kind = (
            "in torch's old format, which is not a zip" if start == _OLD_FORMAT else "with pickle, and not torch.save"
        )
        return (
            f"this was saved {kind}, and cannot be read without running it. In the program that wrote it, load it and "
            "write it again with torch.save's default settings."
        )
    if start.startswith(b"version https"):
        return "this is a Git LFS pointer, not the weights. Run `git lfs pull`."
    return "truncated, damaged or not a checkpoint. Copy or download it again."


def holds_model(content: Any) -> bool:
    return isinstance(content, StandIn) or (isinstance(content, dict) and isinstance(content.get("model"), StandIn))


def convert(content: Any, path: Path) -> dict[str, Any]:
    """The plain data of a repyolo checkpoint."""
    content = {"model": content} if isinstance(content, StandIn) else content
    model = content["model"]
    if isinstance(content.get("ema"), StandIn):
        log.info(f"{path} was saved during training: using its EMA weights.")
        model = content["ema"]
    try:
        while "yaml" not in model.state:  # inside DataParallel, or the wrapper that torch.hub gives
            (model,) = model.state["_modules"].values()
        options = content["opt"].state if isinstance(content.get("opt"), StandIn) else content.get("opt")
        size = options.get("imgsz") if isinstance(options, dict) else None  # YOLOv5's
        return _plain_data(model, path) | {"img_size": size if isinstance(size, int) else None}
    except (AttributeError, KeyError, IndexError, TypeError, ValueError, RuntimeError) as error:
        raise UserError(f"{path}: not a YOLOv7 or YOLOv5 detection model ({type(error).__name__}: {error}).") from error


def _plain_data(model: StandIn, path: Path) -> dict[str, Any]:
    modules = dict(_walk(model, ""))
    weights: dict[str, Tensor] = {
        f"{prefix}.{name}": tensor.detach()
        for prefix, module in modules.items()
        for name, tensor in (module.state["_parameters"] | module.state["_buffers"]).items()
        if tensor is not None
    }
    written = {key: value for key, value in model.state["yaml"].items() if key in (*DEFAULTS, *REQUIRED) and value}
    cfg = flatten(written, path, own_blocks_first=False)
    cfg["activation"] = _default_activation(cfg, modules, path)

    name = f"model.{len(cfg['layers']) - 1}"
    head, anchors = modules[name].state, _anchors(weights, name, modules[name].state)
    cfg["anchors"] = anchors.flatten(1).tolist()
    if "forward" in head and "ia" in head["_modules"]:  # YOLOv7's fuse() folds these in, and then leaves them there
        weights = {key: one for key, one in weights.items() if not key.startswith((f"{name}.ia.", f"{name}.im."))}
        weights |= dict(_neutral_implicits(modules, name))
    return {
        "cfg": cfg,
        "names": _texts(model.state.get("names")) or [str(index) for index in range(head["nc"])],
        "anchors": anchors.tolist(),
        "rewrites": [],
        "bn_eps": {name: float(module.state["eps"]) for name, module in modules.items() if "eps" in module.state},
        "weights": weights,
    }


def _neutral_implicits(modules: dict[str, StandIn], head: str) -> Iterator[tuple[str, Tensor]]:
    for name, module in modules.items():
        if name.startswith((f"{head}.ia.", f"{head}.im.")):
            yield f"{name}.implicit", torch.full_like(module.state["_parameters"]["implicit"], ".im." in name)


def _anchors(weights: dict[str, Tensor], name: str, head: dict[str, Any]) -> Tensor:
    """In pixels, as decoding used them: training may have fitted them, and the `yaml` keeps the old ones."""
    in_cells, in_pixels = weights.pop(f"{name}.anchors").float(), weights.pop(f"{name}.anchor_grid", None)
    if in_pixels is None:  # YOLOv5, since its version 6
        return in_cells * torch.as_tensor(head["stride"]).float().view(-1, 1, 1)
    return in_pixels.float().reshape(in_cells.shape)


def _texts(names: Any) -> list[str]:
    """From a list, a map from class id, or a NumPy array."""
    if isinstance(names, StandIn):
        _, (count,), _, _, data = names.state
        width = len(data) // count
        names = (
            data if isinstance(data, list) else [data[start : start + width] for start in range(0, len(data), width)]
        )
    names = [names[key] for key in sorted(names, key=int)] if isinstance(names, dict) else names or []
    values = [name.given[1] if isinstance(name, StandIn) else name for name in names]
    return [value.decode("utf-32-le").rstrip("\0") if isinstance(value, bytes) else str(value) for value in values]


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
            _, _, kind, args = cfg["layers"][int(name.split(".")[1])]
            if kind not in cfg["blocks"] and (len(args) < 6 or args[5] is True):
                found.add(f"{type(module).__name__}({module.state.get('negative_slope', '')})")
    if len(found) > 1:
        raise UserError(f"{path}: it mixes {' and '.join(sorted(found))}, but its cfg does not say where.")
    return found.pop() if found else str(cfg["activation"])
