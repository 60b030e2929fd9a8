"""YOLO text: a file per image, a row per object, `class x y width height` or a polygon, in fractions of the image."""

import os
import re
from pathlib import Path

from repyolo.utils.datasets.labels import MAX_BOXES_PER_IMAGE, MAX_LABEL_BYTES, Labels, Source
from repyolo.utils.datasets.paths import ImageFinder, listing, not_found, read_lines, stem_key, walk_images
from repyolo.utils.images import is_image_name
from repyolo.utils.system.errors import UserError, first_few
from repyolo.utils.system.files import read_text

_IMAGE_FOLDERS = ("images", "jpegimages")


def claim(path: Path, root: Path) -> Source | None:
    return Source(read, path, root) if path.is_dir() or path.suffix.lower() in (".txt", ".list") else None


def read(source: Source) -> Labels:
    labels = Labels(in_fractions=True)
    if source.path.is_dir():
        images, labels.watched = walk_images(source.path)
    else:
        images = listed_images(source.path, source.root, labels)

    by_folder: dict[str, dict[str, str]] = {}
    for image in images:
        folder, _, name = image.rpartition(os.sep)
        if folder not in by_folder:
            by_folder[folder] = _label_files(folder, labels)
        label_file = by_folder[folder].get(stem_key(name), "")
        index = labels.add_image(image, label_file)
        if label_file:
            _read_label_file(label_file, index, labels)

    if source.path.is_dir():
        orphans = {file for files in by_folder.values() for file in files.values()} - set(labels.label_files)
        if orphans := {file for file in orphans if not re.search(r"classes|readme|labels", Path(file).name.lower())}:
            labels.warn(source.path, f"label files with no image: {first_few(sorted(Path(f).name for f in orphans))}")
    return labels


def listed_images(path: Path, root: Path, labels: Labels) -> list[str]:
    finder, images = ImageFinder([path.parent, root]), dict[str, None]()
    lines = [(number, line.strip('"')) for number, line in read_lines(path) if not line.startswith("#")]
    for number, line in lines:
        if not is_image_name(os.path.basename(line)):
            labels.warn(f"{path}:{number}", f"'{line[:80]}' is not the name of an image", "image")
        elif found := finder(line):
            images[found] = None
        else:
            labels.warn(f"{path}:{number}", f"'{line}' was not found", "image")
    if lines and not images:
        raise UserError(f"{path}: none of the images that it lists were found. {not_found(lines[0][1], finder.bases)}")
    labels.watched += [str(path), *finder.folders]
    return list(images)


def label_folder(image_folder: str) -> str | None:
    """The path with its last `images` replaced by `labels`."""
    parts = image_folder.split(os.sep)
    for position in reversed(range(len(parts))):
        if parts[position].lower() in _IMAGE_FOLDERS:
            siblings = sorted(listing(os.sep.join(parts[:position]) or os.sep))
            parts[position] = next((name for name in siblings if name.lower() == "labels"), "labels")
            return os.sep.join(parts)
    return None


def _label_files(image_folder: str, labels: Labels) -> dict[str, str]:
    """By image stem: the files beside the images and, in preference, those under `labels`."""
    folders = list(filter(None, [image_folder, label_folder(image_folder)]))
    labels.watched += folders
    return {
        stem_key(name): folder + os.sep + name
        for folder in folders
        for name in listing(folder)
        if name[-4:].lower() == ".txt" and not name.startswith("._")
    }


def _read_label_file(path: str, image: int, labels: Labels) -> None:
    try:
        text = read_text(path, MAX_LABEL_BYTES)
    except UserError as error:
        labels.error(path, str(error).removeprefix(f"{path}: "))
        return
    if max(text.count("\n"), text.count("\r")) > 2 * MAX_BOXES_PER_IMAGE:  # room for a blank line after each
        labels.error(path, f"far more rows than the limit of {MAX_BOXES_PER_IMAGE:,} boxes in an image")
        return
    for number, line in enumerate(text.splitlines(), 1):
        try:
            cls, x, y, width, height = map(float, line.split())
            labels.add_box(image, number, cls, (x - width / 2, y - height / 2, width, height))
        except ValueError:
            try:
                if row := parse_row(line):
                    labels.add_box(image, number, *row)
            except ValueError as error:
                labels.error(f"{path}:{number}", str(error))


def parse_row(line: str) -> tuple[float, tuple[float, ...]] | None:
    """The class and the corner box of a row in any spelling; None for a blank line or a comment."""
    line = line.partition("#")[0].replace(";", " ").strip(" \t\0\x1a\ufeff")
    fields = line.split()
    if "." not in line and len(fields) >= 5 and not any(field.endswith(",") for field in fields):
        fields = [field.replace(",", ".") for field in fields]  # spaces part the fields, so commas are decimal
    else:
        fields = line.replace(",", " ").split()
        if "," in line and "." not in line and len(fields) > 5:
            raise ValueError("commas may part fields or mark decimals here. Write decimals with a point, as in 0.5")
    if not fields:
        return None
    try:
        cls, *values = map(float, fields)
    except ValueError:
        raise ValueError(f"expected a class number and coordinates, got '{line[:60]}'") from None
    if len(values) == 4:
        x, y, width, height = values
        return cls, (x - width / 2, y - height / 2, width, height)
    if len(values) < 6 or len(values) % 2:
        hint = " Remove the confidence or track column." if len(values) == 5 else ""
        raise ValueError(f"{len(fields)} fields; a box has 5, and a polygon a class and 3 or more x y pairs.{hint}")
    xs, ys = values[::2], values[1::2]
    not_finite = 0 * sum(values)  # `min` and `max` would pass over a NaN
    return cls, (min(xs) + not_finite, min(ys), max(xs) - min(xs), max(ys) - min(ys))
