"""How much AP50 each kind of error costs, as the TIDE paper defines them (arXiv 2008.08115)."""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from repyolo.utils.curves import Numbers
from repyolo.utils.matching import FALSE, IGNORED, Matches
from repyolo.utils.nms import areas

KINDS = {
    "wrong_class": "on an object, but of another class",
    "loose_box": "the right class, with an IoU from 0.1 to 0.5",
    "class_and_box": "near an object, and of another class",
    "duplicate": "on an object that a more confident detection has found",
    "background": "on no object",
    "missed": "an object that no detection is even near",
}
WRONG_CLASS, LOOSE_BOX, CLASS_AND_BOX, DUPLICATE, BACKGROUND, MISSED = range(len(KINDS))
SIZES = ("small", "medium", "large")
_SIZE_LIMITS = (32**2, 96**2)  # COCO's
_RECALLS = np.linspace(0, 1, 101)

Mask = NDArray[np.bool_]


class Errors:
    def __init__(self, matches: Matches) -> None:
        self.matches = matches
        is_found, same = matches.is_found(), matches.is_same_class
        own_object, own_iou = matches.best_pair_of(same)
        other_object, other_iou = matches.best_pair_of(~same)
        # In TIDE's order, so a loose box of the right class is that even if it lies on another class's object.
        tests = [(own_iou > 0) & (own_iou <= 0.5), other_iou >= 0.5, own_iou > 0.5, other_iou == 0]
        kinds = np.select(tests, [LOOSE_BOX, WRONG_CLASS, DUPLICATE, BACKGROUND], CLASS_AND_BOX)
        self.kind = np.where(matches.taken[0] == FALSE, kinds, -1)  # of each detection
        self.target = np.select([self.kind == LOOSE_BOX, self.kind == WRONG_CLASS], [own_object, other_object], -1)

        # Put right, only the most confident of the errors around an unfound object finds it. The rest just go.
        aiming = np.flatnonzero((self.target >= 0) & ~np.append(is_found, True)[self.target])
        aiming = aiming[np.argsort(-matches.confidences[aiming], kind="stable")]
        aimed_at, firsts = np.unique(self.target[aiming], return_index=True)
        self._would_find = aiming[firsts]
        self.is_missed = matches.is_ordinary & ~is_found
        self.is_missed[aimed_at] = False

        # Each of those is listed a second time, among its object's class, to be switched on when it is put right.
        counted = np.flatnonzero(matches.taken[0] != IGNORED)
        classes = np.concatenate([matches.classes[counted], matches.split.boxes["cls"][aimed_at]])
        detections = np.concatenate([counted, self._would_find])
        order = np.lexsort((-matches.confidences[detections], classes))
        self._detections, self._is_spare = detections[order], order >= len(counted)
        self._is_right = self._is_spare | (matches.taken[0, self._detections] >= 0)
        self._starts = np.searchsorted(classes[order], np.arange(matches.class_count + 1))

    def counts(self, confidence: float) -> dict[str, int]:
        counts = np.bincount(self.kind[(self.kind >= 0) & (self.matches.confidences >= confidence)], minlength=MISSED)
        return dict(zip(KINDS, [*counts.tolist(), int(self.is_missed.sum())], strict=True))

    def costs(self, kind: int, size: int | None = None) -> Numbers:
        """By class, the AP50 that putting those errors right would gain; NaN for a class with no objects."""
        detection_sizes, object_sizes = self._sizes
        fixed = (self.kind == kind) & (size is None or detection_sizes == size)
        forgiven = self.is_missed & (kind == MISSED) & (size is None or object_sizes == size)
        return self._ap50(fixed, forgiven) - self._as_it_is

    @cached_property
    def _sizes(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """A detection has the size of the object that it was meant for, or else its own."""
        object_areas = self.matches.split.boxes["area"]
        own = np.where(self.target >= 0, np.append(object_areas, 0)[self.target], areas(self.matches.rows))
        return np.searchsorted(_SIZE_LIMITS, own), np.searchsorted(_SIZE_LIMITS, object_areas)

    @cached_property
    def _as_it_is(self) -> Numbers:
        return self._ap50(np.zeros_like(self.kind, bool), np.zeros_like(self.is_missed))

    def _ap50(self, fixed: Mask, forgiven: Mask) -> Numbers:
        matches = self.matches
        is_listed = fixed[self._detections] == self._is_spare
        listed_before, right = np.concatenate([[0], np.cumsum(is_listed)]), np.flatnonzero(is_listed & self._is_right)
        objects = matches.object_counts - np.bincount(
            matches.split.boxes["cls"][forgiven], minlength=matches.class_count
        )
        aps, bounds = np.full(matches.class_count, np.nan), np.searchsorted(right, self._starts)
        for cls in np.flatnonzero(matches.object_counts).tolist():
            own = right[bounds[cls] : bounds[cls + 1]]
            found = np.arange(1, len(own) + 1)
            precision = np.append(found / (listed_before[own + 1] - listed_before[self._starts[cls]]), 0)
            best_from_there = np.maximum.accumulate(precision[::-1])[::-1]
            aps[cls] = best_from_there[np.searchsorted(found / max(objects[cls], 1), _RECALLS)].mean()
        return aps
