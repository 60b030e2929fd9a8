"""Fetching the archives that a dataset YAML lists under `download`."""

import shutil
import zipfile
import zlib
from pathlib import Path
from urllib.parse import urlparse

from repyolo.utils.datasets.description import YAML_SUFFIXES, read_keys
from repyolo.utils.datasets.paths import find
from repyolo.utils.system.console import log, progress
from repyolo.utils.system.download import download, partial_path
from repyolo.utils.system.errors import UserError
from repyolo.utils.system.files import atomic_path, find_shipped

_COCO_LABELS = {  # archives that are not named for what they hold
    "annotations_trainval2017": "instances_train2017.json",
    "image_info_test2017": "image_info_test-dev2017.json",
}


def download_dataset(name: str | Path) -> None:
    """Unpack each archive into the YAML's `path`. Files that are already there are never replaced."""
    path = find_shipped(name, "data")
    description = read_keys(path) if path.suffix.lower() in YAML_SUFFIXES else {}
    urls, written_root = description.get("download"), description.get("path")
    urls = [urls] if isinstance(urls, str) else urls
    if not (urls and isinstance(written_root, str) and all(str(url).lower().endswith(".zip") for url in urls)):
        raise UserError(
            f"{name}: --download needs a YAML with 'path' and a list of .zip addresses under 'download'. "
            "A script there is never run."
        )
    root = Path(find(written_root, [path.parent]) or Path(written_root).expanduser()).absolute()
    for url in urls:
        archive = root / ".downloads" / Path(urlparse(url).path).name
        done = archive.with_suffix(".unpacked")
        started = archive.exists() or partial_path(archive).exists()
        already_had = not started and _is_unpacked(archive.stem, root)
        if done.exists() or already_had:
            continue
        if not archive.exists():
            log.info(f"Downloading {url} into {root}")
            download(url, archive)
        _unpack(archive, root)
        done.touch()
        archive.unlink()


def _is_unpacked(name: str, root: Path) -> bool:
    """Whether the user has an archive's contents from elsewhere."""
    if name in _COCO_LABELS:
        return (root / "annotations" / _COCO_LABELS[name]).is_file()
    return any((root / parent / name).is_dir() for parent in (".", "images"))


def _unpack(archive: Path, root: Path) -> None:
    root = root.resolve()
    try:
        with zipfile.ZipFile(archive) as zipped:
            targets = [(member, (root / member.filename).resolve()) for member in zipped.infolist()]
            for member, target in targets:
                if not target.is_relative_to(root):
                    raise UserError(f"{archive}: refused: '{member.filename}' would be written outside {root}.")
            missing = [(member, target) for member, target in targets if not member.is_dir() and not target.exists()]
            needed = sum(member.file_size for member, _ in missing)
            if needed > shutil.disk_usage(root).free:
                raise UserError(f"{archive}: unpacking it needs {needed / 1e9:.1f} GB, more than is free in {root}.")
            for member, target in progress(missing, f"Unpacking {archive.name}"):
                with zipped.open(member) as packed, atomic_path(target) as scratch, scratch.open("wb") as file:
                    shutil.copyfileobj(packed, file)
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        archive.write_bytes(b"")
        archive.replace(partial_path(archive))
        raise UserError(f"{archive}: damaged ({error}). Run the command again to fetch it afresh.") from error
