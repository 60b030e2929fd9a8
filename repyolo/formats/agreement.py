"""Whether two forms of a model give the same answers."""

from dataclasses import dataclass

import cv2
import numpy as np
from torch import Tensor

from repyolo.utils.images import Canvases


@dataclass(frozen=True)
class Difference:
    """The largest difference between two decoded outputs, or the largest that is tolerated."""

    pixels: float
    score: float

    @staticmethod
    def between(found: Tensor, expected: Tensor, share: float = 1.0) -> "Difference":
        """Among the `share` of the rows that agree best. What is not finite always counts."""
        if found.shape != expected.shape or not found.isfinite().all():
            return Difference(np.inf, np.inf)
        gap = (found.cpu().double() - expected.cpu().double()).abs()
        pixels, score = (float(part.amax(-1).quantile(share)) for part in (gap[..., :4], gap[..., 4:]))
        return Difference(pixels, score)

    def within(self, tolerance: "Difference") -> bool:
        return self.pixels <= tolerance.pixels and self.score <= tolerance.score  # false for NaN

    def __str__(self) -> str:
        return f"{self.pixels:.2g} px and {self.score:.2g} in score"


FLOAT32_TOLERANCE = Difference(pixels=0.25, score=1e-3)
HALF_TOLERANCE = Difference(pixels=16, score=0.05)  # the worst of thousands of boxes, most of them background


def probe_images(width: int, height: int, count: int = 1) -> Canvases:
    """Seeded blotches of several sizes. White noise would drive a trained network far from where it works."""
    random = np.random.default_rng(0)
    images = np.zeros((count, height, width, 3))
    for image in images:
        for cells, share in ((4, 0.45), (12, 0.35), (48, 0.2)):
            image += share * cv2.resize(random.uniform(0, 255, (cells, cells, 3)), (width, height))
    return images.astype(np.uint8)
