"""From labels as written to checked records: open each image's header, then put right or refuse each box."""

import json
import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from repyolo.utils.datasets.labels import COLUMNS, MAX_BOXES_PER_IMAGE, MAX_CLASSES, REGION, Coding, Labels
from repyolo.utils.datasets.records import BOX, IGNORED_REGION, Problem, Split, Texts
from repyolo.utils.datasets.similarity import SIDE, Thumbnails, thumbnail
from repyolo.utils.image_files import BadImage, Header, probe
from repyolo.utils.system.console import progress
from repyolo.utils.system.machine import core_count
from repyolo.utils.system.threads import map_ahead

IMAGE, LINE, CLS, KIND, AREA = range(5)
CORNER, EXTENT = slice(5, 7), slice(7, 9)
LARGEST_FRACTION = 2.0  # a box may overhang; beyond this the number is no fraction
IMAGES_WORTH_A_POOL = 20_000

Table = NDArray[np.float64]


class Facts(msgspec.Struct):
    """What is known of a source beside its arrays. `Labels` explains the fields that it shares."""

    names: list[str]
    category_ids: list[int | str] | None
    class_lists: dict[str, list[str]]
    numbered: list[tuple[str, int]]  # the classes after `names`: each a class list, or none, and a number
    formats: list[str]
    label_folders: dict[str, list[str]]
    relocated: dict[str, str]
    links: dict[str, str]  # the real paths of the images that are symbolic links
    extra_bands: list[str]  # images with more than three bands that are not alpha
    unreadable: list[str]  # images that are left out, and their label files
    problems: list[Problem]


@dataclass(frozen=True)
class Part:
    """One source, checked. Each array has a row for each image, but `thumbnails` has no columns unless asked."""

    split: Split
    label_files: Texts
    checksums: NDArray[np.int64]
    thumbnails: Thumbnails
    facts: Facts

    def subset(self, keep: NDArray[np.bool_]) -> "Part":
        if keep.all():
            return self
        return replace(
            self,
            split=self.split.subset(keep),
            label_files=self.label_files.subset(keep),
            checksums=self.checksums[keep],
            thumbnails=self.thumbnails[keep],
        )


class _Seen(NamedTuple):
    header: Header = Header(0, 0, False, 0, 0)
    thumbnail: bytes = b""
    real_path: str = ""  # if it is a link
    fault: str = ""


def index(labels: Labels, class_count: int | None, decode: bool) -> Part:
    """`class_count` bounds numbered classes. With `decode`, each image is read whole, and gets a thumbnail."""
    seen = _look_at_images(labels, decode)
    headers = np.array([one.header for one in seen], np.int64).reshape(-1, len(Header._fields))
    sizes, readable = headers[:, :2].astype(np.int32), headers[:, 0] > 0
    position = {coding: place for place, coding in enumerate(dict.fromkeys(labels.codings))}
    codings = _Codings(list(position), np.array([position[coding] for coding in labels.codings], np.int64))

    rows = np.frombuffer(labels.rows, np.float64).reshape(-1, len(COLUMNS))
    rows = rows[np.argsort(rows[:, IMAGE], kind="stable")]
    rows = _valid_numbers(rows[readable[rows[:, IMAGE].astype(int)]], labels, codings)
    rows = _within_images(_valid_classes(rows, labels, codings, class_count), sizes, labels, codings)
    is_region = rows[:, KIND] == REGION
    regions = np.empty(int(is_region.sum()), IGNORED_REGION)
    regions["xywh"], regions["image"] = rows[is_region, 5:], rows[is_region, IMAGE]
    rows = _without_duplicates(rows[~is_region] if len(regions) else rows, labels)
    numbered = _number_classes(rows, len(labels.names), codings)

    counts = np.bincount(rows[:, IMAGE].astype(int), minlength=len(sizes))
    for image in np.flatnonzero(counts > MAX_BOXES_PER_IMAGE):
        message = f"{counts[image]:,} boxes are more than the limit of {MAX_BOXES_PER_IMAGE:,}"
        labels.error(labels.images[image], message)
    boxes = np.empty(len(rows), BOX)
    boxes["xywh"], boxes["cls"], boxes["kind"] = rows[:, 5:], rows[:, CLS], rows[:, KIND]
    boxes["area"] = np.where(rows[:, AREA] > 0, rows[:, AREA], rows[:, EXTENT].prod(1))
    split = Split(Texts.of(labels.images), Texts.of(_image_ids(labels)), sizes, counts, boxes, regions)

    width = SIDE * SIDE if decode else 0
    thumbnails = np.frombuffer(b"".join(one.thumbnail or bytes(width) for one in seen), np.uint8)
    facts = Facts(
        names=list(labels.names),
        category_ids=labels.category_ids,
        class_lists=labels.class_lists,
        numbered=numbered,
        formats=sorted(labels.formats),
        label_folders=labels.label_folders,
        relocated=labels.relocated,
        links={path: one.real_path for path, one in zip(labels.images, seen, strict=True) if one.real_path},
        extra_bands=[labels.images[image] for image in np.flatnonzero(headers[:, 3] > 3)],
        unreadable=[path for i in np.flatnonzero(~readable) for path in (labels.images[i], labels.label_files[i])],
        problems=labels.problems,
    )
    part = Part(split, Texts.of(labels.label_files), headers[:, 4], thumbnails.reshape(len(seen), width), facts)
    return part.subset(readable)


class _Codings(NamedTuple):
    distinct: list[Coding]
    of_image: NDArray[np.int64]

    def of_rows(self, rows: Table) -> NDArray[np.int64]:
        return np.asarray(self.of_image[rows[:, IMAGE].astype(int)])

    def in_fractions(self, rows: Table) -> NDArray[np.bool_]:
        return np.array([one.in_fractions for one in self.distinct], bool)[self.of_rows(rows)]

    def numbered(self, rows: Table) -> NDArray[np.bool_]:
        return np.array([one.numbered for one in self.distinct], bool)[self.of_rows(rows)]


def _image_ids(labels: Labels) -> list[str]:
    """The format's own ids, or else file stems: as numbers where all are, as COCO's are."""
    if None not in labels.image_ids:
        return [json.dumps(image_id) for image_id in labels.image_ids]
    stems = [path.rpartition(os.sep)[2].rpartition(".")[0] for path in labels.images]
    numeric = all(stem.isascii() and stem.isdigit() for stem in stems)
    return [stem.lstrip("0") or "0" for stem in stems] if numeric else [json.dumps(stem) for stem in stems]


def _look_at(path: str, decode: bool) -> _Seen:
    try:
        real_path = os.path.realpath(path) if os.path.islink(path) else ""
        return _Seen(probe(path), thumbnail(path) if decode else b"", real_path)
    except BadImage as error:
        return _Seen(fault=error.cause)


def _look_at_images(labels: Labels, decode: bool) -> list[_Seen]:
    look_at, count = partial(_look_at, decode=decode), len(labels.images)
    if count < IMAGES_WORTH_A_POOL:
        results = map_ahead(look_at, labels.images) if decode else map(look_at, labels.images)
        seen = list(progress(results, "Checking images", total=count))
    else:
        with ProcessPoolExecutor(min(core_count(), 16)) as pool:
            seen = list(progress(pool.map(look_at, labels.images, chunksize=500), "Checking images", total=count))

    for path, label_file, stated, one in zip(labels.images, labels.label_files, labels.stated_sizes, seen, strict=True):
        size = one.header[:2]
        if one.fault:
            labels.warn(path, one.fault, "image")
        elif all(stated) and stated != size:
            is_turned = one.header.swapped and stated[::-1] == size
            hint = (
                "Its EXIF tag turns it; if the labels ignore that, remove the tag." if is_turned else "Was it resized?"
            )
            sizes = f"{stated[0]:g} x {stated[1]:g}, but it is {size[0]} x {size[1]}"
            labels.error(label_file, f"says that {os.path.basename(path)} is {sizes}. {hint}")
    return seen


def _where(row: Any, labels: Labels) -> str:
    return f"{labels.label_files[int(row[IMAGE])]}{labels.line_prefix}{row[LINE]:.0f}"


def _refuse(rows: Table, wrong: Any, labels: Labels, message: str) -> Table:
    for row in rows[wrong].tolist():
        labels.error(_where(row, labels), message.format(cls=row[CLS]))
    return rows[~wrong] if wrong.any() else rows


def _valid_numbers(rows: Table, labels: Labels, codings: _Codings) -> Table:
    rows = _refuse(rows, ~np.isfinite(rows).all(1), labels, "a value is NaN or infinite")
    too_large = codings.numbered(rows) & (np.abs(rows[:, 5:]) > LARGEST_FRACTION).any(1)
    rows = _refuse(rows, too_large, labels, "these look like pixels; divide them by the image's width and height")
    in_pixels = rows[~codings.in_fractions(rows)]
    if len(in_pixels) and in_pixels[:, 5:].max() <= 1 and in_pixels[:, EXTENT].any():
        message = "every box is below a pixel; this format takes pixels, not fractions"
        labels.error(_where(in_pixels[0], labels), message)
    return rows


def _valid_classes(rows: Table, labels: Labels, codings: _Codings, class_count: int | None) -> Table:
    limits = [max(class_count or 0, len(labels.class_lists.get(one.class_list, ()))) for one in codings.distinct]
    for limit in set(limits):
        bounded = codings.numbered(rows) & (np.array(limits)[codings.of_rows(rows)] == limit)
        classes, limit = rows[:, CLS], min(limit or MAX_CLASSES, MAX_CLASSES)
        from_one = bounded.any() and classes[bounded].min() >= 1 and classes[bounded].max() == limit
        hint = ". The ids seem to start at 1; they must start at 0" if from_one else ""
        wrong = bounded & ((classes < 0) | (classes >= limit) | (classes % 1 != 0))
        rows = _refuse(rows, wrong, labels, f"class {{cls:g}} is not a whole number from 0 to {limit - 1}{hint}")
    return rows


def _number_classes(rows: Table, named_count: int, codings: _Codings) -> list[tuple[str, int]]:
    """Give each number of each class list a class of its own, after the named ones, in place."""
    numbered = codings.numbered(rows)
    keys = codings.of_rows(rows)[numbered] * MAX_CLASSES + rows[numbered, CLS].astype(np.int64)
    distinct, positions = np.unique(keys, return_inverse=True)
    rows[numbered, CLS] = named_count + positions
    return [(codings.distinct[key // MAX_CLASSES].class_list, key % MAX_CLASSES) for key in distinct.tolist()]


def _within_images(rows: Table, sizes: NDArray[np.int32], labels: Labels, codings: _Codings) -> Table:
    limits = sizes[rows[:, IMAGE].astype(int)]
    corner, extent = rows[:, CORNER], rows[:, EXTENT]
    scales = np.where(codings.in_fractions(rows)[:, None], limits, 1)
    corner *= scales
    extent *= scales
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
    for row in rows[sizeless & (rows[:, KIND] != REGION)]:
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
