"""COCO's metric, for every dataset."""

import importlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from repyolo.utils.datasets.records import CROWD, DIFFICULT, Split
from repyolo.utils.nms import Rows, Suppression
from repyolo.utils.system.console import quietly

FIGURES = {
    "ap": "AP",
    "ap50": "AP50",
    "ap75": "AP75",
    "ap_small": "AP small",
    "ap_medium": "AP medium",
    "ap_large": "AP large",
    "ar1": "AR@1",
    "ar10": "AR@10",
    "ar100": "AR@100",
    "ar_small": "AR small",
    "ar_medium": "AR medium",
    "ar_large": "AR large",
}
# COCO neither demands nor penalises a box whose area is outside every range, which is what VOC's `difficult` asks.
IGNORED_AREA = 1e11
COCO_CAP = 100  # detections of one class in one image that count
MOST_PAIRS = 2 * 10**8  # of a detection and an object, in one image
CLASSES_AT_ONCE = 500  # the evaluators' tables take 100 kB for each


@dataclass(frozen=True)
class Scores:
    """From 0 to 1. None or NaN where the split has no such objects."""

    figures: dict[str, float | None]
    class_ap: NDArray[np.float64]
    precision50: NDArray[np.float64]  # 101 recalls x classes, at IoU 0.5

    @property
    def ap(self) -> float:
        return self.figures["ap"] or 0.0

    @property
    def class_ap50(self) -> NDArray[np.float64]:
        return np.asarray(self.precision50.mean(0))


@dataclass(frozen=True)
class Caps:
    """COCO's own, unless the data is too crowded for them: 200 perfect detections in an image would score 0.5."""

    detections: int = Suppression.max_det  # in an image
    scored: int = COCO_CAP  # of one class in an image

    @staticmethod
    def of(split: Split, detections: int | None = None) -> "Caps":
        counted = split.boxes["kind"] != CROWD
        images, classes = split.image_of_box[counted], split.boxes["cls"][counted]
        in_image = int(np.bincount(images).max(initial=1))
        of_class = int(np.unique(images * (1 + classes.max(initial=0)) + classes, return_counts=True)[1].max(initial=1))
        needed = max(min(3 * in_image, MOST_PAIRS // of_class), Suppression.max_det) if in_image > COCO_CAP else 0
        detections = detections or needed or Suppression.max_det
        return Caps(detections, max(detections, COCO_CAP) if of_class > COCO_CAP else COCO_CAP)

    def __str__(self) -> str:
        return f"up to {self.detections:,} detections in an image, of which {self.scored:,} of each class are scored"


def _coco_columns(found: Sequence[Rows]) -> NDArray[np.float64]:
    """Image, x, y, width, height, score, class. Scoring and the saved JSON both get these rounded numbers."""
    rows = np.concatenate(found).astype(np.float64)
    boxes = np.column_stack([rows[:, :2], rows[:, 2:4] - rows[:, :2]]).round(3)
    images = np.repeat(np.arange(len(found)), [len(one) for one in found])
    return np.column_stack([images, boxes, rows[:, 4].round(6), rows[:, 5]])


def coco_results(found: Sequence[Rows], split: Split, category_ids: Sequence[int | str]) -> list[dict[str, Any]]:
    """What COCO's tools and its evaluation server take, in the dataset's own ids."""
    image_ids = [json.loads(text) for text in split.image_ids]
    return [
        {"image_id": image_ids[int(image)], "category_id": category_ids[int(cls)], "bbox": box, "score": score}
        for image, *box, score, cls in _coco_columns(found).tolist()
    ]


class Scorer:
    def __init__(self, split: Split, class_count: int, evaluator: str = "hotcoco", caps: Caps | None = None) -> None:
        self.split, self.class_count, self.caps = split, class_count, caps or Caps.of(split)
        is_reference = evaluator == "pycocotools"
        self._coco = importlib.import_module("pycocotools.coco" if is_reference else "hotcoco").COCO
        self._evaluation = importlib.import_module("pycocotools.cocoeval" if is_reference else "hotcoco").COCOeval

        # Equal scores are ranked by image id, so ours must sort as the dataset's own do.
        own_ids = [json.loads(text) for text in split.image_ids]
        self._image_ids = 1 + np.argsort(
            sorted(range(len(split)), key=lambda i: (isinstance(own_ids[i], str), own_ids[i]))
        )
        present = np.unique(split.boxes["cls"])  # a class without objects has no AP
        groups = [present[start : start + CLASSES_AT_ONCE] for start in range(0, len(present), CLASSES_AT_ONCE)]
        self._truths = [(classes, self._ground_truth(classes)) for classes in groups]

    def _ground_truth(self, classes: NDArray[np.int32]) -> Any:
        split = self.split
        chosen = np.isin(split.boxes["cls"], classes)
        boxes, images = split.boxes[chosen], split.image_of_box[chosen]
        # An ignored region is a crowd of every class.
        regions = np.zeros(len(split.regions) * len(classes), boxes.dtype)
        regions["xywh"], regions["kind"] = split.regions["xywh"].repeat(len(classes), 0), CROWD
        regions["cls"] = np.tile(classes, len(split.regions))
        boxes = np.concatenate([boxes, regions])
        images = np.concatenate([images, split.regions["image"].repeat(len(classes))])
        columns = {
            "id": 1 + np.arange(len(boxes)),  # pycocotools takes an id of 0 to mean "no match"
            "image_id": self._image_ids[images],
            "category_id": boxes["cls"],
            "bbox": boxes["xywh"],
            "area": np.where(boxes["kind"] == DIFFICULT, IGNORED_AREA, boxes["area"]),
            "iscrowd": (boxes["kind"] == CROWD).astype(int),
        }
        rows = zip(*(column.tolist() for column in columns.values()), strict=True)
        sizes = zip(self._image_ids.tolist(), split.sizes.tolist(), strict=True)
        truth = self._coco()
        truth.dataset = {
            "info": {},
            "images": [{"id": image_id, "width": width, "height": height} for image_id, (width, height) in sizes],
            "categories": [{"id": index, "name": str(index)} for index in classes.tolist()],
            "annotations": [dict(zip(columns, row, strict=True)) for row in rows],
        }
        with quietly():
            truth.createIndex()
        return truth

    def __call__(self, found: Sequence[Rows]) -> Scores:
        """`found` has each image's detections, in its own pixels."""
        columns = _coco_columns(found)
        columns[:, 0] = self._image_ids[columns[:, 0].astype(int)]
        by_class = np.full((len(FIGURES), self.class_count), np.nan)
        precision50 = np.full((101, self.class_count), np.nan)
        for classes, truth in self._truths:
            precision, recall = self._tables(truth, columns[np.isin(columns[:, 6], classes)], int(classes[0]))
            ap, ar = precision[..., -1].mean(1), recall.mean(0)  # by IoU, class and size; by class, size and cap
            by_class[:, classes] = [
                ap[..., 0].mean(0),
                *ap[[0, 5], :, 0],
                *ap[..., 1:].mean(0).T,
                *ar[:, 0].T,
                *ar[:, 1:, -1].T,
            ]
            precision50[:, classes] = precision[0, :, :, 0, -1]
        known = [row[~np.isnan(row)] for row in by_class]
        figures = {key: float(row.mean()) if len(row) else None for key, row in zip(FIGURES, known, strict=True)}
        return Scores(figures, by_class[0], precision50)

    def _tables(self, truth: Any, columns: NDArray[np.float64], any_class: int) -> list[NDArray[np.float64]]:
        """COCO's precision and recall, with NaN where there are no objects."""
        if not len(columns):  # the evaluators need one; it matches nothing, so AP is 0
            columns = np.array([[1, -9, -9, 1, 1, 0, any_class]], np.float64)
        with quietly():
            evaluation = self._evaluation(truth, truth.loadRes(columns), "bbox")
            evaluation.params.maxDets = [1, 10, self.caps.scored]
            evaluation.evaluate()
            evaluation.accumulate()
        result = evaluation.eval
        return [np.where(np.asarray(result[key]) < 0, np.nan, result[key]) for key in ("precision", "recall")]
