"""CVAT's own XML, version 1.1, for images and for video."""

import re
from collections import defaultdict
from xml.etree.ElementTree import Element

from repyolo.utils.datasets.labels import Box, Labels, Source
from repyolo.utils.datasets.readers.geometry import around, around_ellipse, around_turned, between
from repyolo.utils.datasets.readers.mentions import MentionedImages
from repyolo.utils.datasets.readers.parsing import number, read_xml
from repyolo.utils.system.errors import UserError

MOST_FRAMES = 10_000_000

_WITH_AREA = ("box", "polygon", "ellipse", "mask")
_WITHOUT_AREA = ("polyline", "points", "cuboid", "skeleton")
_FRAME_SUFFIXES = ("PNG", "png", "jpg", "JPG", "jpeg")


def recognises(name: str, start: bytes) -> bool:
    return name.endswith(".xml") and re.search(rb"<annotations[\s>]", start[:1000].replace(b"\0", b"")) is not None


def read(source: Source) -> Labels:
    tree, _ = read_xml(source.path)
    if tree is None or tree.tag != "annotations":
        raise UserError(f"{source.path}: not CVAT's XML, whose root is <annotations>.")
    labels = Labels(line_prefix=", shape ", formats={"CVAT XML"})
    declared = [
        (label.findtext("name") or "").strip()
        for label in tree.iterfind("meta/*/labels/label")
        if label.findtext("type", "any") in ("any", "rectangle", "bbox", *_WITH_AREA) and not label.findtext("parent")
    ]
    if declared:
        labels.declare(declared, range(len(declared)))
    mentioned = MentionedImages(source, labels, source.path.stem)
    try:
        shapes = _shapes_of_images(tree, mentioned) + _shapes_of_tracks(tree, mentioned)
    except (ValueError, OverflowError) as error:
        raise UserError(f"{source.path}: {error}.") from error
    mentioned.finish()

    for position, (image, name, shape) in enumerate(shapes, 1):
        where = f"{source.path}{labels.line_prefix}{position}"
        try:
            if shape.tag in _WITHOUT_AREA:
                labels.warn(where, f"a <{shape.tag}> has no box", "box")
            elif shape.tag in _WITH_AREA and not name.strip():
                labels.error(where, "it has no label")
            elif shape.tag in _WITH_AREA:
                labels.add_named(image, position, name, _box(shape))
        except ValueError as error:
            labels.error(where, str(error))
    return labels


def _shapes_of_images(tree: Element, mentioned: MentionedImages) -> list[tuple[int, str, Element]]:
    shapes = []
    for element in tree.iterfind("image"):
        name, subset = element.get("name", ""), element.get("subset")
        size = number(element.get("width", "0"), "width"), number(element.get("height", "0"), "height")
        names = [name] if "." in name else [f"{name}.{suffix}" for suffix in _FRAME_SUFFIXES]  # frames have no suffix
        image = mentioned.add([*(f"{subset}/{one}" for one in names if subset), *names], size)
        if image >= 0:
            shapes += [(image, shape.get("label", ""), shape) for shape in element]
    return shapes


def _shapes_of_tracks(tree: Element, mentioned: MentionedImages) -> list[tuple[int, str, Element]]:
    """An export holds every frame of a track, not only its keyframes."""
    tracks = tree.findall("track")
    if len({track.get("task_id") for track in tracks}) > 1:
        raise ValueError("its tracks are from several videos. Export it as 'CVAT for images'")
    by_frame: dict[int, list[tuple[str, Element]]] = defaultdict(list)
    for track in tracks:
        for shape in track:
            if shape.get("outside") != "1" and shape.get("frame"):
                by_frame[int(number(shape.get("frame"), "frame"))].append((track.get("label", ""), shape))
    last = int(number(tree.findtext("meta/*/stop_frame") or "0", "stop_frame")) if tracks else -1
    if last > MOST_FRAMES:
        raise ValueError(f"more than the limit of {MOST_FRAMES:,} frames")

    shapes = []
    for frame in sorted({*by_frame, *range(last + 1)}):
        names = [f"frame_{frame:06}.{suffix}" for suffix in _FRAME_SUFFIXES]
        if frame in by_frame or mentioned.find(names):  # a frame without objects is background, if it was exported
            image = mentioned.add(names, (0, 0))
            shapes += [(image, name, shape) for name, shape in by_frame[frame] if image >= 0]
    return shapes


def _box(shape: Element) -> Box:
    def values(*names: str) -> list[float]:
        return [number(shape.get(name), name) for name in names]

    rotation = number(shape.get("rotation", "0"), "rotation")
    if shape.tag == "polygon":
        points = [point.partition(",") for point in shape.get("points", "").split(";")]
        return around([(number(x, "a point's x"), number(y, "a point's y")) for x, _, y in points])
    if shape.tag == "ellipse":
        return around_ellipse(values("cx", "cy"), values("rx", "ry"), rotation)
    if shape.tag == "mask":
        return tuple(values("left", "top", "width", "height"))
    left, top, right, bottom = values("xtl", "ytl", "xbr", "ybr")
    box = between(left, top, right, bottom)
    return around_turned(box, rotation, ((left + right) / 2, (top + bottom) / 2)) if rotation else box
