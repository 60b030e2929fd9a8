"""Finding what a dataset's files point to, wherever and on whatever computer they were written."""

import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

from repyolo.utils.image_files import is_image_name
from repyolo.utils.system.files import read_text
from repyolo.utils.system.runs import is_run_folder

MAX_LIST_BYTES = 2**30

IMAGE_FOLDERS = ("images", "jpegimages", "image_2", "image", "img", "imgs")

_SPLIT_WORDS = {"val": "val|valid|validation", "test": "test|testing", "train": "train|training|trainval"}
_VAL_FOLDER = re.compile(rf"(?<![^/])({_SPLIT_WORDS['val']})(?=/|$|\.txt$)")
_NO_DATA_FOLDERS = ("__MACOSX", "__pycache__", "node_modules", "site-packages", "lost+found")
_CLASS_LISTS = ("classes.txt", "_darknet.labels", ".names")


def split_named_by(name: str) -> str | None:
    """`train2017`, `instances_val.json` and `Valid` each name a split. `train_val` is for training, as `trainval`."""
    words = re.findall(r"[a-z]+", re.sub(r"train[-_+ ]val", "trainval", name.lower()))
    splits = [split for word in words for split, known in _SPLIT_WORDS.items() if word in known.split("|")]
    return splits[-1] if splits else None  # in `train_wheels_val`, the first word is the subject


def _tidied(written: str) -> str:
    return os.path.expanduser(written.strip().replace("\\", "/")).rstrip("/") or "."


def literal_places(written: str, bases: Sequence[Path]) -> Iterator[str]:
    """The path as written, from each base."""
    text = _tidied(written)
    if re.fullmatch(r"\.\./(train|valid|test)/images", text):  # Roboflow means a folder beside the YAML
        yield os.path.join(bases[0], text[3:])
    for base in [*bases, Path.cwd()]:
        yield os.path.normpath(os.path.join(base, text))


def guessed_places(written: str, bases: Sequence[Path]) -> Iterator[str]:
    """Where a path from another computer may lead: with `val` spelt otherwise, and with leading folders dropped."""
    text = _tidied(written)
    spellings = dict.fromkeys([text, *(_VAL_FOLDER.sub(word, text) for word in ("val", "valid", "validation"))])
    for dropped in range(text.count("/") + 1):
        for spelling in spellings:
            for base in bases:
                yield os.path.normpath(os.path.join(base, "/".join(spelling.split("/")[dropped:])))


def find_literally(written: str, bases: Sequence[Path]) -> str | None:
    return next(filter(os.path.exists, literal_places(written, bases)), None)


def find(written: str, bases: Sequence[Path]) -> str | None:
    return find_literally(written, bases) or next(filter(os.path.exists, guessed_places(written, bases)), None)


def not_found(written: str, bases: Sequence[Path]) -> str:
    tried = dict.fromkeys([*literal_places(written, bases), *guessed_places(written, bases)])
    return f"'{written}' was not found. Tried:" + "".join(f"\n    {one}" for one in tried if not os.path.exists(one))


class ImageFinder:
    """Resolves many image paths, searching once for each folder that they name.

    `relocated` collects, for each folder that was only a guess, the one that was written.
    """

    def __init__(self, bases: Sequence[Path], relocated: dict[str, str]) -> None:
        self.bases, self._relocated = bases, relocated
        self._folders: dict[str, str] = {}

    def __call__(self, written: str) -> str | None:
        folder, _, name = written.replace("\\", "/").rpartition("/")
        if folder not in self._folders:
            found = find_literally(written, self.bases)
            if found is None and folder and not find_literally(folder, self.bases[:2]):
                found = find(written, self.bases)
                if found and self._relocated.setdefault(os.path.dirname(found), folder) != folder:
                    self._relocated[os.path.dirname(found)] += f"' and '{folder}"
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


def subfolders(folder: Path) -> list[Path]:
    """Less those that hold no dataset: hidden ones, programs' own, and repyolo's runs."""
    with os.scandir(folder) as entries:
        return sorted(Path(entry.path) for entry in entries if entry.is_dir() and _may_hold_data(entry))


def _may_hold_data(entry: "os.DirEntry[str]") -> bool:
    return not (entry.name.startswith(".") or entry.name in _NO_DATA_FOLDERS or is_run_folder(entry.path))


def listing(folder: str | Path) -> list[str]:
    return os.listdir(folder) if os.path.isdir(folder) else []


def child(folder: Path, *names: str) -> Path | None:
    """The entry that has the first of these names, in any case."""
    entries = {entry.lower(): entry for entry in sorted(listing(folder))}
    return next((folder / entries[name.lower()] for name in names if name.lower() in entries), None)


def class_list_in(folder: Path) -> Path | None:
    lists = sorted(name for name in listing(folder) if name.lower().endswith(_CLASS_LISTS))
    named = (name for name in lists if name.lower() in _CLASS_LISTS or name.lower().endswith(".names"))
    return next((folder / name for name in named if not name.startswith(".")), None)


def walk(top: str | Path) -> Iterator[tuple[str, list[str]]]:
    """Each folder below `top`, once, with the names of its files. Links come last, so a folder keeps its own name."""
    pending, links, seen = [str(top)], list[str](), set[str]()
    while pending or links:
        folder = pending.pop() if pending else links.pop(0)
        if (real := os.path.realpath(folder)) in seen:
            continue
        seen.add(real)
        with os.scandir(folder) as scan:
            entries = list(scan)
        names, children = [], []
        for entry in entries:
            if not entry.is_dir():
                names.append(entry.name)
            elif _may_hold_data(entry):
                children.append(entry)
        children.sort(key=lambda entry: entry.name)
        pending += [entry.path for entry in reversed(children) if not entry.is_symlink()]
        links += [entry.path for entry in children if entry.is_symlink()]
        yield folder, names


def images_below(top: str | Path) -> Iterator[str]:
    for folder, names in walk(top):
        yield from (folder + os.sep + name for name in names if is_image_name(name))


def walk_images(top: Path) -> tuple[list[str], list[str]]:
    """Every image below `top`, sorted, and the folders that were searched."""
    images, folders = [], []
    for folder, names in walk(top):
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
