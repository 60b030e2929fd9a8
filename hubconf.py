"""Entry points for `torch.hub.load(clone, "custom", "best.pt", source="local")`."""

from typing import Any

import repyolo

dependencies = ["torch", "cv2", "yaml"]


def custom(path_or_model: str = "", autoshape: bool = True, **options: Any) -> Any:
    """A `Predictor`, which takes `options`; or, without `autoshape`, the `nn.Module`."""
    path = path_or_model or options.pop("path", "")  # YOLOv5's name for it
    return repyolo.Predictor(path, **options) if autoshape else repyolo.load_model(path, **options)


def yolov7(autoshape: bool = True, **options: Any) -> Any:
    """The official COCO weights, which are under GPL-3.0."""
    return custom("yolov7.pt", autoshape, **options)
