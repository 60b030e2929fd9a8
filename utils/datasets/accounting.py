"""The check on every guess about a dataset: each image is read once, lies in one split and has labels of its own."""

import filecmp
import os
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import cache

import numpy as np

from repyolo.utils.datasets.indexing import Part
from repyolo.utils.datasets.inventory import Inventory, is_label_like, is_picture
from repyolo.utils.datasets.label_files import SUFFIXES
from repyolo.utils.datasets.labels import Source
from repyolo.utils.datasets.paths import stem_key
from repyolo.utils.datasets.readers import per_image
from repyolo.utils.datasets.records import Problem
from repyolo.utils.datasets.similarity import NEAR_IDENTICAL, directions, thumbnail
from repyolo.utils.image_files import BadImage

PRECEDENCE = ("val", "test", "train")  # which split keeps an image that several have


class Entry:
    """A source, what was read from it, and which of its images are kept."""

    def __init__(self, split: str, source: Source, part: Part) -> None:
        self.split, self.source, self.part = split, source, part
        self.files, self.label_files = list(part.split.files), list(part.label_files)
        self.keep = np.ones(len(self.files), bool)

    @property
    def has_own_label_files(self) -> bool:
        return self.source.read is per_image.read

    def kept(self) -> Iterable[int]:
        return np.flatnonzero(self.keep).tolist()


Image = tuple[Entry, int]


def settle(entries: list[Entry], inventory: Inventory, described_in: str | None) -> list[tuple[str, Problem]]:
    """Drop from each entry's `keep` what would make a result wrong. Returns each problem with its split.

    `described_in` is the user's own file, if that chose the splits.
    """
    audit = _Audit(sorted(entries, key=lambda entry: PRECEDENCE.index(entry.split)), described_in)
    audit.repeats_and_copies()
    audit.shared_label_files()
    audit.unlabelled_images(inventory)
    return audit.problems()


class _Audit:
    def __init__(self, entries: list[Entry], described_in: str | None) -> None:
        self.entries, self.described_in = entries, described_in
        self._found: dict[tuple[str, Problem], list[str]] = defaultdict(list)
        self._real_folder = cache(lambda folder: str(os.path.realpath(folder)))

    def problems(self) -> list[tuple[str, Problem]]:
        return [(split, problem._replace(files=tuple(files))) for (split, problem), files in self._found.items()]

    def _note(self, image: Image, message: str, leave_out: bool = False, is_error: bool = False) -> None:
        entry, index = image
        problem = Problem(is_error, str(entry.source.path), message, "image" if leave_out else "")
        self._found[entry.split, problem].append(entry.files[index])
        entry.keep[index] &= not leave_out

    def _place(self, image: Image) -> str:
        folder, _, name = image[0].files[image[1]].rpartition(os.sep)
        return self._real_folder(folder) + os.sep + name

    def _target(self, image: Image) -> str:
        return image[0].part.facts.links.get(image[0].files[image[1]]) or self._place(image)

    def _with_equal_checksums(self) -> Iterable[list[Image]]:
        """Only these can be one image, and in a sound dataset there are few."""
        checksums = np.concatenate([entry.part.checksums for entry in self.entries])
        _, kinds, counts = np.unique(checksums, return_inverse=True, return_counts=True)
        owners = np.repeat(np.arange(len(self.entries)), [len(entry.files) for entry in self.entries])
        places = np.concatenate([np.arange(len(entry.files)) for entry in self.entries])
        shared = np.flatnonzero(counts[kinds] > 1)
        alike: dict[int, list[Image]] = defaultdict(list)
        for kind, owner, place in zip(*(array[shared].tolist() for array in (kinds, owners, places)), strict=True):
            alike[kind].append((self.entries[owner], place))
        return alike.values()

    def repeats_and_copies(self) -> None:
        for images in self._with_equal_checksums():
            by_target: dict[str, list[Image]] = defaultdict(list)
            for image in images:
                by_target[self._target(image)].append(image)
            for mentions in by_target.values():
                if len(mentions) > 1:
                    self._one_file_mentioned_twice(mentions)
            self._copies_across_splits([mentions[0] for mentions in by_target.values()])

    def _one_file_mentioned_twice(self, mentions: list[Image]) -> None:
        def rank(image: Image) -> tuple[int, bool]:
            return PRECEDENCE.index(image[0].split), not image[0].part.split.counts[image[1]]

        first, *others = sorted(mentions, key=rank)
        seen = {(first[0].split, self._place(first))}
        for image in others:
            (entry, index), owner = image, first[0]
            key, splits = (entry.split, self._place(image)), {split for split, _ in seen}
            is_labelled_link = key not in seen and entry.has_own_label_files and entry.label_files[index]
            if entry.split in splits:
                if not is_labelled_link:  # a link with labels of its own is a deliberate repeat
                    self._note(image, f"these images are in the {entry.split} split already", leave_out=True)
            elif written := _stand_in_for(first, image):
                message = f"'{written}' was not found, and the folder most like it holds another split's images"
                self._note(image, message, is_error=True)
            elif self.described_in:
                message = f"{self.described_in} puts these images in the {owner.split} split too, so its AP is too high"
                self._note(image, message)
            else:
                self._note(image, f"these images belong to the {owner.split} split", leave_out=True)
            if entry.keep[index]:
                seen.add(key)

    def _copies_across_splits(self, images: list[Image]) -> None:
        (owner, position), *others = images
        for entry, index in others:
            if entry.split != owner.split and filecmp.cmp(owner.files[position], entry.files[index], shallow=False):
                self._note((entry, index), f"the {owner.split} split has copies of these images, so its AP is too high")

    def shared_label_files(self) -> None:
        """As `a.jpg` and `a.png` do. If they show different things, nothing says whose the labels are."""
        own = [entry for entry in self.entries if entry.has_own_label_files]
        counts = Counter(file for entry in own for file in entry.label_files)
        del counts[""]
        if len(counts) == counts.total():
            return
        sharers: dict[str, dict[str, Image]] = defaultdict(dict)
        for entry in own:
            for index in entry.kept():
                if counts[entry.label_files[index]] > 1:
                    sharers[entry.label_files[index]].setdefault(self._target((entry, index)), (entry, index))
        for label_file, by_target in sharers.items():
            first, *others = by_target.values()
            if others and _show_the_same([entry.files[index] for entry, index in by_target.values()]):
                for image in others:
                    self._note(image, f"this repeats the picture that {label_file} labels", leave_out=True)
            elif others:
                for image in (first, *others):
                    self._note(image, f"different pictures share the label file {label_file}", leave_out=True)

    def unlabelled_images(self, inventory: Inventory) -> None:
        """An image without labels teaches that it has no objects, which is wrong if its labels were only not found."""
        has_boxes = any(len(entry.part.split.boxes) for entry in self.entries)
        stray_labels = _StrayLabels(inventory, self.entries)
        for entry in self.entries:
            if not has_boxes or (entry.split == "test" and not len(entry.part.split.boxes)):
                continue
            is_labelled = entry.part.split.counts > 0
            if entry.has_own_label_files:
                is_labelled |= np.array([bool(file) for file in entry.label_files], bool)
            unlabelled: dict[str, list[int]] = defaultdict(list)
            for index in np.flatnonzero(entry.keep & ~is_labelled).tolist():
                unlabelled[entry.files[index].rpartition(os.sep)[0]].append(index)
            sizes = Counter(file.rpartition(os.sep)[0] for file in entry.files) if unlabelled else Counter()
            for folder, indices in unlabelled.items():
                strays = stray_labels.among(entry.part.facts.label_folders.get(folder, []))
                for index in indices:
                    if len(strays) >= max(2, len(indices) / 2):
                        message = f"these images have no label file, while {len(strays):,} label files such as "
                        self._note((entry, index), f"{message}{strays[0]} have no image; make the names match", True)
                    elif len(indices) == sizes[folder]:
                        self._note((entry, index), f"no image in {folder} has labels, so all count as background")


class _StrayLabels:
    """Label files that no image reads, and that no image is even named like."""

    def __init__(self, inventory: Inventory, entries: list[Entry]) -> None:
        self._inventory, self._entries = inventory, entries
        self._in_folder, self._taken = cache(self._list), cache(self._list_taken)

    def among(self, folders: list[str]) -> list[str]:
        return [path for folder in folders for path in self._in_folder(folder)]

    def _list_taken(self) -> tuple[set[str], set[str]]:
        stems = {stem_key(name) for names in self._inventory.values() for name in names if is_picture(name)}
        return stems, {file for entry in self._entries for file in entry.label_files}

    def _list(self, folder: str) -> list[str]:
        stems, read = self._taken()
        names = [name for name in sorted(os.listdir(folder)) if name.lower().endswith(SUFFIXES) and is_label_like(name)]
        paths = [folder + os.sep + name for name in names if stem_key(name) not in stems and name != "classes.txt"]
        return [path for path in paths if path not in read and os.path.getsize(path)]


def _stand_in_for(first: Image, second: Image) -> str:
    """The folder as written, if these two mentions meet only because a folder that is missing was guessed."""
    written = [
        entry.part.facts.relocated.get(os.path.dirname(entry.files[index]), "") for entry, index in (first, second)
    ]
    return "" if written[0] == written[1] else written[0] or written[1]


def _show_the_same(files: list[str]) -> bool:
    try:
        thumbnails = np.array([np.frombuffer(thumbnail(file), np.uint8) for file in files])
    except BadImage:
        return False
    vectors = directions(thumbnails)
    return bool(((vectors @ vectors[0] > NEAR_IDENTICAL) | (thumbnails == thumbnails[0]).all(1)).all())
