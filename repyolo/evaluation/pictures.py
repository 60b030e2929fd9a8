"""The charts and sample pictures of an assessment, for val.py and for the end of training."""

import os
from pathlib import Path

import numpy as np

from repyolo.evaluation.assessment import Assessment
from repyolo.utils import curves, plots
from repyolo.utils.datasets.image_store import ImageStore
from repyolo.utils.drawing import Painter, contact_sheet
from repyolo.utils.image_files import write_image
from repyolo.utils.images import Pixels, with_bands

SAMPLES = 12
CHARTS = ("precision_recall.png", "f1.png", "confusion_matrix.png")
FILES = (*CHARTS, "val_labels.jpg", "val_predictions.jpg")


def draw_assessment(assessment: Assessment, painter: Painter, size: int, folder: Path) -> None:
    precision_recall, f1, confusion, labels, predictions = (folder / name for name in FILES)
    plots.draw_precision_recall(assessment.scores.precision50, painter, precision_recall)
    plots.draw_f1(assessment.f1_curves, assessment.best_confidence, painter, f1)
    classes, confidence = curves.commonest_classes(assessment.matches), assessment.confidence
    plots.draw_confusion(
        curves.confusion(assessment.matches, classes, confidence), classes, painter, confidence, confusion
    )

    store = ImageStore(assessment.split, (size, size))
    samples = store.samples(SAMPLES)
    titles = [os.path.basename(store.split.files[index]) for index, _ in samples]
    write_image(labels, contact_sheet([painter.with_objects(x, store.objects(index)) for index, x in samples], titles))
    drawn = [with_detections(assessment, store, index, pixels, painter) for index, pixels in samples]
    write_image(predictions, contact_sheet(drawn, titles))


def with_detections(assessment: Assessment, store: ImageStore, index: int, pixels: Pixels, painter: Painter) -> Pixels:
    """A copy of the store's image."""
    rows, drawn = assessment.found[index], with_bands(pixels, 3).copy()
    rows = rows[rows[:, 4] >= assessment.confidence]
    rows[:, :4] *= np.tile(store.sizes[index] / store.split.sizes[index], 2)
    painter.draw(drawn, rows)
    return drawn
