"""Running each format. Each module has a `RUNTIME`."""

import copy
import importlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import cast

from repyolo.formats import format_of
from repyolo.formats.agreement import HALF_TOLERANCE, Difference, probe_images
from repyolo.formats.runtimes.base import ExportRuntime, Runtime
from repyolo.utils.system.console import log
from repyolo.utils.system.errors import UserError
from repyolo.utils.system.machine import select_device
from repyolo.weights import find_weights, load_model

SELF_CHECK_SIZE = 256
# The probe is all background, whose sizes and classes were never trained: sound models reach 0.07 there at the same AP.
SELF_CHECK_SHARE = 0.99  # less would overlook the coarsest level, which has few rows
SELF_CHECK_TOLERANCE = Difference(HALF_TOLERANCE.pixels, score=0.08, drift=HALF_TOLERANCE.drift)


def runtime_class(name: str) -> type[ExportRuntime]:
    return cast(type[ExportRuntime], importlib.import_module(f"{__name__}.{name}").RUNTIME)


def open_runtime(weights: str | Path, device: str = "", precision: str = "auto") -> Runtime:
    """A checkpoint or an export. `auto` is the device's own 16-bit type, if it has one and the answers survive it."""
    path = find_weights(weights)
    name = format_of(path)
    open_in = partial(_open_export, name, path, device) if name else _checkpoint_opener(path, device)
    runtime = open_in(precision)
    if precision != "auto" or runtime.precision == runtime.metadata.precision:
        return runtime
    exact, metadata = open_in("float32"), runtime.metadata
    size = (SELF_CHECK_SIZE, SELF_CHECK_SIZE) if metadata.any_size else (metadata.width, metadata.height)
    images = probe_images(*size, bands=metadata.bands)
    difference = Difference.between(runtime(images), exact(images), SELF_CHECK_SHARE)
    if difference.within(SELF_CHECK_TOLERANCE):
        return runtime
    log.info(f"Using float32: in {runtime.precision} this model's output differs by {difference}.")
    return exact


def _checkpoint_opener(path: Path, device: str) -> Callable[[str], Runtime]:
    model, chosen = load_model(path).fuse(), select_device(device)
    from repyolo.formats.runtimes.pytorch import TorchRuntime, fastest_precision

    return lambda wanted: TorchRuntime(
        copy.deepcopy(model), chosen, fastest_precision(chosen) if wanted == "auto" else wanted
    )


def _open_export(name: str, path: Path, device: str, precision: str) -> Runtime:
    try:
        return runtime_class(name)(path, device, precision)
    except UserError:
        raise
    except Exception as error:  # each library has its own kinds
        cause = str(error).strip().splitlines()[-1:]
        raise UserError(f"{path}: damaged, or not a {name} export: {''.join(cause)[:300]}") from error
