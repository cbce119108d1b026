"""One contender on one data set. Each measurement has a process of its own."""

import time
import warnings
from pathlib import Path

import numpy as np

from benchmarks import data
from benchmarks.contenders import CONTENDERS

_WARM_UP_ROWS = 600


def _memory(field: str) -> float:
    """A figure of Linux's accounts for this process, in GB."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1e6


def measure(contender: str, name: str, rows: int | None, in_units: bool) -> dict[str, float]:
    """Seconds, memory and scores. Scores are on standardised y unless `in_units`."""
    warnings.simplefilter("ignore")
    split, run = data.load(name, rows), CONTENDERS[contender]
    start = time.perf_counter()
    run(split.X[:_WARM_UP_ROWS], split.y[:_WARM_UP_ROWS], split.X_test[:10])
    warm_up = time.perf_counter() - start
    Path("/proc/self/clear_refs").write_text("5")  # starts the peak afresh
    before, start = _memory("VmRSS"), time.perf_counter()
    prediction = run(split.X, split.y, split.X_test)
    seconds, peak = time.perf_counter() - start, _memory("VmHWM")

    from scalegp._calibration.report import score_gaussian

    unit = split.y_scale if in_units else 1.0
    report = score_gaussian(*(unit * np.asarray(a, float) for a in (split.y_test, *prediction)))
    names = ["rmse", "nll", "crps", "interval_score", "coverage"]
    scores = {key: getattr(report, key) for key in names[: 5 if np.isfinite(report.nll) else 1]}
    return {"seconds": seconds, "warm_up": warm_up, "peak": peak, "added": peak - before, **scores}
