"""CSV files that a spreadsheet opens as they were meant."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from repyolo.utils.system.files import atomic_path


def as_text(cell: str) -> str:
    """Keep a spreadsheet from taking a name for a formula, a number or a date."""
    return "'" + cell if re.match(r"\s*[=+\-@]|[\t\r]|\d[\d.,/:eE+% -]*$", cell) else cell


@contextmanager
def csv_file(path: Path) -> Iterator[Callable[[Iterable[object]], object]]:
    """Yields a function that writes a row, in which every string stays text."""
    # The byte-order mark is how Excel knows that this is UTF-8.
    with (
        atomic_path(path) as scratch,
        scratch.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file,
    ):
        table = csv.writer(file)
        yield lambda row: table.writerow(as_text(cell) if isinstance(cell, str) else cell for cell in row)
