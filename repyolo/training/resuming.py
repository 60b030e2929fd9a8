"""Finding an interrupted run, and the options that it continues with."""

from dataclasses import replace
from pathlib import Path

from repyolo.models.checkpoints.native import Checkpoint, read_checkpoint
from repyolo.options import TrainOptions, flag_name
from repyolo.utils.system.errors import UserError

# What may differ on another day or machine without making it another run.
MAY_CHANGE = {"epochs", "time", "patience", "data", "device", "workers", "cache_images", "amp", "compile", "sync_bn"}
MAY_CHANGE |= {"nosave", "notest", "save_period", "plots", "download", "teacher", "blocks"}
ONLY_LOCATE = {"resume", "project", "name", "exist_ok", "local_rank"}


def find_last(options: TrainOptions) -> Path:
    if options.resume != "latest":
        path = Path(options.resume).expanduser()
        return path / "weights" / "last.pt" if path.is_dir() else path
    runs = list(Path(options.project).glob("*/weights/last.pt"))
    if "name" in options.changed():
        runs = [
            run
            for run in runs
            if run.parents[1].name.rstrip("0123456789") == options.name or run.parents[1].name == options.name
        ]
    if not runs:
        raise UserError(f"--resume: no such run under {options.project} has a weights/last.pt. Name the file.")
    return max(runs, key=lambda run: run.stat().st_mtime)


def read_last(path: Path) -> Checkpoint:
    try:
        checkpoint = read_checkpoint(path)
    except UserError as error:
        best = path.with_name("best.pt")
        other_way = f" Or start a new run from --weights {best}." if best.exists() else ""
        raise UserError(f"{error}{other_way}") from error
    if "training" not in checkpoint:
        raise UserError(f"{path}: only a last.pt written by repyolo can be resumed. Start from it with --weights.")
    return checkpoint


def resumed_options(given: TrainOptions, checkpoint: Checkpoint) -> TrainOptions:
    stored, changes = TrainOptions(**checkpoint["training"]["options"]), given.changed()
    for name in changes.keys() - MAY_CHANGE - ONLY_LOCATE:
        was, now = getattr(stored, name), changes[name]
        if was != now and (name, now) != ("batch_size", -1) and (name != "img_size" or was != [now[0], now[-1]]):
            raise UserError(
                f"{flag_name(name)} cannot change on --resume: the run used {was!r}. Start anew with --weights."
            )
    changes |= {"device": given.device, "blocks": given.blocks}  # these belong to this machine, not to the run
    return replace(stored, **{name: changes[name] for name in changes.keys() & MAY_CHANGE})
