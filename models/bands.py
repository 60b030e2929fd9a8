"""Carrying what was made for RGB over to grey and four-band images."""

from collections.abc import Sequence

import torch
from torch import Tensor


def per_band(for_rgb: Sequence[float], bands: int) -> Tensor:
    """bands x 1 x 1. Grey, and a fourth band, get the mean."""
    mean = sum(for_rgb) / len(for_rgb)
    return torch.tensor([mean] if bands == 1 else [*for_rgb, mean, mean, mean][:bands]).view(bands, 1, 1)


def rebanded(kernel: Tensor, own: int, bands: int) -> Tensor:
    """A first layer's kernel for other bands. Grey gets the answer that it gets as RGB, and a new band gets none."""
    by_band: Tensor = kernel.unflatten(1, (-1, own))  # after ReOrg, the bands come several times
    if bands == 1:
        return by_band[:, :, :3].sum(2)
    colours = by_band.expand(-1, -1, 3, -1, -1) / 3 if own == 1 else by_band[:, :, :3]
    return torch.cat([colours, torch.zeros_like(colours[:, :, : bands - 3])], 2).flatten(1, 2)
