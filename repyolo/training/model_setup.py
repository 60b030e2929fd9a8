"""The model that a run starts from: built, filled from weights, given anchors, and partly frozen."""

import numpy as np
import torch

from repyolo.models.cfg import read_cfg
from repyolo.models.checkpoints.imagenet import load_backbone
from repyolo.models.checkpoints.transfer import transfer
from repyolo.models.common import RepVGG
from repyolo.models.detector import Detector
from repyolo.options import TrainOptions
from repyolo.training.recipe import Recipe
from repyolo.utils.anchors import fit_anchors, reachable_share
from repyolo.utils.datasets.names import adopt_names
from repyolo.utils.datasets.records import CROWD, Dataset, Split
from repyolo.utils.system.console import log
from repyolo.utils.system.errors import UserError
from repyolo.weights import load_model, read_imagenet_weights

DEFAULT_CFG = "repyolo-n"
DEFAULT_IMAGENET_CFG = "yolov7-repvgg-a0"
ENOUGH_REACHABLE = 0.98


def starting_model(options: TrainOptions, dataset: Dataset, anchors_per_level: int) -> tuple[Detector, bool]:
    """The model, and whether its head already knows all of the classes."""
    backbone = read_imagenet_weights(options.weights) if options.weights else {}
    source = load_model(options.weights) if options.weights and not backbone else None
    cfg_name = options.cfg or (DEFAULT_IMAGENET_CFG if backbone else DEFAULT_CFG)
    cfg = source.cfg if source is not None and not options.cfg else read_cfg(cfg_name)
    if anchors_per_level:
        cfg = cfg | {"anchors": anchors_per_level}
    names = (adopt_names(dataset, source.names) if source else dataset).names
    model = Detector(cfg, names, None if source is None else source.img_size, origin=cfg_name)

    if source is not None:
        report = transfer(source, model, options.weights)
        log.info(f"{options.weights}: {report}")
        return model, not report.new_classes
    if backbone:
        if not isinstance(model.model[0], RepVGG):
            raise UserError(f"{options.weights} holds a RepVGG classifier, but {cfg_name} has no RepVGG backbone.")
        load_backbone(model.model[0], backbone, options.weights)
        model.cfg["normalize"] = True
        log.info(f"{options.weights}: transferred all {len(backbone)} tensors of the backbone; the rest starts fresh.")
    return model, False


def suit_anchors(model: Detector, split: Split, recipe: Recipe) -> None:
    """Fit new anchors if the model's leave boxes out of reach, or if the cfg gave only their number."""
    kept = split.boxes["kind"] != CROWD
    scale = model.img_size / split.sizes.max(1)[split.image_of_box[kept], None]
    sizes = torch.from_numpy(np.maximum(split.boxes["xywh"][kept, 2:] * scale, 2)).float()
    anchors, strides = model.head.anchors, model.head.strides
    share = reachable_share(sizes, anchors, recipe.anchor_t)
    if not len(sizes) or (share >= ENOUGH_REACHABLE and not isinstance(model.cfg["anchors"], int)):
        return
    fitted = fit_anchors(sizes, len(strides), anchors.shape[1], recipe.scale)
    fitted_share = reachable_share(sizes, fitted, recipe.anchor_t)
    if fitted_share > share or isinstance(model.cfg["anchors"], int):
        anchors.copy_(fitted[[sorted(strides).index(stride) for stride in strides]])
        model.cfg["anchors"] = anchors.flatten(1).tolist()
        log.info(
            f"Fitted new anchors: they reach {fitted_share:.1%} of the boxes, where the model's reached {share:.1%}."
        )


def freeze(model: Detector, numbers: list[int]) -> None:
    """Put the model in training mode, except for frozen layers, whose BatchNorm statistics stay too."""
    layers = range(numbers[0]) if len(numbers) == 1 else numbers
    if max(layers, default=0) >= len(model.model) - 1:
        raise UserError(f"--freeze: this model has {len(model.model) - 1} layers before its head, numbered from 0.")
    model.train()
    for number in layers:
        model.model[number].requires_grad_(False).eval()
