"""Quantising an export under a limit on the AP that it may lose. Each format brings its own library's quantiser."""

import copy
from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np

from repyolo.compression.simulation import most_sensitive_first
from repyolo.evaluation.scoring import Judge
from repyolo.formats.runtimes.base import Runtime
from repyolo.formats.writers.base import Export
from repyolo.models.detector import Detector
from repyolo.utils.datasets import Split, load_dataset
from repyolo.utils.datasets.image_store import ImageStore
from repyolo.utils.datasets.names import match_classes
from repyolo.utils.images import Canvases, Letterbox
from repyolo.utils.system.console import log
from repyolo.utils.system.errors import JobFailed, UserError

CALIBRATION_IMAGES = 128
RANKING_IMAGES = 32


def calibration_images(split: Split, size: tuple[int, int], bands: int = 3) -> Canvases:
    """From all through the split, prepared as they are for inference."""
    samples = ImageStore(split, size, bands=bands).samples(CALIBRATION_IMAGES)
    return np.stack([Letterbox.plan(split.size(index), size, None).apply(pixels) for index, pixels in samples])


class Quantisation:
    """Training images calibrate and rank the layers. Validation images only judge the result."""

    def __init__(self, model: Detector, export: Export, origin: object) -> None:
        self._model, self._export, self._origin = model, export, origin
        dataset, _ = match_classes(load_dataset(export.options.data), model.names, origin)
        size = export.metadata.width, export.metadata.height
        self._judge = Judge(ImageStore(dataset.splits["val"], size, None, model.bands), model.names)
        self._canvases = calibration_images(dataset.splits["train"], size, model.bands)

    def write(self, in_float: Runtime, attempt: Callable[[Export], Runtime]) -> str:
        """Call `attempt`, which writes an export and opens it, with ever more layers in float until the AP holds."""
        before, allowed = self._ap(in_float), self._export.options.max_drop
        if not before:
            raise UserError(f"{self._origin} has an AP of 0 on this dataset, so nothing could show that INT8 is sound.")
        best = 0.0
        for layers in self._choices():
            after = self._ap(attempt(self._export.quantised(self._canvases, layers)))
            result = f"AP {before:.4f} in float, {after:.4f} in INT8 ({after / before - 1:+.2%})"
            result += (
                f", with the {len(layers)} most sensitive of {len(self._ranking)} convolutions in float"
                if layers
                else ""
            )
            if after >= before * (1 - allowed):
                return result
            log.info(f"  {result}: too much lost")
            best = max(best, after)
        raise JobFailed(
            f"with up to half of the convolutions in float it still loses {1 - best / before:.2%} of the AP, and "
            f"--max-drop allows {allowed:.2%}. Raise that, or fine-tune with train.py --qat."
        )

    def _choices(self) -> Iterator[list[int]]:
        yield []
        half = len(self._ranking) // 2
        for count in sorted({min(2**power, half) for power in range(half.bit_length() + 1)}):
            yield self._ranking[:count]

    @cached_property
    def _ranking(self) -> list[int]:
        images = self._canvases[:: max(len(self._canvases) // RANKING_IMAGES, 1), None]
        return most_sensitive_first(copy.deepcopy(self._model).requires_grad_(False), list(images))

    def _ap(self, runtime: Runtime) -> float:
        return self._judge(runtime).ap
