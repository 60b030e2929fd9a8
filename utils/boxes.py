"""Box geometry, on tensors."""

import torch
from torch import Tensor


def to_corners(centre_boxes: Tensor) -> Tensor:
    centres, halves = centre_boxes[..., :2], centre_boxes[..., 2:4] / 2
    return torch.cat([centres - halves, centres + halves], -1)


def paired_iou(first: Tensor, second: Tensor) -> Tensor:
    """IoU of corner boxes, element by element, with broadcasting."""
    overlap = torch.minimum(first[..., 2:], second[..., 2:]) - torch.maximum(first[..., :2], second[..., :2])
    shared = _area(overlap.clamp(min=0))
    return shared / (_area(_sizes(first)) + _area(_sizes(second)) - shared + 1e-7)


def complete_iou(first: Tensor, second: Tensor) -> Tensor:
    """CIoU (arXiv 1911.08287). torchvision's indexes with a mask, which makes a GPU wait."""
    iou = paired_iou(first, second)
    enclosing = torch.maximum(first[..., 2:], second[..., 2:]) - torch.minimum(first[..., :2], second[..., :2])
    gap = first - second
    distance = ((gap[..., :2] + gap[..., 2:]) / 2).square().sum(-1) / enclosing.square().sum(-1)
    shape = (
        (torch.atan2(*_sizes(first).unbind(-1)) - torch.atan2(*_sizes(second).unbind(-1))) * (2 / torch.pi)
    ).square()
    return iou - distance - shape * (shape / (1 - iou + shape + 1e-7)).detach()


def _sizes(corners: Tensor) -> Tensor:
    return corners[..., 2:] - corners[..., :2]


def _area(sizes: Tensor) -> Tensor:
    return sizes[..., 0] * sizes[..., 1]  # the gradient of `prod` looks for zeros, which makes a GPU wait
