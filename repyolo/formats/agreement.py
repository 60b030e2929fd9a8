"""Whether two forms of a model give the same answers."""

from dataclasses import astuple, dataclass

import cv2
import numpy as np

from repyolo.utils.images import Canvases
from repyolo.utils.nms import Decoded

FAINTEST = 1e-6  # below this, runtimes' sigmoids are only approximations
STRETCHES = 64  # of rows; the coarsest level fills at least one


@dataclass(frozen=True)
class Difference:
    """The largest difference between two decoded outputs, or the largest that is tolerated."""

    pixels: float
    score: float
    drift: float  # the natural logarithm of the factor by which confidences have moved together

    @staticmethod
    def between(found: Decoded, expected: Decoded, share: float = 1.0) -> "Difference":
        """Among the `share` of the rows that agree best. What is not finite always counts.

        A probe image is nearly all background, where a model that detects nothing is within any tolerance on scores.
        So confidences are compared by ratio too: their median in each stretch of rows, and among the highest.
        """
        if found.shape != expected.shape or not np.isfinite(found).all():
            return Difference(np.inf, np.inf, np.inf)
        found, expected = (rows.reshape(-1, rows.shape[-1]) for rows in (found, expected))
        gap = np.abs(found - expected)
        pixels, score = (float(np.quantile(part.max(1), share)) for part in (gap[:, :4], gap[:, 4:]))
        ours, theirs = (np.log(_confidence(rows).clip(0) + FAINTEST) for rows in (found, expected))
        highest = np.argsort(-theirs)[: len(theirs) // 200 + 1]
        stretches = [*np.array_split(ours - theirs, min(STRETCHES, len(ours))), (ours - theirs)[highest]]
        return Difference(pixels, score, max(abs(float(np.median(stretch))) for stretch in stretches))

    def within(self, tolerance: "Difference") -> bool:
        return all(own <= most for own, most in zip(astuple(self), astuple(tolerance), strict=True))  # false for NaN

    def at_least(self, other: "Difference", times: float = 1) -> "Difference":
        return Difference(*(max(own, times * more) for own, more in zip(astuple(self), astuple(other), strict=True)))

    def __str__(self) -> str:
        return f"{self.pixels:.2g} px, {self.score:.2g} in score and {np.expm1(min(self.drift, 50)):.2%} in confidence"


def _confidence(rows: Decoded) -> Decoded:
    return np.asarray(rows[:, 4] * rows[:, 5:].max(1) if rows.shape[1] > 5 else rows[:, 4])


FLOAT32_TOLERANCE = Difference(pixels=0.25, score=1e-3, drift=0.1)
HALF_TOLERANCE = Difference(pixels=16, score=0.05, drift=0.25)  # for the worst of thousands of boxes


def probe_images(width: int, height: int, count: int = 1, bands: int = 3) -> Canvases:
    """Seeded blotches of several sizes. White noise would drive a trained network far from where it works."""
    random = np.random.default_rng(0)
    images = np.zeros((count, height, width, bands))
    for image in images:
        for cells, share in ((4, 0.45), (12, 0.35), (48, 0.2)):
            image += share * np.atleast_3d(cv2.resize(random.uniform(0, 255, (cells, cells, bands)), (width, height)))
    return images.astype(np.uint8)
