"""One operation on many tensors, in a few launches where torch has its private function for that."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def foreach(method: str, tensors: Sequence[Tensor], *arguments: Any, **keywords: Any) -> list[Tensor]:
    """`tensor.method(...)` for each. An argument that is a list or a tuple has an item for each tensor."""
    if tensors and (fast := getattr(torch, f"_foreach_{method}", None)):
        return list(fast(tensors, *arguments, **keywords) or tensors)
    return [
        getattr(tensor, method)(
            *(one[index] if isinstance(one, list | tuple) else one for one in arguments), **keywords
        )
        for index, tensor in enumerate(tensors)
    ]
