"""VisDrone-DET: a row for each object: left, top, width, height, score, category, truncation, occlusion."""

import re

from repyolo.utils.datasets.labels import REGION, Labels

TITLE = "VisDrone"
ROW = re.compile(r"(-?\d+\s*,\s*){4}[01]\s*,\s*\d+\s*,\s*-?\d\s*,\s*-?\d\s*,?")
NAMES = ("pedestrian", "people", "bicycle", "car", "van", "truck", "tricycle", "awning-tricycle", "bus", "motor")
_IGNORED_REGION, _OTHERS = 0, 11


def read_row(line: str, position: int, image: int, labels: Labels) -> None:
    if not ROW.fullmatch(line):
        raise ValueError(f"expected VisDrone's eight whole numbers, got '{line[:60]}'")
    *box, score, category = map(int, line.split(",")[:6])
    if not labels.names:
        labels.declare(NAMES, range(1, 1 + len(NAMES)))
    if category > _OTHERS:
        raise ValueError(f"category {category} is not one of VisDrone's, which end at {_OTHERS}")
    if not score or category in (_IGNORED_REGION, _OTHERS):
        labels.add_box(image, position, 0, tuple(box), REGION)
    else:
        labels.add_named(image, position, NAMES[category - 1], tuple(box))
