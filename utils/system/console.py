"""What the user reads: the log, progress bars and tables."""

import io
import logging
import os
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any

from tqdm import tqdm

log = logging.getLogger("repyolo")


class _AboveBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            tqdm.write(f"warning: {record.getMessage()}", file=sys.stderr)
        else:
            encoding = sys.stdout.encoding or "utf-8"  # redirected on Windows, it cannot hold every class name
            tqdm.write(record.getMessage().encode(encoding, "backslashreplace").decode(encoding))
            sys.stdout.flush()


_CONSOLE = _AboveBars()


@contextmanager
def owning_console() -> Iterator[None]:
    """For the command line. As a library, repyolo leaves the log's level and destination to its host."""
    level, propagates = log.level, log.propagate
    log.addHandler(_CONSOLE)
    log.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)  # one rank speaks for all
    log.propagate = False
    try:
        yield
    finally:
        log.removeHandler(_CONSOLE)
        log.setLevel(level)
        log.propagate = propagates


@contextmanager
def quietly() -> Iterator[None]:
    """Silence other libraries' narration, on the command line only: a host's threads share these streams."""
    if _CONSOLE not in log.handlers:
        yield
        return
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)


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
