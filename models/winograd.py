"""3x3 convolution by Winograd's F(4x4, 3x3) (arXiv 1509.09308), which needs a quarter of the multiplications.

oneDNN's direct float32 convolution already runs at the CPU's peak, so only doing less arithmetic can beat it. Each
6x6 tile of the input and each kernel is transformed, after which the convolution is 36 matrix products. The result
differs from the direct one by about 5e-6 of its range.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_INPUT = torch.tensor(
    [
        [4.0, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ]
)
_KERNEL = torch.tensor([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
_KERNEL_2D = torch.kron(_KERNEL, _KERNEL)
_OUTPUT = torch.tensor([[1.0, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]])
_REACHES_ALL_OUTPUTS = 7  # the product in row 1, column 1 enters each of a tile's outputs once


def transform_kernel(weight: Tensor) -> Tensor:
    """out x in x 3 x 3 to 36 x in x out."""
    return (_KERNEL_2D @ weight.permute(2, 3, 1, 0).reshape(9, -1)).view(36, weight.shape[1], -1)


def _both_sides(matrix: Tensor, tiles: Tensor) -> Tensor:
    """`matrix @ tile @ matrix.T` for every tile; their rows and columns are the first two dimensions."""
    outputs, inputs = matrix.shape
    return matrix @ (matrix @ tiles.reshape(inputs, -1)).view(outputs, inputs, -1)


def _tiles(x: Tensor, border: int, matrix: Tensor) -> Tensor:
    """B x C x H x W to 36 x tiles x C."""
    padded = F.pad(x.permute(0, 2, 3, 1), (0, 0, border, border + -x.shape[3] % 4, border, border + -x.shape[2] % 4))
    tiles = padded.unfold(1, 4 + 2 * border, 4).unfold(2, 4 + 2 * border, 4).permute(4, 5, 0, 1, 2, 3)
    return _both_sides(matrix, tiles).view(36, -1, x.shape[1])


def _image(products: Tensor, like: Tensor) -> Tensor:
    """36 x tiles x C to a channels-last map as large as `like`."""
    count, _, height, width = like.shape
    tiles = _both_sides(_OUTPUT, products).view(4, 4, count, (height + 3) // 4, (width + 3) // 4, -1)
    image = tiles.permute(2, 3, 0, 4, 1, 5).flatten(3, 4).flatten(1, 2)
    return image[:, :height, :width].contiguous().permute(0, 3, 1, 2)


def convolve(x: Tensor, kernel: Tensor, bias: Tensor | None = None) -> Tensor:
    """Stride 1 and padding 1, with a `kernel` from `transform_kernel`."""
    products = _tiles(x, 1, _INPUT) @ kernel
    if bias is not None:
        products[_REACHES_ALL_OUTPUTS] += bias
    return _image(products, x)


class TrainableConvolution(torch.autograd.Function):
    """`convolve` with both of its gradients computed the same way."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor) -> Tensor:
        tiles = _tiles(x, 1, _INPUT)
        context.save_for_backward(tiles, weight)
        return _image(tiles @ transform_kernel(weight), x)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        tiles, weight = context.saved_tensors
        of_kernel = _tiles(gradient, 0, _OUTPUT.T).mT @ tiles  # 36 x out x in
        of_weight = (_KERNEL_2D.T @ of_kernel.flatten(1)).view(3, 3, *weight.shape[:2]).permute(2, 3, 0, 1)
        of_input = convolve(gradient, transform_kernel(weight.flip(2, 3).transpose(0, 1)))
        return of_input, torch.empty_like(weight).copy_(of_weight)
