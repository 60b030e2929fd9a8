"""An OpenVINO model in INT8, by NNCF."""

from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from repyolo.compression.rounding import INT8_STEPS, balanced
from repyolo.formats.runtimes.base import as_input
from repyolo.formats.writers.base import Export
from repyolo.formats.writers.onnx_edits import balance_kernels, head_convolutions
from repyolo.formats.writers.openvino import from_onnx
from repyolo.utils.system.errors import need

nncf = need("nncf", "openvino")
ranges = need("nncf.quantization.range_estimator", "openvino")
operations = need("openvino.opset13", "openvino")

FIRST_LAYER_STEPS = 64


def in_int8(source: onnx.ModelProto, export: Export) -> Any:
    """NNCF rounds only the inputs of what it quantises, so the head's logits and their decoding stay in float."""
    nodes = [node for node in source.graph.node if node.op_type == "Conv"]
    rounded = [node for number, node in enumerate(nodes) if number not in export.metadata.float_layers]
    head = head_convolutions(source.graph, export)
    balance_kernels(source.graph, rounded)
    kernel, bias = _coarse_first_layer(export)
    if rounds_first := 0 not in export.metadata.float_layers:
        source.graph.initializer.append(onnx.numpy_helper.from_array(bias.numpy(), "first_bias"))
        del nodes[0].input[2:]
        nodes[0].input.append("first_bias")
    model = from_onnx(source)

    producers = {name: op for op in model.get_ops() for output in op.outputs() for name in output.get_names()}
    convs = [producers[node.output[0]] for node in nodes]
    convs = [op.input_value(0).get_node() if op.get_type_name() == "Add" else op for op in convs]  # before the bias
    names = [op.get_friendly_name() for op in convs]
    ignored = {names[number] for number in export.metadata.float_layers}
    decoding = [op for op, node in zip(convs, nodes, strict=True) if node.output[0] in head]
    while decoding:
        decoding = [reader.get_node() for op in decoding for out in op.outputs() for reader in out.get_target_inputs()]
        ignored.update(op.get_friendly_name() for op in decoding)

    model = nncf.quantize(
        model,
        nncf.Dataset(export.calibration, lambda batch: as_input(batch, export.metadata)),
        preset=nncf.QuantizationPreset.MIXED,  # leaky activations are lopsided
        ignored_scope=nncf.Scope(names=sorted(ignored), validate=False),
        advanced_parameters=nncf.AdvancedQuantizationParameters(
            overflow_fix=nncf.OverflowFix.DISABLE,
            disable_bias_correction=True,  # balanced kernels leave it nothing to correct
            # The default, the mean of each image's peak, clips the strongest responses, which are the objects.
            activations_range_estimator_params=ranges.RangeEstimatorParametersSet.MINMAX,
        ),
    )
    if rounds_first:
        first = next(op for op in model.get_ops() if op.get_friendly_name() == names[0])
        first.input(1).replace_source_output(_as_int8(kernel))
    return model


def _coarse_first_layer(export: Export) -> tuple[Tensor, Tensor]:
    """Without VNNI, x86 sums pairs of products in 16 bits, which bright pixels overflow unless the weights lose a bit.

    NNCF's own way of taking it can cost 5% of the AP. This kernel is balanced, and its bias keeps the mean response.
    """
    conv = next(module for module in export.network.modules() if isinstance(module, nn.Conv2d))
    mean_image, inputs = np.mean(export.calibration, 0).astype(np.uint8), list[Tensor]()
    with conv.register_forward_pre_hook(lambda _, given: inputs.extend(given)):
        export.network(torch.from_numpy(as_input(mean_image, export.metadata)))
    kernel = balanced(conv.weight, FIRST_LAYER_STEPS)
    return kernel, torch.conv2d(inputs[0], conv.weight - kernel, conv.bias, groups=conv.groups).mean((0, 2, 3))


def _as_int8(kernel: Tensor) -> Any:
    limits = (kernel.abs().amax((1, 2, 3), keepdim=True) * INT8_STEPS / FIRST_LAYER_STEPS).numpy()
    weights = operations.constant(kernel.contiguous().numpy())
    return operations.fake_quantize(weights, -limits, limits, -limits, limits, 2 * INT8_STEPS + 1).output(0)
