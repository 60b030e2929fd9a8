"""Any timm model that gives feature maps, as one layer with several outputs."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from repyolo.models.bands import per_band
from repyolo.utils.system.errors import UserError, need, suggest

STRIDES = (4, 8, 16, 32)
_FOR_ANY_SIZE: tuple[dict[str, Any], ...] = ({}, {"dynamic_img_size": True}, {"strict_img_size": False})
_TRIAL_SIZES = ((64, 96), (160, 128))


def _timm() -> ModuleType:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # read when Hugging Face's client is imported
    return need("timm", "imagenet")


class TimmBackbone(nn.Module):
    """Normalises the image as the model's weights expect, and gives maps at `STRIDES`.

    A stride that the model lacks, as a plain vision transformer lacks most, is resampled from the nearest.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, in_channels: int, name: str) -> None:
        super().__init__()
        timm, self.name = _timm(), str(name).removeprefix("timm/")
        if not re.fullmatch(r"[\w.-]+", self.name) or not timm.is_model(self.name):  # never an address to fetch
            raise ValueError(f"timm has no model '{self.name}'. {suggest(self.name, timm.list_models())[:200]}")
        self._settings = {"features_only": True, "in_chans": in_channels}
        self.body = self._build(timm)
        self._channels_last = "NHWC" in str(getattr(self.body, "output_fmt", "")).upper()
        own = self.body.feature_info.reduction()
        self._taps = [
            min(reversed(range(len(own))), key=lambda i: abs(math.log(own[i] / stride))) for stride in STRIDES
        ]
        self._factors = [own[tap] / stride for tap, stride in zip(self._taps, STRIDES, strict=True)]
        widths = self.body.feature_info.channels()
        self.channels = {stride: widths[tap] for stride, tap in zip(STRIDES, self._taps, strict=True)}
        for key in ("mean", "std"):
            self.register_buffer(key, per_band(self.body.pretrained_cfg[key], in_channels))

    def _build(self, timm: ModuleType) -> Any:
        cause = "it takes only images of one size"
        for more in _FOR_ANY_SIZE:
            try:
                body = timm.create_model(self.name, **self._settings, **more).eval()
            except (TypeError, RuntimeError, AssertionError) as error:
                cause = cause if more else str(error)
                continue
            with suppress(AssertionError, RuntimeError), torch.no_grad():
                for size in _TRIAL_SIZES:
                    body(torch.zeros(1, self._settings["in_chans"], *size))
                self._settings |= more
                return body.train()
        raise ValueError(f"timm's {self.name} cannot be a backbone: {cause}")

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = self.body((images - self.mean) / self.std)
        return list(self._at_strides([x.permute(0, 3, 1, 2) for x in maps] if self._channels_last else maps, images))

    def _at_strides(self, maps: list[Tensor], images: Tensor) -> Iterator[Tensor]:
        for tap, factor, stride in zip(self._taps, self._factors, STRIDES, strict=True):
            size = [side // stride for side in images.shape[2:]]
            fits = factor == 1 and list(maps[tap].shape[2:]) == size  # unpadded convolutions lose a border
            yield maps[tap] if fits else F.interpolate(maps[tap], size, mode="bilinear")

    def load_pretrained(self, name: str, file: Path | None = None) -> None:
        """`name` may add a tag, as in `resnet18.a1_in1k`. Without a `file`, timm fetches the weights."""
        timm, overlay = _timm(), {"pretrained_cfg_overlay": {"file": str(file), "custom_load": False}} if file else {}
        try:
            trained = timm.create_model(name, pretrained=True, **self._settings, **overlay)
            self.body.load_state_dict(trained.state_dict())
        except Exception as error:  # the network's, the hub's and timm's own kinds
            cause = (str(error).strip().splitlines() or [type(error).__name__])[0][:300]
            cure = "" if file else " Or fetch its model.safetensors, and give that with a --cfg that names the model."
            raise UserError(f"{file or f'timm/{name}'}: cannot fill a {self.name} backbone: {cause}{cure}") from error
        for key in ("mean", "std"):
            self.get_buffer(key).copy_(per_band(trained.pretrained_cfg[key], len(self.mean)))
