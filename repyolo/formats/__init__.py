"""One module per format: how to write it and how to run it. Each has a `FORMAT`."""

import copy
import importlib
import os
from pathlib import Path
from typing import cast

from repyolo.formats.agreement import HALF_TOLERANCE, Difference, probe_images
from repyolo.formats.runtimes.base import Runtime
from repyolo.formats.runtimes.pytorch import TorchRuntime, fastest_precision
from repyolo.formats.writers.base import Format
from repyolo.options import EXPORT_NAMES
from repyolo.utils.system.console import log
from repyolo.utils.system.errors import UserError
from repyolo.utils.system.machine import select_device
from repyolo.weights import find_weights, load_model

# These libraries report their use by default, OpenVINO as soon as it is imported. Only modules here import them.
os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1")

SELF_CHECK_SIZE = 256
# The probe is all background, whose sizes and classes were never trained: sound models reach 0.07 there at the same AP.
SELF_CHECK_SHARE = 0.99  # less would overlook the coarsest level, which has few rows
SELF_CHECK_TOLERANCE = Difference(HALF_TOLERANCE.pixels, score=0.08)


def get_format(name: str) -> Format:
    return cast(Format, importlib.import_module(f"repyolo.formats.writers.{name}").FORMAT)


def format_of(path: Path) -> str | None:
    """None for a checkpoint."""
    return next((name for name, ending in EXPORT_NAMES.items() if path.name.lower().endswith(ending)), None)


def open_runtime(weights: str | Path, device: str = "", precision: str = "auto") -> Runtime:
    """A checkpoint or an export. `auto` is the device's own 16-bit type, if it has one and the answers survive it."""
    path = find_weights(weights)
    name = format_of(path)
    if name is None:
        model, chosen = load_model(path).fuse(), select_device(device)

    def open_in(wanted: str) -> Runtime:
        if name is None:
            return TorchRuntime(copy.deepcopy(model), chosen, fastest_precision(chosen) if wanted == "auto" else wanted)
        return _open_export(name, path, device, wanted)

    runtime = open_in(precision)
    if precision != "auto" or runtime.precision == runtime.metadata.precision:
        return runtime
    exact, metadata = open_in("float32"), runtime.metadata
    images = probe_images(
        *((SELF_CHECK_SIZE, SELF_CHECK_SIZE) if metadata.any_size else (metadata.width, metadata.height))
    )
    difference = Difference.between(runtime(images), exact(images), SELF_CHECK_SHARE)
    if difference.within(SELF_CHECK_TOLERANCE):
        return runtime
    log.info(f"Using float32: in {runtime.precision} this model's output differs by {difference}.")
    return exact


def _open_export(name: str, path: Path, device: str, precision: str) -> Runtime:
    try:
        return get_format(name).runtime(path, device, precision)
    except UserError:
        raise
    except Exception as error:  # each library has its own kinds
        cause = str(error).strip().splitlines()[-1:]
        raise UserError(f"{path}: damaged, or not a {name} export: {''.join(cause)[:300]}") from error
