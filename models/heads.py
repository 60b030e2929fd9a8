"""The detection head: one class for YOLOv7's Detect, IDetect and IAuxDetect."""

import math
from collections.abc import Iterator, Sequence
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from repyolo.models.common import exact, with_weights
from repyolo.utils.decoding import decode_box

LOGITS_AT_ONCE = 2**23


class Implicit(nn.Module):
    """A learnt number per channel that does not depend on the image (arXiv 2105.04206)."""

    def __init__(self, channels: int, mean: float) -> None:
        super().__init__()
        self.implicit = nn.Parameter(mean + 0.02 * torch.randn(1, channels, 1, 1))


def decode(logits: Sequence[Tensor], strides: Sequence[int], anchors: Tensor, planar: bool = False) -> Tensor:
    """B x N x (5 + classes), with centre boxes in pixels, in the order level, anchor, row, column.

    `planar` gets the same by working on whole maps and transposing last. Export runtimes are slow to cut short rows.
    """
    decoded = []
    for level, (x, stride) in enumerate(zip(logits, strides, strict=True)):
        rows, columns = (torch.arange(size, device=x.device, dtype=anchors.dtype) for size in x.shape[2:])
        cells = torch.stack(torch.meshgrid(rows, columns, indexing="ij")[::-1]).reshape(2, -1)
        # As the anchors, never half precision, which cannot tell pixels apart across a large image.
        x = x.reshape(x.shape[0], anchors.shape[1], x.shape[1] // anchors.shape[1], -1).to(anchors.dtype)
        if planar:
            found = _rows(x, cells, stride, anchors[level, :, :, None], axis=2).transpose(2, 3)
        else:
            found = _rows(x.transpose(2, 3), cells.T, stride, anchors[level, :, None], axis=3)
        decoded.append(found.flatten(1, 2))
    return torch.cat(decoded, 1)


def _rows(logits: Tensor, cells: Tensor, stride: int, anchors: Tensor, axis: int) -> Tensor:
    offsets, sizes, scores = logits.sigmoid().split([2, 2, logits.shape[axis] - 4], axis)
    if logits.shape[axis] == 6:  # with one class there is nothing to classify, and that output is never trained
        objectness, untrained = scores.split(1, axis)
        scores = torch.cat([objectness, untrained.clamp(min=1)], axis)
    return torch.cat([*decode_box(offsets, sizes, cells, stride, anchors), scores], axis)


class Detect(nn.Module):
    """A 1x1 convolution per level that predicts, for each cell and anchor, a box, an objectness and class scores.

    In training form it may compute `factor * conv(x + addend)`, and may have auxiliary convolutions that only the loss
    reads. `anchors` is levels x anchors x 2, in pixels.
    """

    anchors: Tensor

    def __init__(
        self,
        class_count: int,
        anchors: Tensor,
        strides: Sequence[int],
        channels: Sequence[int],
        auxiliary_channels: Sequence[int] = (),
        implicit: bool = False,
    ) -> None:
        super().__init__()
        self.class_count, self.strides = class_count, list(strides)
        self.register_buffer("anchors", anchors.float(), persistent=False)
        self.m = self._predictors(channels)
        self.m2 = self._predictors(auxiliary_channels)
        outputs = anchors.shape[1] * (5 + class_count)
        self.ia = nn.ModuleList(Implicit(count, mean=0) for count in channels if implicit)
        self.im = nn.ModuleList(Implicit(outputs, mean=1) for _ in channels if implicit)

    def _predictors(self, channels: Sequence[int]) -> nn.ModuleList:
        convs = nn.ModuleList()
        for count, stride in zip(channels, self.strides, strict=False):
            conv = nn.Conv2d(count, self.anchors.shape[1] * (5 + self.class_count), 1)
            # Start from what is usual, a few objects of any class, or the first steps only learn to say "background".
            bias = cast(Tensor, conv.bias).data.view(-1, 5 + self.class_count)
            bias[:, 4] += math.log(8 * (stride / 640) ** 2)
            bias[:, 5:] -= math.log(self.class_count)
            convs.append(conv)
        return convs

    @property
    def fused(self) -> bool:
        return not self.ia and not self.m2

    def forward(self, maps: list[Tensor]) -> Tensor | list[Tensor]:
        """Decoded boxes in eval mode.

        In training mode, B x H x W x anchors x (5 + classes) logits for each level, then for each auxiliary level.
        """
        if not self.training:
            return decode(self.logits(maps), self.strides, self.anchors)
        outputs = self.logits(maps) + [conv(x) for conv, x in zip(self.m2, maps[len(self.m) :], strict=True)]
        return [x.permute(0, 2, 3, 1).unflatten(3, (-1, 5 + self.class_count)) for x in outputs]

    def logits(self, maps: list[Tensor]) -> list[Tensor]:
        """B x anchors * (5 + classes) x H x W for each level."""
        return [self._predict(level, x) for level, x in enumerate(maps[: len(self.m)])]

    def _predict(self, level: int, x: Tensor) -> Tensor:
        if not self.ia:
            return cast(Tensor, self.m[level](x))
        conv, (addend, factor) = self.m[level], self._implicit(level)
        x = x + addend.to(x.dtype)
        if not self.training:
            return cast(Tensor, conv(x) * factor)
        # With many classes the logits are the largest maps of all, and the kernel is small.
        weight, bias = conv.get_parameter("weight"), conv.get_parameter("bias")
        return F.conv2d(x, weight * factor.view(-1, 1, 1, 1), bias * factor.flatten())

    def _implicit(self, level: int) -> tuple[Tensor, Tensor]:
        return cast(Implicit, self.ia[level]).implicit, cast(Implicit, self.im[level]).implicit

    def likely_rows(self, maps: list[Tensor], threshold: float) -> Iterator[Tensor]:
        """Of one image's decoded rows, those whose objectness can reach `threshold`, in parts. The head must be fused.

        Nearly every row is background, so only objectness is computed everywhere, and it is compared as a logit.
        """
        least = torch.logit(torch.tensor(threshold)).clamp(max=15) - 1e-3
        for conv, x, stride, anchors in zip(self.m, maps, self.strides, self.anchors, strict=True):
            weight, bias = cast(Tensor, conv.weight).flatten(1), cast(Tensor, conv.bias)
            features = x.permute(1, 2, 0).flatten(0, 1).to(weight.dtype)
            objectness = slice(4, None, 5 + self.class_count)
            likely = F.linear(features, weight[objectness].contiguous(), bias[objectness]) > least
            for places in likely.any(1).nonzero()[:, 0].split(max(LOGITS_AT_ONCE // len(weight), 1)):
                anchor, row = likely[places].T.nonzero(as_tuple=True)
                logits = F.linear(features[places], weight, bias).unflatten(1, (len(anchors), -1))[row, anchor]
                cells = torch.stack([places[row] % x.shape[2], places[row] // x.shape[2]], 1)
                yield _rows(logits, cells, stride, anchors[anchor], axis=1)

    def fuse(self) -> "Detect":
        """factor * (W (x + addend) + b)  =  (factor * W) x + factor * (b + W addend)"""
        for level in range(len(self.ia)):
            conv = cast(nn.Conv2d, self.m[level])
            addend, factor = (exact(vector).flatten() for vector in self._implicit(level))
            weight = exact(conv.weight)
            bias = exact(cast(Tensor, conv.bias)) + weight.flatten(1) @ addend
            self.m[level] = with_weights(conv, weight * factor[:, None, None, None], bias * factor)
        for parts in (self.ia, self.im, self.m2):
            del parts[:]
        return self
