"""From what `--data` names, a YAML, a JSON file or a folder, to the sources of each split and the class names."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from repyolo.utils.datasets.labels import Source
from repyolo.utils.datasets.names import find_names_file, names_from_description, read_names_file
from repyolo.utils.datasets.paths import child, find, listing, not_found, split_named_by, visible
from repyolo.utils.datasets.readers import coco, darknet, voc, yolo
from repyolo.utils.images import is_image_name
from repyolo.utils.system.errors import UserError, suggest
from repyolo.utils.system.yaml_files import read_yaml

# A new format is one module with `claim` and `read`, and one entry here. The first to claim a path reads it.
FORMATS: list[Callable[[Path, Path], Source | None]] = [coco.claim, voc.claim, yolo.claim]

SPLIT_KEYS = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}
YAML_SUFFIXES = (".yaml", ".yml")


@dataclass
class Layout:
    root: Path
    sources: dict[str, list[Source]] = field(default_factory=dict)
    names: list[str] | None = None
    missing: dict[str, str] = field(default_factory=dict)  # why a split that is described has no sources


def read_description(path: Path) -> dict[str, Any]:
    if path.suffix.lower() == ".data":
        return darknet.read_description(path)
    return {str(key).strip().lower(): value for key, value in read_yaml(path, as_text=True).items()}


def find_layout(path: Path) -> Layout:
    path = Path(os.path.abspath(path))
    if path.is_dir():
        layout = _from_folder(path)
    elif path.suffix.lower() == ".json":
        layout = _from_json(path)
    elif path.suffix.lower() in (*YAML_SUFFIXES, ".data"):
        layout = _from_description(path)
    else:
        raise UserError(f"{path}: expected a dataset's folder, its YAML, a COCO JSON file or Darknet's obj.data.")
    if layout.names is None:
        folders = [source.path for sources in layout.sources.values() for source in sources if source.read is yolo.read]
        if folders and (names_file := find_names_file(layout.root, folders)):
            layout.names = read_names_file(names_file)
    layout.sources = {split: [_official(s, split) for s in sources] for split, sources in layout.sources.items()}
    return layout


def _claim(path: Path, root: Path) -> Source:
    for claim in FORMATS:
        if source := claim(path, root):
            return source
    raise UserError(f"{path}: expected a folder of images, a .txt list of images or a COCO JSON file.")


def _official(source: Source, split: str) -> Source:
    """COCO's own JSON for a folder or list such as `val2017`, where there is one: it alone has crowds and areas."""
    if source.read is not yolo.read:
        return source
    roots = dict.fromkeys([source.path.parent, source.path.parent.parent, source.root])
    files = (file for root in roots for file in coco.annotation_files(root / "annotations"))
    file = next((file for file in files if coco.tag(file) == source.path.stem), None)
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


def _from_description(path: Path) -> Layout:
    description = read_description(path)
    if "kpt_shape" in description:
        raise UserError(f"{path}: this is a keypoint dataset, whose rows would be misread as polygons.")
    written_root = str(description.get("path") or "")
    root = find(written_root, [path.parent]) if written_root else None
    bases = [Path(root), path.parent] if root else [path.parent]
    entries = {
        SPLIT_KEYS[key]: value if isinstance(value, list) else [value]
        for key, value in description.items()
        if key in SPLIT_KEYS and value not in ("", "null", "~", "None", [])
    }
    for key in description.keys() - SPLIT_KEYS.keys():
        if (hint := suggest(key, [*SPLIT_KEYS, "names"])).startswith("Did") and hint.split("'")[1] not in description:
            raise UserError(f"{path}: unknown key '{key}'. {hint}")

    if entries:
        layout = _from_entries(entries, bases, path)
    elif root and Path(root).is_dir():
        layout = _from_contents(Path(root))
    elif written_root:
        fetch = "\nAdd --download to fetch it." if isinstance(description.get("download"), list) else ""
        raise UserError(f"{path}: {not_found(written_root, [path.parent])}{fetch}")
    else:
        raise UserError(f"{path}: it has no 'train' or 'val' key that says where the images are.")
    return replace(layout, names=names_from_description(description, path))


def _from_entries(entries: dict[str, list[Any]], bases: list[Path], path: Path) -> Layout:
    layout = Layout(bases[0])
    for split, written_paths in entries.items():
        for written in map(str, written_paths):
            found = find(written, bases)
            # Dropping leading folders must not turn `old/val/images` into an `images` that holds every split.
            if found is None or (_names_split(written, split) and not _names_split(found, split)):
                layout.missing[split] = f"{path}: {split}: {not_found(written, bases)}"
            else:
                layout.sources.setdefault(split, []).append(_claim(Path(found), layout.root))
    return layout


def _names_split(path: str, split: str) -> bool:
    return split in map(split_named_by, path.replace("\\", "/").rstrip("/").split("/")[-2:])


def _from_json(path: Path) -> Layout:
    """The file, with the other splits of the export that it belongs to."""
    in_subfolder = path.parent.name.lower() == "annotations" or split_named_by(path.parent.name)
    root = path.parent.parent if in_subfolder else path.parent
    own = Source(coco.read, path, root)
    split = _split_of_json(path)
    others = _coco_sources(root) if split else {}
    return Layout(root, others | {split or "train": [own]})


def _from_folder(root: Path) -> Layout:
    files = [path for path in visible(root) if path.suffix.lower() in (*YAML_SUFFIXES, ".data") and path.is_file()]
    usual = [path for path in files if path.stem.lower() in ("data", "dataset", "obj")]
    described = usual[:1] or [path for path in files if read_description(path).keys() & SPLIT_KEYS.keys()]
    if len(described) > 1:
        raise UserError(f"{root}: both {described[0].name} and {described[1].name} describe a dataset. Name one.")
    return _from_description(described[0]) if described else _from_contents(root)


def _from_contents(root: Path) -> Layout:
    lists = _by_split([path for path in visible(root) if path.suffix.lower() == ".txt" and _lists_images(path)])
    if not lists and (sources := _coco_sources(root)):
        return Layout(root, sources)
    paths = lists or _image_sets(root) or _image_folders(root)
    if paths:
        return Layout(root, {split: [_claim(path, root) for path in found] for split, found in paths.items()})
    folders = [path for path in visible(root) if path.is_dir()]
    if len(folders) == 1 and not folders[0].is_symlink():  # an archive unpacked into a folder of its own
        return _from_folder(folders[0])
    raise UserError(
        f"{root}: no dataset was found. Looked for data.yaml, obj.data, train.txt, COCO JSON (here, in annotations/ "
        "and in train/), ImageSets/Main, and images here, in images/, images/train, train/ and train/images."
    )


def _by_split(paths: list[Path]) -> dict[str, list[Path]]:
    grouped: dict[str, list[Path]] = {}
    for path in paths:
        if split := split_named_by(path.name):
            grouped.setdefault(split, []).append(path)
    return grouped


def _lists_images(path: Path) -> bool:
    if not split_named_by(path.name):
        return False
    with path.open(errors="replace") as file:
        return is_image_name(file.read(4096).strip().partition("\n")[0].strip())


def _split_of_json(path: Path) -> str | None:
    return split_named_by(path.name) or split_named_by(path.parent.name)


def _coco_sources(root: Path) -> dict[str, list[Source]]:
    folders = [path for path in visible(root) if split_named_by(path.name) or path.name.lower() == "annotations"]
    files: dict[str, list[Path]] = {}
    for file in coco.annotation_files(root):
        files.setdefault(split_named_by(file.name) or "train", []).append(file)
    for file in (file for folder in folders for file in coco.annotation_files(folder)):
        files.setdefault(_split_of_json(file) or "train", []).append(file)
    # The evaluation server takes test-dev, which is a part of test2017.
    if server_files := [file for file in files.get("test", []) if "test-dev" in file.name]:
        files["test"] = server_files
    return {split: [Source(coco.read, file, root) for file in found] for split, found in files.items()}


def _image_sets(root: Path) -> dict[str, list[Path]]:
    """VOC's lists. Those of single classes, such as `cat_train.txt`, lie beside them."""
    sets = child(root, "ImageSets")
    main = sets and (child(sets, "Main") or sets)
    preferred = {"train": ["train", "trainval", "default"], "val": ["val", "valid", "validation"], "test": ["test"]}
    found = {
        split: [path for name in names if main and (path := child(main, f"{name}.txt"))][:1]
        for split, names in preferred.items()
    }
    return {split: paths for split, paths in found.items() if paths}


def _image_folders(root: Path) -> dict[str, list[Path]]:
    images = child(root, "images") or child(root, "JPEGImages")
    for parent in filter(None, [images, root]):
        folders = [path for path in visible(parent) if split_named_by(path.name) and path.is_dir()]
        if by_split := _by_split(folders):
            return {split: [child(path, "images") or path for path in paths] for split, paths in by_split.items()}
    if images or any(map(is_image_name, listing(root))):
        return {"train": [images or root]}
    return {}
