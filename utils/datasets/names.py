"""Class names: where datasets keep them, and matching them to a model's."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from repyolo.utils.datasets.labels import MAX_CLASSES
from repyolo.utils.datasets.paths import child, find, not_found, read_lines, visible
from repyolo.utils.datasets.readers.yolo import label_folder
from repyolo.utils.datasets.records import Dataset
from repyolo.utils.system.errors import UserError, first_few


def read_names_file(path: Path) -> list[str]:
    return [line for _, line in read_lines(path)]


def find_names_file(root: Path, image_folders: Sequence[Path]) -> Path | None:
    label_folders = [Path(twin) for folder in image_folders if (twin := label_folder(str(folder)))]
    for folder in [root, root / "labels", *label_folders, *image_folders, root.parent]:
        found = child(folder, "classes.txt") or child(folder, "_darknet.labels")
        found = found or next((path for path in visible(folder) if path.suffix == ".names"), None)
        if found and (folder != root.parent or root.name.lower() == "images"):
            return found
    return None


def names_from_description(description: dict[str, Any], path: Path) -> list[str] | None:
    """`names` as a list, a map from class id, or the name of a file; checked against `nc`."""
    written, count = description.get("names"), str(description.get("nc") or "").removesuffix(".0")
    if count and not (count.isascii() and count.isdigit() and len(count) < 9 and 0 < int(count) <= MAX_CLASSES):
        raise UserError(f"{path}: the class count must be a whole number from 1 to {MAX_CLASSES:,}, not '{count}'.")
    if not written:
        return [str(index) for index in range(int(count))] if count else None

    if isinstance(written, str):
        if not re.search(r"\.(names|txt|labels)$", written):
            raise UserError(f"{path}: 'names' must be a list, such as names: [{written}].")
        if not (file := find(written, [path.parent])):
            raise UserError(f"{path}: names: {not_found(written, [path.parent])}")
        written = read_names_file(Path(file))
    elif isinstance(written, dict):
        ids = [str(index) for index in range(len(written))]
        if set(written) != set(ids):
            raise UserError(f"{path}: the ids in 'names' must run from 0 to {ids[-1]}, not {first_few(written)}.")
        written = [written[index] for index in ids]
    if not all(isinstance(name, str) for name in written):
        raise UserError(f"{path}: each entry of 'names' must be one name. Quote a name that has a colon or brackets.")
    if count and int(count) != len(written):
        raise UserError(
            f"{path}: the class count is {count}, but {len(written)} names are listed. Correct one of them."
        )
    return [name.strip() for name in written]


def _are_placeholders(names: Sequence[str]) -> bool:
    return all(name in (str(index), f"class{index}", "item") for index, name in enumerate(names))


def match_classes(dataset: Dataset, names: Sequence[str], model: object) -> tuple[Dataset, list[int]]:
    """The dataset with its classes numbered as the model's `names`, and which of those classes it has."""
    own = dataset.names
    exact, loose = ({fold(name): index for index, name in enumerate(names)} for fold in (str, str.casefold))
    new_class = [exact.get(name, loose.get(name.casefold(), -1)) for name in own]
    unnamed = _are_placeholders(names) or _are_placeholders(own)
    if own == list(names) or (len(own) == len(names) and unnamed):
        new_class = list(range(len(own)))

    used = np.unique(np.concatenate([split.boxes["cls"] for split in dataset.splits.values()])).tolist()
    if unknown := [own[index] for index in used if new_class[index] < 0]:
        raise UserError(
            f"{dataset.origin} has {len(own)} classes and {model} has {len(names)} ({first_few(names)}). "
            f"The model does not know {first_few(unknown)}. Use its dataset, or train on this one."
        )
    own_ids = dict(zip(new_class, dataset.category_ids, strict=True))
    category_ids = [own_ids.get(index, -1) for index in range(len(names))]
    splits = {name: split.with_classes(new_class) for name, split in dataset.splits.items()}
    return replace(dataset, names=list(names), category_ids=category_ids, splits=splits), sorted(set(new_class) - {-1})
