"""Training on several processes, with torchrun and DistributedDataParallel."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

import repyolo
from repyolo.options import TrainOptions, flag_name
from repyolo.training.resuming import find_last
from repyolo.utils.system.errors import JobFailed
from repyolo.utils.system.machine import select_device

Value = TypeVar("Value")


@dataclass(frozen=True)
class Ranks:
    """This process among those of the run. With one process, nothing here communicates."""

    device: torch.device
    rank: int = 0
    count: int = 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def gather(self, value: Value) -> list[Value]:
        values: list[Any] = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value)
        return values

    def from_leader(self, value: Value) -> Value:
        values = [value]
        if self.count > 1:
            dist.broadcast_object_list(values)
        return values[0]

    def mean(self, tensor: Tensor) -> Tensor:
        if self.count > 1:
            dist.all_reduce(tensor)
        return tensor / self.count

    def copy_from_leader(self, tensors: list[Tensor]) -> None:
        for tensor in tensors if self.count > 1 else []:
            dist.broadcast(tensor, 0)

    @contextmanager
    def one_per_machine_first(self) -> Iterator[None]:
        """For downloads and indexing, whose results the other ranks then find ready."""
        goes_first = os.environ.get("LOCAL_RANK", "0") == "0"
        if not goes_first:
            self.gather(None)
        yield
        if goes_first:
            self.gather(None)


@contextmanager
def join_ranks(device_name: str) -> Iterator[Ranks]:
    count = int(os.environ.get("WORLD_SIZE", "1"))
    device = select_device(device_name, int(os.environ.get("LOCAL_RANK", "0")))
    if count == 1:
        yield Ranks(device)
        return
    dist.init_process_group("nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo")
    try:
        yield Ranks(device, dist.get_rank(), count)
    except RuntimeError as error:
        if isinstance(error, dist.DistError) or "gloo" in str(error):
            raise JobFailed("Contact with another rank was lost. Continue with --resume.") from error
        raise
    dist.destroy_process_group()


def as_arguments(options: TrainOptions) -> list[str]:
    arguments = []
    for name, value in options.changed().items():
        if isinstance(value, bool):
            arguments.append(flag_name(name if value else f"no_{name}"))
        else:
            arguments += [flag_name(name), *map(str, value if isinstance(value, list) else [value])]
    return arguments


def launch(options: TrainOptions, processes: int) -> Path:
    """Run this job again under torchrun, once for each GPU, and return the run's folder."""
    select_device(options.device)  # refuse a missing GPU once, and not once per rank
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={processes}"]
    search_path = [str(Path(repyolo.__file__).parent.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(search_path)}
    with subprocess.Popen(
        [*torchrun, "-m", "--", "repyolo", "train", *as_arguments(options)], env=environment
    ) as ranks:
        try:
            ranks.wait()
        except BaseException:  # a signal to this process alone; each rank saves and ends once torchrun passes it on
            ranks.terminate()
            ranks.wait()
            raise
    if ranks.returncode:
        raise JobFailed("Training stopped before its end; see above.")
    return find_last(replace(options, resume=options.resume or "latest")).parents[1]
