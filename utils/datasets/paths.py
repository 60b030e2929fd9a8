"""Finding what a dataset's files point to, wherever and on whatever computer they were written."""

import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

from repyolo.utils.images import is_image_name
from repyolo.utils.system.files import read_text

MAX_LIST_BYTES = 2**30

_SPLIT_WORDS = {"train": "train|training|trainval", "val": "val|valid|validation", "test": "test|testing"}
_VAL_FOLDER = re.compile(rf"(?<![^/])({_SPLIT_WORDS['val']})(?=/|$|\.txt$)")


def split_named_by(name: str) -> str | None:
    """`train2017`, `instances_val.json` and `Valid` each name a split."""
    words = re.findall(r"[a-z]+", name.lower())
    return next((split for split, known in _SPLIT_WORDS.items() if set(words) & set(known.split("|"))), None)


def places(written: str, bases: Sequence[Path]) -> Iterator[str]:
    """Where a path may lead, most likely first: as written from each base, then with leading folders dropped."""
    text = os.path.expanduser(written.strip().replace("\\", "/")).rstrip("/") or "."
    if re.fullmatch(r"\.\./(train|valid|test)/images", text):  # Roboflow means a folder beside the YAML
        yield os.path.join(bases[0], text[3:])
    spellings = dict.fromkeys([text, *(_VAL_FOLDER.sub(word, text) for word in ("val", "valid", "validation"))])
    for spelling in spellings:
        for base in [*bases, Path.cwd()]:
            yield os.path.normpath(os.path.join(base, spelling))
    for dropped in range(1, text.count("/") + 1):
        for spelling in spellings:
            for base in bases:
                yield os.path.normpath(os.path.join(base, *spelling.split("/")[dropped:]))


def find(written: str, bases: Sequence[Path]) -> str | None:
    return next(filter(os.path.exists, places(written, bases)), None)


def not_found(written: str, bases: Sequence[Path]) -> str:
    return f"'{written}' was not found. Tried:" + "".join(f"\n    {p}" for p in dict.fromkeys(places(written, bases)))


class ImageFinder:
    """Resolves many image paths, searching once for each folder that they name."""

    def __init__(self, bases: Sequence[Path]) -> None:
        self.bases = bases
        self._folders: dict[str, str] = {}

    def __call__(self, written: str) -> str | None:
        folder, _, name = written.replace("\\", "/").rpartition("/")
        if folder not in self._folders:
            found = find(written, self.bases)
            if found is None:
                return None
            self._folders[folder] = os.path.dirname(found) + os.sep
        return self._folders[folder] + name

    @property
    def folders(self) -> list[str]:
        return [*self._folders.values(), *map(str, self.bases)]


def visible(folder: Path) -> list[Path]:
    """A folder's entries, less hidden files and what macOS adds to archives."""
    return [folder / name for name in sorted(listing(folder)) if not name.startswith((".", "__MACOSX"))]


def listing(folder: str | Path) -> list[str]:
    return os.listdir(folder) if os.path.isdir(folder) else []


def child(folder: Path, name: str) -> Path | None:
    """The entry of that name in any case."""
    return next((folder / entry for entry in sorted(listing(folder)) if entry.lower() == name.lower()), None)


def walk_images(top: Path) -> tuple[list[str], list[str]]:
    """Every image below `top`, sorted, and the folders that were searched."""
    images, folders, seen = [], [], set()
    for folder, children, names in os.walk(top, followlinks=True):
        real = os.path.realpath(folder)
        children[:] = [] if real in seen else sorted(c for c in children if not c.startswith((".", "__MACOSX")))
        if real not in seen:
            seen.add(real)
            folders.append(folder)
            images += [folder + os.sep + name for name in sorted(names) if is_image_name(name)]
    return images, folders


def stem_key(name: str) -> str:
    """A file's name less its extension. macOS stores accents apart from their letters; other systems do not."""
    return unicodedata.normalize("NFC", name.rpartition(".")[0])


def read_lines(path: Path) -> list[tuple[int, str]]:
    """The lines of a list that say something, with their numbers."""
    lines = enumerate(map(str.strip, read_text(path, MAX_LIST_BYTES).splitlines()), 1)
    return [(number, line) for number, line in lines if line]
