"""The export formats. `writers` makes each, and needs torch; `runtimes` runs each, and needs it only for PyTorch's."""

import os
from pathlib import Path

from repyolo.options import EXPORT_NAMES

# These libraries report their use by default, OpenVINO as soon as it is imported. Only modules here import them.
os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1")


def format_of(path: Path) -> str | None:
    """None for a checkpoint."""
    return next((name for name, ending in EXPORT_NAMES.items() if path.name.lower().endswith(ending)), None)
