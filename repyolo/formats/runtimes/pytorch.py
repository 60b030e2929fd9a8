"""Running a checkpoint in PyTorch."""

import threading
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from repyolo.formats.metadata import Metadata
from repyolo.formats.runtimes.base import Array, ExportRuntime, Runtime
from repyolo.models import cpu_kernels
from repyolo.models.detector import Detector
from repyolo.models.rewrites import fold_input, image_readers
from repyolo.utils.images import Canvases
from repyolo.utils.nms import Decoded, Rows, Suppression
from repyolo.utils.system.machine import native_half, synchronize

MOST_CUDA_GRAPHS = 4


def to_input(pixels: Tensor, device: torch.device) -> Tensor:
    """B x H x W x 3 bytes to a model's input. They cross to the device as bytes, and are channels-last as they lie."""
    return pixels.to(device, non_blocking=True).permute(0, 3, 1, 2).float().div_(255)


def fastest_precision(device: torch.device) -> str:
    """Where there is a choice, float16 has eight times the resolution of bfloat16."""
    return "float32" if native_half(device) is None else "float16" if device.type == "cuda" else "bfloat16"


class OnTorchDevice(Runtime):
    @property
    def torch_device(self) -> torch.device:
        return torch.device(self.device)

    def synchronize(self) -> None:
        synchronize(self.torch_device)

    def fetch(self, output: Any) -> Decoded:
        return np.asarray(output.cpu().numpy())


class TorchRuntime(OnTorchDevice):
    """Takes the model over, and changes it to suit the device. The head and its decoding stay in float32."""

    def __init__(self, model: Detector, device: torch.device, precision: str = "float32") -> None:
        self.metadata, self.device, self.precision = Metadata.of(model), str(device), precision
        self._dtype = getattr(torch, precision)
        self._takes_bytes = precision != "float16" and fold_input(model)  # weights / 255 would underflow float16
        self.model = model.eval().place(device)
        body = self.model.model[:-1]
        if cpu_kernels.available(device, self._dtype):
            cpu_kernels.speed_up_inference(body, self._dtype, image_readers(model), 128 if self._takes_bytes else 0)
        body.to(self._dtype)
        self._graphs: dict[torch.Size, tuple[torch.cuda.CUDAGraph, Tensor, Tensor]] = {}
        self._shapes_seen: Counter[torch.Size] = Counter()
        self._replaying = threading.Lock()  # a graph has one input and one output

    def prepare(self, canvases: Canvases) -> Tensor:
        pixels = torch.from_numpy(canvases)
        images = (
            pixels.to(self.device).permute(0, 3, 1, 2) if self._takes_bytes else to_input(pixels, self.torch_device)
        )
        return images.to(self._dtype)

    @torch.inference_mode()
    def forward(self, prepared: Tensor) -> Tensor:
        if self.torch_device.type != "cuda":
            return self._run(prepared)
        with self._replaying:
            return self._replay(prepared)

    def _run(self, images: Tensor) -> Tensor:
        decoded: Tensor = self.model.head([x.float() for x in self.model.features(images)])
        return decoded

    @torch.inference_mode()
    def detect(self, canvases: Canvases, suppression: Suppression) -> list[Rows]:
        if self.device != "cpu" or not self.model.head.fused:  # picking rows would make a GPU wait at each level
            return super().detect(canvases, suppression)
        found = []
        for maps in zip(*self.model.features(self.prepare(canvases)), strict=True):
            parts = self.model.head.likely_rows(list(maps), suppression.conf_thres)
            candidates = suppression.likeliest([suppression.candidates(part.numpy()) for part in parts])
            found.append(suppression.suppress(candidates))
        return found

    def _replay(self, images: Tensor) -> Tensor:
        """Launching a small network's kernels takes longer than running them; a CUDA graph launches all at once."""
        self._shapes_seen[images.shape] += 1
        recurs = self._shapes_seen[images.shape] > 2  # and by now cuDNN has chosen its algorithms
        if recurs and images.shape not in self._graphs and len(self._graphs) < MOST_CUDA_GRAPHS:
            graph, fixed_input = torch.cuda.CUDAGraph(), images.clone()
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                self._graphs[images.shape] = graph, fixed_input, self._run(fixed_input)
        if images.shape not in self._graphs:
            return self._run(images)
        graph, fixed_input, fixed_output = self._graphs[images.shape]
        fixed_input.copy_(images)
        graph.replay()
        return fixed_output.clone()


class ExportOnTorchDevice(ExportRuntime, OnTorchDevice):
    def to_device(self, batch: Array) -> Tensor:
        return torch.from_numpy(batch).to(self.device)

    def to_host(self, output: Tensor) -> Array:
        return output.cpu().numpy()


class ModuleRuntime(ExportOnTorchDevice):
    """For the export formats that PyTorch itself runs."""

    module: Callable[[Tensor], Any]

    @torch.inference_mode()
    def run(self, batch: Tensor) -> Sequence[Any]:
        outputs = self.module(batch)
        return [outputs] if isinstance(outputs, Tensor) else list(outputs)


@torch.no_grad()
def reference_output(model: Detector, images: Canvases) -> Decoded:
    """In plain PyTorch on the CPU, in the model's own precision."""
    decoded: Tensor = model(to_input(torch.from_numpy(images), torch.device("cpu")).to(model.head.anchors.dtype))
    return decoded.numpy()
