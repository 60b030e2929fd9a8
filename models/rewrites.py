"""Exact changes to a folded model's graph that make it faster. None changes the number of parameters.

A checkpoint records rewrites by name and repeats them on loading, so what a name does must never change.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from repyolo.models.blocks import Concat, ReOrg
from repyolo.models.common import Conv, RepVGG, is_plain_conv
from repyolo.models.foreign import is_standard

if TYPE_CHECKING:
    from repyolo.models.detector import Detector


class Rewrite(NamedTuple):
    sites: Callable[["Detector"], list[int]]  # the numbers of the layers to change
    change: Callable[["Detector", int], None]


def _conv_with(weight: Tensor, bias: Tensor | None, stride: int = 1, padding: int = 0) -> nn.Conv2d:
    out_channels, in_channels, kernel, _ = weight.shape
    conv = nn.Conv2d(in_channels, out_channels, kernel, stride, padding, bias=False, device="meta")
    conv.weight = nn.Parameter(weight.detach().clone(memory_format=torch.contiguous_format), weight.requires_grad)
    conv.bias = cast(nn.Parameter | None, bias)
    return conv


def _is_simple_conv(layer: nn.Module, kernel: int) -> bool:
    if type(layer) is not Conv:
        return False
    conv = layer.conv
    geometry = conv.kernel_size, conv.padding, conv.stride, conv.dilation, conv.groups
    return geometry == ((kernel,) * 2, (kernel // 2,) * 2, (1, 1), (1, 1), 1)


def _pool_size(layer: nn.Module) -> int:
    """0 for anything but a max-pool that keeps the resolution."""
    if type(layer) is not nn.MaxPool2d:
        return 0
    size = cast(int, layer.kernel_size)
    return size if layer.stride == 1 and 2 * cast(int, layer.padding) + 1 == size else 0


def _smaller_sibling(model: "Detector", number: int) -> int | None:
    siblings = model.readers_of(model.inputs_of(number)[0])
    smaller = [
        one for one in siblings if one < number and 0 < _pool_size(model.model[one]) < _pool_size(model.model[number])
    ]
    return smaller[-1] if smaller else None


def _pool_sites(model: "Detector") -> list[int]:
    """Last first, so that each is chained to a sibling that has not been changed yet."""
    pools = [number for number, layer in enumerate(model.model) if _pool_size(layer)]
    return [number for number in pools[::-1] if _smaller_sibling(model, number) is not None]


def _chain_pool(model: "Detector", number: int) -> None:
    """The 9 pixel max-pool of a map is the 5 pixel max-pool of its 5 pixel max-pool."""
    sibling = cast(int, _smaller_sibling(model, number))
    size = _pool_size(model.model[number]) - _pool_size(model.model[sibling]) + 1
    model.model[number], model.sources[number] = nn.MaxPool2d(size, 1, size // 2), sibling


def _reorg_sites(model: "Detector") -> list[int]:
    reorgs = [number for number, layer in enumerate(model.model) if isinstance(layer, ReOrg)]
    return [
        reader for number in reorgs for reader in model.readers_of(number) if _is_simple_conv(model.model[reader], 3)
    ]


def _absorb_reorg(model: "Detector", number: int) -> None:
    """A 3x3 kernel over 2x2 blocks of pixels is a 6x6 kernel with stride 2 over the pixels."""
    block = cast(Conv, model.model[number])
    by_offset = block.conv.weight.unflatten(1, (2, 2, -1))  # out, column offset, row offset, in, row, column
    block.conv = _conv_with(by_offset.permute(0, 3, 4, 2, 5, 1).flatten(4).flatten(2, 3), block.conv.bias, 2, 2)
    model.sources[number] = model.sources[model.inputs_of(number)[0]]


class MergeConv(nn.Module):
    """A 1x1 convolution of `cat(fine, upsample(coarse))` that does the coarse half at a quarter of the pixels."""

    def __init__(self, block: Conv, fine_channels: slice, coarse_channels: slice) -> None:
        super().__init__()
        self.fine = _conv_with(block.conv.weight[:, fine_channels], block.conv.bias)
        self.coarse = _conv_with(block.conv.weight[:, coarse_channels], None)
        self.act = block.act

    def forward(self, maps: list[Tensor]) -> Tensor:
        y: Tensor = self.fine(maps[0])
        y += F.interpolate(self.coarse(maps[1]), scale_factor=2.0)
        return cast(Tensor, self.act(y))


def _doubles(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Upsample) and (layer.mode, layer.scale_factor) == ("nearest", 2)


def _upsample_sites(model: "Detector") -> list[int]:
    def merges(number: int) -> bool:
        inputs = model.inputs_of(number)
        return (
            isinstance(model.model[number], Concat)
            and len(inputs) == 2
            and type(model.model[inputs[0]]) is Conv
            and _doubles(model.model[inputs[1]])
            and all(_is_simple_conv(model.model[reader], 1) for reader in model.readers_of(number))
        )

    return [reader for number in filter(merges, range(len(model.model))) for reader in model.readers_of(number)]


def _convolve_before_upsampling(model: "Detector", number: int) -> None:
    fine, upsample = model.inputs_of(model.inputs_of(number)[0])
    width = cast(Conv, model.model[fine]).conv.out_channels
    model.model[number] = MergeConv(cast(Conv, model.model[number]), slice(width), slice(width, None))
    model.sources[number] = [fine, *model.inputs_of(upsample)]


REWRITES = {
    "pool-cascade": Rewrite(_pool_sites, _chain_pool),
    "strided-reorg": Rewrite(_reorg_sites, _absorb_reorg),
    "conv-before-upsample": Rewrite(_upsample_sites, _convolve_before_upsampling),
}


def image_readers(model: "Detector") -> list[nn.Conv2d]:
    """The convolutions that read the image, if nothing else does."""
    first = model.model[0]
    first = next(first.stages[0].children()) if isinstance(first, RepVGG) else first
    if model.readers_of(-1) != [0] or not is_standard(first) or getattr(first, "rbr_identity", None) is not None:
        return []
    readers = [module for name, module in first.named_modules() if is_plain_conv(module) and not name.startswith("se.")]
    return readers if all(conv.groups == 1 for conv in readers) else []


@torch.no_grad()
def fold_input(model: "Detector", bgr: bool = False) -> bool:
    """Make the model take pixels from 0 to 255, and BGR if asked. Returns False, changing nothing, where it cannot."""
    readers = image_readers(model)
    if model.cfg["normalize"] or not readers:
        return False
    for conv in readers:
        conv.weight.copy_((conv.weight.flip(1) if bgr else conv.weight) / 255)
    return True


@torch.no_grad()
def ungroup(model: nn.Module) -> int:
    """Turn grouped convolutions into dense ones whose kernels are zero across groups. Returns how many there were."""
    grouped = [module for module in model.modules() if is_plain_conv(module) and module.groups > 1]
    for conv in grouped:
        blocks = conv.weight.flatten(1).chunk(conv.groups)
        conv.weight = nn.Parameter(torch.block_diag(*blocks).unflatten(1, (-1, *conv.kernel_size)))
        conv.groups = 1
    return len(grouped)
