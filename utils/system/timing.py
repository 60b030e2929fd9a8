"""Timing rivals fairly: warmed up, taking turns, and summarised by median and spread."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

# Given the number of the round, does one job and yields the name of each phase as it finishes it.
Job = Callable[[int], Iterator[str]]

WARM_UP_ROUNDS = 2
FEWEST_ROUNDS, MOST_ROUNDS = 5, 300


@dataclass(frozen=True)
class Timing:
    times_ms: list[float]  # of each round

    @property
    def median_ms(self) -> float:
        return float(np.median(self.times_ms))

    def summary(self) -> dict[str, float]:
        """The spread is the interquartile range."""
        low, high = np.percentile(self.times_ms, [25, 75]).tolist()
        return {"median_ms": self.median_ms, "spread_ms": high - low, "rounds": len(self.times_ms)}


def time_in_turns(jobs: Sequence[Job], seconds_each: float) -> list[dict[str, Timing]]:
    """Each job's phases, and their sum as `total`. A change in the machine's load or clock reaches all jobs alike."""
    samples: list[dict[str, list[float]]] = [{} for _ in jobs]
    for job in list(jobs) * WARM_UP_ROUNDS:
        list(job(0))
    deadline = time.perf_counter() + seconds_each * len(jobs)
    for round_number in range(MOST_ROUNDS):
        if round_number >= FEWEST_ROUNDS and time.perf_counter() > deadline:
            break
        for job, phases in zip(jobs, samples, strict=True):
            started = last = time.perf_counter()
            for phase in job(round_number):
                now = time.perf_counter()
                phases.setdefault(phase, []).append(1000 * (now - last))
                last = now
            phases.setdefault("total", []).append(1000 * (last - started))
    return [{phase: Timing(times) for phase, times in phases.items()} for phases in samples]
