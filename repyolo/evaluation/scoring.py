"""Running a model over a split, for val.py and for validation during training."""

from collections.abc import Sequence

import numpy as np

from repyolo.formats.runtimes.base import Runtime
from repyolo.utils.boxes import Rows, Suppression
from repyolo.utils.datasets.image_store import ImageStore
from repyolo.utils.images import PADDING_GREY, Canvases, batches_by_canvas
from repyolo.utils.system.console import progress
from repyolo.utils.system.threads import map_ahead

FOR_SCORING = Suppression(conf_thres=0.001, iou_thres=0.65, multi_label=True)


def detect_split(
    runtime: Runtime,
    store: ImageStore,
    suppression: Suppression = FOR_SCORING,
    batch_size: int | None = None,
    shard: tuple[int, int] = (0, 1),
) -> dict[int, Rows]:
    """Detections in each image's own pixels, by its position. `shard` (rank, ranks) takes a share of whole batches."""
    letterboxes = [runtime.letterbox(store.split.size(index), store.limit) for index in range(len(store.split))]
    batches = batches_by_canvas(letterboxes, batch_size or runtime.batch_size(store.limit))[shard[0] :: shard[1]]

    def load(batch: Sequence[int]) -> Canvases:
        blank = np.full((1, 1, 3), PADDING_GREY, np.uint8)
        return np.stack([letterboxes[i].apply(blank if (pixels := store[i]) is None else pixels) for i in batch])

    found = {}
    for batch, canvases in zip(progress(batches, "Scoring"), map_ahead(load, batches), strict=True):
        for index, rows in zip(batch, runtime.detect(canvases, suppression), strict=True):
            rows[:, :4] = letterboxes[index].to_source(rows[:, :4])
            found[index] = rows
    return found


def in_order(found: dict[int, Rows]) -> list[Rows]:
    return [found[index] for index in range(len(found))]
