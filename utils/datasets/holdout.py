"""Setting a validation split aside, and finding the same images again for a model that was trained on the rest."""

import hashlib
import os
import re
from collections.abc import Hashable, Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from repyolo.utils.datasets.similarity import Thumbnails, directions, groups, near_identical_pairs

VALIDATION_SHARE = 0.2
MOST_VALIDATION_IMAGES = 5000
NEXT_FRAME = 0.85  # correlation of images whose numbers follow each other
TRAINING_KEYS_KEPT = 64
KEY_BYTES = 5

Mask = NDArray[np.bool_]
Pairs = list[tuple[int, int]]

_CLIP_WORDS = re.compile(r"frame|clip|video|(?<![a-z])(vid|seq|sequence)(?![a-z])|[._](mp4|mov|avi|mkv|webm)", re.I)


def _stem(file: str) -> str:
    """Roboflow's augmented copies of a photograph differ only after `.rf.`."""
    return os.path.basename(file).partition(".rf.")[0].rsplit(".", 1)[0]


def _chained(keys: Sequence[Hashable]) -> Pairs:
    first: dict[Hashable, int] = {}
    return [(first[key], index) for index, key in enumerate(keys) if first.setdefault(key, index) != index]


def _sequences(files: Sequence[str]) -> list[list[int]]:
    """The images of a folder whose names differ only in their last number, in its order."""
    numbered: dict[tuple[str, ...], list[tuple[int, int]]] = {}
    for index, file in enumerate(files):
        match = re.fullmatch(r"(.*?)(\d{1,30})(\D*)", _stem(file))
        key = (os.path.dirname(file), *(match.group(1, 3) if match else [_stem(file)]))
        numbered.setdefault(key, []).append((int(match[2]) if match else 0, index))
    return [[index for _, index in sorted(members)] for _, members in sorted(numbered.items())]


def _clip_pairs(files: Sequence[str], thumbnails: Thumbnails, sequences: list[list[int]]) -> tuple[Pairs, Pairs]:
    """Neighbours in sequences that are named as clips are; and those that look like consecutive frames."""
    vectors, named, alike = directions(thumbnails), Pairs(), Pairs()
    for sequence in sequences:
        neighbours = list(pairwise(sequence))
        if _CLIP_WORDS.search("/".join(files[sequence[0]].split(os.sep)[-2:])):
            named += neighbours
        follows = (vectors[sequence[:-1]] * vectors[sequence[1:]]).sum(1) > NEXT_FRAME
        alike += [pair for pair, is_next in zip(neighbours, follows.tolist(), strict=True) if is_next]
        if 2 * follows.sum() > len(follows):  # with cuts, or fast movement
            named += neighbours
    return named, alike


def choose(files: Sequence[str], thumbnails: Thumbnails, keys: Sequence[str]) -> tuple[Mask, bool]:
    """About a fifth of the images, and whether every clip and every set of look-alikes could be kept whole.

    The choice goes by a hash of the names, which survives moving the dataset, and mostly survives adding to it.
    """
    wanted = min(max(round(VALIDATION_SHARE * len(files)), 1), MOST_VALIDATION_IMAGES)
    sequences = _sequences(files)
    copies = _chained(keys) + _chained([_stem(f) if ".rf." in f else index for index, f in enumerate(files)])
    look_alikes = copies + near_identical_pairs(thumbnails)
    named, consecutive = _clip_pairs(files, thumbnails, sequences)
    hashes = [hashlib.sha256(ascii(_stem(file)).encode()).hexdigest() for file in files]
    by_hash = sorted(range(len(files)), key=hashes.__getitem__)
    for pairs in (look_alikes + consecutive + named, look_alikes + consecutive):
        if (held := _fill(groups(len(files), pairs), by_hash, wanted)) is not None:
            return held, len(pairs) == len(look_alikes) + len(consecutive) + len(named)
    # One clip, or one camera that never moves. Its end is at least as unlike the rest as anything in it.
    from_the_end = [index for sequence in sequences for index in sequence][::-1]
    for pairs in (look_alikes, copies):
        if (held := _fill(groups(len(files), pairs), from_the_end, wanted)) is not None:
            return held, False
    return np.isin(np.arange(len(files)), from_the_end[:wanted]), False


def _fill(group_of: NDArray[np.int64], order: list[int], wanted: int) -> Mask | None:
    """Whole groups, in the order of their first members, up to about `wanted` images; None if they are too coarse."""
    sizes = np.bincount(group_of)
    candidates = list(dict.fromkeys(group_of[order].tolist()))
    chosen, count = [], 0
    for group in candidates:
        if count < wanted and count + sizes[group] <= 1.5 * wanted:
            chosen.append(group)
            count += sizes[group]
    if 4 * count < wanted:  # a few long clips: take the shortest, if that leaves about half to train on
        larger = set(candidates) - set(chosen)
        chosen.append(shortest := min(larger, key=lambda group: (sizes[group], group)))
        if len(larger) == 1 or count + sizes[shortest] > 0.6 * len(group_of):
            return None
    return np.isin(group_of, chosen)


def image_keys(thumbnails: Thumbnails, checksums: NDArray[np.int64]) -> list[str]:
    """They follow an image's content through moving and renaming, and say nothing about it."""
    pairs = zip(thumbnails, checksums, strict=True)
    return [
        hashlib.blake2b(one.tobytes() + checksum.tobytes(), digest_size=KEY_BYTES).hexdigest()
        for one, checksum in pairs
    ]


def record(keys: Sequence[str], held: Mask) -> str:
    """The keys of the images that were set aside and, after a colon, of a sample of the others."""
    aside = {key for key, is_held in zip(keys, held.tolist(), strict=True) if is_held}
    return "".join(sorted(aside)) + ":" + "".join(sorted(set(keys) - aside)[:TRAINING_KEYS_KEPT])


def recall(written: str, keys: Sequence[str]) -> tuple[Mask, bool]:
    """Which of these images a `record` had set aside, and whether the model was trained on any of them."""
    width = 2 * KEY_BYTES
    aside, trained = ({text[i : i + width] for i in range(0, len(text), width)} for text in written.split(":"))
    return np.array([key in aside for key in keys], bool), not trained.isdisjoint(keys)
