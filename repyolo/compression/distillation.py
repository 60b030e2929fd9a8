"""A teacher: any checkpoint, whose answers a model learns beside the labels."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from repyolo.formats.runtimes.pytorch import TorchRuntime, fastest_precision
from repyolo.models.detector import Detector
from repyolo.utils.anchors import size_ratio
from repyolo.utils.images import PADDING_GREY
from repyolo.utils.system.errors import UserError, first_few
from repyolo.weights import load_model


class Teacher:
    def __init__(self, weights: str, student: Detector, device: torch.device, amp: bool) -> None:
        model = load_model(weights).fuse()
        if unknown := [name for name in student.names if name not in model.names]:
            raise UserError(
                f"{weights} cannot teach classes that it does not know: {first_few(unknown)}. "
                "Fine-tune it on this dataset first."
            )
        self._runtime = TorchRuntime(model, device, fastest_precision(device) if amp else "float32")
        self._student = student.head.anchors.cpu(), student.head.strides
        self._columns = torch.tensor([*range(5), *(5 + model.names.index(name) for name in student.names)]).to(device)
        self._counterparts = cache(self._find_counterparts)

    def __call__(self, pixels: Tensor) -> Tensor:
        """B x N x (5 + classes), decoded: what each of the student's predictions should be, in the loss's order."""
        height, width, stride = *pixels.shape[1:3], self._runtime.metadata.stride
        padded = F.pad(pixels, (0, 0, 0, -width % stride, 0, -height % stride), value=PADDING_GREY)
        decoded = self._runtime.forward(self._runtime.prepare(padded.numpy()))
        return decoded[:, self._counterparts(height, width)][..., self._columns]

    def _find_counterparts(self, height: int, width: int) -> Tensor:
        """The teacher's row at the same place, on the level of the nearest stride, for the most similar anchor."""
        teacher = self._runtime.metadata
        strides, anchors = torch.tensor(teacher.strides), torch.tensor(teacher.anchors)
        rows, columns = ((side + -side % teacher.stride) // strides for side in (height, width))
        counts = anchors.shape[1] * rows * columns
        found = []
        for own_anchors, own_stride in zip(*self._student, strict=True):
            level = (strides / own_stride).log().abs().argmin()
            anchor = size_ratio(own_anchors[:, None], anchors[level]).argmin(1)
            row, column = (
                torch.arange(own_stride // 2, side, own_stride) // strides[level] for side in (height, width)
            )
            place = (row[:, None] * columns[level] + column)[..., None]
            found.append((counts[:level].sum() + anchor * rows[level] * columns[level] + place).flatten())
        return torch.cat(found).to(self._runtime.device)
