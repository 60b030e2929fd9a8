"""Keeping the index of a large dataset between runs, outside the dataset."""

import contextlib
import hashlib
import io
import json
import os
import stat
import time
import zipfile
from array import array
from collections.abc import Iterable
from pathlib import Path

import msgspec
import numpy as np

from repyolo.utils.datasets.indexing import Facts, Part, index
from repyolo.utils.datasets.label_files import LABEL_FOLDERS, ONLY_LABEL_FOLDERS
from repyolo.utils.datasets.labels import Source
from repyolo.utils.datasets.paths import listing
from repyolo.utils.datasets.records import Split, Texts
from repyolo.utils.system.errors import UserError
from repyolo.utils.system.files import cache_folder, write_bytes

VERSION = 2  # raise it when a reader's results change
IMAGES_WORTH_CACHING = 1000
CLOCK_TICK_NS = 2 * 10**9  # FAT's; two edits within one tick have the same time


def read_source(source: Source, class_count: int | None, decode: bool) -> Part:
    places = source.path, source.root, source.images, source.listed_in
    identity = (VERSION, source.read.__module__, *places, class_count)
    path = cache_folder() / "index" / f"{hashlib.sha256(ascii(identity).encode()).hexdigest()[:32]}.npz"
    with contextlib.suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):  # only a cache
        if part := _load(path, decode):
            return part

    started = time.time_ns()
    labels = source.read(source)
    part = index(labels, class_count, decode)
    if len(labels.images) >= IMAGES_WORTH_CACHING and not any(problem.is_error for problem in part.facts.problems):
        paths = dict.fromkeys(labels.watched + labels.label_files + labels.images)
        covered = {"", *(folder + ONLY_LABEL_FOLDERS for folder in labels.watched)}
        watched = [path for path in paths if path not in covered]
        fingerprint, last_change = _fingerprint(watched)
        if last_change < started - CLOCK_TICK_NS:
            with contextlib.suppress(UserError):
                _save(path, part, watched, fingerprint)
    return part


def _fingerprint(paths: Iterable[str]) -> tuple[str, int]:
    """A digest that changes when any file or folder does, and the time of the latest change to a file."""
    digest, sizes, times = hashlib.sha256(), array("q"), array("q", [0])
    for path in paths:
        try:
            status = os.stat(path)
        except OSError:
            sizes.append(-1)
            if path.endswith(ONLY_LABEL_FOLDERS):
                names = listing(path.removesuffix(ONLY_LABEL_FOLDERS) or os.sep)
                digest.update(ascii(sorted(name for name in names if name.lower() in LABEL_FOLDERS)).encode())
            continue
        if stat.S_ISDIR(status.st_mode):
            digest.update(ascii(sorted(os.listdir(path))).encode())
        else:
            sizes.extend((status.st_size, status.st_mtime_ns))
            times.append(status.st_ctime_ns if os.name == "posix" else status.st_mtime_ns)  # `cp -p` cannot keep ctime
    digest.update(sizes + times)
    return digest.hexdigest(), max(times)


def _save(path: Path, part: Part, watched: list[str], fingerprint: str) -> None:
    split, buffer = part.split, io.BytesIO()
    np.savez(
        buffer,
        facts=Texts.of([fingerprint, json.dumps(msgspec.to_builtins(part.facts))]).packed,
        watched=Texts.of(watched).packed,
        files=split.files.packed,
        image_ids=split.image_ids.packed,
        sizes=split.sizes,
        counts=split.counts,
        boxes=split.boxes,
        regions=split.regions,
        label_files=part.label_files.packed,
        checksums=part.checksums,
        thumbnails=part.thumbnails,
    )
    write_bytes(path, buffer.getbuffer())


def _load(path: Path, needs_thumbnails: bool) -> Part | None:
    with np.load(path, allow_pickle=False) as stored:
        fingerprint, facts = Texts(stored["facts"])
        thumbnails = stored["thumbnails"]
        if (needs_thumbnails and not thumbnails.size) or _fingerprint(Texts(stored["watched"]))[0] != fingerprint:
            return None
        arrays = (stored[name] for name in ("sizes", "counts", "boxes", "regions"))
        split = Split(Texts(stored["files"]), Texts(stored["image_ids"]), *arrays)
        label_files, checksums = Texts(stored["label_files"]), stored["checksums"]
    return Part(split, label_files, checksums, thumbnails, msgspec.convert(json.loads(facts), Facts))
