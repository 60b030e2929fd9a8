"""Cutting a large image into overlapping tiles, and merging what is found in them."""

import math

import numpy as np
from numpy.typing import NDArray

from repyolo.utils.nms import Rows, Suppression, areas, overlaps

Indices = NDArray[np.int64]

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
    """A box that a tile's edge cuts is a fragment. It counts only if no uncut box of its class covers most of it.

    Each tile is compared only with those that it overlaps, so the time grows with the image and not with its square.
    """
    corners = np.array(tiles(size, tile))
    rows = np.concatenate([*parts, whole])
    members = np.split(np.arange(len(rows)), np.cumsum([len(part) for part in parts]))
    is_cut = np.zeros(len(rows), bool)
    neighbourhoods = []
    for edges, own in zip(corners, members, strict=False):
        inner_edges = np.not_equal(edges, (0, 0, *size))
        is_cut[own] = ((np.abs(rows[own, :4] - edges) < EDGE_PIXELS) & inner_edges).any(1)
        touching = np.flatnonzero(overlaps(edges[None], corners)[0])
        near = np.concatenate([members[-1], *(members[other] for other in touching)])
        neighbourhoods.append((own, near[overlaps(edges[None], rows[near])[0] > 0]))

    rivals, covers = (
        np.concatenate(pairs)
        for pairs in zip(*(_relations(rows, *one, suppression) for one in neighbourhoods), strict=True)
    )
    kept = _survivors(rows, ~is_cut, rivals)
    is_covered = np.isin(np.arange(len(rows)), covers[kept[covers[:, 1]], 0])
    kept = _survivors(rows, kept | (is_cut & ~is_covered), rivals)
    return rows[kept][np.argsort(-rows[kept, 4], kind="stable")]


def _relations(rows: Rows, own: Indices, near: Indices, suppression: Suppression) -> tuple[Indices, Indices]:
    """Pairs of which NMS keeps only one; and pairs whose second covers most of the first."""
    shared, own_areas = overlaps(rows[own], rows[near]), areas(rows[own])
    first, second = np.nonzero(shared)
    shared, pairs = shared[first, second], np.column_stack([own[first], near[second]])
    same_class = rows[pairs[:, 0], 5] == rows[pairs[:, 1], 5]
    iou = shared / (own_areas[first] + areas(rows[pairs[:, 1]]) - shared)
    are_rivals = (iou > suppression.iou_thres) & (same_class | suppression.agnostic) & (pairs[:, 0] != pairs[:, 1])
    return pairs[are_rivals], pairs[same_class & (shared > MOSTLY * own_areas[first])]


def _survivors(rows: Rows, entrants: NDArray[np.bool_], rivals: Indices) -> NDArray[np.bool_]:
    """Greedy NMS, given the pairs that overlap too much."""
    order = np.argsort(-rows[:, 4], kind="stable")
    duels = np.sort(np.argsort(order)[rivals[entrants[rivals].all(1)]], axis=1)  # as ranks, the better one first
    alive = entrants.tolist()
    for better, worse in order[duels[np.argsort(duels[:, 0])]].tolist():
        if alive[better]:
            alive[worse] = False
    return np.array(alive, bool)
