"""Checkpoints: tensors and plain data, which load with `weights_only=True`. docs/checkpoints.md gives the format."""

import io
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from repyolo.models.checkpoints import pickles
from repyolo.models.detector import Detector
from repyolo.models.foreign import NORMS, Pair
from repyolo.models.fusion import FOLDS, HEAD, STAGES, Rewrites
from repyolo.utils.system.errors import UserError, first_few
from repyolo.utils.system.files import write_bytes

FORMAT = "repyolo"
VERSION = 1

Checkpoint = dict[str, Any]


def describe(model: Detector) -> Checkpoint:
    return {
        "format": FORMAT,
        "version": VERSION,
        "cfg": model.cfg,
        "names": model.names,
        "anchors": model.head.anchors.tolist(),
        "img_size": model.img_size,
        "held_out": model.held_out,
        "fused": [stage.name for stage in STAGES if not stage.pending(model)],
        "rewrites": model.rewrites,
        "bn_eps": {name: module.eps for name, module in model.named_modules() if isinstance(module, NORMS)},
        "weights": {name: tensor.cpu().contiguous() for name, tensor in model.state_dict().items()},
    }


def serialize(model: Detector, **extra: Any) -> memoryview:
    buffer = io.BytesIO()
    torch.save(describe(model) | extra, buffer)
    return buffer.getbuffer()


def save_checkpoint(model: Detector, path: str | Path, **extra: Any) -> None:
    write_bytes(Path(path), serialize(model, **extra), durable=True)


def read_checkpoint(path: Path) -> Checkpoint:
    """Read one of our checkpoints, or one of YOLOv7's or YOLOv5's into the same form."""
    content = pickles.load_inertly(path)
    if pickles.holds_model(content):
        return pickles.convert(content, path)
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise UserError(
            f"{path}: not a repyolo, YOLOv7 or YOLOv5 checkpoint. Bare tensors do not say which model they fit."
        )
    if content.get("version") != VERSION:
        raise UserError(f"{path}: format version {content.get('version')} is from a later repyolo. Upgrade to read it.")
    return content


def restore(checkpoint: Checkpoint, origin: object) -> Detector:
    """The model as stored, fused or not, in float32 and eval mode."""
    try:
        with torch.random.fork_rng(devices=[]):  # the initial weights are thrown away; leave the caller's stream be
            model = Detector(checkpoint["cfg"], checkpoint["names"], checkpoint["img_size"], origin)
        weights, model.held_out = checkpoint["weights"], checkpoint.get("held_out", "")
        _take_stored_form(model, weights, checkpoint["rewrites"])
        _check_fit(model, weights, origin)
        model.load_state_dict(weights)
        model.head.anchors.copy_(torch.tensor(checkpoint["anchors"]))
        for name, module in model.named_modules():
            if isinstance(module, NORMS):
                module.eps = checkpoint["bn_eps"][name]
    except (KeyError, TypeError, RuntimeError) as error:
        raise UserError(f"{origin}: the checkpoint is damaged ({type(error).__name__}: {error}).") from error
    return model.eval()


def check_round_trip(model: Detector, folder: Path) -> None:
    """Write a checkpoint there and read it back, so that a run that could not keep its work never starts."""
    path = folder / ".trial.pt"
    try:
        save_checkpoint(model, path)
        found, own = restore(read_checkpoint(path), "a trial checkpoint").state_dict(), model.state_dict()
        if changed := [name for name in own if not torch.allclose(found[name], own[name].cpu(), 0, 0, True)]:
            raise UserError(f"{first_few(changed, 3)} came back changed.")
    except Exception as error:  # a user's block may hold anything
        raise UserError(f"Not training, because its checkpoints could not be written and read back: {error}") from error
    finally:
        with suppress(OSError):
            path.unlink()


def _take_stored_form(model: Detector, weights: dict[str, Tensor], rewrites: list[str]) -> None:
    """Fuse the layers that were stored fused. The tensors tell, so a model fused only in part loads too."""
    if rewrites:  # these come last, and renumber the layers
        for stage in (*FOLDS, Rewrites(tuple(rewrites))):
            stage.apply(model)
        return
    for stage in (HEAD, *FOLDS[:-1]):  # the head first, since the layers that only it needed shift the numbers
        for name, part in list(stage.find(model)):
            own = part.state_dict() if isinstance(part, nn.Module) else cast(Pair, part).tensor_names()
            if any(f"{name}.{tensor}" not in weights for tensor in own if "num_batches" not in tensor):
                part.fuse()
        model.drop_unread_layers()


def _check_fit(model: Detector, weights: dict[str, Tensor], origin: object) -> None:
    expected = {(name, tensor.shape) for name, tensor in model.state_dict().items()}
    mismatched = sorted({name for name, _ in expected ^ {(name, tensor.shape) for name, tensor in weights.items()}})
    if mismatched:
        raise UserError(f"{origin}: its tensors do not fit the model that it describes: {first_few(mismatched, 3)}.")
