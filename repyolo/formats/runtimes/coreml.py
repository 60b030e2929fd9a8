"""Core ML. It runs only on macOS, where this code has not been run."""

import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from repyolo.formats.metadata import KEY, Metadata
from repyolo.formats.runtimes.base import Array, ExportRuntime
from repyolo.utils.system.console import quietly
from repyolo.utils.system.errors import UserError, need

with quietly():  # on import it lists every framework that it has not met
    coremltools = need("coremltools", "coreml")


def obstacle() -> str | None:
    return None if sys.platform == "darwin" else "Core ML runs only on macOS"


class CoreMlRuntime(ExportRuntime):
    def __init__(self, path: Path, device: str, precision: str) -> None:
        if reason := obstacle():
            raise UserError(f"{path}: {reason}.")
        units = coremltools.ComputeUnit.CPU_ONLY if device.lower() == "cpu" else coremltools.ComputeUnit.ALL
        self._model = coremltools.models.MLModel(str(path), compute_units=units)
        self._outputs = [output.name for output in self._model.get_spec().description.output]
        self.metadata = Metadata.from_json(self._model.user_defined_metadata.get(KEY), path)
        self.precision = self.metadata.precision
        self._running = threading.Lock()  # Apple allows a model one thread at a time

    def run(self, batch: Array) -> Sequence[Any]:
        with self._running:
            outputs = self._model.predict({"images": batch})
        return [outputs[name] for name in self._outputs]


RUNTIME = CoreMlRuntime
