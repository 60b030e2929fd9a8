"""TensorFlow Lite, run by LiteRT."""

import threading
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from repyolo.formats.metadata import FILE_INSIDE, Metadata
from repyolo.formats.runtimes.base import Array, ExportRuntime, refuse_gpu
from repyolo.utils.system.errors import need
from repyolo.utils.system.machine import thread_count


class TfliteRuntime(ExportRuntime):
    def __init__(self, path: Path, device: str, precision: str) -> None:
        refuse_gpu(path, device)
        self.metadata = Metadata.from_json(zipfile.Path(path, FILE_INSIDE).read_bytes(), path)
        self.precision = self.metadata.precision
        interpreter = need("ai_edge_litert.interpreter", "tflite").Interpreter(str(path), num_threads=thread_count())
        self._signature = interpreter.get_signature_runner()
        (self._input,) = self._signature.get_input_details()
        self._running = threading.Lock()  # an interpreter has one set of buffers

    def run(self, batch: Array) -> Sequence[Any]:
        with self._running:
            return [output for _, output in sorted(self._signature(**{self._input: batch}).items())]


RUNTIME = TfliteRuntime
