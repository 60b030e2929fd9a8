"""Which detection found which object, by COCO's rule, for all that AP itself does not tell: P, R, errors, intervals."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from repyolo.utils.datasets.records import CROWD, ORDINARY, Split, corners_of
from repyolo.utils.nms import Floats, Rows, areas, overlaps

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
LEAST_OVERLAP = 0.1  # below this IoU, a detection has nothing to do with an object
FALSE, IGNORED = -1, -2  # in place of an object, for a detection that took none

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Matches:
    """All of a split's detections, by class and then most confident first."""

    split: Split
    class_count: int
    rows: Rows
    image: Indices
    taken: Indices  # IoU thresholds x detections: a position in `split.boxes`, FALSE or IGNORED
    pairs: Indices  # P x 2: a detection, and an ordinary object of any class that it overlaps
    ious: Floats  # of those pairs

    @cached_property
    def classes(self) -> Indices:
        return self.rows[:, 5].astype(np.int64)

    @property
    def confidences(self) -> Floats:
        return self.rows[:, 4]

    @cached_property
    def is_ordinary(self) -> NDArray[np.bool_]:
        return np.asarray(self.split.boxes["kind"] == ORDINARY)

    @cached_property
    def object_counts(self) -> Indices:
        return np.bincount(self.split.boxes["cls"][self.is_ordinary], minlength=self.class_count)

    def is_found(self, confidence: float = 0.0) -> NDArray[np.bool_]:
        """For each object, at IoU 0.5."""
        taken = self.taken[0, self.confidences >= confidence]
        return np.bincount(taken[taken >= 0], minlength=len(self.split.boxes)) > 0

    def best_pair_of(self, among: NDArray[np.bool_]) -> tuple[Indices, Floats]:
        """For each detection, the object of those pairs that it overlaps most, and their IoU; or -1 and 0."""
        order = np.flatnonzero(among)[np.argsort(self.ious[among], kind="stable")]
        objects, ious = np.full(len(self.rows), -1), np.zeros(len(self.rows))
        objects[self.pairs[order, 0]], ious[self.pairs[order, 0]] = self.pairs[order, 1], self.ious[order]
        return objects, ious

    @cached_property
    def is_same_class(self) -> NDArray[np.bool_]:
        """For each pair."""
        return np.asarray(self.classes[self.pairs[:, 0]] == self.split.boxes["cls"][self.pairs[:, 1]])


def match(found: Sequence[Rows], split: Split, class_count: int, most: int, thresholds: int = 10) -> Matches:
    """`most` detections of each class in an image count. Only the first `thresholds` IoU thresholds are tried."""
    found = [_best_of_each_class(rows, most) for rows in found]
    rows, image = np.concatenate(found), np.repeat(np.arange(len(found)), [len(one) for one in found])
    pairs, ious, in_region = _overlapping(found, split)
    order = np.lexsort((-rows[:, 4], rows[:, 5]))
    rows, image, in_region = rows[order], image[order], in_region[order]
    pairs[:, 0] = np.argsort(order)[pairs[:, 0]]

    may_match = (ious >= 0.5) & (rows[pairs[:, 0], 5] == split.boxes["cls"][pairs[:, 1]])
    groups = image * class_count + rows[:, 5].astype(np.int64)
    taken = _take(pairs[may_match], ious[may_match], groups, split.boxes["kind"], IOU_THRESHOLDS[:thresholds])
    if len(split.regions):
        taken[(taken == FALSE) & (in_region >= IOU_THRESHOLDS[:thresholds, None])] = IGNORED
    is_ordinary = split.boxes["kind"][pairs[:, 1]] == ORDINARY
    return Matches(split, class_count, rows, image, taken, pairs[is_ordinary], ious[is_ordinary])


def _best_of_each_class(rows: Rows, most: int) -> Rows:
    if len(rows) <= most or np.bincount(rows[:, 5].astype(int)).max() <= most:
        return rows
    rows = rows[np.lexsort((-rows[:, 4], rows[:, 5]))]
    return rows[_ranks(rows[:, 5]) < most]


def _ranks(sorted_keys: NDArray[np.generic]) -> Indices:
    """Each item's position among those with its key."""
    return np.arange(len(sorted_keys)) - np.searchsorted(sorted_keys, sorted_keys)


def _overlapping(found: Sequence[Rows], split: Split) -> tuple[Indices, Floats, Floats]:
    """The pairs, their IoUs, and the largest share of each detection that lies in one ignored region."""
    corners, is_crowd = corners_of(split.boxes), split.boxes["kind"] == CROWD
    object_areas, region_corners = areas(corners), corners_of(split.regions)
    region_starts = np.searchsorted(split.regions["image"], np.arange(len(split) + 1))
    pairs, ious, in_region = [np.empty((0, 2), np.int64)], [np.empty(0)], np.zeros(sum(map(len, found)))
    first_row = first_object = 0
    for index, (rows, count) in enumerate(zip(found, split.counts.tolist(), strict=True)):
        own, own_areas = slice(first_object, first_object + count), areas(rows)[:, None] + 1e-9
        shared = overlaps(rows, corners[own])
        iou = shared / np.where(is_crowd[own], own_areas, own_areas + object_areas[own] - shared)
        detections, objects = np.nonzero(iou >= LEAST_OVERLAP)
        pairs.append(np.column_stack([first_row + detections, first_object + objects]))
        ious.append(iou[detections, objects])
        if len(regions := region_corners[region_starts[index] : region_starts[index + 1]]):
            in_region[first_row : first_row + len(rows)] = (overlaps(rows, regions) / own_areas).max(1)
        first_row, first_object = first_row + len(rows), first_object + count
    return np.concatenate(pairs), np.concatenate(ious), in_region


def _take(pairs: Indices, ious: Floats, groups: Indices, kinds: NDArray[np.uint8], thresholds: Floats) -> Indices:
    """Each detection in turn takes the free object that it overlaps most, an ordinary one if it can.

    Detections compete only within their image and class, so every group's first takes its turn at once, and so on.
    """
    taken = np.full((len(thresholds), len(groups)), FALSE, np.int64)
    contenders = np.unique(pairs[:, 0])
    by_group = contenders[np.argsort(groups[contenders], kind="stable")]
    turn_of = np.zeros(len(groups), np.int64)
    turn_of[by_group] = _ranks(groups[by_group])
    # Within a turn the best choice comes last, so that it is the one that an assignment keeps.
    order = np.lexsort((ious, kinds[pairs[:, 1]] == ORDINARY, turn_of[pairs[:, 0]]))
    is_free = np.ones((len(thresholds), len(kinds)), bool)
    for turn in np.split(order, np.flatnonzero(np.diff(turn_of[pairs[order, 0]])) + 1):
        detections, objects = pairs[turn].T
        levels, choices = np.nonzero((ious[turn] >= thresholds[:, None]) & is_free[:, objects])
        taken[levels, detections[choices]] = objects[choices]
        chosen = taken[levels, detections[choices]]
        is_free[levels, chosen] = kinds[chosen] == CROWD
    levels, detections = np.nonzero(taken >= 0)
    is_ignored = kinds[taken[levels, detections]] != ORDINARY
    taken[levels[is_ignored], detections[is_ignored]] = IGNORED
    return taken
