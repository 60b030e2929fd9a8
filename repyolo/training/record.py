"""What a run has done so far, and the files that keep it."""

import csv
import importlib.metadata
import importlib.util
import io
import platform
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import yaml

from repyolo.models.checkpoints.native import save_checkpoint
from repyolo.models.detector import Detector
from repyolo.options import TrainOptions
from repyolo.training.recipe import Recipe
from repyolo.utils.system.console import log
from repyolo.utils.system.errors import UserError
from repyolo.utils.system.files import write_text

Row = dict[str, Any]

RESULTS = (
    "weights", "results.*", "options.yaml", "hyp.yaml", "events.out.tfevents.*", "train_batch.jpg",
    "val_labels.jpg", "val_predictions.jpg", "precision_recall.png", "f1.png", "confusion_matrix.png",
)  # fmt: skip


@dataclass
class Progress:
    epochs: int  # planned; --time revises it
    history: list[Row] = field(default_factory=list)  # a row for each finished epoch
    batches_done: int = 0  # of the epoch under way
    losses: list[list[float]] = field(default_factory=list)  # of its steps
    class_ap: list[float] = field(default_factory=list)
    seconds: float = 0.0
    validated_on: str = ""  # a digest of the validation split
    comparable_from: int = 0  # the rows before this one were scored on another
    rescored: Row | None = None  # the best of those, on this one

    @property
    def epoch(self) -> int:
        return len(self.history)

    @property
    def best(self) -> Row | None:
        """The latest of the epochs with the highest AP."""
        rows = [*filter(None, [self.rescored]), *self.history[self.comparable_from :]]
        return max((row for row in reversed(rows) if row["ap"] is not None), key=lambda row: row["ap"], default=None)


class RunFolder:
    def __init__(self, path: Path, options: TrainOptions, recipe: Recipe) -> None:
        self.path, self.options, self.recipe = path, options, recipe
        self.best, self.last = path / "weights" / "best.pt", path / "weights" / "last.pt"
        self._board: Any = None

    def write_settings(self) -> None:
        libraries = {
            "repyolo",
            "torch",
            "torchvision",
            "numpy",
            "pillow",
            "hotcoco",
            "opencv-python",
            "opencv-python-headless",
        }
        versions = {name: d.version for name in sorted(libraries) for d in importlib.metadata.distributions(name=name)}
        settings = asdict(self.options) | {"versions": {"python": platform.python_version(), **versions}}
        write_text(self.path / "options.yaml", yaml.safe_dump(settings, sort_keys=False, allow_unicode=True))
        write_text(self.path / "hyp.yaml", yaml.safe_dump(asdict(self.recipe), sort_keys=False))

    def write_progress(self, progress: Progress, average: Detector, state: dict[str, Any] | None) -> None:
        """Given the `state`, last.pt; and then results.csv."""
        if state is not None:
            settings = {"options": asdict(self.options), "recipe": asdict(self.recipe), "progress": asdict(progress)}
            save_checkpoint(average, self.last, training=state | settings)
        text = io.StringIO()
        table = csv.DictWriter(text, progress.history[-1] if progress.history else [])
        table.writeheader()
        table.writerows({key: _cell(value) for key, value in row.items()} for row in progress.history)
        usual, spare = self.path / "results.csv", self.path / "results.latest.csv"
        try:
            write_text(usual, text.getvalue())
        except UserError as error:
            if not isinstance(error.__cause__, PermissionError):  # as on Windows, while Excel has the file open
                raise
            log.warning(f"{usual} is open in another program. Until it is closed, see {spare.name}.")
            with suppress(UserError):
                write_text(spare, text.getvalue())
        else:
            with suppress(PermissionError):
                spare.unlink(missing_ok=True)

    def write_tensorboard(self, row: Row) -> None:
        if self._board is None and importlib.util.find_spec("tensorboard"):
            from torch.utils.tensorboard import SummaryWriter

            self._board = SummaryWriter(str(self.path), purge_step=row["epoch"])
        if self._board is not None:
            for name, value in row.items():
                if name != "epoch" and value is not None:
                    self._board.add_scalar(name, value, row["epoch"])
            self._board.flush()

    def close(self) -> None:
        if self._board is not None:
            self._board.close()


def _cell(value: float | None) -> str:
    return "" if value is None else f"{value:.7g}"
