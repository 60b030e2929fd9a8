"""What every format offers: a description of the model, and a way to run it."""

import json
from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor

from repyolo.models.detector import Detector
from repyolo.utils.boxes import Rows, Suppression
from repyolo.utils.images import PADDING_GREY, Canvases, Letterbox
from repyolo.utils.system.console import log
from repyolo.utils.system.errors import UserError


@dataclass(frozen=True)
class Metadata:
    """All that a client needs beside the network. Every export carries it, as JSON."""

    names: list[str]
    height: int
    width: int
    strides: list[int]
    anchors: list[list[list[float]]]
    parameters: int
    any_size: bool = True
    batch_size: int | None = None  # None if any will do
    layout: str = "decoded"  # or scores, raw, nms, nms-rows
    input: str = "float32"  # B x 3 x H x W from 0 to 1; or uint8, B x H x W x 3
    channels: str = "RGB"
    padding: int = PADDING_GREY  # around the image, which is scaled to fit and centred
    precision: str = "float32"
    float_layers: list[int] = field(default_factory=list)  # in INT8, the convolutions that --max-drop kept in float

    @property
    def stride(self) -> int:
        return max(self.strides)

    @staticmethod
    def of(model: Detector) -> "Metadata":
        head, size = model.head, model.img_size
        return Metadata(model.names, size, size, head.strides, head.anchors.tolist(), model.parameter_count())

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @staticmethod
    def from_json(text: str | bytes | None, path: Path) -> "Metadata":
        try:
            return msgspec.json.decode(text or "", type=Metadata)
        except msgspec.DecodeError as error:
            raise UserError(
                f"{path}: it does not carry repyolo's description of its classes and input. "
                "Export the .pt checkpoint with export.py."
            ) from error


def input_size(asked: list[int] | None, default: tuple[int, int], stride: int) -> tuple[int, int]:
    """Width and height from `--img-size S` or `--img-size H W`, rounded up to the stride."""
    if not asked:
        return default
    rounded = [side + -side % stride for side in asked]
    if rounded != asked:
        log.warning(
            f"--img-size must be a multiple of the model's stride, {stride}: using {' '.join(map(str, rounded))}"
        )
    return rounded[-1], rounded[0]


class Runtime(ABC):
    metadata: Metadata
    device = torch.device("cpu")
    precision = "float32"

    @abstractmethod
    def prepare(self, canvases: Canvases) -> Any:
        """The network's input."""

    @abstractmethod
    def forward(self, prepared: Any) -> Tensor:
        """B x N x (5 + classes): centre box in pixels of the canvas, objectness, class scores."""

    def __call__(self, canvases: Canvases) -> Tensor:
        return self.forward(self.prepare(canvases))

    def detect(self, canvases: Canvases, suppression: Suppression) -> list[Rows]:
        return [suppression(decoded) for decoded in self(canvases)]

    def limit(self, img_size: list[int] | None) -> tuple[int, int]:
        """The width and height that images are fitted into."""
        own = self.metadata.width, self.metadata.height
        limit = input_size(img_size, own, self.metadata.stride)
        if limit != own and not self.metadata.any_size:
            raise UserError(
                f"--img-size: this export takes only {own[1]} x {own[0]}. Export it at that size, or with --dynamic."
            )
        return limit

    def letterbox(self, source: tuple[int, int], limit: tuple[int, int]) -> Letterbox:
        """Padding follows from the image alone, so results do not depend on what shares its batch."""
        return Letterbox.plan(source, limit, self.metadata.stride if self.metadata.any_size else None)

    def batch_size(self, limit: tuple[int, int]) -> int:
        """On a CPU, a batch whose maps outgrow the cache is slower than its images one by one."""
        pixels = 640 * 640 * (1 if self.device.type == "cpu" else 16)
        return self.metadata.batch_size or max(min(pixels // (limit[0] * limit[1]), 32), 1)
