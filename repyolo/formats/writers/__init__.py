"""Writing each format. Each format's module has a `WRITER`."""

import importlib
from typing import cast

from repyolo.formats.writers.base import Writer


def get_writer(name: str) -> Writer:
    return cast(Writer, importlib.import_module(f"{__name__}.{name}").WRITER)
