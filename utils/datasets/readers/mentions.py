"""Finding the images that one annotation file for many images mentions."""

import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from repyolo.utils.datasets.labels import Labels, Source
from repyolo.utils.datasets.paths import IMAGE_FOLDERS, ImageFinder, not_found, subfolders, walk_images
from repyolo.utils.system.errors import UserError


class MentionedImages:
    def __init__(self, source: Source, labels: Labels, folder_name: str) -> None:
        """`folder_name` is what the images' own folder is probably called, such as `val2017`."""
        self._source, self._labels, self._label_file = source, labels, str(source.path)
        self._finder = ImageFinder(_image_folders(source, folder_name), labels.relocated)
        self._first_mentioned = ""

    def add(self, spellings: Sequence[str], size: tuple[float, float], image_id: int | str | None = None) -> int:
        """Add the first of these paths that is found, and return the image's position; -1 if none is."""
        self._first_mentioned = self._first_mentioned or spellings[0]
        if found := self.find(spellings):
            return self._labels.add_image(found, self._label_file, size, image_id)
        self._labels.warn(self._label_file, f"'{spellings[0]}' was not found", "image")
        return -1

    def find(self, spellings: Sequence[str]) -> str | None:
        for written in spellings:
            found = self._finder(written)
            if found and os.path.exists(found):
                return found
        for written in spellings:  # sorted into folders since it was labelled
            if len(namesakes := self._by_name.get(written.replace("\\", "/").rpartition("/")[2], [])) == 1:
                return namesakes[0]
        return None

    @cached_property
    def _by_name(self) -> dict[str, list[str]]:
        images, folders = walk_images(self._source.root)
        self._labels.watched += folders
        by_name: dict[str, list[str]] = {}
        for image in images:
            by_name.setdefault(os.path.basename(image), []).append(image)
        return by_name

    def finish(self) -> None:
        if self._first_mentioned and not self._labels.images:
            tried = not_found(self._first_mentioned, self._finder.bases)
            raise UserError(f"{self._label_file}: no image was found. {tried}")
        listed_in = [str(self._source.listed_in)] if self._source.listed_in else []
        self._labels.watched += [self._label_file, *self._finder.folders, *listed_in]


def _image_folders(source: Source, name: str) -> list[Path]:
    beside = source.path.parent
    roots = [beside.parent if beside.name.lower() == "annotations" else beside, source.root]
    parts = (f"images/{name}", name, f"{name}/images", ".", "images", "data")
    folders = [root / part for root in roots for part in parts]
    folders += [path for root in roots for path in subfolders(root) if path.name.lower() in IMAGE_FOLDERS]
    return [folder for folder in dict.fromkeys(filter(None, [source.images, *folders, beside])) if folder.is_dir()]
