"""Matching detections to objects at IoU 0.5, for the F1 curve and the confusion matrix. AP does not come from here."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from repyolo.utils.datasets.records import ORDINARY, Split, corners_of
from repyolo.utils.nms import Rows, all_ious

THRESHOLDS = np.linspace(0, 1, 201)
MATCHING_IOU = 0.5
TIED_F1 = 0.001
MOST_CONFUSED_CLASSES = 200

Numbers = NDArray[np.float64]


def _pairs(rows: Rows, boxes: NDArray[np.void], same_class: bool) -> Iterator[tuple[int, int]]:
    """Each detection, best first, with the object that it takes or -1; none that lies on an ignored region."""
    iou = all_ious(rows, corners_of(boxes))
    if same_class:
        iou *= rows[:, 5:] == boxes["cls"]
    ordinary = boxes["kind"] == ORDINARY
    near_ignored = iou[:, ~ordinary].sum(1) > 0
    iou[:, ~ordinary] = 0
    for detection, could_match in enumerate((iou.max(1, initial=0) >= MATCHING_IOU).tolist()):
        if could_match and iou[detection, best := int(iou[detection].argmax())] >= MATCHING_IOU:
            iou[:, best] = 0
            yield detection, best
        elif not near_ignored[detection]:
            yield detection, -1


def f1_curves(found: Sequence[Rows], split: Split, class_count: int) -> Numbers:
    """THRESHOLDS x classes; NaN for a class with no objects."""
    counts = np.zeros((2, len(THRESHOLDS), class_count))  # false, then true, positives by confidence
    for index, rows in enumerate(found):
        detection, taken = np.array(list(_pairs(rows, split.boxes_of(index), same_class=True)), int).reshape(-1, 2).T
        bins = np.searchsorted(THRESHOLDS, rows[detection, 4], "right") - 1
        np.add.at(counts, ((taken >= 0).astype(int), bins, rows[detection, 5].astype(int)), 1)
    false, true = counts[:, ::-1].cumsum(1)[:, ::-1]
    objects = np.bincount(split.boxes["cls"][split.boxes["kind"] == ORDINARY], minlength=class_count)
    return np.asarray(2 * true / (true + false + np.where(objects > 0, objects, np.nan)))


def best_threshold(f1: Numbers) -> float | None:
    """The middle one of those that tie: at either end of a plateau, new images would fall off it.

    None if no threshold finds anything.
    """
    if not f1[1:].max() > TIED_F1:
        return None
    tied = THRESHOLDS[1:][f1[1:] >= f1[1:].max() - TIED_F1]
    return float(tied[len(tied) // 2])


def commonest_classes(split: Split, class_count: int) -> list[int]:
    """All of them, in order, unless a table of each against each would be too large."""
    counts = np.bincount(split.boxes["cls"], minlength=class_count)
    return sorted(np.argsort(-counts, kind="stable")[:MOST_CONFUSED_CLASSES].tolist())


def confusion(found: Sequence[Rows], split: Split, classes: list[int], threshold: float) -> Numbers:
    """Counts by predicted class (rows) and true class (columns), of those classes. The last of each is background."""
    matrix = np.zeros((len(classes) + 1, len(classes) + 1))
    for index, all_rows in enumerate(found):
        boxes, rows = split.boxes_of(index), all_rows[(all_rows[:, 4] >= threshold) & np.isin(all_rows[:, 5], classes)]
        boxes = boxes[np.isin(boxes["cls"], classes)]
        predicted, true = np.searchsorted(classes, rows[:, 5]), np.searchsorted(classes, boxes["cls"])
        missed = boxes["kind"] == ORDINARY
        for detection, taken in _pairs(rows, boxes, same_class=False):
            matrix[predicted[detection], true[taken] if taken >= 0 else -1] += 1
            if taken >= 0:
                missed[taken] = False
        np.add.at(matrix[-1], true[missed], 1)
    return matrix
