"""Reading every source of a dataset, and joining them under one list of classes."""

import hashlib
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from repyolo.utils.datasets.cache import read_source
from repyolo.utils.datasets.indexing import Part
from repyolo.utils.datasets.labels import Source
from repyolo.utils.datasets.layout import Layout, find_layout
from repyolo.utils.datasets.readers import yolo
from repyolo.utils.datasets.records import Dataset, Problem, Split, Texts
from repyolo.utils.system.console import log
from repyolo.utils.system.errors import UserError, first_few
from repyolo.utils.system.files import find_shipped

VALIDATION_SHARE = 0.2
MOST_VALIDATION_IMAGES = 5000
PROBLEMS_SHOWN = 30


def load_dataset(path: str | Path, wanted: Sequence[str] = ("train", "val")) -> Dataset:
    """The `wanted` splits. Warnings are logged; errors are raised, all at once."""
    dataset = read_dataset(path, wanted)
    report(dataset.problems)
    return dataset


def report(problems: list[Problem], limit: int | None = PROBLEMS_SHOWN) -> None:
    def listed(chosen: list[Problem]) -> list[str]:
        lines = [f"{problem}{' (left out)' if problem.left_out else ''}" for problem in chosen[:limit]]
        hidden = len(chosen) - len(lines)
        return lines + ([f"and {hidden:,} more; train.py --check-data lists them all"] if hidden else [])

    for line in listed([problem for problem in problems if not problem.is_error]):
        log.warning(line)
    if left_out := Counter(problem.left_out for problem in problems if problem.left_out):
        log.warning(f"images left out: {left_out['image']:,}; boxes left out: {left_out['box']:,}")
    if errors := [problem for problem in problems if problem.is_error]:
        heading = [f"the dataset has {len(errors):,} errors:"] if len(errors) > 1 else []
        raise UserError("\n  ".join(heading + listed(errors)))


def read_dataset(path: str | Path, wanted: Sequence[str] | None = None) -> Dataset:
    """As `load_dataset`, but problems are only collected. Without `wanted`, every split that exists is read."""
    layout = find_layout(find_shipped(path, "data"))
    wanted = wanted or ["train", "val", *(["test"] if "test" in layout.sources else [])]
    holds_out = "val" not in layout.sources and "val" not in layout.missing
    needed = {"train" if split == "val" and holds_out else split for split in wanted}
    if absent := sorted(split for split in needed if split in layout.missing or split not in layout.sources):
        raise UserError("\n".join(layout.missing.get(split, f"{path}: it has no {split} split.") for split in absent))
    if "val" in layout.sources and "val" not in layout.missing:
        needed.add("val")  # it may be the only split that names the classes and gives their ids

    if layout.names is None and all(source.read is yolo.read for found in layout.sources.values() for source in found):
        needed |= layout.sources.keys() & {"train"}  # with no names, only its highest id gives the class count

    order: list[str] = [split for split in ("train", "val", "test") if split in needed]
    parts = {split: [_read(source, layout) for source in layout.sources[split]] for split in order}
    every_part = [part for split in order for part in parts[split]]
    names = layout.names or _names_of(every_part)
    problems = [
        problem for split in order if split in wanted or holds_out for p in parts[split] for problem in p.problems
    ]
    splits = {
        split: _with_unique_ids(Split.joined([_renumbered(part, names, path, problems) for part in parts[split]]))
        for split in order
    }
    if holds_out and "train" in splits:
        splits["train"], splits["val"] = _hold_out(splits["train"], path)
    splits = {split: splits[split] for split in wanted}
    if not any(problem.is_error for problem in problems):
        problems += _empty_splits(splits, layout)
    return Dataset(str(path), names, _category_ids(every_part, names), splits, problems)


def _read(source: Source, layout: Layout) -> Part:
    try:
        part = read_source(source, len(layout.names) if layout.names else None)
    except OSError as error:
        raise UserError(f"{error.filename or source.path}: cannot be read: {error.strerror}.") from error
    if source.instead_of and layout.names and set(part.names or ()) != set(layout.names):
        if len(part.names or ()) != len(layout.names):
            return _read(source.instead_of, layout)
        part.names = layout.names  # Darknet's spellings, such as `motorbike`, in COCO's order
    return part


def _names_of(parts: list[Part]) -> list[str]:
    with_ids = [name for part in parts if part.category_ids for name in part.names or ()]
    without_ids = sorted(name for part in parts if not part.category_ids for name in part.names or ())
    if named := list(dict.fromkeys(with_ids + without_ids)):
        return named
    return [str(index) for index in range(1 + max(int(part.split.boxes["cls"].max(initial=0)) for part in parts))]


def _renumbered(part: Part, names: list[str], path: str | Path, problems: list[Problem]) -> Split:
    used = np.unique(part.split.boxes["cls"]).tolist()
    if part.names is None and used and used[-1] >= len(names):
        problems.append(Problem(True, str(path), f"class {used[-1]} is used, but only {len(names)} classes are named"))
    if part.names is None or part.names == names:
        return part.split
    position = {name: index for index, name in enumerate(names)}
    if unknown := [part.names[index] for index in used if part.names[index] not in position]:
        problems.append(Problem(True, str(path), f"the labels have classes that 'names' lacks: {first_few(unknown)}"))
    return part.split.with_classes([position.get(name, 0) for name in part.names])


def _category_ids(parts: list[Part], names: list[str]) -> list[int | str]:
    own = {name: id_ for part in parts for name, id_ in zip(part.names or (), part.category_ids or (), strict=False)}
    return [own.get(name, index) for index, name in enumerate(names)]


def _with_unique_ids(split: Split) -> Split:
    """Several folders or files may repeat an id, and then only the position tells images apart."""
    if len(set(split.image_ids)) == len(split):
        return split
    return replace(split, image_ids=Texts.of([str(index) for index in range(len(split))]))


def _hold_out(split: Split, path: str | Path) -> tuple[Split, Split]:
    """Choose by a hash of the name, which survives moving the dataset, and mostly survives adding to it."""
    if len(split) < 2:
        raise UserError(f"{path}: it has no validation split, and too few images ({len(split)}) to set one aside.")
    # Roboflow's augmented copies of a photograph differ only after `.rf.`, and belong on one side.
    keys = [os.path.basename(file).partition(".rf.")[0].rsplit(".", 1)[0] for file in split.files]
    ranks = np.array([hashlib.sha256(ascii(key).encode()).hexdigest()[:16] for key in keys])
    count = min(max(round(VALIDATION_SHARE * len(split)), 1), MOST_VALIDATION_IMAGES)
    held = ranks <= np.sort(ranks)[count - 1]
    log.info(
        f"{path} has no validation split: {held.sum():,} of its {len(split):,} images are set aside, always the same."
    )
    return split.subset(~held), split.subset(held)


def _empty_splits(splits: dict[str, Split], layout: Layout) -> list[Problem]:
    problems = []
    for name, split in splits.items():
        where = first_few(source.path for source in layout.sources.get(name, layout.sources.get("train", [])))
        if not len(split):
            problems.append(Problem(True, where, f"the {name} split has no readable images"))
        elif not len(split.boxes) and name != "test":
            hint = "Labels are looked for beside each image, and under labels/ in place of the last images/"
            problems.append(Problem(True, where, f"the {name} split has {len(split):,} images but no boxes. {hint}"))
    return problems
