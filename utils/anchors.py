"""Fitting anchors to a dataset's boxes."""

import torch
from torch import Tensor

MOST_BOXES = 20_000


def size_ratio(sizes: Tensor, anchors: Tensor) -> Tensor:
    """The larger of the factors by which width and height differ. Both are ... x 2 and broadcast."""
    ratio = sizes / anchors
    return torch.maximum(ratio, 1 / ratio).amax(-1)


def reachable_share(sizes: Tensor, anchors: Tensor, limit: float) -> float:
    """The share of boxes within a factor `limit` of some anchor."""
    return float((size_ratio(sizes[:, None], anchors.reshape(-1, 2)).amin(1) < limit).float().mean())


def fit_anchors(sizes: Tensor, levels: int, per_level: int, zoom: float) -> Tensor:
    """K-means on log sizes, as they will be after zooming by up to `zoom`. Smallest anchors first."""
    random = torch.Generator().manual_seed(0)
    drawn = sizes[torch.randint(len(sizes), (MOST_BOXES,), generator=random)]
    points = (drawn * (1 + zoom * (2 * torch.rand(MOST_BOXES, 1, generator=random) - 1))).clamp(min=2).log()
    # Noise keeps anchors apart when every box has one size.
    points += 0.02 * torch.randn(points.shape, generator=random)
    count = levels * per_level
    centres = torch.stack([part.mean(0) for part in points[points.sum(1).argsort()].tensor_split(count)])
    for _ in range(30):
        nearest = torch.cdist(points, centres).argmin(1)
        centres = centres.scatter_reduce(0, nearest[:, None].expand(-1, 2), points, "mean", include_self=False)
    return centres[centres.sum(1).argsort()].exp().view(levels, per_level, 2)
