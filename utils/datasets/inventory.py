"""Every image and label file that lies under a dataset, whether or not anything reads it."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from repyolo.utils.datasets.paths import walk
from repyolo.utils.image_files import IMAGE_SUFFIXES, UNREAD_IMAGE_SUFFIXES

LABEL_SUFFIXES = (
    ".txt", ".xml", ".json", ".csv", ".tsv", ".jsonl", ".ndjson", ".tfrecord", ".record", ".mat", ".parquet",
    ".geojson", ".xlsx", ".yaml", ".yml",
)  # fmt: skip
PICTURE_SUFFIXES = (*IMAGE_SUFFIXES, *UNREAD_IMAGE_SUFFIXES, ".gif")

_PROSE = re.compile(r"(readme|licen[cs]e|notes|requirements|citation|changelog)\b", re.IGNORECASE)

Inventory = dict[str, list[str]]  # the names of the files in each folder


def take_inventory(homes: Iterable[Path]) -> Inventory:
    inventory: Inventory = {}
    seen = set()
    for home in sorted(set(homes)):
        if home.is_dir() and os.path.realpath(home) not in seen:
            for folder, names in walk(home):
                if (real := os.path.realpath(folder)) not in seen:
                    seen.add(real)
                    inventory[folder] = names
    return inventory


def is_picture(name: str) -> bool:
    return name.lower().endswith(PICTURE_SUFFIXES) and not name.startswith("._")


def is_label_like(name: str) -> bool:
    return name.lower().endswith(LABEL_SUFFIXES) and not name.startswith(".") and not _PROSE.match(name)


def label_like_files(root: Path) -> list[str]:
    folders = take_inventory([root]).items()
    return [os.path.join(folder, name) for folder, names in folders for name in sorted(names) if is_label_like(name)]
