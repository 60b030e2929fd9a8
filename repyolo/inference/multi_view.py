"""Test-time augmentation."""

import numpy as np

from repyolo.formats.runtimes.base import Runtime
from repyolo.utils.images import Canvases, Letterbox
from repyolo.utils.nms import Decoded
from repyolo.utils.system.errors import UserError

VIEWS = ((1.0, False), (0.83, True), (0.67, False))  # scale and mirroring, as in YOLOv7


class Augmented(Runtime):
    """Runs another runtime on several views of each image, and pools the boxes before NMS."""

    def __init__(self, inner: Runtime) -> None:
        if not inner.metadata.any_size or inner.metadata.layout.startswith("nms"):
            raise UserError("--augment needs a checkpoint, or an export made with --dynamic and without NMS.")
        self.inner, self.metadata = inner, inner.metadata
        self.device, self.precision = inner.device, inner.precision

    def forget_shapes(self) -> None:
        self.inner.forget_shapes()

    def describe(self) -> str:
        return self.inner.describe()

    def prepare(self, canvases: Canvases) -> Canvases:
        return canvases

    def forward(self, prepared: Canvases) -> Decoded:
        height, width = prepared.shape[1:3]
        pooled = []
        for scale, mirrored in VIEWS:
            view = self.letterbox((width, height), (round(width * scale), round(height * scale)))
            canvases = np.stack([view.apply(canvas[:, ::-1].copy() if mirrored else canvas) for canvas in prepared])
            pooled.append(_undo(self.inner(canvases), view, mirrored))
        return np.concatenate(pooled, 1)


def _undo(decoded: Decoded, view: Letterbox, mirrored: bool) -> Decoded:
    decoded = decoded.copy()
    decoded[..., :2] -= view.corner
    decoded[..., :4] *= np.divide(view.source * 2, view.scaled * 2)
    if mirrored:
        decoded[..., 0] = view.source[0] - decoded[..., 0]
    return decoded
