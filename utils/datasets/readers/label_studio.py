"""Label Studio's own JSON and JSON-MIN: a list of tasks, with regions in percent of the image."""

import re
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

from repyolo.utils.datasets.labels import Box, Labels, Source
from repyolo.utils.datasets.readers.geometry import around, around_ellipse, around_turned
from repyolo.utils.datasets.readers.mentions import MentionedImages
from repyolo.utils.datasets.readers.parsing import read_json
from repyolo.utils.image_files import is_image_name

Record = dict[str, Any]

_LABEL_KEYS = ("rectanglelabels", "polygonlabels", "ellipselabels", "labels")


def recognises(name: str, start: bytes) -> bool:
    is_list = name.endswith(".json") and start.startswith(b"[")
    return is_list and re.search(rb'"original_width"|"data"\s*:\s*\{', start) is not None


def read(source: Source) -> Labels:
    labels = Labels(line_prefix=", task ", formats={"Label Studio JSON"})
    mentioned = MentionedImages(source, labels, source.path.stem)
    for position, task in enumerate(read_json(source.path, list[Record], "Label Studio"), 1):
        where = f"{source.path}{labels.line_prefix}{position}"
        try:
            _read_task(task, position, where, mentioned, labels)
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            labels.error(where, f"not Label Studio's format for boxes: {cause}")
    mentioned.finish()
    return labels


def _read_task(task: Record, position: int, where: str, mentioned: MentionedImages, labels: Labels) -> None:
    spellings = _spellings(task.get("data", task))
    regions = _regions(task)
    if regions is None:  # which does not say that it has no objects
        labels.warn(
            where, "this task was skipped or never labelled", "image", [mentioned.find(spellings) or spellings[0]]
        )
        return
    size = next(((float(one["original_width"]), float(one["original_height"])) for one in regions), (0, 0))
    image = mentioned.add(spellings, (0, 0))  # percentages hold for a resized copy too
    if image < 0:
        return
    labels.codings[image] = labels.codings[image]._replace(in_fractions=True)
    for region in regions:
        names, box = next((region[key] for key in _LABEL_KEYS if region.get(key)), None), _box(region, *size)
        if box is None:
            labels.warn(where, "a region of points, or made with the brush, has no box", "box")
        elif not names:
            labels.warn(where, "a region has no label", "box")
        else:
            for name in names:
                labels.add_named(image, position, str(name), tuple(a / b for a, b in zip(box, size * 2, strict=True)))


def _spellings(data: Record) -> list[str]:
    """Uploads get a prefix, as `8f3a1c2b-cat.jpg`, which the user's own copy lacks."""
    for address in (value for value in data.values() if isinstance(value, str)):
        parts = urlsplit(address)
        for path in (*parse_qs(parts.query).get("d", []), unquote(parts.path), address):
            if is_image_name(path):
                return list(dict.fromkeys([path, re.sub(r"(?<![^/])[0-9a-f]{8}-(?=[^/]+$)", "", path)]))
    raise ValueError("it names no image")


def _regions(task: Record) -> list[Record] | None:
    """Each as JSON-MIN has them: its value, its labels and the image's size together. None if nobody labelled it."""
    if "data" not in task:
        lists = [value for value in task.values() if isinstance(value, list)]
        found = [one for value in lists for one in value if isinstance(one, dict) and "original_width" in one]
        return found if found or task.get("annotation_id") else None
    done = [one for one in task.get("annotations") or task.get("completions") or () if not one.get("was_cancelled")]
    if not done:
        return None
    chosen = max(reversed(done), key=lambda one: (bool(one.get("ground_truth")), str(one.get("updated_at") or "")))
    regions: dict[object, Record] = {}
    for position, result in enumerate(chosen["result"]):
        if "original_width" in result:  # a shape and its label may be two results with one id
            size = {key: result[key] for key in ("original_width", "original_height")}
            regions.setdefault(result.get("id", position), {}).update(result["value"] | size)
    return list(regions.values())


def _box(region: Record, width: float, height: float) -> Box | None:
    """In pixels, since a rotation is of those."""
    if not (width > 0 and height > 0):
        raise ValueError("its image has no size")

    def pixels(across: float, down: float) -> tuple[float, float]:
        return float(across) * width / 100, float(down) * height / 100

    rotation = float(region.get("rotation") or 0)
    if "points" in region:
        return around([pixels(*point) for point in region["points"]])
    if "radiusX" in region:
        return around_ellipse(pixels(region["x"], region["y"]), pixels(region["radiusX"], region["radiusY"]), rotation)
    if "height" not in region:
        return None
    corner = pixels(region["x"], region["y"])
    return around_turned((*corner, *pixels(region["width"], region["height"])), rotation, corner)
