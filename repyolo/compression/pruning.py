"""Removing whole channels, so that what is left is a narrower network of the same kind."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from repyolo.models.detector import Detector
from repyolo.models.foreign import Study, foreign_blocks
from repyolo.models.widths import measure_widths
from repyolo.utils.system.console import log
from repyolo.utils.system.errors import UserError, need

CHANNEL_BLOCK = 16  # one AVX-512 register of sums, and what tensor cores take in INT8


def prune(model: Detector, share: float) -> None:
    """Remove about `share` of every layer's channels, in place. The model must be unfused."""
    library = need("torch_pruning", "prune")
    before, channels_before = model.parameter_count(), _channel_count(model)
    head, importance = model.head, library.importance.GroupMagnitudeImportance()
    with _foreign_blocks_hidden(model) as fixed:
        graph = library.DependencyGraph().build_dependency(
            model.eval(),
            example_inputs=torch.zeros(1, model.bands, 2 * model.stride, 2 * model.stride),
            forward_fn=_predictions,
            unwrapped_parameters=[(vector, 1) for vector in (*head.ia.parameters(), *head.im.parameters())],
        )
        # A group is all that must lose the same channels: a convolution, its branches and norms, and their readers.
        for group in graph.get_all_groups(ignored_layers=[*head.m, *head.m2], root_module_types=[nn.Conv2d]):
            is_free = fixed.isdisjoint(item.dep.target.module for item in group)
            if is_free and (weakest := _weakest(importance(group), share, _slices(group))):
                group.prune(weakest)

    if _channel_count(model) == channels_before:
        raise UserError(f"--prune {share} removes nothing, because widths stay multiples of {CHANNEL_BLOCK}. Raise it.")
    model.cfg["widths"] = measure_widths(model.model)
    log.info(
        f"Pruned {1 - _channel_count(model) / channels_before:.1%} of the channels: "
        f"{before:,} parameters are now {model.parameter_count():,}."
    )


class _Opaque(nn.Module):
    """Has a foreign block's inputs and outputs, and nothing that the library could take for a way through it."""

    def __init__(self, block: nn.Module, study: Study) -> None:
        super().__init__()
        self._run = block.__call__  # not a submodule
        self.entries = nn.ModuleList(nn.Conv2d(channels, 2, 1) for channels in study.input_channels)
        self.exits = nn.ModuleList(nn.Conv2d(2, channels, 1) for channels in study.output_channels)

    def forward(self, x: Tensor | list[Tensor]) -> Tensor | list[Tensor]:
        with torch.no_grad():
            real = self._run(x.detach().clone() if isinstance(x, Tensor) else [one.detach().clone() for one in x])
        inputs = zip(self.entries, [x] if isinstance(x, Tensor) else x, strict=True)
        point = sum(F.adaptive_avg_pool2d(conv(one), 1) for conv, one in inputs)
        outputs = zip(self.exits, [real] if isinstance(real, Tensor) else real, strict=True)
        maps = [F.interpolate(conv(point), one.shape[2:]) for conv, one in outputs]
        return maps[0] if isinstance(real, Tensor) else maps


@contextmanager
def _foreign_blocks_hidden(model: Detector) -> Iterator[set[nn.Module]]:
    """Only its author knows what a block needs of its channels. Yields the layers that must keep all of theirs."""
    places = [(name.rpartition("."), block, study) for name, block, study in foreign_blocks(model.eval())]
    fixed: set[nn.Module] = set()
    for (parent, _, name), block, study in places:
        setattr(model.get_submodule(parent), name, opaque := _Opaque(block, study))
        fixed.update(opaque.modules())
    try:
        yield fixed
    finally:
        for (parent, _, name), block, _ in places:
            setattr(model.get_submodule(parent), name, block)


def _predictions(model: Detector, images: Tensor) -> list[Tensor]:
    """As far as channels can be pruned. The library cannot follow the reshaping that comes after."""
    head, maps = model.head, model.features(images)
    for level, addend in enumerate(head.ia.parameters()):
        maps[level] = maps[level] + addend
    return [conv(x) for conv, x in zip([*head.m, *head.m2], maps, strict=True)]


def _channel_count(model: Detector) -> int:
    return sum(module.out_channels for module in model.model[:-1].modules() if isinstance(module, nn.Conv2d))


def _slices(group: Any) -> int:
    """A grouped convolution must lose the same channels from each of its groups, unless it is depthwise."""
    convs = [item.dep.target.module for item in group if isinstance(item.dep.target.module, nn.Conv2d)]
    return math.lcm(*(conv.groups for conv in convs if conv.groups != conv.in_channels))


def _weakest(importance: Tensor, share: float, slices: int) -> list[int]:
    count, block = len(importance), math.lcm(CHANNEL_BLOCK, slices)
    kept = min([*range(block, count, block), count], key=lambda width: abs(width - count * (1 - share)))
    positions = importance.view(slices, -1).mean(0).argsort()[: (count - kept) // slices]
    return torch.arange(count).view(slices, -1)[:, positions].flatten().tolist()
