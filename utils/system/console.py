"""What the user reads: the log, progress bars and tables."""

import logging
import os
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from tqdm import tqdm


class _AboveBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            tqdm.write(f"warning: {record.getMessage()}", file=sys.stderr)
        else:
            encoding = sys.stdout.encoding or "utf-8"  # redirected on Windows, it cannot hold every class name
            tqdm.write(record.getMessage().encode(encoding, "backslashreplace").decode(encoding))
            sys.stdout.flush()


log = logging.getLogger("repyolo")
log.addHandler(_AboveBars())
log.propagate = False
log.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)  # one rank speaks for all


def progress(items: Iterable[Any] | None, description: str, **settings: Any) -> "tqdm[Any]":
    """A bar that shows only on a terminal, and only while the log is at INFO."""
    hidden = None if log.isEnabledFor(logging.INFO) else True
    return tqdm(items, description, leave=False, dynamic_ncols=True, disable=hidden, **settings)


def table(rows: Sequence[Sequence[object]]) -> str:
    """Align cells under the first row: the first column to the left, the others to the right."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = [[row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in cells]
    return "\n".join("  ".join(line).rstrip() for line in lines)
