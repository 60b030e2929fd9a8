"""Starting from a classifier's weights: any of timm's, or RepVGG's under timm's or its authors' names."""

import math
import os
import re
from pathlib import Path
from typing import Any

from repyolo.models.cfg import Cfg, read_cfg
from repyolo.models.checkpoints import imagenet, pickles
from repyolo.models.common import REPVGG_SIZES, RepVGG
from repyolo.models.detector import Detector
from repyolo.models.timm_backbone import TimmBackbone
from repyolo.utils.system.errors import UserError, need
from repyolo.weights import find_weights

NARROWEST_NECK, WIDEST_NECK = 0.75, 3.0


def timm_name(weights: str) -> str:
    """Empty unless `weights` is `timm/<model>`."""
    return weights[5:] if re.fullmatch(r"timm/[\w.-]+", weights) and not Path(weights).exists() else ""


def is_classifier(weights: str) -> bool:
    """Whether it is that and not a detector's checkpoint."""
    return bool(timm_name(weights) or _read_state(find_weights(weights)))


def _read_state(path: Path) -> dict[str, Any]:
    """Empty unless the file is bare tensors."""
    if path.suffix == ".safetensors":
        safetensors = need("safetensors", "imagenet")
        try:
            return dict(need("safetensors.torch", "imagenet").load_file(path))
        except safetensors.SafetensorError as error:
            raise UserError(f"{path}: truncated or damaged ({error}). Copy or download it again.") from error
    state = pickles.load_inertly(path) if path.is_file() else None
    if not isinstance(state, dict) or "format" in state or pickles.holds_model(state):
        return {}
    return next((state[key] for key in ("state_dict", "model") if isinstance(state.get(key), dict)), state)


def cfg_for(weights: str) -> Cfg:
    """That backbone, under a neck as wide as suits it."""
    name = timm_name(weights)
    sizes = [size for size in REPVGG_SIZES if name.partition(".")[0] == f"repvgg_{size.lower()}"]
    if sizes or not name:
        cfg = read_cfg("yolov7-repvgg-a0")
        cfg["layers"][0][3] = sizes or ["A0"]
        return cfg
    try:
        channels = TimmBackbone(3, name).channels
    except ValueError as error:
        raise UserError(f"{weights}: {error}") from error
    cfg = read_cfg("repyolo-timm")
    cfg["layers"][0][3] = [name]
    width = math.sqrt(channels[16] / 96)  # 1 for a backbone as wide as repyolo-n's
    return cfg | {"width_multiple": round(4 * min(max(width, NARROWEST_NECK), WIDEST_NECK)) / 4}


def fill_backbone(model: Detector, weights: str) -> None:
    backbone, name = model.model[0], timm_name(weights)
    if isinstance(backbone, TimmBackbone):
        backbone.load_pretrained(name or backbone.name, None if name else find_weights(weights))
        return
    tensors = imagenet.backbone_tensors(_read_state(_download(weights) if name else find_weights(weights)))
    if not (tensors and isinstance(backbone, RepVGG)):
        raise UserError(
            f"{weights} is no detector's checkpoint, and does not fit this model's backbone. For a timm model, give a "
            "--cfg whose first row is Timm, as in repyolo-timm, or give --weights timm/<model> alone."
        )
    imagenet.load_backbone(backbone, tensors, weights)
    model.cfg["normalize"] = True


def _download(name: str) -> Path:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # read when the client is imported
    try:
        return Path(need("huggingface_hub", "imagenet").hf_hub_download(name, "model.safetensors"))
    except (OSError, ValueError) as error:
        cause = str(error).strip().splitlines()[0]
        raise UserError(f"{name}: not downloaded: {cause} Fetch model.safetensors and name that file.") from error
