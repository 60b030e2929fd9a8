"""Train a YOLOv7-style detector, fold it into its deployment form, and measure what that bought."""

import importlib
import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from repyolo.api import detect, export, train, validate
    from repyolo.inference.detections import Detections
    from repyolo.inference.predictor import Predictor
    from repyolo.models.registry import block
    from repyolo.utils.system.errors import UserError
    from repyolo.weights import load_model

__all__ = ["Detections", "Predictor", "UserError", "block", "detect", "export", "load_model", "train", "validate"]

_HOMES = {
    "Detections": "inference.detections",
    "Predictor": "inference.predictor",
    "UserError": "utils.system.errors",
    "block": "models.registry",
    "load_model": "weights",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that `--help` does not wait for torch."""
    if name not in __all__:
        raise AttributeError(f"module 'repyolo' has no attribute {name!r}")
    return getattr(importlib.import_module(f"repyolo.{_HOMES.get(name, 'api')}"), name)


class _FoldersBeside:
    """In a clone, models/ and utils/ lie beside this package, which links to them. Git on Windows makes no links."""

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name not in ("repyolo.models", "repyolo.utils"):
            return None
        return PathFinder.find_spec(name, [str(Path(__file__).parent.parent)])


if not (Path(__file__).parent / "models").is_dir():
    sys.meta_path.append(_FoldersBeside())
