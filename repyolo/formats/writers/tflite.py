"""TensorFlow Lite, converted by litert-torch and run by LiteRT."""

import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from repyolo.formats.runtimes.base import Metadata
from repyolo.formats.writers.base import Array, Export, ExportRuntime, Format, refuse_gpu
from repyolo.utils.system.errors import need

METADATA_FILE = "repyolo.json"


def write(export: Export, path: Path) -> None:
    if "tflite" not in export.converted:
        need("litert_torch", "tflite").convert(export.network, (export.example,)).export(str(path))
        export.converted["tflite"] = path.read_bytes()
    content = export.converted["tflite"]
    if export.calibration:
        from repyolo.formats.writers.tflite_int8 import with_int8

        content = with_int8(content, export)
    path.write_bytes(content)
    with zipfile.ZipFile(path, "a") as archive:  # the format's own way to carry files: a zip after the model
        archive.writestr(METADATA_FILE, export.metadata.to_json())


class TfliteRuntime(ExportRuntime):
    def __init__(self, path: Path, device: str, precision: str) -> None:
        refuse_gpu(path, device)
        self.metadata = Metadata.from_json(zipfile.Path(path, METADATA_FILE).read_bytes(), path)
        self.precision = self.metadata.precision
        interpreter = need("ai_edge_litert.interpreter", "tflite").Interpreter(
            str(path), num_threads=torch.get_num_threads()
        )
        self._signature = interpreter.get_signature_runner()
        (self._input,) = self._signature.get_input_details()

    def run(self, batch: Array) -> Sequence[Any]:
        return [output for _, output in sorted(self._signature(**{self._input: batch}).items())]


FORMAT = Format(write, TfliteRuntime, frozenset({"batch_size", "int8", "uint8", "bgr"}))
