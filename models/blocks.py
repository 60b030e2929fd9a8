"""YOLOv7's other layers. Attribute names are those in its checkpoints."""

from collections.abc import Sequence
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from repyolo.models.common import Conv


class Concat(nn.Module):
    def forward(self, maps: list[Tensor]) -> Tensor:
        return torch.cat(maps, 1)


class Shortcut(nn.Module):
    def forward(self, maps: list[Tensor]) -> Tensor:
        return maps[0] + maps[1]


class Select(nn.Module):
    """One output of a layer that has several."""

    def __init__(self, position: int) -> None:
        super().__init__()
        self.position = position

    def forward(self, maps: list[Tensor]) -> Tensor:
        return maps[self.position]


class ReOrg(nn.Module):
    """Space to depth: B x C x H x W becomes B x 4C x H/2 x W/2."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x[..., row::2, column::2] for column in (0, 1) for row in (0, 1)], 1)


class DownC(nn.Module):
    """Halves the resolution: half of the channels by a strided convolution, half by pooling."""

    def __init__(self, in_channels: int, out_channels: int, *, act: nn.Module) -> None:
        super().__init__()
        self.cv1 = Conv(in_channels, in_channels, act=act)
        self.cv2 = Conv(in_channels, out_channels // 2, 3, 2, act=act)
        self.cv3 = Conv(in_channels, out_channels // 2, act=act)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([self.cv2(self.cv1(x)), self.cv3(F.max_pool2d(x, 2))], 1)


def pyramid(x: Tensor, kernel: int = 5) -> Tensor:
    """The map beside its 5, 9 and 13 pixel max-pools. Each is the 5 pixel pool of the one before, which costs less."""
    maps = [x]
    for _ in range(3):
        maps.append(F.max_pool2d(maps[-1], kernel, 1, kernel // 2))
    return torch.cat(maps, 1)


class SPPF(nn.Module):
    """Spatial pyramid pooling between two 1x1 convolutions."""

    def __init__(self, in_channels: int, out_channels: int, kernel: int = 5, *, act: nn.Module) -> None:
        super().__init__()
        if kernel % 2 == 0:
            raise ValueError("its kernel must be odd")
        self.kernel = kernel
        self.cv1 = Conv(in_channels, in_channels // 2, act=act)
        self.cv2 = Conv(in_channels // 2 * 4, out_channels, act=act)

    def forward(self, x: Tensor) -> Tensor:
        return cast(Tensor, self.cv2(pyramid(self.cv1(x), self.kernel)))


class SPP(nn.Module):
    """As `SPPF`, with any pool sizes."""

    def __init__(
        self, in_channels: int, out_channels: int, kernels: Sequence[int] = (5, 9, 13), *, act: nn.Module
    ) -> None:
        super().__init__()
        self.kernels = list(kernels)
        self.cv1 = Conv(in_channels, in_channels // 2, act=act)
        self.cv2 = Conv(in_channels // 2 * (1 + len(kernels)), out_channels, act=act)

    def forward(self, x: Tensor) -> Tensor:
        x = self.cv1(x)
        pooled = [F.max_pool2d(x, kernel, 1, kernel // 2) for kernel in self.kernels]
        return cast(Tensor, self.cv2(torch.cat([x, *pooled], 1)))


class SPPCSPC(nn.Module):
    """Spatial pyramid pooling on one path, joined with a path that bypasses it."""

    def __init__(self, in_channels: int, out_channels: int, *, act: nn.Module) -> None:
        super().__init__()
        self.cv1 = Conv(in_channels, out_channels, act=act)
        self.cv2 = Conv(in_channels, out_channels, act=act)
        self.cv3 = Conv(out_channels, out_channels, 3, act=act)
        self.cv4 = Conv(out_channels, out_channels, act=act)
        self.cv5 = Conv(4 * out_channels, out_channels, act=act)
        self.cv6 = Conv(out_channels, out_channels, 3, act=act)
        self.cv7 = Conv(2 * out_channels, out_channels, act=act)

    def forward(self, x: Tensor) -> Tensor:
        pooled = self.cv6(self.cv5(pyramid(self.cv4(self.cv3(self.cv1(x))))))
        return cast(Tensor, self.cv7(torch.cat([pooled, self.cv2(x)], 1)))
