"""export.py: fold a checkpoint stage by stage, write each format, and keep only what matches the unfused model."""

import copy
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from repyolo.compression.int8 import Quantisation
from repyolo.exporting.check import check_export
from repyolo.exporting.folding import fuse_and_check
from repyolo.formats import format_of
from repyolo.formats.agreement import FLOAT32_TOLERANCE, Difference, probe_images
from repyolo.formats.metadata import input_size
from repyolo.formats.runtimes import runtime_class
from repyolo.formats.runtimes.base import Runtime
from repyolo.formats.runtimes.pytorch import reference_output
from repyolo.formats.writers import get_writer
from repyolo.formats.writers.base import Export, Writer
from repyolo.models.checkpoints.native import save_checkpoint
from repyolo.models.detector import Detector
from repyolo.options import EXPORT_NAMES, NMS_OPTIONS, ExportOptions, flag_name
from repyolo.utils.images import Canvases
from repyolo.utils.system.console import log, quietly
from repyolo.utils.system.errors import JobFailed, UserError
from repyolo.weights import find_weights, load_model

FOR_CHECKPOINTS = {"weights", "blocks", "fuse", "format", "img_size"}
FOR_ALL_FORMATS = FOR_CHECKPOINTS | {"layout", "grid", "ungroup", "data", "max_drop"}


def run(options: ExportOptions) -> list[Path]:
    options = _without_idle_nms_flags(options)
    names = list(dict.fromkeys(options.format or (["pt", "onnx"] if options.fuse else ["onnx"])))
    formats = {name: get_writer(name) for name in names if name != "pt"}
    _refuse_idle_flags(options, formats)
    weights = find_weights(options.weights)
    if format_of(weights):
        raise UserError(f"{weights}: this is an export. Give the .pt checkpoint that it came from.")
    unfused = load_model(weights)
    size = input_size(options.img_size, (unfused.img_size, unfused.img_size), unfused.stride)
    model = copy.deepcopy(unfused)
    if unfused.fused:
        log.info(f"{weights} is already fused: there is nothing to fold.")
    elif options.fuse:
        fuse_and_check(model, weights)

    # Official weights lie in the cache; their exports belong where the user is.
    folder = weights.parent if weights == Path(options.weights).expanduser() else Path()
    with _staging(folder) as staging:
        notes = {}
        if "pt" in names and not unfused.fused:
            path = staging / f"{weights.stem}.{'fused' if options.fuse else 'unfused'}.pt"
            notes[path] = _write_checkpoint(model, path, unfused, probe_images(*size, bands=model.bands))
        export = Export(model, options, size)
        quantisation = Quantisation(model, export, weights) if options.int8 else None
        for name, kind in formats.items():
            ending = EXPORT_NAMES[name]
            path = staging / (weights.stem + (f"{ending[0]}int8" if quantisation else "") + ending)
            notes[path] = _write_export(name, kind, export, path, unfused, quantisation)
        for path, note in notes.items():
            _move_into(path, folder)
            log.info(f"Wrote {folder / path.name}: {note}")
    return [folder / path.name for path in notes]


def _without_idle_nms_flags(options: ExportOptions) -> ExportOptions:
    """YOLOv7 ignores them, so its users' scripts often have them."""
    idle = [] if options.end2end else [name for name in NMS_OPTIONS if name in options.changed()]
    if idle:
        log.warning(f"{', '.join(map(flag_name, idle))}: unused, since there is no NMS without --end2end.")
    return replace(options, **{name: getattr(ExportOptions, name) for name in idle})


def _refuse_idle_flags(options: ExportOptions, formats: dict[str, Writer]) -> None:
    given = {name for name, value in options.changed().items() if (name, value) != ("device", "cpu")}
    accepted = {name: FOR_ALL_FORMATS | kind.flags for name, kind in formats.items()} or {"pt": FOR_CHECKPOINTS}
    for name, flags in accepted.items():
        if idle := sorted(given - flags, key=lambda flag: (flag != "int8", flag)):
            raise UserError(
                f"{flag_name(idle[0])} does not apply to {name}. Leave it out, or export {name} separately."
            )


@contextmanager
def _staging(folder: Path) -> Iterator[Path]:
    try:
        with tempfile.TemporaryDirectory(prefix=".export-", dir=folder) as staging:
            yield Path(staging)
    except OSError as error:
        raise UserError(f"{folder}: cannot be written: {error.strerror}. Copy the checkpoint elsewhere.") from error


def _move_into(path: Path, folder: Path) -> None:
    """Other files that the user keeps in an export's folder stay."""
    if path.is_dir() and (folder / path.name).is_dir():
        for part in list(path.iterdir()):
            _move_into(part, folder / path.name)
    else:
        path.replace(folder / path.name)


def _write_checkpoint(model: Detector, path: Path, unfused: Detector, images: Canvases) -> str:
    save_checkpoint(model, path)
    found = reference_output(load_model(path), images)
    if not (difference := Difference.between(found, reference_output(model, images))).within(FLOAT32_TOLERANCE):
        raise JobFailed(f"{path.name}: read back, its output differs by {difference}. Nothing was written.")
    return f"differs by {Difference.between(found, reference_output(unfused, images))}"


def _write_export(
    name: str, kind: Writer, export: Export, path: Path, unfused: Detector, quantisation: Quantisation | None
) -> str:
    device = export.options.device if "device" in kind.flags else "cpu"

    def write(version: Export, destination: Path) -> None:
        with quietly():
            kind.write(version, destination)

    def attempt(version: Export) -> Runtime:
        shutil.rmtree(path, ignore_errors=True)
        write(version, path)
        return runtime_class(name)(path, device, "float32")

    log.info(f"Exporting {name}...")
    try:
        # INT8 cannot match number for number. Its float form must, and then it must keep that form's AP.
        plain = path.with_name(f"float-{path.name}") if quantisation else path
        write(export, plain)
        if obstacle := kind.obstacle():
            return f"NOT RUN OR COMPARED, because {obstacle}. Check it there with val.py."
        difference = check_export(runtime_class(name), plain, export.metadata, unfused, device)
        if quantisation:
            return quantisation.write(runtime_class(name)(plain, device, "float32"), attempt)
        return f"differs by {difference}"
    except Exception as error:  # each converter has its own kinds
        if isinstance(error, UserError) and not isinstance(error, JobFailed):
            raise
        raise JobFailed(f"The {name} export failed, so nothing was written: {str(error).strip()[:1500]}") from error
