"""COCO JSON, as COCO itself, Roboflow, CVAT and Label Studio write it."""

import os
import re
from pathlib import Path

import msgspec

from repyolo.utils.datasets.labels import Labels, Source
from repyolo.utils.datasets.paths import read_lines
from repyolo.utils.datasets.readers.mentions import MentionedImages
from repyolo.utils.datasets.readers.parsing import read_json
from repyolo.utils.datasets.records import CROWD, ORDINARY

Id = int | float | str


class _Image(msgspec.Struct, gc=False):
    id: Id
    file_name: str
    width: float | None = None
    height: float | None = None


class _Annotation(msgspec.Struct, gc=False):
    image_id: Id
    category_id: Id
    bbox: list[float] | None = None
    area: float | None = None
    iscrowd: bool | None = None


class _Category(msgspec.Struct):
    id: Id
    name: str | int
    supercategory: str | None = None


class _File(msgspec.Struct):
    images: list[_Image]
    categories: list[_Category]
    annotations: list[_Annotation] = []


def recognises(name: str, start: bytes) -> bool:
    if not name.endswith(".json") or name.startswith(("captions_", "person_keypoints_")) or start.startswith(b"["):
        return False
    is_named = re.search(r"\.coco\.|^instances|^image_info", name)  # then damage is reported as that
    return bool(is_named or re.search(rb'"(images|annotations)"\s*:\s*\[', start))


def tag(path: Path) -> str:
    """`val2017` from `instances_val2017.json`: the name of the folder that holds its images."""
    return re.sub(r"^(instances|image_info)_", "", path.stem)


def read(source: Source) -> Labels:
    content = read_json(source.path, _File, "COCO")
    labels = Labels(line_prefix=", annotation ", formats={"COCO JSON"})
    class_of = _read_categories(content, labels, source.path)
    index_of = _read_images(content, labels, source)
    for number, annotation in enumerate(content.annotations, 1):
        image, cls = index_of.get(_key(annotation.image_id)), class_of.get(_key(annotation.category_id))
        if image is None:
            labels.warn(f"{source.path}, annotation {number}", f"no image has the id {annotation.image_id!r}", "box")
        elif cls is None:
            labels.error(f"{source.path}, annotation {number}", f"no category has the id {annotation.category_id!r}")
        elif len(annotation.bbox or ()) != 4:
            labels.error(f"{source.path}, annotation {number}", "'bbox' must be [x, y, width, height]")
        elif image >= 0:
            kind = CROWD if annotation.iscrowd else ORDINARY
            labels.add_box(image, number, cls, tuple(annotation.bbox or ()), kind, annotation.area or 0)
    return labels


def _key(written: Id) -> Id:
    """Tools mix 7 and "7" in one file."""
    return int(written) if isinstance(written, str) and re.fullmatch(r"0|[1-9][0-9]{0,30}", written) else written


def _own_id(written: Id) -> int | str:
    return int(written) if isinstance(written, float) else written


def _read_categories(content: _File, labels: Labels, path: Path) -> dict[Id, int]:
    used = {_key(annotation.category_id) for annotation in content.annotations}
    parents = {category.supercategory for category in content.categories} - {"none"}
    categories = [
        category
        for category in content.categories
        # Roboflow lists the project itself as a parent category, and its YOLO export has no such class.
        if not (category.supercategory == "none" and category.name in parents and _key(category.id) not in used)
    ]
    if not any(isinstance(_key(category.id), str) for category in categories):
        categories.sort(key=lambda category: float(category.id))
    names = [str(category.name).strip() for category in categories]
    labels.declare(names, [_own_id(category.id) for category in categories])
    class_of = {_key(category.id): labels.names[name] for category, name in zip(categories, names, strict=True)}
    if len(class_of) != len(categories):
        labels.error(path, "two categories have the same id")
    return class_of


def _read_images(content: _File, labels: Labels, source: Source) -> dict[Id, int]:
    """The position of each image id; -1 for an image that is left out."""
    mentioned = MentionedImages(source, labels, tag(source.path).replace("test-dev", "test"))
    listed = source.listed_in and {
        os.path.basename(line.replace("\\", "/")) for _, line in read_lines(source.listed_in)
    }
    index_of: dict[Id, int] = {}
    for image in content.images:
        if _key(image.id) in index_of:
            labels.error(source.path, f"two images have the id {image.id!r}")
        index_of[_key(image.id)] = -1
        if listed and os.path.basename(image.file_name) not in listed:
            continue
        size = (image.width or 0, image.height or 0)
        index_of[_key(image.id)] = mentioned.add([image.file_name], size, _own_id(image.id))
    mentioned.finish()
    return index_of
