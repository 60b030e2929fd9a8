import copy

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from repyolo.formats import runtimes
from repyolo.formats.agreement import FLOAT32_TOLERANCE, HALF_TOLERANCE, Difference, probe_images
from repyolo.formats.runtimes.pytorch import TorchRuntime, reference_output
from repyolo.models import cpu_kernels, winograd
from repyolo.models.checkpoints.native import save_checkpoint
from repyolo.utils.nms import Suppression
from tests.helpers import narrow_model

CPU = torch.device("cpu")


@settings(max_examples=40)
@given(*[st.integers(1, 11)] * 5)
def test_winograd_matches_direct_convolution_and_its_gradients(count, inputs, outputs, height, width):
    torch.manual_seed(0)
    x, weight = (
        torch.randn(count, inputs, height, width).requires_grad_(),
        torch.randn(outputs, inputs, 3, 3).requires_grad_(),
    )
    bias, gradient = torch.randn(outputs), torch.randn(count, outputs, height, width)
    direct, fast = torch.conv2d(x, weight, padding=1), winograd.TrainableConvolution.apply(x, weight)
    expected, found = ((y, *torch.autograd.grad(y, (x, weight), gradient)) for y in (direct, fast))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-3)
    with_bias = winograd.convolve(x, winograd.transform_kernel(weight), bias)
    torch.testing.assert_close(with_bias, direct + bias[:, None, None], rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize(("name", "width"), [("repyolo-n", 1), ("yolov7-tiny", 0.5), ("yolov7-e6", 0.125)])
@pytest.mark.parametrize("fused", [False, True])
def test_runtime_matches_plain_pytorch_as_shapes_change(name, width, fused, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")  # so that Winograd's method runs
    model = narrow_model(name, width=width)
    runtime = TorchRuntime(copy.deepcopy(model).fuse() if fused else copy.deepcopy(model), CPU)
    for images in (probe_images(256, 192), probe_images(64, 128, 3), probe_images(256, 192)):
        assert Difference.between(runtime(images), reference_output(model, images)).within(FLOAT32_TOLERANCE)


@pytest.mark.parametrize("name", ["repyolo-n", "yolov7-tiny", "yolov7", "yolov7-w6", "yolov7-e6e"])
def test_the_models_that_tests_use_respond_to_their_input(name):
    first, second = reference_output(narrow_model(name), probe_images(128, 128, 2))
    moved = np.abs(first - second)[:, :4].max(1) > FLOAT32_TOLERANCE.pixels
    assert min(part.mean() for part in np.array_split(moved, 64)) > 0.5


def test_half_precision_is_used_only_if_the_model_survives_it(monkeypatch, said):
    monkeypatch.setattr("repyolo.formats.runtimes.pytorch.native_half", lambda _: torch.bfloat16)
    model, images = narrow_model("repyolo-n").fuse(), probe_images(64, 64)
    save_checkpoint(model, "m.pt")
    runtime = runtimes.open_runtime("m.pt", "cpu")
    assert (runtime.precision, runtime(images).dtype) == ("bfloat16", np.float32)
    assert Difference.between(runtime(images), reference_output(model, images)).within(HALF_TOLERANCE)

    with torch.no_grad():  # the same output, as the small difference of two large numbers
        model.model[-2].rbr_reparam.bias += 3000
        model.head.m[2].bias -= 3000 * model.head.m[2].weight.sum((1, 2, 3))
    save_checkpoint(model, "m.pt")
    assert runtimes.open_runtime("m.pt", "cpu").precision == "float32"
    assert "Using float32" in said()


@pytest.mark.parametrize("multi_label", [False, True])
def test_decoding_only_the_likely_rows_finds_the_same(multi_label):
    runtime, images = TorchRuntime(narrow_model("yolov7-tiny").fuse(), CPU), probe_images(128, 96, 2)
    decoded = runtime(images)
    confidences = decoded[..., 4] * decoded[..., 5:].max(-1)
    suppression = Suppression(float(np.quantile(confidences, 0.9)), multi_label=multi_label)
    for found, rows in zip(runtime.detect(images, suppression), decoded, strict=True):
        assert len(found) > 3
        np.testing.assert_allclose(found, suppression(rows), atol=1e-3)


def test_rounded_edge_filters_stay_blind_to_brightness():
    conv, grey = torch.nn.Conv2d(3, 32, 3), torch.full((1, 3, 3, 3), 128.0)
    with torch.no_grad():
        conv.weight -= conv.weight.mean((1, 2, 3), keepdim=True)
        packed = cpu_kernels.PackedConv(conv, None, torch.bfloat16, 128)
        found = torch.conv2d(grey, packed.weight.float(), packed.bias)
        torch.testing.assert_close(found, conv(grey), atol=0.001, rtol=0)
