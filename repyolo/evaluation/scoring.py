"""Running a model over a split, for val.py and for validation during training."""

from collections.abc import Sequence

import numpy as np

from repyolo.evaluation.assessment import Assessment
from repyolo.formats.runtimes.base import Runtime
from repyolo.utils.datasets import Split
from repyolo.utils.datasets.image_store import ImageStore
from repyolo.utils.images import Pixels, batches_by_canvas
from repyolo.utils.metrics import Caps, Scorer, Scores
from repyolo.utils.nms import Rows, Suppression
from repyolo.utils.system.console import progress
from repyolo.utils.system.errors import UserError
from repyolo.utils.system.threads import map_ahead


def for_scoring(caps: Caps) -> Suppression:
    return Suppression(conf_thres=0.001, iou_thres=0.65, max_det=caps.detections, multi_label=True)


def detect_split(
    runtime: Runtime,
    store: ImageStore,
    suppression: Suppression,
    batch_size: int | None = None,
    shard: tuple[int, int] = (0, 1),
) -> dict[int, Rows]:
    """Detections in each image's own pixels, by its position; none for an image that turns out to be corrupt.

    `shard` (rank, ranks) takes a share of whole batches.
    """
    letterboxes = [runtime.letterbox(store.split.size(index), store.limit) for index in range(len(store.split))]
    batches = batches_by_canvas(letterboxes, batch_size or runtime.batch_size(store.limit))[shard[0] :: shard[1]]

    def load(batch: Sequence[int]) -> dict[int, Pixels]:
        return {index: letterboxes[index].apply(pixels) for index in batch if (pixels := store[index]) is not None}

    found = {}
    for canvases in progress(map_ahead(load, batches), "Scoring", total=len(batches)):
        if canvases:
            for index, rows in zip(canvases, runtime.detect(np.stack([*canvases.values()]), suppression), strict=True):
                rows[:, :4] = letterboxes[index].to_source(rows[:, :4])
                found[index] = rows
    return found


def in_order(found: dict[int, Rows], split: Split) -> tuple[list[Rows], Split]:
    """With the split that they are of: the objects of an image that could not be read were not missed."""
    if not found:
        raise UserError(f"{split.files[0]}: neither this image nor any other of its split could be read.")
    return [found[index] for index in sorted(found)], split.subset(np.isin(np.arange(len(split)), list(found)))


class Judge:
    """Assesses one model after another on a split."""

    def __init__(self, store: ImageStore, names: list[str]) -> None:
        self.store, self.names, self.scorer = store, names, Scorer(store.split, len(names))

    def detect(
        self, runtime: Runtime, batch_size: int | None = None, shard: tuple[int, int] = (0, 1)
    ) -> dict[int, Rows]:
        return detect_split(runtime, self.store, for_scoring(self.scorer.caps), batch_size, shard)

    def assess(self, found: dict[int, Rows]) -> Assessment:
        rows, split = in_order(found, self.store.split)
        if len(split) != len(self.scorer.split):
            self.scorer = Scorer(split, len(self.names), caps=self.scorer.caps)
        return Assessment(rows, self.scorer, self.names, iou_thresholds=1)

    def __call__(self, runtime: Runtime) -> Scores:
        return self.assess(self.detect(runtime)).scores
