"""The pictures of a run."""

from pathlib import Path

import numpy as np

from repyolo.evaluation.scoring import in_order
from repyolo.training.trainer import Trainer
from repyolo.utils import curves, plots
from repyolo.utils.datasets.batches import Batch
from repyolo.utils.datasets.image_store import ImageStore
from repyolo.utils.drawing import Painter, contact_sheet
from repyolo.utils.image_files import write_image
from repyolo.utils.images import with_bands
from repyolo.utils.nms import Rows, Suppression
from repyolo.utils.system.console import log
from repyolo.weights import load_model

SAMPLES = 12


def draw_batch(batch: Batch, painter: Painter, path: Path) -> None:
    targets = batch.targets.numpy()
    images = batch.pixels.numpy()[:SAMPLES]
    write_image(
        path, contact_sheet([painter.with_objects(x, targets[targets[:, 0] == i, 1:]) for i, x in enumerate(images)])
    )


def draw_results(trainer: Trainer, painter: Painter) -> None:
    """The curves of the whole run, and what its best epoch found."""
    folder, store, class_count = trainer.folder.path, trainer.judge.store, len(painter.labels)
    plots.draw_history(trainer.done.history, folder / "results.png")
    if trainer.best_result is None and trainer.folder.best.exists():  # the best epoch was before --resume
        found = trainer.detect(load_model(trainer.folder.best))
        trainer.best_result = trainer.judge.score(found), found
    if trainer.best_result is None or trainer.best_result[0].figures["ap"] is None:
        return
    scores, found = trainer.best_result
    rows, split = in_order(found, store.split)
    plots.draw_precision_recall(scores.precision50, painter, folder / "precision_recall.png")
    advised = plots.draw_f1(curves.f1_curves(rows, split, class_count), painter, folder / "f1.png")
    threshold = advised or Suppression.conf_thres
    classes = curves.commonest_classes(split, class_count)
    plots.draw_confusion(
        curves.confusion(rows, split, classes, threshold), classes, painter, threshold, folder / "confusion_matrix.png"
    )
    _draw_samples(store, found, threshold, painter, folder)
    log.info(f"F1 is best at --conf-thres {advised:.3g}" if advised else "No object was found, at any threshold.")


def _draw_samples(store: ImageStore, found: dict[int, Rows], threshold: float, painter: Painter, folder: Path) -> None:
    labelled, predicted = [], []
    for index, pixels in store.samples(SAMPLES):
        labelled.append(painter.with_objects(pixels, store.objects(index)))
        rows = found[index][found[index][:, 4] >= threshold]
        rows[:, :4] *= np.tile(store.sizes[index] / store.split.sizes[index], 2)
        predicted.append(with_bands(pixels, 3).copy())
        painter.draw(predicted[-1], rows)
    write_image(folder / "val_labels.jpg", contact_sheet(labelled))
    write_image(folder / "val_predictions.jpg", contact_sheet(predicted))
