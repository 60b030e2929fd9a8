"""Starting a RepVGG backbone from ImageNet weights, named as timm or as the RepVGG authors name them."""

import re
from collections.abc import Mapping

from torch import Tensor

from repyolo.models.bands import rebanded
from repyolo.models.common import BatchNorm, RepVGG
from repyolo.utils.system.errors import UserError, first_few

EPSILON = 1e-5  # torch's default, which both kept

_PARTS = {
    "conv_kxk.conv": "rbr_dense.0",
    "conv_kxk.bn": "rbr_dense.1",
    "conv_1x1.conv": "rbr_1x1.0",
    "conv_1x1.bn": "rbr_1x1.1",
    "identity": "rbr_identity",
    "attn.fc1": "se.down",
    "attn.fc2": "se.up",
    "rbr_dense.conv": "rbr_dense.0",
    "rbr_dense.bn": "rbr_dense.1",
    "rbr_1x1.conv": "rbr_1x1.0",
    "rbr_1x1.bn": "rbr_1x1.1",
}
_NAME = re.compile(r"(?:module\.)?(?:stem|stage0|stage(?P<one>\d)\.|stages\.(?P<zero>\d)\.)(\d*)\.(.+)\.(\w+)")


def backbone_tensors(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors under the names of our `RepVGG`, less the classifier. Empty if this is some other network."""
    renamed = {}
    for name, tensor in state.items():
        if match := _NAME.fullmatch(str(name)):
            stage = int(match["zero"]) + 1 if match["zero"] else int(match["one"] or 0)
            block, part, leaf = match.groups()[2:]
            renamed[f"stages.{stage}.{block or 0}.{_PARTS.get(part, part)}.{leaf}"] = tensor
    return renamed


def load_backbone(backbone: RepVGG, tensors: Mapping[str, Tensor], origin: object) -> None:
    """Fill all of `backbone` from `backbone_tensors`. It then expects input normalised as ImageNet's."""
    if any("reparam" in name for name in tensors):
        raise UserError(f"{origin}: these weights are fused and cannot fill a training model. Use the train-form file.")
    own = backbone.state_dict()
    bands = next(iter(own.values())).shape[1]
    first = [name for name, one in tensors.items() if name.startswith("stages.0.") and one.shape[1:2] == (3,)]
    tensors = {**tensors, **{name: rebanded(tensors[name], 3, bands) for name in first}}
    wanted, offered = (
        {(name, tensor.shape) for name, tensor in state.items() if not name.endswith("num_batches_tracked")}
        for state in (own, tensors)
    )
    if mismatched := sorted({name for name, _ in wanted ^ offered}):
        raise UserError(
            f"{origin}: not the size of RepVGG that the cfg builds ({first_few(mismatched, 2)} differ). "
            "Use a cfg with the same size, such as yolov7-repvgg-a0 for A0."
        )
    backbone.load_state_dict({**own, **tensors})
    for module in backbone.modules():
        if isinstance(module, BatchNorm):
            module.eps = EPSILON
