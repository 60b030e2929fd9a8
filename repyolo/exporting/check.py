"""Proving an export: load it in its own runtime, run it, and compare it with the unfused model."""

import copy
import tempfile
from pathlib import Path

import numpy as np
import torch

from repyolo.formats.agreement import FLOAT32_TOLERANCE, HALF_TOLERANCE, Difference, probe_images
from repyolo.formats.metadata import Metadata
from repyolo.formats.runtimes.base import ExportRuntime
from repyolo.formats.runtimes.pytorch import reference_output
from repyolo.models.detector import Detector
from repyolo.utils.images import Canvases
from repyolo.utils.nms import Decoded
from repyolo.utils.system.errors import JobFailed

# Sums of many products in another order, or by Winograd's method, err by several times what one rounding does.
NOISE_ALLOWANCE = 16


def check_export(
    kind: type[ExportRuntime], path: Path, expected: Metadata, unfused: Detector, device: str = "cpu"
) -> Difference:
    """The largest difference, over a second size and batch too where the export claims to take them."""
    with tempfile.TemporaryDirectory() as scratch:
        includes_nms = expected.layout.startswith("nms")
        runtime = kind(_without_threshold(path, Path(scratch)) if includes_nms else path, device, "float32")
    if runtime.metadata != expected:
        raise JobFailed("it does not read back with the description that it was given")
    shapes = [(expected.width, expected.height, expected.batch_size or 1)]
    if expected.batch_size is None:
        other = (3 * expected.stride, 2 * expected.stride) if expected.any_size else (expected.width, expected.height)
        shapes.append((*other, 3))

    largest = Difference(0, 0, 0)
    for width, height, count in shapes:
        images = probe_images(width, height, count, expected.bands)
        wanted = reference_output(unfused, images)
        difference = _difference(runtime(images), wanted, expected.layout)
        tolerance = FLOAT32_TOLERANCE if expected.precision == "float32" else HALF_TOLERANCE
        if not difference.within(tolerance):
            tolerance = tolerance.at_least(_rounding_noise(unfused, images, wanted), NOISE_ALLOWANCE)
        if not (difference.within(tolerance) and difference.within(HALF_TOLERANCE)):
            raise JobFailed(
                f"on {count} x {height} x {width} its output differs by {difference}; the tolerance is {tolerance}"
            )
        largest = largest.at_least(difference)
    return largest


@torch.no_grad()
def _rounding_noise(model: Detector, images: Canvases, expected: Decoded) -> Difference:
    """How far the model's own answers move when each weight moves by one step of float32."""
    nudged, random = copy.deepcopy(model), torch.Generator().manual_seed(0)
    for parameter in nudged.parameters():
        parameter.copy_(parameter.nextafter(torch.randn(parameter.shape, generator=random) * torch.inf))
    return Difference.between(reference_output(nudged, images), expected)


def _difference(found: Decoded, expected: Decoded, layout: str) -> Difference:
    if layout in ("decoded", "raw"):
        return Difference.between(found, expected)
    found, expected = (np.concatenate([x[..., :4], x[..., 4:5] * x[..., 5:]], -1) for x in (found, expected))
    if layout == "scores":
        found, expected = (np.insert(x, 4, 1, axis=-1) for x in (found, expected))
        return Difference.between(found, expected)
    return Difference.between(*_paired(found, expected))


def _paired(detections: Decoded, rows: Decoded) -> tuple[Decoded, Decoded]:
    """Each detection beside the model's nearest row, and each image's best score beside the model's best."""
    found, expected = [], []
    for image_detections, image_rows in zip(detections, rows, strict=True):
        for detection in image_detections[image_detections[:, 4:].any(1)]:
            columns = [0, 1, 2, 3, 4 + int(detection[4:].argmax())]
            candidates = image_rows[:, columns]
            found.append(detection[columns])
            expected.append(candidates[np.abs(candidates - found[-1]).sum(1).argmin()])
        found.append(np.array([0, 0, 0, 0, image_detections[:, 4:].max(initial=0)]))
        expected.append(np.array([0, 0, 0, 0, image_rows[:, 4:].max()]))
    return np.array(found, np.float32), np.array(expected, np.float32)


def _without_threshold(path: Path, folder: Path) -> Path:
    """A copy that keeps every box: a probe image has no objects, and an empty result would prove nothing."""
    import onnx

    from repyolo.formats.writers.onnx_edits import THRESHOLD_NAME

    model = onnx.load(path)
    next(tensor for tensor in model.graph.initializer if tensor.name == THRESHOLD_NAME).raw_data = bytes(4)
    onnx.save(model, folder / path.name)
    return folder / path.name
