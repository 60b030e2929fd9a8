"""Proving an export: load it in its own runtime, run it, and compare it with the unfused model."""

import tempfile
from pathlib import Path

import torch
from torch import Tensor

from repyolo.formats.agreement import FLOAT32_TOLERANCE, HALF_TOLERANCE, Difference, probe_images
from repyolo.formats.runtimes.base import Metadata
from repyolo.formats.runtimes.pytorch import reference_output
from repyolo.formats.writers.base import ExportRuntime, Format
from repyolo.models.detector import Detector
from repyolo.utils.system.errors import JobFailed


def check_export(kind: Format, path: Path, expected: Metadata, unfused: Detector, device: str = "cpu") -> Difference:
    """The largest difference, over a second size and batch too where the export claims to take them."""
    with tempfile.TemporaryDirectory() as scratch:
        includes_nms = expected.layout.startswith("nms")
        runtime = kind.runtime(_without_threshold(path, Path(scratch)) if includes_nms else path, device, "float32")
    if runtime.metadata != expected:
        raise JobFailed("it does not read back with the description that it was given")
    shapes = [(expected.width, expected.height, expected.batch_size or 1)]
    if expected.batch_size is None:
        other = (3 * expected.stride, 2 * expected.stride) if expected.any_size else (expected.width, expected.height)
        shapes.append((*other, 3))

    tolerance = FLOAT32_TOLERANCE if expected.precision == "float32" else HALF_TOLERANCE
    differences = [_difference(runtime, unfused, *shape) for shape in shapes]
    for difference, (width, height, count) in zip(differences, shapes, strict=True):
        if not difference.within(tolerance):
            raise JobFailed(
                f"on {count} x {height} x {width} its output differs by {difference}; the tolerance is {tolerance}"
            )
    return Difference(max(one.pixels for one in differences), max(one.score for one in differences))


def _difference(runtime: ExportRuntime, unfused: Detector, width: int, height: int, count: int) -> Difference:
    images = probe_images(width, height, count)
    found, expected = runtime(images).cpu(), reference_output(unfused, images)
    if runtime.metadata.layout in ("decoded", "raw"):
        return Difference.between(found, expected)
    found, expected = (torch.cat([x[..., :4], x[..., 4:5] * x[..., 5:]], -1) for x in (found, expected))
    return Difference.between(*(_paired(found, expected) if runtime.metadata.layout != "scores" else (found, expected)))


def _paired(detections: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Each detection beside the model's nearest row, and each image's best score beside the model's best."""
    pairs = []
    for image_detections, image_rows in zip(detections, rows, strict=True):
        scores, classes = image_detections[:, 4:].max(1)
        for box, score, cls in zip(
            image_detections[scores != 0, :4], scores[scores != 0], classes[scores != 0], strict=True
        ):
            found, candidates = torch.cat([box, score[None]]), image_rows[:, [0, 1, 2, 3, 4 + int(cls)]]
            pairs.append((found, candidates[(candidates - found).abs().sum(1).argmin()]))
        best = [torch.cat([x.new_zeros(1), x[:, 4:].flatten()]).max() for x in (image_detections, image_rows)]
        pairs.append((best[0] * torch.eye(5)[4], best[1] * torch.eye(5)[4]))
    return torch.stack([pair[0] for pair in pairs]), torch.stack([pair[1] for pair in pairs])


def _without_threshold(path: Path, folder: Path) -> Path:
    """A copy that keeps every box: a probe image has no objects, and an empty result would prove nothing."""
    import onnx

    from repyolo.formats.writers.onnx_edits import THRESHOLD_NAME

    model = onnx.load(path)
    next(tensor for tensor in model.graph.initializer if tensor.name == THRESHOLD_NAME).raw_data = bytes(4)
    onnx.save(model, folder / path.name)
    return folder / path.name
