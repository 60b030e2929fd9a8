"""Detections as YOLO text, JSON and CSV. JSON and CSV are streamed, so a long video takes no more memory."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from repyolo.utils.nms import Rows
from repyolo.utils.system.files import atomic_path, write_text
from repyolo.utils.system.spreadsheets import csv_file

Record = dict[str, Any]
Sink = Callable[[Record], object]


def write_yolo_text(path: Path, rows: Rows, size: tuple[int, int], with_confidence: bool) -> None:
    if len(rows):
        near, far = rows[:, :2] / size, rows[:, 2:4] / size
        columns = np.column_stack([rows[:, 5], (near + far) / 2, far - near, rows[:, 4]])[
            :, : 6 if with_confidence else 5
        ]
        write_text(path, "".join(" ".join(f"{value:g}" for value in row) + "\n" for row in columns.tolist()))


def write_class_list(folder: Path, names: list[str]) -> None:
    """Where labelling tools and `--data` look for it."""
    write_text(folder / "classes.txt", "".join(" ".join(name.splitlines()) + "\n" for name in names))


@contextmanager
def json_sink(path: Path) -> Iterator[Sink]:
    with atomic_path(path) as scratch, scratch.open("w", encoding="utf-8", errors="backslashreplace") as file:
        separator = "\n"

        def write(record: Record) -> None:
            nonlocal separator
            file.write(separator + json.dumps(record, ensure_ascii=False))
            separator = ",\n"

        file.write("[")
        yield write
        file.write("\n]\n")


@contextmanager
def csv_sink(path: Path, tracks: bool) -> Iterator[Sink]:
    columns = ["confidence", "class_id", "class_name", *(["track_id"] if tracks else [])]
    with csv_file(path) as write:
        write(["source", "frame", "x1", "y1", "x2", "y2", *columns])
        yield lambda record: write([record["source"], record["frame"], *record["xyxy"], *map(record.get, columns)])
