"""Core ML. It converts on Linux too, but runs only on macOS, where this code has not been run."""

import logging
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from repyolo.formats.runtimes.base import Metadata
from repyolo.formats.writers.base import Array, Export, ExportRuntime, Format
from repyolo.utils.system.errors import UserError, need

logging.getLogger("coremltools").setLevel(logging.ERROR)  # on import it lists every framework that it has not met
coremltools = need("coremltools", "coreml")

METADATA_KEY = "repyolo"
_HALF_OPERATIONS = ("conv", "relu", "leaky_relu", "silu", "max_pool", "upsample_nearest_neighbor")


def write(export: Export, path: Path) -> None:
    def is_half(operation: Any) -> bool:
        return operation.op_type in _HALF_OPERATIONS or (
            operation.op_type == "concat" and operation.axis.val == 1 and operation.outputs[0].rank == 4
        )

    half = coremltools.transform.FP16ComputePrecision(op_selector=is_half)  # not the decoding
    model = coremltools.convert(
        export.program.run_decompositions({}),
        inputs=[coremltools.TensorType("images", tuple(export.example.shape))],
        outputs=[coremltools.TensorType(name) for name in export.output_names],
        convert_to="mlprogram",
        compute_precision=half if export.options.fp16 else coremltools.precision.FLOAT32,
        skip_model_load=True,
    )
    model.user_defined_metadata[METADATA_KEY] = export.metadata.to_json()
    model.save(str(path))


def obstacle() -> str | None:
    return None if sys.platform == "darwin" else "Core ML runs only on macOS"


class CoreMlRuntime(ExportRuntime):
    def __init__(self, path: Path, device: str, precision: str) -> None:
        if reason := obstacle():
            raise UserError(f"{path}: {reason}.")
        units = coremltools.ComputeUnit.CPU_ONLY if device.lower() == "cpu" else coremltools.ComputeUnit.ALL
        self._model = coremltools.models.MLModel(str(path), compute_units=units)
        self._outputs = [output.name for output in self._model.get_spec().description.output]
        self.metadata = Metadata.from_json(self._model.user_defined_metadata.get(METADATA_KEY), path)
        self.precision = self.metadata.precision

    def run(self, batch: Array) -> Sequence[Any]:
        outputs = self._model.predict({"images": batch})
        return [outputs[name] for name in self._outputs]


FORMAT = Format(write, CoreMlRuntime, frozenset({"batch_size", "fp16"}), obstacle)
