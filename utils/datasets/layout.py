"""From what `--data` names to the sources of each split. This is a guess from names; accounting.py checks it."""

import itertools
import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from repyolo.utils.datasets import description as descriptions
from repyolo.utils.datasets.description import Description, read_description, read_keys
from repyolo.utils.datasets.inventory import label_like_files
from repyolo.utils.datasets.label_files import LABEL_FOLDERS, LabelFinder
from repyolo.utils.datasets.labels import Source
from repyolo.utils.datasets.paths import IMAGE_FOLDERS, child, images_below, listing, split_named_by, subfolders
from repyolo.utils.datasets.readers import annotation_sources, coco, per_image, source_at
from repyolo.utils.image_files import is_image_name
from repyolo.utils.system.errors import UserError, first_few

DEEPEST_SEARCH = 4  # folders below `--data`
IMAGES_TO_SAMPLE = 500  # to see whether a folder has labels

Sources = dict[str, list[Source]]


@dataclass
class Layout:
    root: Path
    sources: Sources = field(default_factory=dict)
    description: Description | None = None
    homes: list[Path] = field(default_factory=list)  # the folders whose every file must be accounted for

    @property
    def missing(self) -> dict[str, str]:
        return self.description.missing if self.description else {}

    @property
    def is_described(self) -> bool:
        """Whether the user chose the splits, and they are no guess."""
        return bool(self.description and self.description.found)


def find_layout(path: Path) -> Layout:
    path = Path(os.path.abspath(path))
    if path.is_dir():
        layout = _from_folder(path, DEEPEST_SEARCH) or _refuse(path)
        layout.homes = [path, *layout.homes]
    elif path.suffix.lower() in (".json", ".xml"):
        layout = _from_annotation_file(path)
    elif path.suffix.lower() in descriptions.SUFFIXES:
        layout = _from_description(read_description(path))
    else:
        raise UserError(f"{path}: expected a dataset's folder, its YAML, an annotation file or Darknet's obj.data.")
    layout.sources = {split: [_official(one, split) for one in found] for split, found in layout.sources.items()}
    return layout


def _refuse(root: Path) -> Layout:
    files = label_like_files(root)
    raise UserError(
        f"{root}: no dataset was found. Looked for data.yaml, obj.data, train.txt, JSON and XML annotations (here, in "
        "annotations/ and in train/), ImageSets/Main, and labelled images here and in the folders below."
        + (f" These files were found and not understood: {first_few(files)}" if files else "")
    )


def _official(source: Source, split: str) -> Source:
    """COCO's own JSON for a folder or list such as `val2017`, where there is one: it alone has crowds and areas."""
    if source.read is not per_image.read or source.images:
        return source
    roots = dict.fromkeys([source.path.parent, source.path.parent.parent, source.root])
    files = (one for root in roots for one in annotation_sources(root / "annotations", root) if one.read is coco.read)
    file = next((one.path for one in files if coco.tag(one.path) == source.path.stem), None)
    if file is None:
        return source
    is_list = source.path.is_file()
    has_text_labels = (file.parent.parent / "labels" / source.path.stem).is_dir()
    if has_text_labels and split == "train":
        return source
    return Source(
        coco.read,
        file,
        source.root,
        images=None if is_list else source.path,
        listed_in=source.path if is_list else None,
        instead_of=source if has_text_labels else None,
    )


def _from_description(description: Description) -> Layout:
    root = description.root or description.path.parent
    if not (description.found or description.missing):
        layout = _from_contents(root, DEEPEST_SEARCH) or _refuse(root)
        return Layout(layout.root, layout.sources, description, [root])
    sources = {split: [source_at(path, root) for path in paths] for split, paths in description.found.items()}
    homes = [_home_of(path, root) for paths in description.found.values() for path in paths]
    return Layout(root, sources, description, homes)


def _home_of(entry: Path, root: Path) -> Path:
    """The dataset that a YAML's entry belongs to. The YAML's own folder may hold a whole project, or many datasets."""
    home = entry if entry.is_dir() else entry.parent
    for folder in (home, *home.parents[:2]):
        if folder == root:
            return root
        if folder.name.lower() in (*IMAGE_FOLDERS, *LABEL_FOLDERS, "imagesets") or _is_only_split_name(folder.name):
            home = folder.parent
    return root if home.parent == root and entry == home else home


def _from_annotation_file(path: Path) -> Layout:
    """The file, with the other splits of the export that it belongs to."""
    in_subfolder = path.parent.name.lower() == "annotations" or split_named_by(path.parent.name)
    root = path.parent.parent if in_subfolder else path.parent
    split = _split_of_file(path, root)
    others = _annotation_files(root) if split else {}
    return Layout(root, others | {split or "train": [source_at(path, root)]}, homes=[root])


def _from_folder(root: Path, depth: int) -> Layout | None:
    names = [name for name in sorted(listing(root)) if name.lower().endswith(descriptions.SUFFIXES) and name[0] != "."]
    files = [root / name for name in names if (root / name).is_file()]
    usual = [path for path in files if path.stem.lower() in ("data", "dataset", "obj")]
    described = usual[:1] or [path for path in files if _describes_splits(path)]
    if len(described) > 1:
        raise UserError(f"{root}: both {described[0].name} and {described[1].name} describe a dataset. Name one.")
    return _from_description(read_description(described[0])) if described else _from_contents(root, depth)


def _describes_splits(path: Path) -> bool:
    with suppress(UserError):  # some other program's file, which is then listed as not understood
        keys = read_keys(path)
        return any(isinstance(keys.get(key), str | list) for key in descriptions.SPLIT_KEYS)
    return False


def _from_contents(root: Path, depth: int) -> Layout | None:
    if lists := _lists(root):
        return Layout(root, _as_sources(lists, root))
    annotated = _annotation_files(root)
    if annotated.keys() >= {"train", "val"}:
        return Layout(root, annotated)
    paths = _image_sets(root) or _image_folders(root)
    splits_itself = paths.keys() >= {"train", "val"} and all(map(_is_labelled, paths["train"] + paths["val"]))
    if annotated and not splits_itself:
        return Layout(root, annotated)
    return Layout(root, _as_sources(paths, root)) if paths else _from_subfolders(root, depth)


def _from_subfolders(root: Path, depth: int) -> Layout | None:
    """An archive unpacked into a folder of its own, or several datasets side by side, as VOC's years are."""
    folders = subfolders(root) if depth else []
    layouts = [layout for folder in folders if (layout := _from_folder(folder, depth - 1))]
    if len(layouts) > 1:
        layouts = [one for one in layouts if any(map(_has_labels, itertools.chain(*one.sources.values())))] or layouts
    if len(layouts) < 2:
        return layouts[0] if layouts else None
    if described := [layout.description.path for layout in layouts if layout.description]:
        raise UserError(f"{root}: it holds several datasets. Name one, such as {described[0]}, or list them in a YAML.")
    merged = Layout(root)
    for layout in layouts:
        for split, sources in layout.sources.items():
            merged.sources.setdefault(split, []).extend(
                Source(one.read, one.path, root if one.read is per_image.read else one.root, one.images)
                for one in sources
            )
    return merged


def _as_sources(paths: dict[str, list[Path]], root: Path) -> Sources:
    return {split: [source_at(path, root) for path in found] for split, found in paths.items()}


def _by_split(paths: list[Path]) -> dict[str, list[Path]]:
    """Shortest name first, since of two sources of an image the first is used: `train` before `train_old`."""
    grouped: dict[str, list[Path]] = {}
    for path in sorted(paths, key=lambda path: (len(path.name), path)):
        if split := split_named_by(path.name):
            grouped.setdefault(split, []).append(path)
    return grouped


def _lists(root: Path) -> dict[str, list[Path]]:
    names = [name for name in listing(root) if name.lower().endswith(".txt") and name[0] != "."]
    return _by_split([root / name for name in names if split_named_by(name) and _lists_images(root / name)])


def _lists_images(path: Path) -> bool:
    with path.open(errors="replace") as file:
        lines = [line.strip().strip('"') for line in file.read(4096).splitlines()]
    return is_image_name(next((line for line in lines if line and not line.startswith("#")), ""))


def _split_of_file(path: Path, root: Path) -> str | None:
    return (path.parent != root and split_named_by(path.parent.name)) or split_named_by(path.name)


def _annotation_files(root: Path) -> Sources:
    """A file whose name gives no split trains only if no other is named for that: it may hold every split's images."""
    folders = [path for path in subfolders(root) if split_named_by(path.name) or path.name.lower() == "annotations"]
    sources = [source for folder in [root, *folders] for source in annotation_sources(folder, root)]
    by_split: Sources = {}
    for source in sorted(sources, key=lambda source: (len(source.path.name), source.path)):
        by_split.setdefault(_split_of_file(source.path, root) or "", []).append(source)
    if unnamed := by_split.pop("", None):
        by_split.setdefault("train", unnamed)
    # The evaluation server takes test-dev, which is a part of test2017.
    if for_the_server := [source for source in by_split.get("test", []) if "test-dev" in source.path.name]:
        by_split["test"] = for_the_server
    return by_split


def _image_sets(root: Path) -> dict[str, list[Path]]:
    """VOC's lists. Those of single classes, such as `cat_train.txt`, lie beside them."""
    sets = child(root, "ImageSets")
    if sets is None:
        return {}
    preferred = {"train": ["train", "trainval", "default"], "val": ["val", "valid", "validation"], "test": ["test"]}
    main = child(sets, "Main") or sets
    found = {split: child(main, *(f"{name}.txt" for name in names)) for split, names in preferred.items()}
    return {split: [path] for split, path in found.items() if path}


def _image_folders(root: Path) -> dict[str, list[Path]]:
    images = child(root, *IMAGE_FOLDERS)
    images = images if images and images.is_dir() and _has_images(images) else None
    for parent in filter(None, [images, root]):
        if by_split := _split_folders(parent):
            return {split: [_images_in(path) for path in paths] for split, paths in by_split.items()}
    has_loose_images = any(map(is_image_name, listing(root)))
    if images or (has_loose_images and (_is_labelled(root, below=False) or not _is_labelled(root))):
        return {"train": [images or root]}
    return {}


def _split_folders(parent: Path) -> dict[str, list[Path]]:
    """Beside `bus` and `car`, `train` and `test_tube` are more classes. Beside `val`, the others are for training."""
    folders = subfolders(parent)
    named = _by_split([path for path in folders if split_named_by(path.name) and _has_images(path)])
    if not named:
        return {}
    others = [path for path in folders if not split_named_by(path.name) and _is_labelled(path)]
    if not others or "val" in named or any(_is_only_split_name(path.name) for path in named.get("test", [])):
        return ({"train": others} if others else {}) | named
    return {"train": sorted([*others, *filter(_is_labelled, itertools.chain(*named.values()))])}


def _is_only_split_name(name: str) -> bool:
    return split_named_by(name) is not None and len(re.findall("[a-z]+", name.lower())) == 1


def _images_in(folder: Path) -> Path:
    inner = child(folder, *IMAGE_FOLDERS)
    return inner if inner and inner.is_dir() and not annotation_sources(folder, folder) else folder


def _has_images(folder: Path) -> bool:
    return next(images_below(folder), None) is not None


def _has_labels(source: Source) -> bool:
    return not source.path.is_dir() or _is_labelled(source.path)


def _is_labelled(folder: Path, below: bool = True) -> bool:
    """Whether its images have a label file each."""
    if not folder.is_dir():
        return True
    images = (image for image in images_below(folder) if below or os.path.dirname(image) == str(folder))
    return any(map(LabelFinder(), itertools.islice(images, IMAGES_TO_SAMPLE)))
