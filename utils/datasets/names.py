"""Class names: making one list of all that a dataset's files say, and matching it to a model's."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from repyolo.utils.datasets.indexing import Facts, Part
from repyolo.utils.datasets.labels import MAX_CLASSES
from repyolo.utils.datasets.records import Dataset, Problem, Split
from repyolo.utils.system.errors import UserError, first_few


class ClassList(NamedTuple):
    origin: str
    names: list[str]


class _Positions:
    """Of names in a list: as written or, failing that, in any case."""

    def __init__(self, names: Sequence[str]) -> None:
        self._exact = {name: index for index, name in reversed(list(enumerate(names)))}
        self._loose = {name.casefold(): index for name, index in self._exact.items()}

    def __call__(self, name: str) -> int:
        return self._exact.get(name, self._loose.get(name.casefold(), -1))


def reorders(first: Sequence[str], second: Sequence[str]) -> bool:
    """Whether a name that both lists have has two numbers. Lists that only rename classes do not."""
    position = _Positions(second)
    same_place = {
        index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a.casefold() == b.casefold()
    }
    return any(position(name) >= 0 for index, name in enumerate(first) if index not in same_place)


class Classes:
    """The dataset's one list of classes. `stated` is its YAML's, or that of the class list in its own folder."""

    def __init__(self, parts: Sequence[Part], stated: ClassList | None, count: int | None, origin: object) -> None:
        facts = [part.facts for part in parts]
        self.problems: list[Problem] = []
        self._origin, self._stated = str(origin), stated
        self._lists = {file: names for one in facts for file, names in one.class_lists.items() if names}
        highest = max((number for one in facts for _, number in one.numbered), default=0)
        named = stated.names if stated else _union(facts, list(self._lists.values()))
        if len(named) > MAX_CLASSES:
            raise UserError(f"{origin}: {len(named):,} classes are more than the limit of {MAX_CLASSES:,}.")
        self.has_names = bool(named) and any(name != f"class{index}" for index, name in enumerate(named))
        self.names = named or [str(index) for index in range(count or highest + 1)]
        self._position = _Positions(self.names)
        # Bare numbers are safe only while every list that there is puts the classes in one order.
        lists = list({tuple(names): names for names in self._lists.values()}.values())
        self._lists_agree = all(_begins_alike(names, lists[0]) for names in lists) and not any(
            reorders(names, self.names) for names in lists
        )
        has_order = bool(lists) or any(one.category_ids for one in facts)
        self._numbers_are_known = not named or bool(stated) or (has_order and self._lists_agree)
        own_ids = {
            name: id_ for one in facts[::-1] for name, id_ in zip(one.names, one.category_ids or (), strict=False)
        }
        self.category_ids = [own_ids.get(name, index) for index, name in enumerate(self.names)]

    def renumbered(self, part: Part) -> Split:
        facts, used = part.facts, set(np.unique(part.split.boxes["cls"]).tolist())
        new_class = [self._position(name) for name in facts.names]
        if unknown := [name for index, name in enumerate(facts.names) if new_class[index] < 0 and index in used]:
            self._refuse(self._origin, f"the labels have classes that {self._title} lacks: {first_few(unknown)}")
        new_class += [self._numbered(file, number, part) for file, number in facts.numbered]
        return part.split.with_classes([max(index, 0) for index in new_class])

    @property
    def _title(self) -> str:
        return self._stated.origin if self._stated else "the dataset"

    def _numbered(self, file: str, number: int, part: Part) -> int:
        if file and not self._lists_agree:
            own = self._lists[file]
            index = self._position(own[number]) if number < len(own) else -1
            if index < 0:
                self._refuse(file, f"it disagrees with {self._title}, and its class {number} has no counterpart there")
            elif index != number:
                self._add(Problem(False, file, "it numbers the classes in its own way, so they are matched by name"))
            return index
        if not file and not self._numbers_are_known:
            example = next(filter(None, part.label_files), self._origin)
            self._refuse(
                self._origin,
                f"some labels name their classes and others, as beside {example}, number them, "
                "and nothing says which is which. List the classes in order, as 'names' or in classes.txt",
            )
        elif number >= len(self.names):
            self._refuse(self._origin, f"class {number} is used, but only {len(self.names)} classes are named")
        return number if number < len(self.names) else -1

    def _refuse(self, where: str, message: str) -> None:
        self._add(Problem(True, where, message))

    def _add(self, problem: Problem) -> None:
        if problem not in self.problems[-100:]:
            self.problems.append(problem)


def _begins_alike(first: Sequence[str], second: Sequence[str]) -> bool:
    return all(a.casefold() == b.casefold() for a, b in zip(first, second, strict=False))


def _union(facts: Sequence[Facts], lists: list[list[str]]) -> list[str]:
    """Declared orders first, then alphabetical. Sources that spell a name in different cases mean one class."""
    declared = [one.names for one in facts if one.category_ids]
    found = [one.names for one in facts if not one.category_ids]
    names = list(lists[0]) if lists else []  # whose numbers must stay, even if it repeats a name
    ordered_count = len(names)
    for position, more in enumerate([*lists[1:], *declared, *found]):
        known, own = _Positions(names), set(more)
        names += [
            name
            for name in dict.fromkeys(more)
            if known(name) < 0 or (name != names[known(name)] and names[known(name)] in own)
        ]
        if position < len(lists[1:]) + len(declared):
            ordered_count = len(names)
    return names[:ordered_count] + sorted(names[ordered_count:])


def _only_count(names: Sequence[str]) -> bool:
    """Whether a model's names may be those given to a dataset that had none."""
    return all(name in (str(index), f"class{index}", "item") for index, name in enumerate(names))


def adopt_names(dataset: Dataset, names: Sequence[str]) -> Dataset:
    """A dataset with no names has a model's, if it has as many classes."""
    if dataset.has_names or len(dataset.names) != len(names):
        return dataset
    return replace(dataset, names=list(names), has_names=True)


def match_classes(dataset: Dataset, names: Sequence[str], model: object) -> tuple[Dataset, list[int]]:
    """The dataset with its classes numbered as the model's `names`, and which of those classes it has."""
    own = dataset.names
    new_class = list(map(_Positions(names), own))
    if not dataset.has_names and not _only_count(names):
        new_class = [-1] * len(own)
    model_lacks_names = _only_count(names) and max(new_class) < 0
    if own == list(names) or (len(own) == len(names) and (model_lacks_names or not dataset.has_names)):
        new_class = list(range(len(own)))

    used = np.unique(np.concatenate([split.boxes["cls"] for split in dataset.splits.values()])).tolist()
    if unknown := [own[index] for index in used if new_class[index] < 0]:
        cure = "Use its dataset, or train on this one" if dataset.has_names else "List the dataset's class names"
        raise UserError(
            f"{dataset.origin} has {len(own)} classes and {model} has {len(names)} ({first_few(names)}). "
            f"The model does not know {first_few(unknown)}. {cure}."
        )
    own_ids = dict(zip(new_class, dataset.category_ids, strict=True))
    category_ids = [own_ids.get(index, -1) for index in range(len(names))]
    splits = {name: split.with_classes(new_class) for name, split in dataset.splits.items()}
    matched = replace(dataset, names=list(names), category_ids=category_ids, splits=splits, has_names=True)
    return matched, sorted(set(new_class) - {-1}) if used else list(range(len(names)))
