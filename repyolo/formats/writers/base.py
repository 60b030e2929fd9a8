"""What all export formats share: the network as it is written, and reading its output back."""

import copy
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from repyolo.formats.agreement import probe_images
from repyolo.formats.runtimes.base import Metadata, Runtime
from repyolo.models.detector import Detector
from repyolo.models.heads import decode
from repyolo.models.rewrites import fold_input, ungroup
from repyolo.options import ExportOptions
from repyolo.utils.images import Canvases
from repyolo.utils.system.errors import UserError

Array = NDArray[Any]

CERTAIN = 20.0  # as a logit


class Deployed(nn.Module):
    """A model with the input and output that were asked for. NMS is added to the ONNX graph afterwards."""

    def __init__(self, model: Detector, metadata: Metadata) -> None:
        super().__init__()
        self.model, self.metadata = copy.deepcopy(model).requires_grad_(False), metadata
        self.scales_itself = metadata.input == "uint8" and not fold_input(self.model, metadata.channels == "BGR")
        if metadata.layout == "raw" and len(model.names) == 1:  # there is no decoding here to set that score to 1
            for conv in self.model.head.fuse().m:
                conv.get_parameter("weight")[5::6], conv.get_parameter("bias")[5::6] = 0, CERTAIN
        self.eval()

    def forward(self, images: Tensor) -> Tensor | tuple[Tensor, ...]:
        if self.metadata.input == "uint8":
            images = images.permute(0, 3, 1, 2).float()
        if self.scales_itself:
            images = (images.flip(1) if self.metadata.channels == "BGR" else images) / 255
        head = self.model.head
        logits = head.logits(self.model.features(images))
        if self.metadata.layout == "raw":
            return tuple(logits)
        decoded = decode(logits, head.strides, head.anchors, planar=True)
        if self.metadata.layout == "scores":
            return torch.cat([decoded[..., :4], decoded[..., 4:5] * decoded[..., 5:]], 2).transpose(1, 2)
        return decoded


class Export:
    """One run of export.py, as its formats see it."""

    def __init__(self, model: Detector, options: ExportOptions, size: tuple[int, int]) -> None:
        nms = options.end2end and ("nms" if options.max_wh is None else "nms-rows")
        self.options = options
        self.calibration: list[Canvases] = []  # batches, for INT8
        self.converted: dict[str, Any] = {}  # slow conversions, for other formats and attempts to reuse
        self.metadata = replace(
            Metadata.of(model),
            width=size[0],
            height=size[1],
            any_size=options.dynamic,
            batch_size=None if options.dynamic or options.dynamic_batch else options.batch_size,
            layout=nms or options.layout,
            input="uint8" if options.uint8 else "float32",
            channels="BGR" if options.bgr else "RGB",
            precision="float16" if options.fp16 else "float32",
        )
        self.network = Deployed(model, self.metadata)
        if options.ungroup:
            ungroup(self.network)
        # torch.export takes a dimension of size 1 to be fixed.
        self.example = torch.from_numpy(as_input(probe_images(*size, self.metadata.batch_size or 2), self.metadata))

    def quantised(self, canvases: Canvases, float_layers: list[int]) -> "Export":
        """The same export in INT8. Convolutions are numbered in the order that they run."""
        export, size = copy.copy(self), self.metadata.batch_size or 1
        export.metadata = replace(self.metadata, precision="int8", float_layers=sorted(float_layers))
        export.calibration = list(np.resize(canvases, (-(len(canvases) // -size), size, *canvases.shape[1:])))
        return export

    @property
    def output_names(self) -> list[str]:
        return [f"stride{stride}" for stride in self.metadata.strides] if self.metadata.layout == "raw" else ["output"]

    @property
    def spatial_axes(self) -> tuple[int, int]:
        return (1, 2) if self.metadata.input == "uint8" else (2, 3)

    @property
    def free_axes(self) -> list[int]:
        return [0, *self.spatial_axes] if self.metadata.any_size else [0] if self.metadata.batch_size is None else []

    @cached_property
    def program(self) -> torch.export.ExportedProgram:
        cells = [self.metadata.stride * torch.export.Dim(name, min=2, max=1024) for name in ("rows", "columns")]
        sizes = {0: torch.export.Dim("batch", max=1024), **dict(zip(self.spatial_axes, cells, strict=True))}
        shapes = ({axis: sizes[axis] for axis in self.free_axes},) if self.free_axes else None
        return torch.export.export(self.network, (self.example,), dynamic_shapes=shapes, strict=False)


def as_input(canvases: Canvases, metadata: Metadata) -> Array:
    if metadata.input == "uint8":
        if metadata.channels == "BGR":
            return cv2.cvtColor(canvases.reshape(-1, *canvases.shape[2:]), cv2.COLOR_RGB2BGR).reshape(canvases.shape)
        return np.ascontiguousarray(canvases)
    return np.divide(np.ascontiguousarray(canvases.transpose(0, 3, 1, 2)), 255, dtype=np.float32)


class ExportRuntime(Runtime):
    """A format's class loads its file, sets `metadata`, and runs one batch. `precision` is a wish, not a demand."""

    @abstractmethod
    def __init__(self, path: Path, device: str, precision: str) -> None: ...

    @abstractmethod
    def run(self, batch: Array) -> Sequence[Any]:
        """The network's outputs, as arrays or tensors, for a batch of the size that it takes."""

    def run_all(self, batches: list[Array]) -> list[Sequence[Any]]:
        return [self.run(batch) for batch in batches]

    def images_per_run(self, count: int) -> int:
        return self.metadata.batch_size or count

    def prepare(self, canvases: Canvases) -> Array:
        return as_input(canvases, self.metadata)

    def forward(self, prepared: Array) -> Tensor:
        count, size = len(prepared), self.images_per_run(len(prepared))
        if count % size:
            prepared = np.resize(prepared, (count + -count % size, *prepared.shape[1:]))
        results = self.run_all([prepared[start : start + size] for start in range(0, count, size)])
        decoded = [self._decoded([torch.as_tensor(output) for output in outputs], size) for outputs in results]
        if len(decoded) > 1:  # after NMS, batches have different numbers of rows
            decoded = [nn.utils.rnn.pad_sequence([image for batch in decoded for image in batch], batch_first=True)]
        return decoded[0][:count]

    def _decoded(self, outputs: list[Tensor], count: int) -> Tensor:
        """Every layout as B x N x (5 + classes), so that all share one NMS."""
        metadata = self.metadata
        if metadata.layout == "decoded":
            return outputs[0]
        if metadata.layout == "raw":
            return decode(outputs, metadata.strides, outputs[0].new_tensor(metadata.anchors))
        if metadata.layout == "scores":
            rows = outputs[0].transpose(1, 2)
            return _with_objectness(rows[..., :4], rows[..., 4:])
        if metadata.layout == "nms":
            _, corners, scores, classes = outputs
        else:
            rows = nn.utils.rnn.pad_sequence([outputs[0][outputs[0][:, 0] == image] for image in range(count)], True)
            corners, classes, scores = rows[..., 1:5], rows[..., 5], rows[..., 6]
        boxes = torch.cat([(corners[..., :2] + corners[..., 2:]) / 2, corners[..., 2:] - corners[..., :2]], -1)
        is_class = classes[..., None] == torch.arange(len(metadata.names), device=classes.device)
        return _with_objectness(boxes, is_class * scores[..., None])


def _with_objectness(boxes: Tensor, scores: Tensor) -> Tensor:
    return torch.cat([boxes, torch.ones_like(boxes[..., :1]), scores], -1)


class ModuleRuntime(ExportRuntime):
    """For the formats that PyTorch itself runs."""

    module: Callable[[Tensor], Any]

    @torch.inference_mode()
    def run(self, batch: Array) -> Sequence[Any]:
        outputs = self.module(torch.from_numpy(batch).to(self.device))
        return [outputs] if isinstance(outputs, Tensor) else list(outputs)


def refuse_gpu(path: Path, device: str) -> None:
    if device.lower() not in ("", "cpu"):
        raise UserError(f"--device {device}: {path} runs only on the CPU here.")


@dataclass(frozen=True)
class Format:
    write: Callable[[Export, Path], None]
    runtime: type[ExportRuntime]
    flags: frozenset[str]  # the options that it takes beyond those that all do
    obstacle: Callable[[], str | None] = lambda: None  # why this computer cannot run it, if it cannot
