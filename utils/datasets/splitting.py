"""Dividing a dataset that has no validation split, and finding look-alikes across the splits of one that has."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from repyolo.utils.datasets import holdout
from repyolo.utils.datasets.indexing import Part
from repyolo.utils.datasets.layout import Layout
from repyolo.utils.datasets.paths import split_named_by
from repyolo.utils.datasets.records import Problem, Split
from repyolo.utils.datasets.similarity import Thumbnails, near_identical_pairs
from repyolo.utils.system.console import log
from repyolo.utils.system.errors import UserError

NEAR_DUPLICATE = "looks the same as an image of the"


@dataclass(frozen=True)
class Pool:
    """A split, with what tells its images apart, and where it came from."""

    split: Split
    checksums: NDArray[np.int64]
    thumbnails: Thumbnails
    origin: str

    def __len__(self) -> int:
        return len(self.split)

    @staticmethod
    def joined(splits: Sequence[Split], parts: Sequence[Part], origin: str) -> "Pool":
        width = min(part.thumbnails.shape[1] for part in parts)  # the cache may have them where none were asked for
        thumbnails = np.concatenate([part.thumbnails[:, :width] for part in parts])
        return Pool(Split.joined(splits), np.concatenate([part.checksums for part in parts]), thumbnails, origin)

    def subset(self, keep: NDArray[np.bool_], how: str) -> "Pool":
        return Pool(self.split.subset(keep), self.checksums[keep], self.thumbnails[keep], f"{how} {self.origin}")


def divide(
    pools: dict[str, Pool], layout: Layout, held_out: Sequence[str] | None, path: object
) -> tuple[dict[str, Pool], str]:
    """The pools with a validation split made from the training one; and a record of it, if it was chosen here."""
    pool = pools["train"]
    if not layout.is_described and (by_folder := _by_folder(pool, layout.root)):
        return pools | by_folder, ""
    if held_out is not None:
        return pools | _as_trained(pool, [one for one in held_out if one], path), ""
    if len(pool) < 2:
        raise UserError(f"{path}: it has no validation split, and too few images ({len(pool)}) to set one aside.")
    keys = holdout.image_keys(pool.thumbnails, pool.checksums)
    held, is_clean = holdout.choose(list(pool.split.files), pool.thumbnails, keys)
    log.info(f"{path} has no validation split: {held.sum():,} of its {len(pool):,} images are set aside.")
    if not is_clean:
        log.warning(
            f"{path}: most of its images are frames of one clip, or look alike, so the validation images resemble "
            "the training ones and AP will be too high. Give a validation split that was taken apart from them."
        )
    divided = {"train": pool.subset(~held, "all but those set aside"), "val": pool.subset(held, "set aside")}
    return pools | divided, holdout.record(keys, held)


def _by_folder(pool: Pool, root: Path) -> dict[str, Pool]:
    """One annotation file may label folders that are named for splits, as that of a CVAT project does."""
    folders = [file.rpartition(os.sep)[0] for file in pool.split.files]
    split_of = {
        folder: next(filter(None, map(split_named_by, folder.removeprefix(str(root)).split(os.sep))), None)
        for folder in set(folders)
        if folder.startswith(str(root))
    }
    if not {"train", "val"} <= set(split_of.values()):
        return {}
    splits = np.array([split_of.get(folder) or "train" for folder in folders])
    return {str(name): pool.subset(splits == name, "by their folders,") for name in np.unique(splits)}


def _as_trained(pool: Pool, records: Sequence[str], path: object) -> dict[str, Pool]:
    """What the models that were trained on these images set aside; or all of them, if none was."""
    keys = holdout.image_keys(pool.thumbnails, pool.checksums) if records else []
    recalled = [holdout.recall(record, keys) for record in records]
    masks = [held for held, was_trained in recalled if was_trained]
    if masks and (held := np.logical_and.reduce(masks)).any():
        return {
            "train": pool.subset(~held, "all but those set aside"),
            "val": pool.subset(held, "set aside in training"),
        }
    if masks:
        log.warning(f"{path}: a model was trained on these images, so its AP on them is too high.")
    everything = pool.subset(np.ones(len(pool), bool), "all of them, since there are no splits,")
    return {"train": everything, "val": everything}


def near_duplicates(pools: dict[str, Pool]) -> list[Problem]:
    """One for each image that has a look-alike in an earlier split, which is its `files`."""
    names, files = list(pools), [file for pool in pools.values() for file in pool.split.files]
    if len(names) < 2:
        return []
    sides = np.repeat(np.arange(len(names)), [len(pool) for pool in pools.values()])
    pairs = near_identical_pairs(np.concatenate([pool.thumbnails for pool in pools.values()]), sides)
    partners = {later: earlier for earlier, later in reversed(pairs)}
    return [
        Problem(
            False,
            files[later],
            f"this {names[sides[later]]} image {NEAR_DUPLICATE} {names[sides[earlier]]} split",
            "",
            (files[earlier],),
        )
        for later, earlier in sorted(partners.items())
    ]
