"""What a format's reader reports: the labels as written, before any image is opened."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from repyolo.utils.datasets.records import ORDINARY, Problem

MAX_BOXES_PER_IMAGE = 100_000
MAX_LABEL_BYTES = 32 * 2**20
MAX_CLASSES = 50_000

COLUMNS = ("image", "line", "cls", "kind", "area", "x", "y", "width", "height")
REGION = 3  # a kind of row that is no object: detections of any class inside it count for nothing

Box = tuple[float, ...]  # corner, width and height


class Coding(NamedTuple):
    """How one image's rows are written."""

    in_fractions: bool = False  # of the image's size; otherwise pixels
    numbered: bool = False  # `cls` is the file's own number; otherwise it indexes `Labels.names`
    class_list: str = ""  # the file that names those numbers, if they have one of their own


@dataclass
class Labels:
    names: dict[str, int] = field(default_factory=dict)  # the position of each class that the format names
    category_ids: list[int | str] | None = None  # of `names`, if the format declares its classes in an order
    class_lists: dict[str, list[str]] = field(default_factory=dict)  # by file
    line_prefix: str = ":"  # between a file's name and the position in it
    images: list[str] = field(default_factory=list)
    image_ids: list[int | str | None] = field(default_factory=list)
    label_files: list[str] = field(default_factory=list)
    codings: list[Coding] = field(default_factory=list)
    stated_sizes: list[tuple[float, float]] = field(default_factory=list)  # 0, 0 if unknown
    rows: "array[float]" = field(default_factory=lambda: array("d"))  # COLUMNS, row after row
    formats: set[str] = field(default_factory=set)
    label_folders: dict[str, list[str]] = field(default_factory=dict)  # where each folder's label files were sought
    relocated: dict[str, str] = field(default_factory=dict)  # folders that stand in for one that is not as written
    watched: list[str] = field(default_factory=list)  # further files and folders that the result depends on
    problems: list[Problem] = field(default_factory=list)

    def add_image(
        self, path: str, label_file: str = "", size: tuple[float, float] = (0, 0), image_id: int | str | None = None
    ) -> int:
        self.images.append(path)
        self.label_files.append(label_file)
        self.codings.append(_NAMED_PIXELS)
        self.stated_sizes.append(size)
        self.image_ids.append(image_id)
        return len(self.images) - 1

    def add_box(self, image: int, line: int, cls: float, box: Box, kind: int = ORDINARY, area: float = 0) -> None:
        self.rows.extend((image, line, cls, kind, area, *box))

    def add_named(self, image: int, line: int, name: str, box: Box, kind: int = ORDINARY) -> None:
        self.add_box(image, line, self.names.setdefault(name.strip(), len(self.names)), box, kind)

    def declare(self, names: Sequence[str], ids: Sequence[int | str]) -> None:
        """For a format that lists its classes. A name that is listed twice is one class."""
        first_ids = dict(zip(reversed(names), reversed(ids), strict=True))
        self.names = {name: position for position, name in enumerate(dict.fromkeys(names))}
        self.category_ids = [first_ids[name] for name in self.names]

    def error(self, where: object, message: str) -> None:
        self.problems.append(Problem(True, str(where), message))

    def warn(self, where: object, message: str, left_out: str = "", files: Sequence[str] = ()) -> None:
        self.problems.append(Problem(False, str(where), message, left_out, tuple(files)))


_NAMED_PIXELS = Coding()


@dataclass(frozen=True)
class Source:
    """One folder, list or annotation file of a split, and the reader for its format."""

    read: Callable[["Source"], Labels]
    path: Path
    root: Path  # the dataset's folder
    images: Path | None = None  # where the images lie, if the layout says and `path` does not
    listed_in: Path | None = None  # a list that narrows an annotation file's images
    instead_of: "Source | None" = None  # text labels of the same images, to read if this file has other classes
