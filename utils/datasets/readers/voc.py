"""Pascal VOC: an XML file for each image."""

import re
from xml.etree.ElementTree import Element

from repyolo.utils.datasets.labels import MAX_LABEL_BYTES, Labels
from repyolo.utils.datasets.readers.geometry import between
from repyolo.utils.datasets.readers.parsing import number, read_xml
from repyolo.utils.datasets.records import DIFFICULT, ORDINARY
from repyolo.utils.system.errors import UserError


def read_file(path: str, image: int, labels: Labels) -> None:
    tree, content = read_xml(path, MAX_LABEL_BYTES)
    if tree is None:
        return
    if tree.tag != "annotation":
        raise UserError(f"{path}: not Pascal VOC XML: its root is <{tree.tag}>, not <annotation>.")
    labels.formats.add("Pascal VOC")
    try:
        labels.stated_sizes[image] = (_number(tree, "size/width", "0"), _number(tree, "size/height", "0"))
    except ValueError as error:
        labels.error(path, str(error))

    starts, line, position = re.finditer(rb"<object[\s>]", content), 1, 0
    for item in tree.findall("object"):
        if start := next(starts, None):
            line, position = line + content.count(b"\n", position, start.start()), start.start()
        try:
            name = (item.findtext("name") or "").strip()
            if not name:
                raise ValueError("an object has no <name>")
            box = between(*(_number(item, f"bndbox/{side}") for side in ("xmin", "ymin", "xmax", "ymax")))
        except ValueError as error:
            labels.error(f"{path}:{line}", str(error))
            continue
        is_difficult = (item.findtext("difficult") or "").strip().lower() in ("1", "true")
        labels.add_named(image, line, name, box, DIFFICULT if is_difficult else ORDINARY)


def _number(element: Element, path: str, default: str = "") -> float:
    return number((element.findtext(path) or "").strip() or default, f"<{path}>")
