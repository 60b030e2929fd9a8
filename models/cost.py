"""What a model costs to run, counted and not timed."""

import math
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from repyolo.models.detector import Detector
from repyolo.models.foreign import foreign_blocks


def count_layers(model: Detector) -> int:
    """The modules that hold weights: convolutions, BatchNorms and the like."""
    return sum(next(module.parameters(recurse=False), None) is not None for module in model.modules())


@torch.no_grad()
def count_gflops(model: Detector, size: tuple[int, int]) -> float:
    """Two for each multiply-add of a convolution or a matrix product, on one image of that width and height."""
    if any(foreign_blocks(model)):  # attention does not grow as the image does, and has products outside any module
        from torch.utils.flop_counter import FlopCounterMode

        with FlopCounterMode(display=False) as counter:
            model(torch.zeros(1, model.bands, *size[::-1]))
        return float(counter.get_total_flops()) / 1e9

    products = []

    def count(conv: nn.Module, _: object, output: Tensor) -> None:
        products.append(conv.get_parameter("weight").numel() * output.shape[2:].numel())

    with ExitStack() as hooks:
        for conv in (module for module in model.modules() if isinstance(module, nn.Conv2d)):
            hooks.enter_context(conv.register_forward_hook(count))
        model(torch.zeros(1, model.bands, model.stride, model.stride))
    return 2 * sum(products) * math.prod(size) / model.stride**2 / 1e9
