"""Timing work in a process of its own, with its memory, several times over."""

import multiprocessing
import statistics
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

Row = dict[str, Any]


@dataclass(frozen=True)
class Effort:
    """Work is run `repeats` times, but not again once it has taken `patience` seconds.

    `quick` shrinks every job to a size that only shows that it runs.
    """

    repeats: int = 3
    patience: float = 30.0
    quick: bool = False

    def size(self, full: Any, quick: Any) -> Any:
        return quick if self.quick else full

    def isolated(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """In a new process, as importing BoTorch changes GPyTorch and peaks of memory persist."""
        if self.quick:
            return _quietly(function, *arguments)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            return process.submit(_quietly, function, *arguments).result()

    def timed(self, work: Callable[[], Any]) -> tuple[Any, Row]:
        """The last result, and the median seconds, every run's seconds, and memory in GB."""
        Path("/proc/self/clear_refs").write_text("5")  # starts the peak afresh
        before, runs, peak = _memory("VmRSS"), [], 0.0
        while not runs or (len(runs) < self.repeats and sum(runs) < self.patience):
            result, start = None, time.perf_counter()
            result = work()
            runs.append(time.perf_counter() - start)
            peak = peak or _memory("VmHWM")
        return result, {
            "seconds": statistics.median(runs),
            "runs": runs,
            "peak": peak,
            "added": peak - before,
        }

    def timed_pass(self, fit: Callable[[], Any]) -> Row:
        """The times of the closed-form pass within a fit, and of the whole."""
        from scalegp.backends._lowrank.inducing import Inducing

        runs, last_pass = [], Inducing._last_pass

        def timed(*arguments: Any) -> Any:
            start, sums = time.perf_counter(), last_pass(*arguments)
            runs.append(time.perf_counter() - start)
            return sums

        with patch.object(Inducing, "_last_pass", timed):
            whole = self.timed(fit)[1]["seconds"]
        return {"seconds": statistics.median(runs), "runs": runs, "whole": whole}


def _quietly(function: Callable[..., Any], *arguments: Any) -> Any:
    with warnings.catch_warnings(record=True, action="ignore"):
        return function(*arguments)


def _memory(field: str) -> float:
    """A figure of Linux's accounts for this process, in GB."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1e6


def with_speed(peers: list[Row], others: list[Row]) -> list[Row]:
    """All the rows, each with its speed relative to the fastest peer."""
    fastest = min((row["seconds"] for row in peers), default=None)
    return [
        row | ({"speed": fastest / row["seconds"]} if fastest else {}) for row in peers + others
    ]
