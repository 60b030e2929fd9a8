"""The pictures of a run."""

import os
from pathlib import Path

from repyolo.evaluation.pictures import SAMPLES, draw_assessment
from repyolo.training.trainer import Trainer
from repyolo.utils import plots
from repyolo.utils.datasets.batches import Plan, Renderer
from repyolo.utils.drawing import Painter, contact_sheet
from repyolo.utils.image_files import write_image
from repyolo.utils.system.console import log
from repyolo.weights import load_model


def draw_batch(renderer: Renderer, plan: Plan, painter: Painter, path: Path) -> None:
    plan = plan._replace(images=plan.images[:SAMPLES], seeds=plan.seeds[:SAMPLES])
    images, targets = (tensor.numpy() for tensor in renderer[plan])
    drawn = [painter.with_objects(pixels, targets[targets[:, 0] == place, 1:]) for place, pixels in enumerate(images)]
    more = " and others" if plan.mosaic and renderer.augmentation.mosaic else ""
    write_image(
        path, contact_sheet(drawn, [os.path.basename(renderer.store.split.files[i]) + more for i in plan.images])
    )


def draw_results(trainer: Trainer, painter: Painter) -> None:
    """The curves of the whole run, and what its best epoch found."""
    folder, best = trainer.folder, trainer.best_result
    plots.draw_history(trainer.done.history, folder.path / "results.png")
    if best is None and folder.best.exists():  # the best epoch was before --resume
        best = trainer.judge.assess(trainer.detect(load_model(folder.best)))
    if best is None or best.scores.figures["ap"] is None:
        return
    draw_assessment(best, painter, min(max(trainer.judge.store.limit[0], 320), 640), folder.path)
    advised = best.best_confidence
    log.info(f"F1 is best at --conf-thres {advised:.3g}" if advised else "No object was found, at any threshold.")
