"""Choosing which way each weight rounds to INT8, before a library's quantiser sees it."""

import torch
from torch import Tensor

INT8_STEPS = 127


def balanced(kernel: Tensor, most: int = INT8_STEPS) -> Tensor:
    """The kernel (out x in x height x width) on INT8's grid, where a per-channel quantiser will leave it.

    Rounded to the nearest step, an edge filter no longer sums to zero, so it sees brightness. Here each weight goes up
    or down so that each filter, and each output channel as a whole, keeps its sum. The largest is `most` steps.
    """
    peaks = kernel.abs().amax((1, 2, 3), keepdim=True).clamp(min=torch.finfo(kernel.dtype).tiny)
    steps = (kernel / peaks * most).flatten(2)
    wanted_ups = steps.remainder(1).sum(2)
    ups = _round(wanted_ups, wanted_ups.remainder(1).sum(1).round())
    return _round(steps, ups).reshape(kernel.shape) / most * peaks


def _round(values: Tensor, ups: Tensor) -> Tensor:
    """Down, but for the `ups` in each row that are nearest to the next whole number."""
    order = values.remainder(1).argsort(descending=True)
    goes_up = torch.arange(values.shape[-1], device=values.device) < ups[..., None]
    return values.floor().scatter_add(-1, order, goes_up.to(values.dtype))
