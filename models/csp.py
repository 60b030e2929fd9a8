"""Bottlenecks and cross-stage partial blocks (arXiv 1911.11929), as YOLOv5 and YOLOv7's baselines have them.

Attribute names are those in their checkpoints.
"""

from collections.abc import Callable
from functools import partial
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from repyolo.models.blocks import ReOrg
from repyolo.models.common import Conv


class Bottleneck(nn.Module):
    """1x1 and 3x3, added to the input where the shapes allow."""

    def __init__(
        self, in_channels: int, out: int, shortcut: bool = True, groups: int = 1, share: float = 0.5, *, act: nn.Module
    ) -> None:
        super().__init__()
        self.cv1 = Conv(in_channels, int(out * share), act=act)
        self.cv2 = Conv(int(out * share), out, 3, groups=groups, act=act)
        self.adds_input = shortcut and in_channels == out

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.cv2(self.cv1(x))
        return x + y if self.adds_input else y


class Res(nn.Module):
    """ResNet's 1x1, 3x3 and 1x1. With groups it is ResNeXt's."""

    def __init__(
        self, in_channels: int, out: int, shortcut: bool = True, groups: int = 1, share: float = 0.5, *, act: nn.Module
    ) -> None:
        super().__init__()
        hidden = int(out * share)
        self.cv1 = Conv(in_channels, hidden, act=act)
        self.cv2 = Conv(hidden, hidden, 3, groups=groups, act=act)
        self.cv3 = Conv(hidden, out, act=act)
        self.adds_input = shortcut and in_channels == out

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.cv3(self.cv2(self.cv1(x)))
        return x + y if self.adds_input else y


class CrossStage(nn.Module):
    """Part of the channels go through a chain of units and part go round it; a 1x1 joins them.

    In form A both parts read the input. In B both read one 1x1 of it, at full width. C ends the chain with a 1x1.
    """

    def __init__(
        self,
        in_channels: int,
        out: int,
        shortcut: bool = True,
        groups: int = 1,
        share: float = 0.5,
        *,
        depth: int,
        form: str,
        unit: Callable[..., nn.Module],
        act: nn.Module,
    ) -> None:
        super().__init__()
        self.form, hidden = form, out if form == "B" else int(out * share)
        self.cv1 = Conv(in_channels, hidden, act=act)
        self.cv2 = Conv(hidden if form == "B" else in_channels, hidden, act=act)
        self.cv3 = Conv(hidden, hidden, act=act) if form == "C" else Conv(2 * hidden, out, act=act)
        self.cv4 = Conv(2 * hidden, out, act=act) if form == "C" else None
        self.m = nn.Sequential(*(unit(hidden, hidden, shortcut, groups, act=act) for _ in range(depth)))

    def forward(self, x: Tensor) -> Tensor:
        entry = self.cv1(x)
        through, around = self.m(entry), self.cv2(entry if self.form == "B" else x)
        if self.cv4 is None:
            return cast(Tensor, self.cv3(torch.cat([through, around], 1)))
        return cast(Tensor, self.cv4(torch.cat([self.cv3(through), around], 1)))


class Stem(nn.Module):
    """Quarters the resolution: a strided 3x3, then another beside a max-pool."""

    def __init__(self, in_channels: int, out: int, *, act: nn.Module) -> None:
        super().__init__()
        self.cv1 = Conv(in_channels, out // 2, 3, 2, act=act)
        self.cv2 = Conv(out // 2, out // 2, act=act)
        self.cv3 = Conv(out // 2, out // 2, 3, 2, act=act)
        self.cv4 = Conv(out, out, act=act)

    def forward(self, x: Tensor) -> Tensor:
        x = self.cv1(x)
        return cast(Tensor, self.cv4(torch.cat([self.cv3(self.cv2(x)), F.max_pool2d(x, 2)], 1)))


class Focus(nn.Module):
    """Space to depth and a convolution: the first layer of YOLOv5 before its version 6."""

    def __init__(self, in_channels: int, out: int, kernel: int = 1, *, act: nn.Module) -> None:
        super().__init__()
        self.reorg, self.conv = ReOrg(), Conv(4 * in_channels, out, kernel, act=act)

    def forward(self, x: Tensor) -> Tensor:
        return cast(Tensor, self.conv(self.reorg(x)))


_FULL_BOTTLENECK, _FULL_RES = partial(Bottleneck, share=1.0), partial(Res, share=1.0)

# For each cfg name: its form, its unit, and its defaults for `shortcut` and `groups`.
CROSS_STAGES: dict[str, tuple[str, Callable[..., nn.Module], bool, int]] = {
    "C3": ("A", _FULL_BOTTLENECK, True, 1),
    **{f"BottleneckCSP{form}": (form, _FULL_BOTTLENECK, form != "B", 1) for form in "ABC"},
    **{f"ResCSP{form}": (form, Res, True, 1) for form in "ABC"},
    **{f"ResXCSP{form}": (form, _FULL_RES, True, 32) for form in "ABC"},
}
