"""The record that every dataset format is read into. It is a few flat arrays, so loader workers share it."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from repyolo.utils.system.errors import first_few

ORDINARY, CROWD, DIFFICULT = 0, 1, 2
BOX = np.dtype([("xywh", np.float64, 4), ("area", np.float64), ("cls", np.int32), ("kind", np.uint8)])
IGNORED_REGION = np.dtype([("xywh", np.float64, 4), ("image", np.int64)])


def corners_of(boxes: NDArray[np.void]) -> NDArray[np.float64]:
    corner, extent = boxes["xywh"][:, :2], boxes["xywh"][:, 2:]
    return np.hstack([corner, corner + extent])


class Problem(NamedTuple):
    """An error stops the job. After a warning it goes on, without the image or box if `left_out` names one."""

    is_error: bool
    where: str  # file, or file:line
    message: str
    left_out: str = ""
    files: tuple[str, ...] = ()  # if it is about several

    def __str__(self) -> str:
        names = (file.removeprefix(self.where + os.sep) for file in self.files)
        return f"{self.where}: {self.message}" + (f": {first_few(names)}" if self.files else "")


class Texts:
    """Many strings in one array. Each forked worker would copy a list, by touching its reference counts."""

    def __init__(self, packed: NDArray[np.uint8]) -> None:
        self.packed = packed
        self._ends = np.flatnonzero(packed == 0)

    @staticmethod
    def of(texts: Sequence[str]) -> "Texts":
        return Texts(np.frombuffer("\0".join([*texts, ""]).encode(errors="surrogatepass"), np.uint8))

    def __len__(self) -> int:
        return len(self._ends)

    def __getitem__(self, index: int) -> str:
        start = self._ends[index - 1] + 1 if index else 0
        return self.packed[start : self._ends[index]].tobytes().decode(errors="surrogatepass")

    def __iter__(self) -> Iterator[str]:
        return iter(self.packed.tobytes().decode(errors="surrogatepass").split("\0")[:-1])

    def subset(self, keep: NDArray[np.bool_]) -> "Texts":
        return Texts(self.packed[np.repeat(keep, np.diff(self._ends, prepend=-1))])


@dataclass(frozen=True)
class Split:
    """Images and their boxes. Boxes are corner, width and height in pixels of the upright image."""

    files: Texts
    image_ids: Texts  # as JSON: the dataset's own ids where it has them
    sizes: NDArray[np.int32]  # N x 2: width, height
    counts: NDArray[np.int64]  # boxes in each image
    boxes: NDArray[np.void]  # of dtype BOX, in image order
    regions: NDArray[np.void] = field(default_factory=lambda: np.empty(0, IGNORED_REGION))  # where nothing counts
    _ends: NDArray[np.int64] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_ends", np.cumsum(self.counts))

    def __len__(self) -> int:
        return len(self.counts)

    @property
    def image_of_box(self) -> NDArray[np.int64]:
        return np.repeat(np.arange(len(self)), self.counts)

    def size(self, index: int) -> tuple[int, int]:
        width, height = self.sizes[index].tolist()
        return width, height

    def boxes_of(self, index: int) -> NDArray[np.void]:
        return self.boxes[self._ends[index] - self.counts[index] : self._ends[index]]

    def subset(self, keep: NDArray[np.bool_]) -> "Split":
        if keep.all():
            return self
        boxes, regions = self.boxes[np.repeat(keep, self.counts)], self.regions[keep[self.regions["image"]]]
        regions["image"] = (np.cumsum(keep) - 1)[regions["image"]]
        files, image_ids = self.files.subset(keep), self.image_ids.subset(keep)
        return Split(files, image_ids, self.sizes[keep], self.counts[keep], boxes, regions)

    def digest(self) -> str:
        """Changes with the labels, and with the images' names, sizes and lengths; not with where they lie."""
        files = [(os.path.basename(file), os.path.getsize(file)) for file in self.files]
        parts = [
            ascii(files).encode(),
            *(array.tobytes() for array in (self.sizes, self.counts, self.boxes, self.regions)),
        ]
        return hashlib.sha256(b"".join(parts)).hexdigest()

    def with_classes(self, new_class: Sequence[int]) -> "Split":
        if list(new_class) == list(range(len(new_class))):
            return self
        boxes = self.boxes.copy()
        boxes["cls"] = np.array(new_class, np.int32)[boxes["cls"]]
        return replace(self, boxes=boxes)

    @staticmethod
    def joined(parts: Sequence["Split"]) -> "Split":
        if len(parts) == 1:
            return parts[0]
        regions = np.concatenate([part.regions for part in parts])
        firsts = np.cumsum([0, *map(len, parts[:-1])])
        regions["image"] += np.repeat(firsts, [len(part.regions) for part in parts])
        return Split(
            Texts(np.concatenate([part.files.packed for part in parts])),
            Texts(np.concatenate([part.image_ids.packed for part in parts])),
            np.concatenate([part.sizes for part in parts]),
            np.concatenate([part.counts for part in parts]),
            np.concatenate([part.boxes for part in parts]),
            regions,
        )


@dataclass(frozen=True)
class Dataset:
    origin: str
    names: list[str]
    category_ids: list[int | str]  # the dataset's own id of each class
    splits: dict[str, Split]
    problems: list[Problem]
    has_names: bool = True  # or `names` only count the classes
    bands: int | None = None  # if the dataset's YAML says
    origins: dict[str, str] = field(default_factory=dict)  # where each split came from, in words
    notes: list[Problem] = field(default_factory=list)  # files that are not used, for a good reason
    held_out: str = ""  # for a checkpoint to keep, if the validation split was set aside; see holdout.py

    def as_one_class(self) -> "Dataset":
        splits = {name: split.with_classes([0] * len(self.names)) for name, split in self.splits.items()}
        if len(self.names) == 1:
            return self
        return replace(self, names=["item"], category_ids=[0], splits=splits)
