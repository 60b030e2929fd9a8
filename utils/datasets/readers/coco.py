"""COCO JSON, as COCO itself, Roboflow, CVAT and Label Studio write it."""

import codecs
import os
import re
from pathlib import Path

import msgspec

from repyolo.utils.datasets.labels import Labels, Source
from repyolo.utils.datasets.paths import ImageFinder, not_found, read_lines, visible
from repyolo.utils.datasets.records import CROWD, ORDINARY
from repyolo.utils.system.errors import UserError

MAX_JSON_BYTES = 8 * 2**30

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


def claim(path: Path, root: Path) -> Source | None:
    """A JSON file, or a folder that holds one with its images."""
    if path.is_dir():
        files = annotation_files(path)
        return Source(read, files[0], root) if len(files) == 1 else None
    return Source(read, path, root) if path.suffix.lower() == ".json" else None


def annotation_files(folder: Path) -> list[Path]:
    """The COCO files in a folder, less those for captions and keypoints."""
    names = [name for name in (os.listdir(folder) if folder.is_dir() else []) if name.lower().endswith(".json")]
    files = [folder / name for name in sorted(names) if not name.startswith((".", "captions_", "person_keypoints_"))]
    return [file for file in files if _looks_like_coco(file)]


def _looks_like_coco(path: Path) -> bool:
    if re.search(r"coco|^instances|^image_info|^result\.json|annotations", path.name.lower()):
        return True
    with path.open("rb") as file:
        return re.search(rb'"(images|annotations)"\s*:\s*\[', file.read(2**20)) is not None


def tag(path: Path) -> str:
    """`val2017` from `instances_val2017.json`: the name of the folder that holds its images."""
    return re.sub(r"^(instances|image_info)_", "", path.stem)


def read(source: Source) -> Labels:
    content = _decode(source.path)
    labels = Labels(line_prefix=", annotation ", watched=[str(source.path)])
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


def _decode(path: Path) -> _File:
    if path.stat().st_size > MAX_JSON_BYTES:
        raise UserError(f"{path}: larger than the limit of {MAX_JSON_BYTES // 2**30} GB. Split it into several files.")
    content = path.read_bytes().removeprefix(codecs.BOM_UTF8)
    try:
        return msgspec.json.decode(content, type=_File, strict=False)
    except msgspec.ValidationError as error:
        raise UserError(f"{path}: not COCO's format: {error}.") from error
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        position = re.search(r"\(byte (\d+)\)", str(error))
        offset = int(position[1]) if position else len(content)
        line = content.count(b"\n", 0, offset) + 1
        near = content[max(offset - 20, 0) : offset + 10].decode(errors="replace")
        raise UserError(f"{path}:{line}: not valid UTF-8 JSON near {near!r}: {error}.") from error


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
    labels.names = [str(category.name).strip() for category in categories]
    labels.category_ids = [_own_id(category.id) for category in categories]
    class_of = {_key(category.id): index for index, category in enumerate(categories)}
    if len(class_of) != len(categories):
        labels.error(path, "two categories have the same id")
    return class_of


def _read_images(content: _File, labels: Labels, source: Source) -> dict[Id, int]:
    """The position of each image id; -1 for an image that is left out."""
    finder = ImageFinder(_image_folders(source))
    listed = source.listed_in and {
        os.path.basename(line.replace("\\", "/")) for _, line in read_lines(source.listed_in)
    }
    index_of: dict[Id, int] = {}
    label_file = str(source.path)
    for image in content.images:
        if _key(image.id) in index_of:
            labels.error(source.path, f"two images have the id {image.id!r}")
        index_of[_key(image.id)] = -1
        if listed and os.path.basename(image.file_name) not in listed:
            continue
        if found := finder(image.file_name):
            size = (image.width or 0, image.height or 0)
            index_of[_key(image.id)] = labels.add_image(found, label_file, size, _own_id(image.id))
        else:
            labels.warn(source.path, f"'{image.file_name}' was not found", "image")
    if content.images and not labels.images:
        raise UserError(f"{source.path}: no image was found. {not_found(content.images[0].file_name, finder.bases)}")
    labels.watched += [*finder.folders, *([str(source.listed_in)] if source.listed_in else [])]
    return index_of


def _image_folders(source: Source) -> list[Path]:
    beside, name = source.path.parent, tag(source.path).replace("test-dev", "test")
    roots = [beside.parent if beside.name.lower() == "annotations" else beside, source.root]
    folders = [
        root / part for root in roots for part in (f"images/{name}", name, f"{name}/images", ".", "images", "data")
    ]
    folders += [path for root in roots for path in visible(root) if path.name.lower() in ("images", "jpegimages")]
    return [folder for folder in dict.fromkeys(filter(None, [source.images, *folders, beside])) if folder.is_dir()]
