"""Cutting a large image into overlapping tiles, and merging what is found in them."""

import math
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from repyolo.utils.boxes import Rows, Suppression

OVERLAP = 0.25  # of a tile
EDGE_PIXELS = 3
MOSTLY = 0.7  # of a fragment's area


def tiles(size: tuple[int, int], tile: tuple[int, int]) -> list[tuple[int, int, int, int]]:
    """Corners, evenly spread. None for an image that fits in one tile."""
    spans = []
    for length, side in zip(size, tile, strict=True):
        spare = max(length - side, 0)
        starts = np.linspace(0, spare, 1 + math.ceil(spare / (side * (1 - OVERLAP)))).round().astype(int).tolist()
        spans.append([(start, min(start + side, length)) for start in starts])
    corners = [(left, top, right, bottom) for top, bottom in spans[1] for left, right in spans[0]]
    return corners if len(corners) > 1 else []


def merge_tiles(
    whole: Rows, parts: list[Rows], size: tuple[int, int], tile: tuple[int, int], suppression: Suppression
) -> Rows:
    """A box that a tile's edge cuts is a fragment. It counts only if no uncut box of its class covers most of it."""
    uncut, cut = [whole], []
    for corners, rows in zip(tiles(size, tile), parts, strict=True):
        inner_edges = np.not_equal(corners, (0, 0, *size))
        is_cut = ((np.abs(rows[:, :4] - corners) < EDGE_PIXELS) & inner_edges).any(1)
        uncut.append(rows[~is_cut])
        cut.append(rows[is_cut])
    suppression = replace(suppression, max_det=suppression.max_det * (1 + len(parts)))
    kept = suppression.suppress(np.concatenate(uncut))
    return suppression.suppress(np.concatenate([kept, *(rows[~_covered(rows, kept)] for rows in cut)]))


def _covered(fragments: Rows, boxes: Rows) -> NDArray[np.bool_]:
    near, far = np.maximum(fragments[:, None, :2], boxes[:, :2]), np.minimum(fragments[:, None, 2:4], boxes[:, 2:4])
    mostly = (far - near).clip(0).prod(2) > MOSTLY * (fragments[:, 2:4] - fragments[:, :2]).prod(1)[:, None]
    return np.asarray((mostly & (fragments[:, 5:] == boxes[:, 5])).any(1))
