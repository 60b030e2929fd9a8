"""The model: a flat graph of layers that ends in a detection head."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from repyolo.models.bands import per_band
from repyolo.models.cfg import Cfg
from repyolo.models.foreign import foreign_blocks
from repyolo.models.fusion import STAGES
from repyolo.models.graph import build_layers
from repyolo.models.heads import Detect
from repyolo.models.widths import apply_widths
from repyolo.utils.system.machine import memory_format

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Detector(nn.Module):
    """Takes B x `bands` x H x W, usually RGB, from 0 to 1, with H and W multiples of `stride`.

    In eval mode it returns B x N x (5 + classes): centre box in pixels, objectness, class scores.
    `origin` is the file that errors name.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self, cfg: Cfg, names: Sequence[str] | None = None, img_size: int | None = None, origin: object = "cfg"
    ) -> None:
        super().__init__()
        self.names = [str(index) for index in range(cfg["nc"])] if names is None else list(names)
        self.cfg = cfg | {"nc": len(self.names)}
        self.model = nn.ModuleList(build_layers(self.cfg, origin))
        apply_widths(self.model, cfg.get("widths", {}))
        self._connect([row[0] for row in cfg["layers"]])
        self.rewrites: list[str] = []  # those that have changed the graph from what `cfg` builds
        self.held_out = ""  # which images training set aside, if it had to; see datasets/holdout.py
        self.img_size = img_size or (1280 if self.stride > 32 else 640)
        self.register_buffer("mean", per_band(IMAGENET_MEAN, self.bands), persistent=False)
        self.register_buffer("std", per_band(IMAGENET_STD, self.bands), persistent=False)

    def _connect(self, sources: list[int | list[int]]) -> None:
        self.sources = sources
        last_reader = {index: number for number, source in enumerate(sources) for index in _as_list(source)}
        self._freed_by: list[list[int]] = [[] for _ in sources]
        for index, number in last_reader.items():
            self._freed_by[number].append(index)

    @property
    def head(self) -> Detect:
        return cast(Detect, self.model[-1])

    @property
    def stride(self) -> int:
        return max(self.head.strides)

    @property
    def bands(self) -> int:
        return int(self.cfg.get("ch", 3))

    @property
    def fused(self) -> bool:
        return not any(stage.pending(self) for stage in STAGES)

    def parameter_count(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters())

    def place(self, device: torch.device) -> "Detector":
        """Move to the device, in the layout that suits it, but for any block whose code cannot take that."""
        self.to(device, memory_format=memory_format(device))  # type: ignore[call-overload]
        for _, block, study in foreign_blocks(self):
            if not study.takes_channels_last:
                block.to(memory_format=torch.contiguous_format)
        return self

    def forward(self, images: Tensor) -> Any:
        return self.head(self.features(images))

    def features(self, images: Tensor) -> list[Tensor]:
        """The maps that the head reads."""
        if any(isinstance(side, int) and side % self.stride for side in images.shape[-2:]):  # not while exporting
            raise ValueError(f"height and width must be multiples of {self.stride}, not {tuple(images.shape[-2:])}")
        outputs = {-1: ((images - self.mean) / self.std).to(images.dtype) if self.cfg["normalize"] else images}
        for number, (layer, source) in enumerate(zip(self.model, self.sources[:-1], strict=False)):
            outputs[number] = layer(outputs[source] if isinstance(source, int) else [outputs[i] for i in source])
            for index in self._freed_by[number]:
                del outputs[index]
        return [outputs[index] for index in self.inputs_of(-1)]

    def inputs_of(self, number: int) -> list[int]:
        return _as_list(self.sources[number])

    def readers_of(self, number: int) -> list[int]:
        return [reader for reader in range(len(self.model)) if number in self.inputs_of(reader)]

    def fuse(self) -> "Detector":
        """Fold Conv+BN, then RepConv, then the head, then rewrite the graph, in place. Safe to repeat."""
        for stage in STAGES:
            stage.apply(self)
        return self

    def drop_unread_layers(self) -> None:
        """Remove the layers that nothing reads any more, such as those of auxiliary heads, and renumber the rest."""
        head_inputs = _as_list(self.sources[-1])[: len(self.head.m) + len(self.head.m2)]
        sources = [*self.sources[:-1], head_inputs]
        needed = {len(sources) - 1}
        for number in reversed(range(len(sources))):
            if number in needed:
                needed.update(_as_list(sources[number]))
        kept = sorted(needed - {-1})
        renumbered = {old: new for new, old in enumerate(kept)} | {-1: -1}
        self.model = nn.ModuleList(self.model[number] for number in kept)
        old_sources = [sources[number] for number in kept]
        self._connect([renumbered[s] if isinstance(s, int) else [renumbered[i] for i in s] for s in old_sources])


def _as_list(source: int | list[int]) -> list[int]:
    return [source] if isinstance(source, int) else source
