"""Darknet's and CVAT's `obj.data`: `key = value` lines that point to list files and to the class names."""

from pathlib import Path
from typing import Any

from repyolo.utils.datasets.paths import read_lines
from repyolo.utils.system.errors import UserError


def read_description(path: Path) -> dict[str, Any]:
    """The keys that a dataset YAML would have."""
    description = {}
    for number, line in read_lines(path):
        key, equals, value = line.partition("=")
        if line.startswith("#"):
            continue
        if not equals:
            raise UserError(f"{path}:{number}: expected `key = value`, got '{line[:60]}'.")
        key = key.strip().lower()
        description["nc" if key == "classes" else key] = value.strip()
    return description
