"""Core ML. It converts on Linux too."""

from pathlib import Path
from typing import Any

from repyolo.formats.metadata import KEY
from repyolo.formats.runtimes.coreml import coremltools, obstacle
from repyolo.formats.writers.base import Export, Writer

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
    model.user_defined_metadata[KEY] = export.metadata.to_json()
    model.save(str(path))


WRITER = Writer(write, frozenset({"batch_size", "fp16"}), obstacle)
