"""YOLO text: a row for each object, `class x y width height` or a polygon, in fractions of the image."""

from repyolo.utils.datasets.labels import Box, Labels
from repyolo.utils.datasets.readers.geometry import around

TITLE = "YOLO text"


def read_row(line: str, position: int, image: int, labels: Labels) -> None:
    try:
        cls, x, y, width, height = map(float, line.split())
        labels.add_box(image, position, cls, (x - width / 2, y - height / 2, width, height))
    except ValueError:
        if row := parse_row(line):
            labels.add_box(image, position, *row)


def parse_row(line: str) -> tuple[float, Box] | None:
    """The class and the corner box of a row in any spelling; None for a blank line or a comment."""
    line = line.partition("#")[0].replace(";", " ").strip(" \t\0\x1a\ufeff")
    fields = line.split()
    if "." not in line and len(fields) >= 5 and not any(field.endswith(",") for field in fields):
        fields = [field.replace(",", ".") for field in fields]  # spaces part the fields, so commas are decimal
    else:
        fields = line.replace(",", " ").split()
        if "," in line and "." not in line and len(fields) > 5:
            raise ValueError("commas may part fields or mark decimals here. Write decimals with a point, as in 0.5")
    if not fields:
        return None
    try:
        cls, *values = map(float, fields)
    except ValueError:
        raise ValueError(f"expected a class number and coordinates, got '{line[:60]}'") from None
    if len(values) == 4:
        x, y, width, height = values
        return cls, (x - width / 2, y - height / 2, width, height)
    if len(values) < 6 or len(values) % 2:
        hint = " Remove the confidence or track column." if len(values) == 5 else ""
        raise ValueError(f"{len(fields)} fields; a box has 5, and a polygon a class and 3 or more x y pairs.{hint}")
    return cls, around(list(zip(values[::2], values[1::2], strict=True)))
