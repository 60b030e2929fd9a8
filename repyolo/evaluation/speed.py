"""Timing the models, in turns and on the same images."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from repyolo.evaluation.candidates import Candidate
from repyolo.formats.agreement import probe_images
from repyolo.utils.datasets.image_store import ImageStore
from repyolo.utils.image_files import read_image
from repyolo.utils.images import Letterbox, Pixels
from repyolo.utils.intervals import speed_interval
from repyolo.utils.nms import Suppression
from repyolo.utils.system.timing import Job, time_in_turns

TIMED_IMAGES = 8
SECONDS_TO_COMPARE, SECONDS_ALONE = 2.0, 0.5  # of timing, for each model and batch size


def sample_images(candidate: Candidate, store: ImageStore | None) -> list[Pixels]:
    """As files are decoded. Without a dataset, generated ones."""
    bands, limit = candidate.runtime.metadata.bands, candidate.limit
    if store is None:
        return list(probe_images(*limit, 1, bands))
    return [read_image(store.split.files[index], 2 * max(limit), bands) for index, _ in store.samples(TIMED_IMAGES)]


def measure(candidates: list[Candidate], images: list[list[Pixels]], batch_sizes: list[int]) -> list[dict[str, Any]]:
    """Each model's part of results.json. Every speed is in images a second, and every interval is against the first."""
    seconds = SECONDS_TO_COMPARE if len(candidates) > 1 else SECONDS_ALONE
    rows: list[dict[str, Any]] = [{"intervals": {}} for _ in candidates]
    for batch in dict.fromkeys([1, *batch_sizes]):
        for candidate in candidates:
            candidate.runtime.forget_shapes()
        timings = time_in_turns([_job(*one, batch) for one in zip(candidates, images, strict=True)], seconds)
        figures = {"fps": "network", "image_to_boxes_fps": "total"} if batch == 1 else {f"fps_batch_{batch}": "network"}
        for row, own, candidate in zip(rows, timings, candidates, strict=True):
            for key, phase in figures.items():
                row[key] = 1000 * batch / own[phase].median_ms
                if own is not timings[0]:
                    row["intervals"][key] = list(speed_interval(timings[0][phase].times_ms, own[phase].times_ms))
            if batch == 1:
                row["timings"] = {phase: timing.summary() for phase, timing in own.items()}
                row["runs_as"] = candidate.runtime.describe()
    return rows


def _job(candidate: Candidate, images: list[Pixels], batch: int) -> Job:
    """Every model gets the whole of its size, as a fixed-size export must, so that all do the same work."""
    runtime = candidate.runtime

    def job(round_number: int) -> Iterator[str]:
        chosen = [images[(round_number + offset) % len(images)] for offset in range(batch)]
        letterboxes = [Letterbox.plan((image.shape[1], image.shape[0]), candidate.limit, None) for image in chosen]
        prepared = runtime.prepare(np.stack([one.apply(image) for one, image in zip(letterboxes, chosen, strict=True)]))
        runtime.synchronize()
        yield "preprocess"
        output = runtime.forward(prepared)
        runtime.synchronize()
        yield "network"
        for letterbox, rows in zip(letterboxes, runtime.suppress(output, Suppression()), strict=True):
            letterbox.to_source(rows[:, :4])
        yield "nms"

    return job
