"""Pascal VOC: an XML file per image, under `Annotations` or beside the images."""

import os
import re
from pathlib import Path
from xml.etree import ElementTree

from repyolo.utils.datasets.labels import MAX_LABEL_BYTES, Labels, Source
from repyolo.utils.datasets.paths import child, listing, read_lines, stem_key, walk_images
from repyolo.utils.datasets.readers.yolo import label_folder
from repyolo.utils.datasets.records import DIFFICULT, ORDINARY


def claim(path: Path, root: Path) -> Source | None:
    """A list under `ImageSets`, or a folder of images that have XML files."""
    if path.is_file():
        sets = next((parent for parent in path.parents[:2] if parent.name.lower() == "imagesets"), None)
        images = sets and (child(sets.parent, "JPEGImages") or child(sets.parent, "images"))
        return Source(read, images, root, listed_in=path) if images else None
    if not any(_xml_files(folder) for folder in _annotation_folders(str(path))):
        return None
    # A set that was converted to YOLO text often keeps its old XML files.
    texts = (name for folder in (str(path), label_folder(str(path))) if folder for name in listing(folder))
    converted = any(name.endswith(".txt") and not re.search("classes|readme|labels", name.lower()) for name in texts)
    return None if converted else Source(read, path, root)


def _annotation_folders(image_folder: str) -> list[str]:
    """Beside the images, or in a twin of their folder or of its parent."""
    path, twins = Path(image_folder), ("annotations", "labels", "xml", "xmls")
    siblings = [child(path.parent, name) for name in twins]
    cousins = [twin / path.name for name in twins if (twin := child(path.parent.parent, name))]
    return [image_folder, *(str(folder) for folder in [*siblings, *cousins] if folder)]


def _xml_files(folder: str) -> dict[str, str]:
    names = (name for name in listing(folder) if name[-4:].lower() == ".xml" and not name.startswith("._"))
    return {stem_key(name): folder + os.sep + name for name in names}


def read(source: Source) -> Labels:
    labels = Labels()
    images, labels.watched = walk_images(source.path)
    if source.listed_in:
        labels.watched.append(str(source.listed_in))
        images = _listed(images, source.listed_in, labels)

    class_of: dict[str, int] = {}
    by_folder: dict[str, dict[str, str]] = {}
    for image in images:
        folder, _, name = image.rpartition(os.sep)
        if folder not in by_folder:
            folders = _annotation_folders(folder)
            labels.watched += folders
            by_folder[folder] = {stem: file for place in folders[::-1] for stem, file in _xml_files(place).items()}
        label_file = by_folder[folder].get(stem_key(name), "")
        index = labels.add_image(image, label_file)
        if label_file:
            _read_xml(label_file, index, labels, class_of)
    labels.names = list(class_of)
    return labels


def _listed(images: list[str], path: Path, labels: Labels) -> list[str]:
    by_name = {key: image for image in images for key in (Path(image).name, stem_key(Path(image).name))}
    listed: dict[str, None] = {}
    for number, line in read_lines(path):
        if image := by_name.get(stem_key(line + ".")):
            listed[image] = None
        else:
            labels.warn(f"{path}:{number}", f"no image is called '{line}'", "image")
    return list(listed)


def _read_xml(path: str, image: int, labels: Labels, class_of: dict[str, int]) -> None:
    try:
        if os.path.getsize(path) > MAX_LABEL_BYTES:
            raise ValueError(f"larger than the limit of {MAX_LABEL_BYTES // 2**20} MB")
        content = Path(path).read_bytes()
        if not content.strip():
            return
        if b"<!ENTITY" in content:
            raise ValueError("it declares entities, which no labelling tool does")
        tree = ElementTree.fromstring(content.lstrip())
        if tree.tag != "annotation":
            raise ValueError(f"its root is <{tree.tag}>, not <annotation>")
        labels.stated_sizes[image] = (_number(tree, "size/width", "0"), _number(tree, "size/height", "0"))
    except (ElementTree.ParseError, OSError, ValueError, LookupError) as error:
        labels.error(path, f"not Pascal VOC XML: {error}")
        return

    starts, line, position = re.finditer(rb"<object[\s>]", content), 1, 0
    for item in tree.findall("object"):
        if start := next(starts, None):  # ElementTree keeps no line numbers
            line, position = line + content.count(b"\n", position, start.start()), start.start()
        try:
            name = (item.findtext("name") or "").strip()
            if not name:
                raise ValueError("an object has no <name>")
            left, top, right, bottom = (_number(item, f"bndbox/{side}") for side in ("xmin", "ymin", "xmax", "ymax"))
        except ValueError as error:
            labels.error(f"{path}:{line}", str(error))
            continue
        kind = DIFFICULT if (item.findtext("difficult") or "").strip().lower() in ("1", "true") else ORDINARY
        labels.add_box(
            image, line, class_of.setdefault(name, len(class_of)), (left, top, right - left, bottom - top), kind
        )


def _number(element: ElementTree.Element, path: str, default: str = "") -> float:
    text = (element.findtext(path) or "").strip() or default
    try:
        return float(text)
    except ValueError:
        raise ValueError(f"<{path}> must be a number with a decimal point, if any, not '{text[:40]}'") from None
