"""From a network's rows to detections: thresholds and non-maximum suppression. It needs no torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

Rows = NDArray[np.float32]  # K x 6: corners, confidence, class
Decoded = NDArray[np.float32]  # ... x (5 + classes): centre box, objectness, class scores
Floats = NDArray[np.floating[Any]]

MAX_CANDIDATES = 30_000
SCORES_AT_ONCE = 2**23


@dataclass(frozen=True)
class Suppression:
    """Which of a network's boxes become detections."""

    conf_thres: float = 0.25
    iou_thres: float = 0.45
    max_det: int = 300
    classes: Sequence[int] | None = None
    agnostic: bool = False  # boxes of different classes suppress each other
    multi_label: bool = False  # a box may be reported once for each class

    @property
    def most_candidates(self) -> int:
        return max(MAX_CANDIDATES, 20 * self.max_det)

    def __call__(self, decoded: Decoded) -> Rows:
        """One image's rows in; its detections out, most confident first."""
        return self.suppress(self.candidates(decoded))

    def candidates(self, decoded: Decoded) -> Rows:
        likely = np.flatnonzero(decoded[:, 4] > self.conf_thres)
        step = max(SCORES_AT_ONCE // decoded.shape[1], 1)  # with thousands of classes, not all at once
        parts = [self._candidates(decoded[likely[start : start + step]]) for start in range(0, len(likely), step)]
        return self.likeliest(parts)

    def likeliest(self, parts: list[Rows]) -> Rows:
        rows = np.concatenate([np.empty((0, 6), np.float32), *parts])
        return rows if len(rows) <= self.most_candidates else rows[self._best(rows[:, 4])]

    def _best(self, confidences: NDArray[np.float32]) -> NDArray[np.int64]:
        return confidences.argpartition(-self.most_candidates)[-self.most_candidates :]

    def _candidates(self, decoded: Decoded) -> Rows:
        scores = decoded[:, 5:] * decoded[:, 4:5]
        if self.multi_label:
            boxes, classes = np.divmod(np.flatnonzero(scores > self.conf_thres), scores.shape[1])
        else:
            boxes = np.flatnonzero(scores.max(1) > self.conf_thres)
            classes = scores[boxes].argmax(1)
        if self.classes is not None:
            wanted = np.isin(classes, self.classes)
            boxes, classes = boxes[wanted], classes[wanted]
        if len(boxes) > self.most_candidates:
            best = self._best(scores[boxes, classes])
            boxes, classes = boxes[best], classes[best]
        centres, halves = decoded[boxes, :2], decoded[boxes, 2:4] / 2
        return np.column_stack([centres - halves, centres + halves, scores[boxes, classes], classes]).astype(np.float32)

    def suppress(self, rows: Rows) -> Rows:
        """Greedy NMS. A box's fate depends only on better ones, so it stops once `max_det` have survived."""
        rows = rows[np.argsort(-rows[:, 4], kind="stable")]
        kept, start, step = rows[:0], 0, 2 * self.max_det
        while start < len(rows) and len(kept) < self.max_det:
            kept = self._greedy(np.concatenate([kept, rows[start : start + step]]))
            start += step
        return kept[: self.max_det]

    def _greedy(self, rows: Rows) -> Rows:
        # OpenCV's compares a box only with those kept, and does not take seconds to import as torchvision does.
        boxes = np.column_stack([rows[:, :2], rows[:, 2:4] - rows[:, :2]]).astype(np.float64)
        if not self.agnostic:
            boxes[:, 0] += rows[:, 5] * np.float64(rows[:, 2].max() - rows[:, 0].min() + 1)
        order = np.arange(len(rows), 0, -1, dtype=np.float32)
        return rows[np.asarray(cv2.dnn.NMSBoxes(boxes, order, 0, self.iou_thres), np.int64)]  # type: ignore[arg-type]


def overlaps(first: Floats, second: Floats) -> Floats:
    """The area that each corner box of `first` shares with each of `second`."""
    across = np.minimum(first[:, 2:3], second[:, 2]) - np.maximum(first[:, 0:1], second[:, 0])
    down = np.minimum(first[:, 3:4], second[:, 3]) - np.maximum(first[:, 1:2], second[:, 1])
    return np.asarray(across.clip(0) * down.clip(0))


def areas(boxes: Floats) -> Floats:
    return (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])


def all_ious(first: Floats, second: Floats) -> Floats:
    shared = overlaps(first, second)
    return np.asarray(shared / (areas(first)[:, None] + areas(second) - shared + 1e-9))
