"""What a head's numbers mean. This is plain arithmetic, so it serves tensors and NumPy arrays alike."""

from typing import Any, TypeVar

Numbers = TypeVar("Numbers", bound=Any)


def decode_box(offsets: Numbers, sizes: Numbers, cells: Numbers, stride: Any, anchors: Numbers) -> list[Numbers]:
    """The centre and size in pixels, from the sigmoids of their logits, the cell's column and row, and the anchor."""
    return [offsets * (2 * stride) + (cells - 0.5) * stride, sizes * sizes * (4 * anchors)]
