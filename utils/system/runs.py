"""The folders that jobs write into."""

import itertools
import os
from collections.abc import Iterable
from pathlib import Path

from repyolo.utils.system.console import log
from repyolo.utils.system.errors import UserError

MARKER = ".repyolo-run"  # so that searches for images pass by what a job drew


def make_run_folder(project: str | Path, name: str, exist_ok: bool) -> Path:
    """Create `project/name`, or `name2`, `name3` and so on where it is taken."""
    for number in itertools.count(1):
        folder = Path(project) / (name if number == 1 else f"{name}{number}")
        try:
            folder.mkdir(parents=True)
            (folder / MARKER).touch()
            break
        except FileExistsError:
            if exist_ok and folder.is_dir():
                break
        except OSError as error:
            raise UserError(f"{folder}: cannot be created: {error.strerror}. Choose another --project.") from error
    return folder


def is_run_folder(folder: str | Path) -> bool:
    return os.path.exists(os.path.join(folder, MARKER))


def set_aside(folder: Path, patterns: Iterable[str], inputs: Iterable[str] = ()) -> Path | None:
    """Move an earlier run's results into `earlier-N`, so that they are neither lost nor taken for the new run's.

    `inputs` are the folders that the job reads images from. Beside those, `labels` is the user's and not a result.
    """
    found = sorted({path for pattern in patterns for path in folder.glob(pattern)})
    if not found:
        return None
    labels = [path for path in found if path.name == "labels"]
    if labels and any(Path(one).resolve().is_relative_to(folder.resolve()) for one in inputs):
        raise UserError(f"{labels[0]}: these labels may belong to the images beside them. Choose another --name.")
    taken = set(os.listdir(folder))
    earlier = folder / next(name for n in itertools.count(1) if (name := f"earlier-{n}") not in taken)
    try:
        earlier.mkdir()
        (earlier / MARKER).touch()
        for path in found:
            path.rename(earlier / path.name)
    except OSError as error:
        raise UserError(f"{error.filename}: cannot be set aside: {error.strerror}. Choose another --name.") from error
    log.info(f"The results that {folder} held are now in {earlier}.")
    return earlier
