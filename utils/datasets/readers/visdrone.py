"""VisDrone-DET: a row for each object: left, top, width, height, score, category, truncation, occlusion."""

import re

from repyolo.utils.datasets.labels import REGION, Labels
from repyolo.utils.datasets.readers.parsing import number

TITLE = "VisDrone"
ROW = re.compile(r"[^\s,;]* *([,;])(?: *[^\s,;]+ *\1|\1){6} *[^\s,;]+ *\1?|-?\d+(\t-?\d+){7}")  # eight cells
NAMES = ("pedestrian", "people", "bicycle", "car", "van", "truck", "tricycle", "awning-tricycle", "bus", "motor")
_IGNORED_REGION, _OTHERS = 0, 11


def read_row(line: str, position: int, image: int, labels: Labels) -> None:
    cells = [cell.strip(' "') for cell in re.split("[,;\t]", line.rstrip(",;"))]
    if not any(cells):
        return
    if len(cells) != 8:
        raise ValueError(f"expected VisDrone's eight numbers, got '{line[:60]}'")
    *box, score = (number(cell, "each of VisDrone's fields") for cell in cells[:5])
    category = number(cells[5], "the category")
    if score not in (0, 1):
        raise ValueError(f"the fifth field of VisDrone's labels is 0 or 1, not {score:g}")
    if not labels.names:
        labels.declare(NAMES, range(1, 1 + len(NAMES)))
    if category not in range(_OTHERS + 1):
        raise ValueError(f"category {category:g} is not one of VisDrone's, which end at {_OTHERS}")
    if not score or category in (_IGNORED_REGION, _OTHERS):
        labels.add_box(image, position, 0, tuple(box), REGION)
    else:
        labels.add_named(image, position, NAMES[int(category) - 1], tuple(box))
