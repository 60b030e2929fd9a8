"""Removing whole channels, so that what is left is a narrower network of the same kind."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from repyolo.models.detector import Detector
from repyolo.models.widths import measure_widths
from repyolo.utils.system.console import log
from repyolo.utils.system.errors import UserError, need

CHANNEL_BLOCK = 16  # one AVX-512 register of sums, and what tensor cores take in INT8


def prune(model: Detector, share: float) -> None:
    """Remove about `share` of every layer's channels, in place. The model must be unfused."""
    library = need("torch_pruning", "prune")
    before, channels_before = model.parameter_count(), _channel_count(model)
    head, importance = model.head, library.importance.GroupMagnitudeImportance()
    graph = library.DependencyGraph().build_dependency(
        model.eval(),
        example_inputs=torch.zeros(1, 3, 2 * model.stride, 2 * model.stride),
        forward_fn=_predictions,
        unwrapped_parameters=[(vector, 1) for vector in (*head.ia.parameters(), *head.im.parameters())],
    )
    # A group is all that must lose the same channels: a convolution, its branches and BatchNorms, and their readers.
    for group in graph.get_all_groups(ignored_layers=[*head.m, *head.m2], root_module_types=[nn.Conv2d]):
        if weakest := _weakest(importance(group), share, _slices(group)):
            group.prune(weakest)

    if _channel_count(model) == channels_before:
        raise UserError(f"--prune {share} removes nothing, because widths stay multiples of {CHANNEL_BLOCK}. Raise it.")
    model.cfg["widths"] = measure_widths(model.model)
    log.info(
        f"Pruned {1 - _channel_count(model) / channels_before:.1%} of the channels: "
        f"{before:,} parameters are now {model.parameter_count():,}."
    )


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
