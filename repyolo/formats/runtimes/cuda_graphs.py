"""Launching a small network's kernels takes longer than running them. A CUDA graph launches them all at once."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from repyolo.utils.system.console import log

MOST_GRAPHS = 4
RUNS_BEFORE_CAPTURE = 2  # the shape recurs, and by now cuDNN has chosen its algorithms

# A graph has one input and one output, a process may capture only one at a time, and TF32 is set for the process.
_LAUNCHING = threading.Lock()


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    input: Tensor
    output: Tensor

    def replay(self, images: Tensor) -> Tensor:
        self.input.copy_(images)
        self.graph.replay()
        return self.output.clone()


class Replayer:
    """Runs a network on one GPU, from any thread: eagerly at first, and as a graph once a shape recurs."""

    def __init__(self, network: Callable[[Tensor], Tensor], device: torch.device, captures: bool = True) -> None:
        self._network, self._device, self._captures = network, device, captures
        self._graphs: dict[torch.Size, _Graph] = {}
        self._runs: Counter[torch.Size] = Counter()
        self.replayed = False  # in the latest run

    def __call__(self, images: Tensor) -> Tensor:
        with _LAUNCHING, torch.cuda.device(self._device), _without_tf32():
            graph = self._graphs.get(images.shape)
            self.replayed = graph is not None
            if graph is not None:
                return graph.replay(images)
            output = self._network(images)
            self._runs[images.shape] += 1
            if self._captures and self._runs[images.shape] >= RUNS_BEFORE_CAPTURE and len(self._graphs) < MOST_GRAPHS:
                self._capture(images, output)
            return output

    def forget_shapes(self) -> None:
        with _LAUNCHING:
            self._graphs.clear()
            self._runs.clear()

    def _capture(self, images: Tensor, expected: Tensor) -> None:
        """On a stream of this GPU: torch's own belongs to whichever captured first, and would record nothing here."""
        graph, fixed_input = torch.cuda.CUDAGraph(), torch.zeros_like(images)
        try:
            with torch.cuda.graph(graph, stream=torch.cuda.Stream(self._device), capture_error_mode="thread_local"):
                captured = _Graph(graph, fixed_input, self._network(fixed_input))
            captured.output.fill_(torch.nan)
            self._captures = torch.allclose(captured.replay(images), expected, rtol=1e-2, atol=1e-3)
        except RuntimeError:  # such as a block that waits for the GPU
            self._captures = False
        if self._captures:
            self._graphs[images.shape] = captured
        else:
            log.info("This network cannot be replayed as a CUDA graph, so its kernels are launched one by one.")


@contextmanager
def _without_tf32() -> Iterator[None]:
    """By default cuDNN computes float32 convolutions with ten bits of mantissa."""
    newer: Any = getattr(torch.backends.cudnn, "conv", None)  # from torch 2.9, which refuses a mix of the two ways
    holder, name, exact = (newer, "fp32_precision", "ieee") if newer else (torch.backends.cudnn, "allow_tf32", False)
    before = getattr(holder, name)
    setattr(holder, name, exact)
    try:
        yield
    finally:
        setattr(holder, name, before)
