"""LabelMe and X-AnyLabeling: a JSON file for each image, with its shapes in pixels."""

import math

import msgspec

from repyolo.utils.datasets.labels import MAX_LABEL_BYTES, REGION, Labels
from repyolo.utils.datasets.readers.geometry import Point, around
from repyolo.utils.datasets.readers.parsing import read_json
from repyolo.utils.datasets.records import DIFFICULT, ORDINARY

_WITHOUT_AREA = ("point", "points", "line", "linestrip")
_IGNORED = "__ignore__"


class _Shape(msgspec.Struct):
    label: str | int
    points: list[tuple[float, float]]
    shape_type: str | None = None  # the first versions had only polygons
    group_id: int | str | None = None
    difficult: bool | None = None


class _File(msgspec.Struct, rename="camel"):
    shapes: list[_Shape]
    image_width: float | None = None
    image_height: float | None = None


def read_file(path: str, image: int, labels: Labels) -> None:
    content = read_json(path, _File, "LabelMe", 16 * MAX_LABEL_BYTES)  # it may hold the image too
    labels.formats.add("LabelMe")
    labels.stated_sizes[image] = (content.image_width or 0, content.image_height or 0)
    objects: dict[object, tuple[int, _Shape, list[Point]]] = {}
    for position, shape in enumerate(content.shapes, 1):
        if shape.shape_type in _WITHOUT_AREA or len(shape.points) < 2:
            labels.warn(f"{path}:{position}", f"this {shape.shape_type or 'shape'} encloses nothing", "box")
        elif not str(shape.label).strip():
            labels.error(f"{path}:{position}", "this shape has no label")
        else:
            # Polygons of one label and group are the parts of one object that something hides the middle of.
            is_part = shape.group_id is not None and shape.shape_type in (None, "polygon", "mask")
            key = (shape.label, shape.group_id) if is_part else position
            objects.setdefault(key, (position, shape, []))[2].extend(_outline(shape))
    for position, shape, points in objects.values():
        if shape.label == _IGNORED:
            labels.add_box(image, position, 0, around(points), REGION)
        else:
            labels.add_named(
                image, position, str(shape.label), around(points), DIFFICULT if shape.difficult else ORDINARY
            )


def _outline(shape: _Shape) -> list[tuple[float, float]]:
    if shape.shape_type != "circle":
        return shape.points
    (x, y), radius = shape.points[0], math.dist(*shape.points[:2])  # the centre, and a point on the rim
    return [(x - radius, y - radius), (x + radius, y + radius)]
