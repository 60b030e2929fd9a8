"""Finding images that look the same, in time that grows with their number and not with its square."""

from collections.abc import Iterable

import cv2
import numpy as np
from numpy.typing import NDArray

from repyolo.utils.image_files import read_image

SIDE = 16
NEAR_IDENTICAL = 0.975  # correlation; a copy that was resized, recompressed or brightened stays above it
SORTINGS, BLOCK = 10, 256

Thumbnails = NDArray[np.uint8]  # N x SIDE * SIDE


def thumbnail(path: str) -> bytes:
    """Decodes the whole file, so it also finds damage."""
    grey = read_image(path, 4 * SIDE, bands=1)
    return cv2.resize(grey, (SIDE, SIDE), interpolation=cv2.INTER_AREA).tobytes()


def directions(thumbnails: Thumbnails) -> NDArray[np.float32]:
    """Unit vectors whose products are correlations. A blank image has no pattern, and correlates with nothing."""
    centred = thumbnails - thumbnails.mean(1, keepdims=True, dtype=np.float32)
    return np.asarray(centred / np.linalg.norm(centred, axis=1, keepdims=True).clip(SIDE))


def near_identical_pairs(thumbnails: Thumbnails, sides: NDArray[np.int64] | None = None) -> list[tuple[int, int]]:
    """For each image that has a near-identical earlier one, at least one such pair; with `sides`, on another side.

    Images are sorted by the signs of random projections, which puts like ones together, and compared within blocks.
    """
    vectors, random = directions(thumbnails), np.random.default_rng(0)
    centre = vectors.mean(0) if len(vectors) else 0
    pairs: set[tuple[int, int]] = set()
    for _ in range(SORTINGS if len(vectors) > 16 * BLOCK else 1):
        signs = (vectors - centre) @ random.standard_normal((vectors.shape[1], 32), np.float32) > 0
        order = np.argsort(np.packbits(signs, 1).view(">u4")[:, 0], kind="stable")
        for block in np.array_split(order, len(order) // BLOCK if len(order) > 16 * BLOCK else 1):
            block = np.sort(block)
            chosen = vectors[block]
            alike = np.tril(chosen @ chosen.T > NEAR_IDENTICAL, -1)
            if sides is not None:
                alike &= sides[block, None] != sides[block]
            later = np.flatnonzero(alike.any(1))
            if len(later):
                rows, columns = np.nonzero(alike) if alike.sum() < 16 * len(block) else (later, alike[later].argmax(1))
                pairs.update(zip(block[columns].tolist(), block[rows].tolist(), strict=True))
    return sorted(pairs)


def groups(count: int, pairs: Iterable[tuple[int, int]]) -> NDArray[np.int64]:
    """For each item, the first item that a chain of pairs leads to."""
    leader = list(range(count))

    def find(item: int) -> int:
        while leader[item] != item:
            leader[item] = item = leader[leader[item]]
        return item

    for first, second in pairs:
        low, high = sorted((find(first), find(second)))
        leader[high] = low
    return np.array([find(item) for item in range(count)], np.int64)
