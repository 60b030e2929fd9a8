"""`train.py --check-data`: what a dataset holds, and all that is wrong with it."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from repyolo.options import TrainOptions
from repyolo.utils.datasets import Dataset, Split, read_dataset
from repyolo.utils.datasets.image_store import ImageStore
from repyolo.utils.datasets.loading import count_left_out, report
from repyolo.utils.datasets.records import CROWD, DIFFICULT
from repyolo.utils.datasets.splitting import NEAR_DUPLICATE
from repyolo.utils.drawing import Painter, contact_sheet
from repyolo.utils.image_files import write_image
from repyolo.utils.plots import draw_box_sizes
from repyolo.utils.system.console import log, table
from repyolo.utils.system.files import write_json
from repyolo.utils.system.runs import make_run_folder

SAMPLES, SAMPLE_SIZE = 16, 480


def check_data(options: TrainOptions) -> Path:
    dataset = read_dataset(options.data)
    dataset = dataset.as_one_class() if options.single_cls else dataset
    folder = make_run_folder(options.project, options.name, options.exist_ok)
    splits = {name: _counts(split, dataset.names) for name, split in dataset.splits.items()}
    left_out = count_left_out(dataset.problems)
    twins = [[*one.files, one.where] for one in dataset.problems if NEAR_DUPLICATE in one.message]
    train, val = (set(dataset.splits[name].files) for name in ("train", "val"))
    summary = {
        "names": dataset.names,
        "splits": {name: counts | {"origin": dataset.origins[name]} for name, counts in splits.items()},
        "left_out": {"images": left_out["image"], "boxes": left_out["box"]},
        "in_train_and_val": [pair for pair in twins if pair[0] in train and pair[1] in val],
        "problems": [problem._asdict() for problem in dataset.problems],
        "not_used": [{"reason": note.message, "files": note.files} for note in dataset.notes],
    }
    write_json(folder / "dataset.json", summary)
    _draw(dataset, folder)
    log.info(f"{_table(splits, dataset.names)}\n\nProblems: {len(dataset.problems):,}. The report is in {folder}")
    report(dataset, limit=None)
    return folder


def _counts(split: Split, names: list[str]) -> dict[str, Any]:
    classes = split.boxes["cls"]
    boxes = np.bincount(classes, minlength=len(names))
    images = np.bincount(np.unique(split.image_of_box * len(names) + classes) % len(names), minlength=len(names))
    return {
        "images": len(split),
        "boxes": len(split.boxes),
        "background_images": int((split.counts == 0).sum()),
        "crowd_boxes": int((split.boxes["kind"] == CROWD).sum()),
        "difficult_boxes": int((split.boxes["kind"] == DIFFICULT).sum()),
        "ignored_regions": len(split.regions),
        "classes": [{"name": name, "images": int(images[i]), "boxes": int(boxes[i])} for i, name in enumerate(names)],
    }


def _table(splits: dict[str, dict[str, Any]], names: list[str]) -> str:
    def line(title: str, entries: list[dict[str, Any]]) -> list[str]:
        return [title, *(f"{entry[key]:,}" for entry in entries for key in ("images", "boxes"))]

    heading = ["class", *(f"{split} {key}" for split in splits for key in ("images", "boxes"))]
    classes = [line(name, [split["classes"][index] for split in splits.values()]) for index, name in enumerate(names)]
    background = line("(background)", [{"images": split["background_images"], "boxes": 0} for split in splits.values()])
    return table([heading, line("(all)", list(splits.values())), *classes, background])


def _draw(dataset: Dataset, folder: Path) -> None:
    split, painter = dataset.splits["train"], Painter(dataset.names)
    if not len(split.boxes):
        return
    store = ImageStore(split, (SAMPLE_SIZE, SAMPLE_SIZE))
    if samples := store.samples(SAMPLES):
        drawn = [painter.with_objects(pixels, store.objects(index)) for index, pixels in samples]
        write_image(
            folder / "samples.jpg", contact_sheet(drawn, [os.path.basename(split.files[i]) for i, _ in samples])
        )
    fractions = split.boxes["xywh"][:, 2:] / split.sizes.max(1)[split.image_of_box, None]
    counts = np.bincount(split.boxes["cls"], minlength=len(dataset.names)).astype(float)
    draw_box_sizes(fractions, counts, painter, folder / "box_sizes.png")
