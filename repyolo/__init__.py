"""Train a YOLOv7-style detector, fold it into its deployment form, and measure what that bought."""

import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

# Installed, models/, utils/, cfg/ and data/ lie inside this package. In a clone they lie beside it.
if not (Path(__file__).parent / "models").is_dir():
    __path__.append(str(Path(__file__).parent.parent))

if TYPE_CHECKING:
    from repyolo.api import detect, export, train, validate
    from repyolo.inference.predictor import Detections, Predictor
    from repyolo.utils.system.errors import UserError
    from repyolo.weights import load_model

__all__ = ["Detections", "Predictor", "UserError", "detect", "export", "load_model", "train", "validate"]

_HOMES = {
    "Detections": "inference.predictor",
    "Predictor": "inference.predictor",
    "UserError": "utils.system.errors",
    "load_model": "weights",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that `--help` does not wait for torch."""
    if name not in __all__:
        raise AttributeError(f"module 'repyolo' has no attribute {name!r}")
    return getattr(importlib.import_module(f"repyolo.{_HOMES.get(name, 'api')}"), name)
