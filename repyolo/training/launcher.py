"""Starting a process for each GPU of this machine.

torchrun would do it, but its store needs libuv, which torch for Windows lacks. These ranks meet through a file.
"""

import os
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import repyolo
from repyolo.options import TrainOptions, flag_name
from repyolo.training.ranks import MEETING_PLACE
from repyolo.training.resuming import find_last
from repyolo.utils.system.errors import JobFailed
from repyolo.utils.system.machine import core_count, select_device

SECONDS_TO_END = 10  # for the others to say why they stop, once one rank has failed


def as_arguments(options: TrainOptions) -> list[str]:
    arguments = []
    for name, value in options.changed().items():
        if isinstance(value, bool):
            arguments.append(flag_name(name if value else f"no_{name}"))
        else:
            arguments += [flag_name(name), *map(str, value if isinstance(value, list) else [value])]
    return arguments


def launch(options: TrainOptions, processes: int) -> Path:
    """Run this job once for each GPU, and return the run's folder."""
    select_device(options.device)  # refuse a missing GPU once, and not once per rank
    command = [sys.executable, "-m", "repyolo", "train", *as_arguments(options)]
    with tempfile.TemporaryDirectory() as scratch:
        shared = _environment(processes, Path(scratch, "store"))
        ranks = [
            subprocess.Popen(command, env=shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)})
            for rank in range(processes)
        ]
        try:
            _wait_for(ranks)
        except BaseException as stop:
            # On Windows Ctrl-C has reached them too, and `terminate` would not let them save.
            if sys.platform != "win32" or not isinstance(stop, KeyboardInterrupt):
                for rank in ranks:
                    rank.terminate()
            _wait_for(ranks)
            raise
    if any(rank.returncode for rank in ranks):
        raise JobFailed("Training stopped before its end; see above.")
    return find_last(replace(options, resume=options.resume or "latest")).parents[1]


def _environment(processes: int, store: Path) -> dict[str, str]:
    search_path = [str(Path(repyolo.__file__).parent.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    own = {"PYTHONPATH": os.pathsep.join(search_path), MEETING_PLACE: str(store)}
    sizes = dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(processes))
    return {"OMP_NUM_THREADS": str(max(core_count() // processes, 1))} | dict(os.environ) | own | sizes


def _wait_for(ranks: list[subprocess.Popen[bytes]]) -> None:
    """A rank whose peer has died may wait in NCCL, where no signal that it can catch reaches it."""
    deadline = float("inf")
    while None in (statuses := [rank.poll() for rank in ranks]):
        if any(statuses):
            deadline = min(deadline, time.monotonic() + SECONDS_TO_END)
        if time.monotonic() > deadline:
            for rank in ranks:
                rank.kill()
        time.sleep(0.1)
