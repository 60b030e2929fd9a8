"""Building the layers of a flat cfg from a table of known modules."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from repyolo.models.blocks import SPPCSPC, SPPF, Concat, DownC, ReOrg, Select, Shortcut
from repyolo.models.cfg import Cfg
from repyolo.models.common import REPVGG_SIZES, Conv, QARepConv, RepConv, RepVGG, RepVGGSize
from repyolo.models.heads import Detect
from repyolo.models.macros import MACROS
from repyolo.models.repopt import RepOptConv
from repyolo.utils.system.errors import UserError, suggest

ACTIVATIONS = ("SiLU", "ReLU", "ReLU6", "LeakyReLU", "Hardswish", "Mish", "Identity")
REPCONV_FORMS: dict[str, type[Conv | RepConv]] = {"repvgg": RepConv, "qarepvgg": QARepConv, "repopt": RepOptConv}


class Map(NamedTuple):
    """What is known of a feature map before any image is seen."""

    channels: int
    stride: float


Built = tuple[nn.Module, list[Map]]


def make_activation(text: str) -> nn.Module:
    """From `ReLU`, or YOLOv7's spelling `nn.LeakyReLU(0.1)`."""
    match = re.fullmatch(
        r"(?:nn\.)?(\w+)(?:\((?:negative_slope=)?([\d.e-]*),?(?:inplace=\w+)?\))?", text.replace(" ", "")
    )
    if not match or match[1] not in ACTIVATIONS:
        raise ValueError(f"unknown activation '{text}'. {suggest(text, ACTIVATIONS)}")
    slope = [float(match[2])] if match[2] else []
    activation: nn.Module = getattr(nn, match[1])(*slope, inplace=True)
    return activation


@dataclass
class Site:
    """Where a layer is being built: the cfg, and the maps that the layer reads."""

    cfg: Cfg
    inputs: list[Map]

    @property
    def input(self) -> Map:
        if len(self.inputs) != 1:
            raise ValueError(f"takes one input, not {len(self.inputs)}")
        return self.inputs[0]

    @property
    def stride(self) -> float:
        strides = sorted({one.stride for one in self.inputs})
        if len(strides) != 1:
            raise ValueError(f"its inputs have different strides: {strides}")
        return strides[0]

    @property
    def repconv(self) -> type[Conv | RepConv]:
        form = str(self.cfg.get("repconv", "repvgg")).lower()
        if form not in REPCONV_FORMS:
            raise ValueError(f"unknown 'repconv' form '{form}'. {suggest(form, REPCONV_FORMS)}")
        return REPCONV_FORMS[form]

    def width(self, channels: int) -> int:
        return 8 * math.ceil(channels * float(self.cfg["width_multiple"]) / 8)

    def activation(self, choice: bool | str | None = True) -> nn.Module:
        return make_activation(self.cfg["activation"] if choice is True else str(choice or "Identity"))


def _conv(
    kind: type[Conv | RepConv],
    site: Site,
    out: int,
    kernel: int | None = None,
    stride: int = 1,
    padding: int | None = None,
    groups: int = 1,
    act: bool | str | None = True,
) -> Built:
    out, kernel = site.width(out), kernel or (3 if kind is RepConv else 1)
    kind = site.repconv if kind is RepConv else kind
    block = kind(site.input.channels, out, kernel, stride, padding, groups, site.activation(act))
    return block, [Map(out, site.stride * stride)]


def _block(kind: type[DownC | SPPCSPC | SPPF], stride: int, site: Site, out: int) -> Built:
    out = site.width(out)
    return kind(site.input.channels, out, site.activation()), [Map(out, site.stride * stride)]


def _repvgg(site: Site, name: str = "", widths: Sequence[int] = (), depths: Sequence[int] = ()) -> Built:
    if name and name not in REPVGG_SIZES:
        raise ValueError(f"unknown size '{name}'. {suggest(name, REPVGG_SIZES)}")
    size = REPVGG_SIZES[name] if name else RepVGGSize(tuple(widths), tuple(depths))
    size = replace(size, widths=tuple(map(site.width, size.widths)))
    maps = [Map(width, site.stride * 2 ** (stage + 1)) for stage, width in enumerate(size.widths)]
    return RepVGG(size, site.input.channels, site.repconv), maps[1:]


def _select(site: Site, stride: int) -> Built:
    strides = [one.stride for one in site.inputs]
    if stride not in strides or len(strides) == 1:
        raise ValueError(f"needs a layer with several outputs, one of them at stride {stride}")
    return Select(strides.index(stride)), [site.inputs[strides.index(stride)]]


def _concat(site: Site, dimension: int = 1) -> Built:
    if dimension != 1:
        raise ValueError("only channels (dimension 1) can be joined")
    return Concat(), [Map(sum(one.channels for one in site.inputs), site.stride)]


def _shortcut(site: Site, dimension: int = 1) -> Built:
    if len(site.inputs) != 2 or site.inputs[0] != site.inputs[1]:
        raise ValueError(f"needs two inputs of one shape, not {site.inputs}")
    return Shortcut(), site.inputs[:1]


def _max_pool(site: Site, kernel: int = 2) -> Built:
    return nn.MaxPool2d(kernel), [Map(site.input.channels, site.stride * kernel)]


def _same_pool(site: Site, kernel: int = 3, stride: int = 1) -> Built:
    return nn.MaxPool2d(kernel, stride, kernel // 2), [Map(site.input.channels, site.stride * stride)]


def _reorg(site: Site) -> Built:
    return ReOrg(), [Map(site.input.channels * 4, site.stride * 2)]


def _upsample(site: Site, size: None = None, scale: int = 2, mode: str = "nearest") -> Built:
    return nn.Upsample(size, scale, mode), [Map(site.input.channels, site.stride / scale)]


def _head(implicit: bool, auxiliary: bool, site: Site, nc: object = "nc", anchors: object = "anchors") -> Built:
    levels = len(site.inputs) // (2 if auxiliary else 1)
    strides = [int(one.stride) for one in site.inputs[:levels]]
    channels = [one.channels for one in site.inputs]
    sizes = _anchor_sizes(site.cfg["anchors"] if anchors == "anchors" else anchors, strides)
    return Detect(site.cfg["nc"], sizes, strides, channels[:levels], channels[levels:], implicit), []


def _anchor_sizes(written: Any, strides: list[int]) -> Tensor:
    if isinstance(written, int):  # only a count: squares of 2 to 4 cells, until training fits them
        return torch.outer(torch.tensor(strides), torch.logspace(1, 2, written + 1, base=2)[:-1])[..., None].repeat(
            1, 1, 2
        )
    sizes = torch.tensor(written, dtype=torch.float32)
    if sizes.dim() != 2 or len(sizes) != len(strides) or sizes.shape[1] % 2 or not (sizes > 0).all():
        raise ValueError(f"'anchors' needs {len(strides)} rows of width, height pairs, one row per level")
    sizes = sizes.view(len(strides), -1, 2)
    runs_backwards = (sizes[-1].prod(1).mean() < sizes[0].prod(1).mean()) != (strides[-1] < strides[0])
    return sizes.flip(0) if runs_backwards else sizes


MODULES: dict[str, Callable[..., Built]] = {
    "Conv": partial(_conv, Conv),
    "RepConv": partial(_conv, RepConv),
    "RepVGG": _repvgg,
    "Select": _select,
    "DownC": partial(_block, DownC, 2),
    "SPPCSPC": partial(_block, SPPCSPC, 1),
    "SPPF": partial(_block, SPPF, 1),
    "Concat": _concat,
    "Shortcut": _shortcut,
    "MP": _max_pool,
    "SP": _same_pool,
    "ReOrg": _reorg,
    "nn.Upsample": _upsample,
    "Detect": partial(_head, False, False),
    "IDetect": partial(_head, True, False),
    "IAuxDetect": partial(_head, True, True),
}


def build_layers(cfg: Cfg, origin: object) -> list[nn.Module]:
    layers = []
    maps = {-1: [Map(3, 1)]}
    for number, (source, repeats, name, args) in enumerate(cfg["layers"]):
        if name not in MODULES:
            raise UserError(f"{origin}: layer {number}: unknown module '{name}'. {suggest(name, [*MODULES, *MACROS])}")
        inputs = [one for index in (source if isinstance(source, list) else [source]) for one in maps[index]]
        try:
            chain = []
            for _ in range(max(round(repeats * cfg["depth_multiple"]), 1) if repeats > 1 else 1):
                module, inputs = _build(name, Site(cfg, inputs), args)
                chain.append(module)
        except (TypeError, ValueError, RuntimeError) as error:
            cause = re.sub(r"^\w+\(\) ", "", str(error)).rstrip(".")
            raise UserError(f"{origin}: layer {number}, {name} {args}: {cause}.") from error
        layers.append(chain[0] if len(chain) == 1 else nn.Sequential(*chain))
        maps[number] = inputs
    if not isinstance(layers[-1], Detect):
        raise UserError(f"{origin}: the last layer must be Detect, IDetect or IAuxDetect.")
    return layers


def _build(name: str, site: Site, args: list[Any] | dict[str, Any]) -> Built:
    if isinstance(args, dict):
        return MODULES[name](site, **args)
    return MODULES[name](site, *(None if arg == "None" else arg for arg in args))
