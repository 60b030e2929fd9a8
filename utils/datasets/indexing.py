"""From labels as written to checked records: open each image's header, then put right or refuse each box."""

import json
import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from repyolo.utils.datasets.labels import COLUMNS, MAX_BOXES_PER_IMAGE, MAX_CLASSES, Labels
from repyolo.utils.datasets.records import BOX, Problem, Split, Texts
from repyolo.utils.images import BadImage, probe
from repyolo.utils.system.console import progress
from repyolo.utils.system.machine import core_count

IMAGE, LINE, CLS, KIND, AREA = range(5)
CORNER, EXTENT = slice(5, 7), slice(7, 9)
LARGEST_FRACTION = 2.0  # a box may overhang; beyond this the number is no fraction
IMAGES_WORTH_A_POOL = 20_000

Table = NDArray[np.float64]


@dataclass
class Part:
    """One source, checked. Classes are numbered as the source numbers them."""

    split: Split
    names: list[str] | None
    category_ids: list[int | str] | None
    problems: list[Problem]


def index(labels: Labels, class_count: int | None) -> Part:
    """`class_count` bounds the class ids of a format that has no names."""
    sizes = _image_sizes(labels)
    rows = np.frombuffer(labels.rows, np.float64).reshape(-1, len(COLUMNS))
    rows = rows[np.argsort(rows[:, IMAGE], kind="stable")]
    rows = _valid_numbers(rows[sizes[rows[:, IMAGE].astype(int), 0] > 0], labels, class_count)
    rows = _without_duplicates(_within_images(rows, sizes, labels), labels)

    counts = np.bincount(rows[:, IMAGE].astype(int), minlength=len(sizes))
    for image in np.flatnonzero(counts > MAX_BOXES_PER_IMAGE):
        labels.error(
            labels.images[image], f"{counts[image]:,} boxes are more than the limit of {MAX_BOXES_PER_IMAGE:,}"
        )
    boxes = np.empty(len(rows), BOX)
    boxes["xywh"], boxes["cls"], boxes["kind"] = rows[:, 5:], rows[:, CLS], rows[:, KIND]
    boxes["area"] = np.where(rows[:, AREA] > 0, rows[:, AREA], rows[:, EXTENT].prod(1))
    split = Split(Texts.of(labels.images), Texts.of(_image_ids(labels)), sizes, counts, boxes)
    readable = sizes[:, 0] > 0
    return Part(split if readable.all() else split.subset(readable), labels.names, labels.category_ids, labels.problems)


def _image_ids(labels: Labels) -> list[str]:
    """The format's own ids, or else file stems: as numbers where all are, as COCO's are."""
    if None not in labels.image_ids:
        return [json.dumps(image_id) for image_id in labels.image_ids]
    stems = [path.rpartition(os.sep)[2].rpartition(".")[0] for path in labels.images]
    numeric = all(stem.isascii() and stem.isdigit() for stem in stems)
    return [stem.lstrip("0") or "0" for stem in stems] if numeric else [json.dumps(stem) for stem in stems]


def _probe(path: str) -> tuple[int, int, bool] | str:
    try:
        return probe(path)
    except BadImage as error:
        return error.cause


def _image_sizes(labels: Labels) -> NDArray[np.int32]:
    """Zero for an image that cannot be read."""
    if len(labels.images) < IMAGES_WORTH_A_POOL:
        found = [_probe(path) for path in progress(labels.images, "Checking images")]
    else:
        with ProcessPoolExecutor(min(core_count(), 16)) as pool:
            results = pool.map(_probe, labels.images, chunksize=500)
            found = list(progress(results, "Checking images", total=len(labels.images)))

    for path, label_file, stated, result in zip(
        labels.images, labels.label_files, labels.stated_sizes, found, strict=True
    ):
        if isinstance(result, str):
            labels.warn(path, result, "image")
        elif all(stated) and stated != result[:2]:
            turned = result[2] and stated[::-1] == result[:2]
            hint = "Its EXIF tag turns it; if the labels ignore that, remove the tag" if turned else "Was it resized"
            size = f"{stated[0]:g} x {stated[1]:g}, but it is {result[0]} x {result[1]}"
            labels.error(label_file, f"says that {os.path.basename(path)} is {size}. {hint}{'.' if turned else '?'}")
    return np.array([(0, 0) if isinstance(result, str) else result[:2] for result in found], np.int32).reshape(-1, 2)


def _where(row: Any, labels: Labels) -> str:
    return f"{labels.label_files[int(row[IMAGE])]}{labels.line_prefix}{row[LINE]:.0f}"


def _refuse(rows: Table, wrong: Any, labels: Labels, message: str) -> Table:
    for row in rows[wrong].tolist():
        labels.error(_where(row, labels), message.format(cls=row[CLS]))
    return rows[~wrong] if wrong.any() else rows


def _valid_numbers(rows: Table, labels: Labels, class_count: int | None) -> Table:
    rows = _refuse(rows, ~np.isfinite(rows).all(1), labels, "a value is NaN or infinite")
    if labels.in_fractions:
        in_pixels = (np.abs(rows[:, 5:]) > LARGEST_FRACTION).any(1)
        rows = _refuse(rows, in_pixels, labels, "these look like pixels; divide them by the image's width and height")
    elif len(rows) and rows[:, 5:].max() <= 1 and rows[:, EXTENT].any():
        labels.error(_where(rows[0], labels), "every box is below a pixel; this format takes pixels, not fractions")
    if labels.names is not None or not len(rows):
        return rows
    classes, limit = rows[:, CLS], class_count or MAX_CLASSES
    from_one = classes.min() >= 1 and classes.max() == limit
    hint = ". The ids seem to start at 1; they must start at 0" if from_one else ""
    wrong = (classes < 0) | (classes >= limit) | (classes % 1 != 0)
    return _refuse(rows, wrong, labels, f"class {{cls:g}} is not a whole number from 0 to {limit - 1}{hint}")


def _within_images(rows: Table, sizes: NDArray[np.int32], labels: Labels) -> Table:
    limits = sizes[rows[:, IMAGE].astype(int)]
    corner, extent = rows[:, CORNER], rows[:, EXTENT]
    if labels.in_fractions:
        corner *= limits
        extent *= limits
    corner += np.minimum(extent, 0)  # a box that was dragged from its far corner
    np.abs(extent, out=extent)

    # Only boxes that overhang are recomputed: the others must keep their last digit, to score as COCO's own do.
    overhanging = np.flatnonzero(((corner < 0) | (corner + extent > limits + 1e-6)).any(1))
    near, far = (side[overhanging].clip(0, limits[overhanging]) for side in (corner, corner + extent))
    share_inside = ((far - near) / np.maximum(extent[overhanging], 1e-9)).prod(1)
    for row in rows[overhanging[(share_inside > 0) & (share_inside < 0.5)]]:
        labels.warn(_where(row, labels), "more than half of the box lies outside the image; clipped")
    corner[overhanging], extent[overhanging] = near, far - near

    sizeless = (extent <= 0).any(1)
    for row in rows[sizeless]:
        labels.warn(_where(row, labels), "the box has no size inside the image", "box")
    return rows[~sizeless]


def _without_duplicates(rows: Table, labels: Labels) -> Table:
    keys = np.ascontiguousarray(rows[:, [IMAGE, CLS, KIND, 5, 6, 7, 8]].round(6) + 0.0)
    _, firsts = np.unique(keys.view(f"V{keys.itemsize * keys.shape[1]}"), return_index=True)
    repeated = np.ones(len(rows), bool)
    repeated[firsts] = False
    for row in rows[repeated]:
        labels.warn(_where(row, labels), "repeats an earlier box", "box")
    return rows[~repeated]
