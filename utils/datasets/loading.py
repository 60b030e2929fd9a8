"""Reading every source of a dataset, checking the whole, and joining it into splits under one list of classes."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from repyolo.utils.datasets.accounting import Entry, settle
from repyolo.utils.datasets.cache import read_source
from repyolo.utils.datasets.indexing import Part
from repyolo.utils.datasets.inventory import Inventory, is_picture, take_inventory
from repyolo.utils.datasets.labels import Source
from repyolo.utils.datasets.layout import Layout, find_layout
from repyolo.utils.datasets.leftovers import IN_NO_SPLIT, UNREAD_KIND, name_leftovers
from repyolo.utils.datasets.names import Classes, ClassList, reorders
from repyolo.utils.datasets.paths import class_list_in, read_lines
from repyolo.utils.datasets.records import Dataset, Problem, Split, Texts
from repyolo.utils.datasets.splitting import Pool, divide, near_duplicates
from repyolo.utils.system.console import log
from repyolo.utils.system.errors import UserError, first_few
from repyolo.utils.system.files import find_shipped

SPLITS = ("train", "val", "test")
PROBLEMS_SHOWN = 30
FILES_WORTH_READING_ALL = 5000  # in a larger dataset, scoring one split does not wait for the others


def load_dataset(
    path: str | Path, wanted: Sequence[str] = ("train", "val"), held_out: Sequence[str] | None = None
) -> Dataset:
    """The `wanted` splits. Their origins and warnings are logged; errors are raised, all at once.

    A dataset without a validation split has one set aside. To score models on it, give each one's `held_out`.
    """
    dataset = read_dataset(path, wanted, held_out)
    report(dataset)
    return dataset


def report(dataset: Dataset, limit: int | None = PROBLEMS_SHOWN) -> None:
    def listed(chosen: list[Problem]) -> list[str]:
        lines = [f"{problem}{' (left out)' if problem.left_out else ''}" for problem in chosen[:limit]]
        hidden = len(chosen) - len(lines)
        return lines + ([f"and {hidden:,} more; train.py --check-data lists them all"] if hidden else [])

    for split, origin in dataset.origins.items():
        log.info(f"{split}: {origin}")
    for line in listed(dataset.notes):
        log.info(f"Not used: {line}")
    # What concerns whole folders comes first, so that a flood of faulty boxes cannot hide it.
    warnings = sorted((one for one in dataset.problems if not one.is_error), key=lambda one: not one.files)
    for line in listed(warnings):
        log.warning(line)
    if left_out := count_left_out(dataset.problems):
        log.warning(f"images left out: {left_out['image']:,}; boxes left out: {left_out['box']:,}")
    if errors := [problem for problem in dataset.problems if problem.is_error]:
        heading = [f"the dataset has {len(errors):,} errors:"] if len(errors) > 1 else []
        raise UserError("\n  ".join(heading + listed(errors)))


def count_left_out(problems: Sequence[Problem]) -> Counter[str]:
    return Counter(problem.left_out for problem in problems if problem.left_out for _ in problem.files or [None])


def read_dataset(
    path: str | Path, wanted: Sequence[str] | None = None, held_out: Sequence[str] | None = None
) -> Dataset:
    """As `load_dataset`, but problems are only collected. Without `wanted`, every split and every pixel is read."""
    try:
        return _Reading(path, wanted, held_out).dataset()
    except OSError as error:
        raise UserError(f"{error.filename or path}: cannot be read: {error.strerror}.") from error


class _Reading:
    def __init__(self, path: str | Path, wanted: Sequence[str] | None, held_out: Sequence[str] | None) -> None:
        self.path, self.held_out, self.is_thorough = path, held_out, wanted is None
        self.layout = layout = find_layout(find_shipped(path, "data"))
        self.wanted = list(wanted or ["train", "val"])
        self.inventory: Inventory = take_inventory(layout.homes)
        self.root_list = _root_class_list(layout)
        described = layout.description
        self.names = described.names if described else None
        self.class_count = (described and described.class_count) or (self.root_list and len(self.root_list.names))
        self.entries: list[Entry] = []
        self.problems: list[Problem] = []
        self.unread: dict[str, str] = {}  # splits, and why

    def dataset(self) -> Dataset:
        self._read_splits()
        self._settle()
        classes = self._classes()
        pools = {split: self._pool(split, classes) for split in SPLITS if any(e.split == split for e in self.entries)}
        self.problems += classes.problems
        if self.is_thorough:
            self.problems += near_duplicates(pools)
        record = ""
        if self._needs_dividing(pools):
            pools, record = divide(pools, self.layout, self.held_out, self.path)

        returned = [split for split in SPLITS if split in self.wanted or (self.is_thorough and pools.get(split))]
        splits = {split: _with_unique_ids(pools[split].split) for split in returned}
        origins = {split: f"{len(splits[split]):,} images, {pools[split].origin}" for split in returned}
        notes = self._name_leftovers()
        if not any(problem.is_error for problem in self.problems):
            self.problems += self._empty_splits(splits)
        if self.is_thorough:
            origins |= {split: f"not read. {reason.splitlines()[0]}" for split, reason in self.unread.items()}
        bands = self.layout.description.bands if self.layout.description else None
        facts = classes.names, classes.category_ids, splits, self.problems, classes.has_names
        return Dataset(str(self.path), *facts, bands, origins, notes, record)

    def _filled_splits(self) -> set[str]:
        """A split whose images could not be read has an error of its own coming, and is not merely empty."""
        return {one.split for one in self.entries if one.keep.any() or (one.part.facts.problems and not one.files)}

    def _needs_dividing(self, pools: dict[str, Pool]) -> bool:
        lacks_val = "val" not in self._filled_splits() and "val" not in self.unread
        return lacks_val and "train" in pools and self.wanted != ["test"]

    def _read_splits(self) -> None:
        layout, wanted = self.layout, self.wanted
        has_val = "val" in layout.sources or "val" in layout.missing
        needed = {"train" if split == "val" and not has_val else split for split in wanted}
        if absent := sorted(split for split in needed if split in layout.missing or split not in layout.sources):
            raise UserError("\n".join(layout.missing.get(s, f"{self.path}: it has no {s} split.") for s in absent))
        self._read("val", "val" in needed)  # it may be the only split that names the classes and gives their ids
        lacks_val = "val" not in self._filled_splits() and "val" not in layout.missing
        is_small = sum(map(len, self.inventory.values())) < FILES_WORTH_READING_ALL
        reads_all = "train" in wanted or is_small or (lacks_val and "val" in wanted)
        # With no names, only the highest id of the training split gives the class count.
        lacks_names = not (
            self.class_count or any(e.part.facts.names or e.part.facts.class_lists for e in self.entries)
        )
        for split in ("train", "test"):
            if reads_all or split in needed or (split == "train" and lacks_names):
                self._read(split, split in needed, lacks_val and split == "train" and self._needs_thumbnails())
            elif split in layout.sources:
                self.unread[split] = "This job does not need it."

    def _needs_thumbnails(self) -> bool:
        return self.held_out is None or any(self.held_out)

    def _read(self, split: str, needed: bool, decode: bool = False) -> None:
        try:
            if split in self.layout.missing:
                self.unread[split] = self.layout.missing[split]
                return
            sources = self.layout.sources.get(split, [])
            self.entries += [self._entry(split, source, decode or self.is_thorough) for source in sources]
        except UserError as error:
            if needed:
                raise
            self.unread[split] = str(error)

    def _entry(self, split: str, source: Source, decode: bool) -> Entry:
        part = read_source(source, self.class_count or None, decode)
        if source.instead_of and self.names and set(part.facts.names) != set(self.names):
            if len(part.facts.names) != len(self.names):
                return self._entry(split, source.instead_of, decode)
            part.facts.names = self.names  # Darknet's spellings, such as `motorbike`, in COCO's order
        return Entry(split, source, part)

    def _settle(self) -> None:
        described = self.layout.description
        found = settle(self.entries, self.inventory, str(described.path) if described and described.found else None)
        if "val" in self._filled_splits() and not self.layout.is_described:
            training = [entry for entry in self.entries if entry.split == "train"]
            if any(entry.files for entry in training) and not any(entry.keep.any() for entry in training):
                # Two names for the same images are no split.
                self.entries = [self._entry("train", entry.source, decode=True) for entry in training]
                found = settle(self.entries, self.inventory, None)
        concerned = {*self.wanted, *([] if "val" in self._filled_splits() else ["train"])}
        for entry in self.entries:
            if entry.split in concerned or self.is_thorough:
                self.problems += entry.part.facts.problems + self._extra_bands(entry.part)
        # An overlap is noted on the split that does not keep the image, but it is the other's score that suffers.
        self.problems += [
            problem for split, problem in found if split in concerned or "split" in problem.message or self.is_thorough
        ]

    def _extra_bands(self, part: Part) -> list[Problem]:
        if not part.facts.extra_bands or (self.layout.description and self.layout.description.bands):
            return []
        message = "only the first three bands of these images are read; for four, put 'channels: 4' in a dataset YAML"
        return [Problem(False, str(self.path), message, "", tuple(part.facts.extra_bands))]

    def _classes(self) -> Classes:
        parts = [entry.part for split in SPLITS for entry in self.entries if entry.split == split]
        listed = self.root_list if any(part.facts.numbered for part in parts) else None
        if self.layout.description and self.names:
            stated: ClassList | None = ClassList(f"'names' in {self.layout.description.path}", self.names)
            if listed and reorders(listed.names, self.names):
                message = (
                    f"it has the classes in another order than {self.layout.description.path}. Correct one of them"
                )
                self.problems.append(Problem(True, listed.origin, message))
        else:
            stated = listed
        return Classes(parts, stated, self.class_count or None, self.path)

    def _pool(self, split: str, classes: Classes) -> Pool:
        entries = [entry for entry in self.entries if entry.split == split]
        parts = [entry.part.subset(entry.keep) for entry in entries]
        known = len(classes.problems)
        splits = [classes.renumbered(part) for part in parts]
        if not (split in self.wanted or self.is_thorough or (split == "train" and "val" not in self._filled_splits())):
            del classes.problems[known:]
        formats = sorted({title for part in parts for title in part.facts.formats})
        origin = f"from {first_few(entry.source.path for entry in entries)} ({', '.join(formats) or 'no labels'})"
        return Pool.joined(splits, parts, origin)

    def _name_leftovers(self) -> list[Problem]:
        also_used = [self.root_list.origin] if self.root_list else []
        if self.layout.description:
            also_used.append(str(self.layout.description.path))
        is_complete = not self.unread.keys() & self.layout.sources.keys() or self.is_thorough
        warnings, notes = name_leftovers(self.inventory, self.entries, also_used, is_complete)
        self.problems += warnings
        return notes

    def _empty_splits(self, splits: dict[str, Split]) -> list[Problem]:
        problems = []
        for name, split in splits.items():
            entries = [entry for entry in self.entries if entry.split == name] or self.entries
            where = first_few(entry.source.path for entry in entries)
            if not len(split):
                problems.append(Problem(True, where, f"the {name} split has no readable images"))
            elif not len(split.boxes) and name != "test":
                cause = f"the {name} split has {len(split):,} images but no boxes. {self._why_no_boxes(entries)}"
                problems.append(Problem(True, where, cause))
        return problems

    def _why_no_boxes(self, entries: list[Entry]) -> str:
        read = sorted({file for entry in entries for file in entry.label_files} - {""})
        about_labels = (
            one for one in self.problems if not one.left_out and one.message not in (IN_NO_SPLIT, UNREAD_KIND)
        )
        unread = [file for problem in about_labels for file in problem.files if not is_picture(file)]
        causes = []
        if read and any(len(entry.part.split.boxes) for entry in entries):
            return "The images that were set aside have none. Label more images, or give a validation split"
        if read:
            causes.append(f"{len(read):,} label files were found, and all are empty of boxes: {first_few(read, 3)}")
            causes.append("If the objects are polygons, export them in a format that keeps those, such as COCO JSON")
        if unread:
            causes.append(
                f"These files were found, and their format or place is not one that is read: {first_few(unread)}"
            )
        if not read:
            causes.append("Labels are looked for beside each image, and under labels/ in place of the last images/")
        return ". ".join(causes)


def _root_class_list(layout: Layout) -> ClassList | None:
    file = class_list_in(layout.root)
    names = [name for _, name in read_lines(file)] if file else []
    return ClassList(str(file), names) if names else None


def _with_unique_ids(split: Split) -> Split:
    """Several folders or files may repeat an id, and then only the position tells images apart."""
    if len(set(split.image_ids)) == len(split):
        return split
    return replace(split, image_ids=Texts.of([str(index) for index in range(len(split))]))
