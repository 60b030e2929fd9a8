"""Starting a model from another's weights."""

from dataclasses import dataclass

import torch
from torch import Tensor

from repyolo.models.bands import rebanded
from repyolo.models.blocks import ReOrg
from repyolo.models.common import BatchNorm, Conv, RepConv
from repyolo.models.detector import Detector
from repyolo.utils.system.errors import UserError, first_few


@dataclass
class Transfer:
    copied: list[str]
    fresh: list[str]  # tensors of the new model that keep their random start
    unused: list[str]  # tensors of the old model that found no place
    kept_classes: list[str]
    new_classes: list[str]

    def __str__(self) -> str:
        lines = [f"Transferred {len(self.copied)} of {len(self.copied) + len(self.fresh)} tensors."]
        for title, names in (
            ("Not transferred, so starting fresh", self.fresh),
            ("Not used", self.unused),
            ("Classes that keep their head rows", self.kept_classes if self.new_classes else []),
            ("New classes", self.new_classes),
        ):
            if names:
                lines.append(f"  {title}: {first_few(names)}")
        return "\n".join(lines)


def transfer(source: Detector, target: Detector, origin: object) -> Transfer:
    """Copy every tensor that fits, the anchors, and the head's rows for classes of the same name."""
    if any(isinstance(module, Conv | RepConv) and module.fused for module in source.modules()):
        raise UserError(
            f"{origin}: these weights are fused, and folded BatchNorms and branches cannot be recovered to fill a "
            "training model. Start from the checkpoint that they were exported from."
        )
    # A deploy cfg has no auxiliary layers, so the two heads may have different numbers.
    old_head, new_head = (f"model.{len(model.model) - 1}." for model in (source, target))
    offered = {
        name.replace(old_head, new_head): tensor
        for name, tensor in source.state_dict().items()
        if name.startswith(old_head) or not name.startswith(new_head)
    }
    if source.bands != target.bands:
        offered |= {name: rebanded(offered[name], source.bands, target.bands) for name in _first_kernels(source)}
    same_anchors = source.head.anchors.shape == target.head.anchors.shape and source.head.strides == target.head.strides
    old_rows, new_rows = _matching_rows(source, target)

    copied, fresh = list[str](), list[str]()
    for name, tensor in target.state_dict().items():
        old = offered.get(name)
        if old is None:
            fits = False
        elif name.startswith(new_head) and ".ia." not in name:
            fits = same_anchors and _copy_rows(old, tensor, old_rows, new_rows)
        elif fits := old.shape == tensor.shape:
            tensor.copy_(old)
        (copied if fits else fresh).append(name)
    if not copied:
        raise UserError(f"{origin}: none of its tensors fit this cfg. Leave --cfg out to use the checkpoint's own.")

    if f"{new_head}m.0.weight" in copied:
        target.head.anchors.copy_(source.head.anchors)
        if not source.head.ia:
            _neutralise_implicit(target)
    _copy_input_conventions(source, target, set(copied))
    kept = [name for name in target.names if name in source.names and f"{new_head}m.0.weight" in copied]
    unused = sorted(offered.keys() - set(copied))
    return Transfer(copied, fresh, unused, kept, [name for name in target.names if name not in kept])


def _first_kernels(model: Detector) -> list[str]:
    """Those of the convolutions that read the image, directly or rearranged by ReOrg."""
    number = int(isinstance(model.model[0], ReOrg))
    convs = [(name, one) for name, one in model.model[number].named_modules() if isinstance(one, torch.nn.Conv2d)]
    width = convs[0][1].in_channels if convs and convs[0][1].in_channels in (model.bands, 4 * model.bands) else 0
    return [f"model.{number}.{name}.weight" for name, conv in convs if (conv.in_channels, conv.groups) == (width, 1)]


def _matching_rows(source: Detector, target: Detector) -> tuple[list[int], list[int]]:
    """Output channels with the same meaning: each anchor's box and objectness, and the classes that both know."""
    pairs = [(row, row) for row in range(5)]
    if source.names == target.names:
        pairs += [(5 + index, 5 + index) for index in range(len(source.names))]
    elif len(source.names) > 1:  # a lone class has no trained row
        known = {name: index for index, name in enumerate(source.names)}
        pairs += [(5 + known[name], 5 + index) for index, name in enumerate(target.names) if name in known]
    anchors = range(target.head.anchors.shape[1])
    old_rows = [anchor * (5 + len(source.names)) + row for anchor in anchors for row, _ in pairs]
    new_rows = [anchor * (5 + len(target.names)) + row for anchor in anchors for _, row in pairs]
    return old_rows, new_rows


def _copy_rows(old: Tensor, new: Tensor, old_rows: list[int], new_rows: list[int]) -> bool:
    if new.dim() == 4 and len(new) == 1:  # the implicit factor is 1 x outputs x 1 x 1
        old, new = old[0], new[0]
    if old.shape[1:] != new.shape[1:]:
        return False
    new[new_rows] = old[old_rows]
    return True


def _neutralise_implicit(model: Detector) -> None:
    """A plain head's weights give the same answers only with an addend of 0 and a factor of 1."""
    for parts, value in ((model.head.ia, 0.0), (model.head.im, 1.0)):
        for parameter in parts.parameters():
            torch.nn.init.constant_(parameter, value)


def _copy_input_conventions(source: Detector, target: Detector, copied: set[str]) -> None:
    """Weights are only right with the input scaling and the epsilon that they were trained with."""
    if next(iter(target.state_dict())) in copied:
        target.cfg["normalize"] = source.cfg["normalize"]
    epsilons = {name: module.eps for name, module in source.named_modules() if isinstance(module, BatchNorm)}
    for name, module in target.named_modules():
        if isinstance(module, BatchNorm) and f"{name}.running_var" in copied:
            module.eps = epsilons[name]
