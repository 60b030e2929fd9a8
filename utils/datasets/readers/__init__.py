"""One module for each label format, and the choice between them."""

import os
import re
from collections import Counter
from pathlib import Path

from repyolo.utils.datasets.labels import Source
from repyolo.utils.datasets.paths import IMAGE_FOLDERS, child, listing, split_named_by
from repyolo.utils.datasets.readers import coco, cvat, label_studio, per_image
from repyolo.utils.system.errors import UserError

# Formats with one file for many images. Each has `recognises` and `read`. Those with a file each are in per_image.py.
ANNOTATION_FORMATS = (coco, cvat, label_studio)
MOST_ANNOTATION_FILES = 100  # more files than this of one kind, in one folder, are one for each image


def _annotation_source(path: Path, root: Path) -> Source | None:
    with path.open("rb") as file:
        start = file.read(2**20).lstrip(b"\xef\xbb\xbf \t\r\n")
    readers = (kind.read for kind in ANNOTATION_FORMATS if kind.recognises(path.name.lower(), start))
    return next((Source(read, path, root) for read in readers), None)


def annotation_sources(folder: Path, root: Path) -> list[Source]:
    """The files in a folder that each label many images."""
    names = sorted(name for name in listing(folder) if name.lower().endswith((".json", ".xml")) and name[0] != ".")
    counts = Counter(os.path.splitext(name)[1].lower() for name in names)
    paths = [
        folder / name
        for name in names
        if counts[os.path.splitext(name)[1].lower()] <= MOST_ANNOTATION_FILES
        or re.match(r"_?annotations|instances", name.lower())
    ]
    return [source for path in paths if path.is_file() and (source := _annotation_source(path, root))]


def source_at(path: Path, root: Path) -> Source:
    """A folder, a list of images, or an annotation file."""
    if path.is_dir():
        inside = annotation_sources(path, root)
        return inside[0] if len(inside) == 1 else Source(per_image.read, path, root)
    if path.suffix.lower() in (".txt", ".list"):
        return Source(per_image.read, path, root, images=_images_of_image_set(path))
    if path.suffix.lower() in (".json", ".xml"):
        return _annotation_source(path, root) or Source(
            (coco if path.suffix.lower() == ".json" else cvat).read, path, root
        )
    raise UserError(f"{path}: expected a folder of images, a .txt list of images, or a JSON or XML annotation file.")


def _images_of_image_set(path: Path) -> Path | None:
    """The folder whose images a list under `ImageSets` names, as in VOC and KITTI."""
    sets = next((parent for parent in path.parents[:2] if parent.name.lower() == "imagesets"), None)
    if sets is None:
        return None
    stage = child(sets.parent, "testing" if split_named_by(path.name) == "test" else "training")
    return child(sets.parent, "JPEGImages", *IMAGE_FOLDERS) or (child(stage, *IMAGE_FOLDERS) if stage else None)
