"""Folding a model stage by stage, and proving each fold.

In float32 a deep network turns rounding into whole pixels, which cannot be told from a small mistake. So a float64
twin is folded alongside. Its answers must not move, and the model must hold the twin's numbers, rounded.
"""

import copy
from pathlib import Path

import torch
from torch import Tensor

from repyolo.formats.agreement import probe_images
from repyolo.formats.runtimes.pytorch import to_input
from repyolo.models.detector import Detector
from repyolo.models.fusion import STAGES, unfolded_norms
from repyolo.utils.system.console import log, table
from repyolo.utils.system.errors import JobFailed

TOLERANCE = 1e-7  # in a logit, as a share of the largest on its level; float64 leaves about 1e-13
ROUNDING = 1e-6  # of a weight, as a share of the largest in its tensor
PROBE_CELLS = 3, 2  # of the coarsest level: a fold is the same sum at every size


def fuse_and_check(model: Detector, origin: Path) -> None:
    twin = copy.deepcopy(model).double()
    width, height = (cells * max(model.stride, 32) for cells in PROBE_CELLS)
    images = probe_images(width, height, bands=model.bands)
    probe = to_input(torch.from_numpy(images), torch.device("cpu")).double()
    expected = _logits(twin, probe)
    if not all(level.isfinite().all() for level in expected):
        raise JobFailed(f"{origin}: its output is not finite. Nothing was written.")
    rows = [["stage", "layers folded", "parameters", "error"], ["unfused", "", f"{model.parameter_count():,}", ""]]
    error = 0.0
    for stage in STAGES:
        folded = stage.apply(model)
        if stage.apply(twin):
            error = _largest_error(_logits(twin, probe), expected)
        rounding = _largest_error(list(model.state_dict().values()), list(twin.state_dict().values()))
        rows.append([stage.title, str(folded), f"{model.parameter_count():,}", f"{error:.0e}"])
        if not (error <= TOLERANCE and rounding <= ROUNDING):
            log.info(table(rows))
            raise JobFailed(
                f"{origin}: after folding {stage.title} the output is wrong by {error:.1e} of its range, and a "
                f"weight by {rounding:.1e}; the tolerances are {TOLERANCE:.0e} and {ROUNDING:.0e}. Nothing was written."
            )
    if left := unfolded_norms(model):
        log.warning(
            "these BatchNorms stay, because none is the only reader of a convolution's output: " + ", ".join(left)
        )
    log.info(f"{table(rows)}\nThe error is in float64, as a share of the output's range; the limit is {TOLERANCE:.0e}.")


@torch.no_grad()
def _logits(model: Detector, images: Tensor) -> list[Tensor]:
    """Before the sigmoid, which would hide an error in the background; and the boxes, for the anchors' sake."""
    maps = model.features(images)
    return [*model.head.logits(maps), model.head(maps)]


def _largest_error(found: list[Tensor], expected: list[Tensor]) -> float:
    errors = [
        (one - other).abs().max() / other.abs().max().clamp(min=1e-30)
        for one, other in zip(found, expected, strict=True)
        if other.is_floating_point() and other.numel()
    ]
    return float(torch.stack(errors).max())  # NaN if any is
