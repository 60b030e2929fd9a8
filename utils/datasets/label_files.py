"""Which file holds an image's labels."""

import os
from functools import cache

from repyolo.utils.datasets.paths import IMAGE_FOLDERS, listing, stem_key
from repyolo.utils.image_files import IMAGE_SUFFIXES

SUFFIXES = (".txt", ".xml", ".json")  # in order of preference
LABEL_FOLDERS = ("labels", "annotations", "label_2", "label", "annotation", "ann", "xml", "xmls", "json", "jsons")
# After a watched folder: nothing else in it matters. It may be the dataset's parent, which changes for other reasons.
ONLY_LABEL_FOLDERS = os.sep + "*"

_NO_FOLDER = (*SUFFIXES, *IMAGE_SUFFIXES)


class LabelFinder:
    """Looks in twins of the image's folder, such as `labels/train` for `images/train`, and then beside the image."""

    def __init__(self, suffixes: tuple[str, ...] = SUFFIXES) -> None:
        self._suffixes = suffixes
        self.searched: dict[str, list[str]] = {}  # for each folder of images
        self.watched: list[str] = []
        self._entries, self._spellings = cache(self._list_entries), cache(self._list_spellings)
        self._label_files, self._places_for = cache(self._list_label_files), cache(self._list_places_for)
        self._loose_label_files, self._image_stems = cache(self._list_loose_label_files), cache(_stems_in)

    def __call__(self, image: str) -> str:
        """Empty if there is none."""
        folder, _, name = image.rpartition(os.sep)
        stem, places = stem_key(name), self._places_for(folder)
        for place in places:
            if found := self._label_files(*place).get(stem):
                return found
        # `a.jpg.txt`, or a name in another case, which worked on the computer that it was made on.
        for place in places:
            for key in (stem_key(name + "."), stem):
                own_stem, found = self._loose_label_files(*place).get(key.casefold(), ("", ""))
                if found and own_stem not in self._image_stems(folder):
                    return found
        return ""

    def _list_entries(self, folder: str) -> list[str]:
        return sorted(listing(folder))

    def _list_spellings(self, folder: str) -> dict[str, list[str]]:
        spellings: dict[str, list[str]] = {}
        for name in self._entries(folder):
            if not name.lower().endswith(_NO_FOLDER):
                spellings.setdefault(name.lower(), []).append(name)
        return spellings

    def _list_label_files(self, folder: str, suffix: str) -> dict[str, str]:
        self.watched.append(folder)
        names = (name for name in self._entries(folder) if name[-len(suffix) :].lower() == suffix)
        return {stem_key(name): folder + os.sep + name for name in names if not name.startswith("._")}

    def _child(self, folder: str, name: str) -> str | None:
        """In that case if there is one, else in any."""
        self.watched.append(folder + ONLY_LABEL_FOLDERS if name.lower() in LABEL_FOLDERS else folder)
        spellings = self._spellings(folder or os.sep).get(name.lower())
        return folder + os.sep + (name if name in spellings else spellings[0]) if spellings else None

    def _follow(self, start: list[str], names: list[str]) -> str | None:
        folder: str | None = os.sep.join(start)
        for name in names:
            folder = None if folder is None else self._child(folder, name)
        return folder if folder and os.path.isdir(folder) else None

    def _twins(self, folder: str) -> list[str]:
        parts = folder.split(os.sep)
        last = max((place for place, part in enumerate(parts) if part.lower() in IMAGE_FOLDERS), default=None)
        # Where each route starts, and the folders that it takes after a folder of labels.
        routes = [] if last is None else [(parts[:last], parts[last + 1 :])]
        routes += [(parts, []), (parts[:-2], parts[-1:]), (parts[:-1], parts[-1:])]
        mirrored = [self._follow(start, [name, *rest]) for start, rest in routes for name in LABEL_FOLDERS]
        if any(mirrored):
            return list(dict.fromkeys(filter(None, mirrored)))
        starts = [parts[:-1], *([] if last is None else [parts[:last]])]  # one flat folder for several of images
        return list(dict.fromkeys(filter(None, (self._follow(s, [name]) for s in starts for name in LABEL_FOLDERS))))

    def _list_places_for(self, folder: str) -> list[tuple[str, str]]:
        """The folders and suffixes to try, best first."""
        self.searched[folder] = [*self._twins(folder), folder]
        places = [(place, suffix) for suffix in self._suffixes for place in self.searched[folder]]
        return [place for place in places if self._label_files(*place)]

    def _list_loose_label_files(self, folder: str, suffix: str) -> dict[str, tuple[str, str]]:
        return {stem.casefold(): (stem, path) for stem, path in self._label_files(folder, suffix).items()}


def _stems_in(folder: str) -> set[str]:
    return {stem_key(name) for name in listing(folder) if not name.lower().endswith(SUFFIXES)}
