"""An ONNX graph in INT8, as QuantizeLinear and DequantizeLinear pairs, by ONNX Runtime's quantiser."""

import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import onnx
from onnxruntime import quantization

from repyolo.formats.runtimes.base import Array, as_input
from repyolo.formats.writers.base import Export
from repyolo.formats.writers.onnx_edits import balance_kernels, head_convolutions, network_body


class _Images(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, batches: Iterator[Array]) -> None:
        self._batches = batches

    def get_next(self) -> dict[str, Array] | None:
        return next(({"images": batch} for batch in self._batches), None)


def with_int8(model: onnx.ModelProto, export: Export) -> onnx.ModelProto:
    """Symmetric and with float biases, the only form that TensorRT reads.

    This quantiser rounds every convolution's output too, which is too coarse for logits, so the head stays in float.
    """
    body = [node for node, inside in zip(model.graph.node, network_body(model.graph), strict=True) if inside]
    head = head_convolutions(model.graph, export)
    hidden = [node for node in body if node.op_type == "Conv" and node.output[0] not in head]
    rounded = {node.name for number, node in enumerate(hidden) if number not in export.metadata.float_layers}
    # Without VNNI, ONNX Runtime cannot open a graph in which two convolutions share one rounded kernel.
    uses = Counter(node.input[1] for node in hidden)
    rounded -= {node.name for node in hidden if uses[node.input[1]] > 1}
    balance_kernels(model.graph, (node for node in hidden if node.name in rounded))
    # What follows a rounded convolution stays in integers with it, up to the next convolution.
    integers = set[str]()
    for node in body:
        if node.name in rounded or (node.op_type != "Conv" and integers.intersection(node.input)):
            rounded.add(node.name)
            integers.update(node.output)

    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "model.onnx")
        onnx.save(model, path)
        quantization.quantize_static(
            path,
            path,
            _Images(as_input(batch, export.metadata) for batch in export.calibration),
            per_channel=True,
            nodes_to_quantize=sorted(rounded),
            extra_options={"ActivationSymmetric": True, "QuantizeBias": False},
        )
        model = onnx.load(path)
    standard = [one for one in model.opset_import if not one.domain]  # it declares domains that it does not use
    del model.opset_import[:]
    model.opset_import.extend(standard)
    return model
