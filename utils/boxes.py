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


def generalised_iou(first: Tensor, second: Tensor) -> Tensor:
    """GIoU (arXiv 1902.09630)."""
    iou, hull = paired_iou(first, second), _area(_hull(first, second))
    union = (_area(_sizes(first)) + _area(_sizes(second))) / (1 + iou)
    return iou - (hull - union) / hull


def distance_iou(first: Tensor, second: Tensor) -> Tensor:
    """DIoU (arXiv 1911.08287)."""
    return paired_iou(first, second) - _centre_distance(first, second)


def complete_iou(first: Tensor, second: Tensor) -> Tensor:
    """CIoU (arXiv 1911.08287). torchvision's indexes with a mask, which makes a GPU wait."""
    iou = paired_iou(first, second)
    angles = [torch.atan2(*_sizes(boxes).unbind(-1)) for boxes in (first, second)]
    shape = ((angles[0] - angles[1]) * (2 / torch.pi)).square()
    return iou - _centre_distance(first, second) - shape * (shape / (1 - iou + shape + 1e-7)).detach()


def efficient_iou(first: Tensor, second: Tensor) -> Tensor:
    """EIoU (arXiv 2101.08158), without its focal weight."""
    return distance_iou(first, second) - ((_sizes(first) - _sizes(second)) / _hull(first, second)).square().sum(-1)


def scylla_iou(first: Tensor, second: Tensor) -> Tensor:
    """SIoU (arXiv 2205.12740), with theta 4."""
    gap = _centre_gap(first, second)
    angle = 2 * _area(gap).abs() / (gap.square().sum(-1) + 1e-7)  # the paper's angle cost, which is sin 2a
    distance = 1 - torch.exp((angle[..., None] - 2) * (gap / _hull(first, second)).square())
    unlikeness = (_sizes(first) - _sizes(second)).abs() / torch.maximum(_sizes(first), _sizes(second))
    return paired_iou(first, second) - (distance + (1 - torch.exp(-unlikeness)) ** 4).sum(-1) / 2


# What `iou_loss` chooses from. The loss is 1 minus the function.
IOU_KINDS = {
    "ciou": complete_iou,
    "giou": generalised_iou,
    "diou": distance_iou,
    "eiou": efficient_iou,
    "siou": scylla_iou,
}


def _hull(first: Tensor, second: Tensor) -> Tensor:
    """The size of the box around both."""
    return torch.maximum(first[..., 2:], second[..., 2:]) - torch.minimum(first[..., :2], second[..., :2])


def _centre_gap(first: Tensor, second: Tensor) -> Tensor:
    gap = first - second
    return (gap[..., :2] + gap[..., 2:]) / 2


def _centre_distance(first: Tensor, second: Tensor) -> Tensor:
    return _centre_gap(first, second).square().sum(-1) / _hull(first, second).square().sum(-1)


def _sizes(corners: Tensor) -> Tensor:
    return corners[..., 2:] - corners[..., :2]


def _area(sizes: Tensor) -> Tensor:
    return sizes[..., 0] * sizes[..., 1]  # the gradient of `prod` looks for zeros, which makes a GPU wait
