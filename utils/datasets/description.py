"""A dataset's YAML, or Darknet's `obj.data`: what its user says about it."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from repyolo.utils.datasets.labels import MAX_CLASSES
from repyolo.utils.datasets.paths import find, find_literally, not_found, read_lines, split_named_by
from repyolo.utils.datasets.readers import darknet
from repyolo.utils.images import BAND_COUNTS
from repyolo.utils.system.errors import UserError, first_few, unused_keys
from repyolo.utils.system.yaml_files import read_yaml

SPLIT_KEYS = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}
YAML_SUFFIXES = (".yaml", ".yml")
SUFFIXES = (*YAML_SUFFIXES, ".data")

_READ_KEYS = (*SPLIT_KEYS, "path", "names", "nc", "channels", "download")
_SYNONYMS = {"training": "train", "testing": "test", "classes": "names", "class_names": "names", "ch": "channels"}
_NOTHING: tuple[object, ...] = ("", "null", "~", "None", [])


@dataclass
class Description:
    path: Path
    root: Path | None  # its `path`, if that exists
    written_root: str
    names: list[str] | None
    class_count: int | None
    bands: int | None
    found: dict[str, list[Path]] = field(default_factory=dict)
    missing: dict[str, str] = field(default_factory=dict)  # for a split, which of its paths was not found


def read_keys(path: Path) -> dict[str, Any]:
    if path.suffix.lower() == ".data":
        return darknet.read_description(path)
    keys = {str(key).strip().lower(): value for key, value in read_yaml(path, as_text=True).items()}
    for synonym, key in _SYNONYMS.items():
        if synonym in keys and key not in keys and (key != "names" or not isinstance(keys[synonym], str)):
            keys[key] = keys.pop(synonym)
    return keys


def read_description(path: Path) -> Description:
    keys = read_keys(path)
    if "kpt_shape" in keys:
        raise UserError(f"{path}: this is a keypoint dataset, whose rows would be misread as polygons.")
    # `text:` and `paths:` are ordinary words, and so is any near miss of `valid` beside a `val`.
    given = [*keys, *(key for key, split in SPLIT_KEYS.items() if split in map(SPLIT_KEYS.get, keys))]
    unused_keys([*given, "test", "download"], _READ_KEYS, path)

    written_root = str(keys.get("path") or "")
    root = find(written_root, [path.parent]) if written_root else None
    names, count = _classes(keys, path)
    description = Description(path, Path(root) if root else None, written_root, names, count, _bands(keys, path))
    entries = [
        (SPLIT_KEYS[key], str(written))
        for key, value in keys.items()
        if key in SPLIT_KEYS and value not in _NOTHING
        for written in (value if isinstance(value, list) else [value])
    ]
    _resolve(entries, description)
    if not entries and not (root and Path(root).is_dir()):
        if not written_root:
            raise UserError(f"{path}: it has no 'train' or 'val' key that says where the images are.")
        fetch = "\nAdd --download to fetch it." if isinstance(keys.get("download"), list) else ""
        raise UserError(f"{path}: {not_found(written_root, [path.parent])}{fetch}")
    return description


def _resolve(entries: list[tuple[str, str]], description: Description) -> None:
    """A path that is not as written is sought nearby, but what is found must not be, or hold, another entry's."""
    bases = [*filter(None, [description.root]), description.path.parent]
    places = {written: Path(found) for _, written in entries if (found := find(written, bases))}
    for split, written in entries:
        place = places.get(written)
        if place and not find_literally(written, bases):
            others = [other for text, other in places.items() if text != written]
            is_taken = any(other.is_relative_to(place) or place.is_relative_to(other) for other in others)
            if is_taken or (_names_split(written, split) and not _names_split(str(place), split)):
                place = None
        if place:
            description.found.setdefault(split, []).append(place)
        else:
            description.missing[split] = f"{description.path}: {split}: {not_found(written, bases)}"


def _names_split(path: str, split: str) -> bool:
    return split in map(split_named_by, path.replace("\\", "/").rstrip("/").split("/")[-2:])


def _bands(keys: dict[str, Any], path: Path) -> int | None:
    written = keys.get("channels", "")
    if written in _NOTHING:
        return None
    if written not in map(str, BAND_COUNTS):
        raise UserError(f"{path}: 'channels' must be 1 for grey, 3 for colour or 4, not '{written}'.")
    return int(written)


def _classes(keys: dict[str, Any], path: Path) -> tuple[list[str] | None, int | None]:
    """`names` as a list, a map from class id, or the name of a file; and their count, which `nc` may give alone."""
    written, count = keys.get("names"), str(keys.get("nc") or "").removesuffix(".0")
    if count and not (count.isascii() and count.isdigit() and len(count) < 9 and 0 < int(count) <= MAX_CLASSES):
        raise UserError(f"{path}: the class count must be a whole number from 1 to {MAX_CLASSES:,}, not '{count}'.")
    if not written:
        return None, int(count) if count else None

    if isinstance(written, str):
        if not re.search(r"\.(names|txt|labels)$", written):
            raise UserError(f"{path}: 'names' must be a list, such as names: [{written}].")
        if not (file := find(written, [path.parent])):
            raise UserError(f"{path}: names: {not_found(written, [path.parent])}")
        written = [name for _, name in read_lines(Path(file))]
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
    return [name.strip() for name in written] or None, len(written) or None
