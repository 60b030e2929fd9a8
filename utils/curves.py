"""Precision, recall, F1 and confusion, at IoU 0.5. AP does not come from here."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from repyolo.utils.matching import FALSE, IGNORED, Matches

THRESHOLDS = np.linspace(0, 1, 201)
TIED_F1 = 0.001
MOST_CONFUSED_CLASSES = 200

Numbers = NDArray[np.float64]


class Rates(NamedTuple):
    """Each is thresholds x classes, with NaN for a class that has no objects. With no detections, precision is 0."""

    p: Numbers
    r: Numbers
    f1: Numbers


def rates(matches: Matches, thresholds: Numbers = THRESHOLDS) -> Rates:
    """Of the detections whose confidence is each of these rising thresholds or more."""
    bins = np.searchsorted(thresholds.astype(np.float32), matches.confidences, "right")
    places, size = bins * matches.class_count + matches.classes, (len(thresholds) + 1) * matches.class_count

    def at_or_above(chosen: NDArray[np.bool_]) -> Numbers:
        counts = np.bincount(places[chosen], minlength=size).reshape(-1, matches.class_count)
        return counts[:0:-1].cumsum(0, np.float64)[::-1]

    true, false = at_or_above(matches.taken[0] >= 0), at_or_above(matches.taken[0] == FALSE)
    objects = np.where(matches.object_counts > 0, matches.object_counts, np.nan)
    return Rates(true / (true + false).clip(1) + 0 * objects, true / objects, 2 * true / (true + false + objects))


def class_mean(values: Numbers) -> Numbers:
    """Over the last axis, of the classes that have objects."""
    return np.asarray(np.nansum(values, -1) / np.maximum((~np.isnan(values)).sum(-1), 1))


def best_threshold(f1: Numbers) -> float | None:
    """From the mean F1 at `THRESHOLDS`; None if no threshold finds anything.

    It is the middle one of those that tie: at either end of a plateau, new images would fall off it.
    """
    if not f1[1:].max() > TIED_F1:
        return None
    tied = THRESHOLDS[1:][f1[1:] >= f1[1:].max() - TIED_F1]
    return round(float(tied[len(tied) // 2]), 3)


def commonest_classes(matches: Matches) -> list[int]:
    """All of them, in order, unless a table of each against each would be too large."""
    return sorted(np.argsort(-matches.object_counts, kind="stable")[:MOST_CONFUSED_CLASSES].tolist())


def confusion(matches: Matches, classes: list[int], threshold: float) -> Numbers:
    """Counts by predicted class (rows) and true class (columns), of those classes. The last of each is background."""
    is_counted = (matches.confidences >= threshold) & (matches.taken[0] != IGNORED)
    detections = matches.pairs[:, 0]
    close = np.flatnonzero((matches.ious >= 0.5) & is_counted[detections])
    object_of, claimed = dict[int, int](), set[int]()
    best_first = np.lexsort((-matches.ious[close], -matches.confidences[detections[close]]))
    for detection, target in matches.pairs[close[best_first]].tolist():
        if detection not in object_of and target not in claimed:
            object_of[detection] = target
            claimed.add(target)

    true_classes = np.full(len(is_counted), -1)
    true_classes[list(object_of)] = matches.split.boxes["cls"][list(object_of.values())]
    is_missed = matches.is_ordinary.copy()
    is_missed[list(claimed)] = False
    predicted = np.concatenate([matches.classes[is_counted], np.full(is_missed.sum(), -1)])
    true = np.concatenate([true_classes[is_counted], matches.split.boxes["cls"][is_missed]])
    position = np.full(matches.class_count + 1, -1)
    position[[*classes, -1]] = np.arange(len(classes) + 1)
    shown = (position[predicted] >= 0) & (position[true] >= 0)
    matrix = np.zeros((len(classes) + 1, len(classes) + 1))
    np.add.at(matrix, (position[predicted[shown]], position[true[shown]]), 1)
    return matrix
