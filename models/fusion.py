"""The stages of fusion, in order."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from repyolo.models.common import Conv, RepConv
from repyolo.models.foreign import NORMS, Pair, SelfFolding, foreign_blocks, is_standard
from repyolo.models.rewrites import REWRITES

if TYPE_CHECKING:
    from repyolo.models.detector import Detector


class Foldable(Protocol):
    def fuse(self) -> object: ...


Pending = Iterator[tuple[str, Foldable]]  # each with the name of the module that it is, or is in


def _standard(model: "Detector", kind: type[Conv | RepConv]) -> Pending:
    for name, module in model.named_modules():
        if isinstance(module, kind) and is_standard(module) and not module.fused:
            yield name, module


def _convolutions(model: "Detector") -> Pending:
    yield from _standard(model, Conv)
    for name, block, study in foreign_blocks(model):
        yield from ((name, Pair(block, names)) for names in study.pairs)


def _branches(model: "Detector") -> Pending:
    yield from _standard(model, RepConv)
    yield from ((name, SelfFolding(block)) for name, block, study in foreign_blocks(model) if study.self_folding)


def _head(model: "Detector") -> Pending:
    if not model.head.fused:
        yield f"model.{len(model.model) - 1}", model.head


def unfolded_norms(model: "Detector") -> list[str]:
    return [name for name, module in model.named_modules() if isinstance(module, NORMS)]


@dataclass(frozen=True)
class Fold:
    name: str
    title: str
    find: Callable[["Detector"], Pending]

    def pending(self, model: "Detector") -> list[Foldable]:
        return [part for _, part in self.find(model)]

    def apply(self, model: "Detector") -> int:
        """Fold in place, and return the number of layers folded."""
        parts = self.pending(model)
        for part in parts:
            part.fuse()
        model.drop_unread_layers()
        return len(parts)


@dataclass(frozen=True)
class Rewrites:
    chosen: tuple[str, ...] = ("pool-cascade",)  # the others gain nothing measurable, but stored checkpoints name them
    name = "graph"
    title = "graph"

    def pending(self, model: "Detector") -> list[object]:
        return [site for name in self.chosen for site in REWRITES[name].sites(model)]

    def apply(self, model: "Detector") -> int:
        """Rewrite a model that is already folded, in place, and return the number of places changed."""
        count = 0
        for name in self.chosen:
            if sites := REWRITES[name].sites(model):
                for site in sites:
                    REWRITES[name].change(model, site)
                model.drop_unread_layers()
                model.rewrites.append(name)
                count += len(sites)
        return count


HEAD = Fold("head", "head", _head)
FOLDS = (Fold("conv", "Conv+BN", _convolutions), Fold("repconv", "RepConv", _branches), HEAD)
STAGES: tuple[Fold | Rewrites, ...] = (*FOLDS, Rewrites())
