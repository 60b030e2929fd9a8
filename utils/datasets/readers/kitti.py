"""KITTI: a row for each object: type, truncation, occlusion, angle, left, top, right, bottom, and seven 3-D values."""

import re

from repyolo.utils.datasets.labels import REGION, Labels
from repyolo.utils.datasets.readers.geometry import between
from repyolo.utils.datasets.readers.parsing import number

TITLE = "KITTI"
ROW = re.compile(r"(?![-+.\d]+\s)\S+(\s+[-+.\d][-+.\deE]*){14,15}")  # results have a score as well


def read_row(line: str, position: int, image: int, labels: Labels) -> None:
    name, *values = line.split()
    if len(values) not in (14, 15):
        raise ValueError(f"{1 + len(values)} fields; a row of KITTI has 15")
    box = between(*(number(value, "a side of the box") for value in values[3:7]))
    if name.lower() == "dontcare":
        labels.add_box(image, position, 0, box, REGION)
    else:
        labels.add_named(image, position, name, box)
