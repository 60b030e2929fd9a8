"""`--evolve`: tuning hyper-parameters with Optuna."""

import csv
import os
import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from repyolo.options import TrainOptions
from repyolo.training.trainer import Interrupted
from repyolo.utils.system.console import log
from repyolo.utils.system.errors import JobFailed, UserError, need
from repyolo.utils.system.files import write_text
from repyolo.utils.system.runs import make_run_folder
from repyolo.utils.system.yaml_files import read_yaml

FACTORS = {"lr0": 4, "lrf": 5, "weight_decay": 10, "warmup_epochs": 3, "box": 2, "obj": 3, "cls": 3}  # either way
RANGES = {"hsv_h": 0.1, "hsv_s": 0.9, "hsv_v": 0.9, "translate": 0.4, "scale": 0.9, "mosaic": 1, "mixup": 0.5}  # from 0
JOURNAL = "trials.log"


def search(options: TrainOptions, train: Callable[[TrainOptions], Path]) -> Path:
    """The first trial is the recipe as it stands, so the result is never worse than that."""
    optuna = need("optuna", "evolve")
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    if "WORLD_SIZE" in os.environ:
        raise UserError("--evolve starts its own runs. Use --device 0,1 and not torchrun.")
    folder = _folder(options)
    storage = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend(str(folder / JOURNAL)))
    study = optuna.create_study(storage=storage, study_name="hyp", direction="maximize", load_if_exists=True)
    job = {
        name: value
        for name, value in options.changed().items()
        if name in ("data", "cfg", "weights", "epochs", "img_size")
    }
    if study.user_attrs.get("job", job) != job:
        raise UserError(f"{folder}: this search ran with {study.user_attrs['job']}. Resume it with the same.")
    study.set_user_attr("job", job)
    quiet = {"notest": not options.patience, "nosave": True, "plots": False, "exist_ok": True}
    trial_options = replace(options, evolve=0, resume="", project=str(folder), name="trial", **quiet)  # type: ignore[arg-type]

    while len(done := study.get_trials(states=[optuna.trial.TrialState.COMPLETE])) < options.evolve:
        study.sampler = optuna.samplers.TPESampler(seed=options.seed + len(study.trials), n_startup_trials=5)
        trial = study.ask()
        if done:
            write_text(folder / "trial.yaml", yaml.safe_dump(_propose(trial, done[0].user_attrs["hyp"])))
        try:
            run = train(replace(trial_options, hyp=str(folder / "trial.yaml")) if done else trial_options)
            with (run / "results.csv").open() as file:
                ap = max(float(row["ap"] or 0) for row in csv.DictReader(file))
        except Interrupted as error:
            raise Interrupted("Search stopped. To continue, run the same command with --resume.") from error
        except JobFailed:  # it diverged
            if not done:
                raise
            ap = 0.0
        trial.set_user_attr("hyp", read_yaml(folder / "trial" / "hyp.yaml"))
        study.tell(trial, ap)
        shutil.rmtree(folder / "trial")
        log.info(f"Trial {len(done) + 1} of {options.evolve}: AP {ap:.4f}; the best is {study.best_value:.4f}.")
        _write_best(study, folder)
    _write_best(study, folder)
    (folder / "trial.yaml").unlink(missing_ok=True)
    log.info(f"Train with --hyp {folder / 'hyp.yaml'}")
    return folder


def _folder(options: TrainOptions) -> Path:
    if not options.resume:
        return make_run_folder(options.project, options.name, options.exist_ok)
    journals = (
        Path(options.project).glob(f"*/{JOURNAL}") if options.resume == "latest" else Path(options.resume).glob(JOURNAL)
    )
    latest = max(journals, key=lambda path: path.stat().st_mtime, default=None)
    if latest is None:
        raise UserError(f"--resume: found no search to continue. Name the folder that holds its {JOURNAL}.")
    return latest.parent


def _propose(trial: Any, base: dict[str, Any]) -> dict[str, Any]:
    """Apart from mixup, what is 0 in the base stays 0: a hue shift, say, where colour is the class."""
    scaled = {
        key: trial.suggest_float(key, base[key] / by, base[key] * by, log=True)
        for key, by in FACTORS.items()
        if base[key]
    }
    ranged = {key: trial.suggest_float(key, 0, most) for key, most in RANGES.items() if base[key] or key == "mixup"}
    return base | scaled | ranged


def _write_best(study: Any, folder: Path) -> None:
    heading = f"# The best trial of a search: AP {study.best_value:.4f}.\n"
    write_text(folder / "hyp.yaml", heading + yaml.safe_dump(study.best_trial.user_attrs["hyp"], sort_keys=False))
