"""Fit the default model to every real data set, and print its scores beside a stored baseline.

Each result is kept as soon as it is known, under a digest of the package's source. So a run that
was stopped goes on where it was, and any edit to the source starts afresh.
"""

import argparse
import hashlib
import multiprocessing
import os
import signal
import time
import warnings
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.measure import Row
from benchmarks.suite_tasks import Entry, Task, entries

BASELINE = Path(__file__).with_name("suite_baseline.csv")
_RESULTS = Path(__file__).parent.parent / "output" / "suite"
_SCORES = ["error", "crps", "coverage", "seconds"]
_SHORT_SECONDS = 25  # the short run takes the sets that the baseline fits within this
_LEAST_PROBABILITY = 1e-4  # as for the peers' log loss


class _OutOfTime(BaseException):
    """Not an Exception, which a fit might catch."""


def _stop(*_: Any) -> None:
    raise _OutOfTime


def scores(task: Task) -> Row:
    """The error is the RMSE, or for classes the log loss. Seconds are CPU seconds."""
    from scalegp import GPClassifier, GPRegressor

    def part(is_taken: pd.Series) -> dict[str, Any]:
        exposure = {} if task.exposure is None else {"exposure": task.exposure[is_taken]}
        return {"X": task.X[is_taken], "y": task.y[is_taken]} | exposure

    train, test = part(~task.is_test), part(task.is_test)
    start = time.process_time()
    if task.has_classes:
        gp = GPClassifier(**task.settings).fit(**train)
        chances = gp.predict_proba(test["X"]).clip(_LEAST_PROBABILITY)
        seconds = time.process_time() - start
        of_truth = chances[gp.classes_ == test["y"].to_numpy()[:, None]] / chances.sum(1)
        return {"error": -np.log(of_truth).mean(), "seconds": seconds}
    report = GPRegressor(**task.settings).fit(**train).evaluate(**test)
    seconds = time.process_time() - start
    return dict(zip(_SCORES, [report.rmse, report.crps, report.coverage, seconds], strict=True))


def _warm_up() -> None:
    """Load the compiled code before anything is timed."""
    warnings.simplefilter("ignore")
    signal.signal(signal.SIGPROF, _stop)
    X = pd.DataFrame(np.random.default_rng(0).uniform(size=(200, 2)))
    for has_classes, y in (False, np.sin(5 * X[0]) + X[1]), (True, X[0] > X[1]):
        scores(Task(X, y, X[1] > 0.8, {"backend": "vecchia"}, has_classes=has_classes))


def _over_splits(task: Task, n_splits: int) -> Row:
    """The mean scores over random test sets of the task's own size."""
    # The seed that drew the task's own mask would undo its shuffle, and hold out the first rows.
    streams = np.random.default_rng(0).spawn(n_splits)
    shuffled = (rng.permutation(task.is_test) for rng in streams)
    each = [scores(replace(task, is_test=pd.Series(mask, task.y.index))) for mask in shuffled]
    return pd.DataFrame(each).mean().to_dict()


def _run(name: str, entry: Entry, limit: float, n_splits: int) -> Row:
    task = entry.load()
    signal.setitimer(signal.ITIMER_PROF, limit)
    try:
        return {"name": name} | (_over_splits(task, n_splits) if n_splits else scores(task))
    except _OutOfTime:
        return {"name": name, "seconds": limit}
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def results_file(suffix: str = "") -> Path:
    package = Path(find_spec("scalegp").origin).parent
    source = b"".join(path.read_bytes() for path in sorted(package.rglob("*.py")))
    _RESULTS.mkdir(parents=True, exist_ok=True)
    return _RESULTS / f"{hashlib.sha256(source).hexdigest()[:12]}{suffix}.csv"


def _read(path: Path) -> pd.DataFrame:
    if not path.exists():
        return pd.DataFrame(columns=_SCORES, index=pd.Index([], name="name"), dtype=float)
    return pd.read_csv(path, index_col="name")


def workers() -> ProcessPoolExecutor:
    """Each core takes one data set at a time, on one thread."""
    os.environ.update(OMP_NUM_THREADS="1", NUMBA_NUM_THREADS="1")
    return ProcessPoolExecutor(None, multiprocessing.get_context("spawn"), _warm_up)


def measure(chosen: dict[str, Entry], limit: float, n_splits: int) -> pd.DataFrame:
    path = results_file(f"-{n_splits}" if n_splits else "")
    results = _read(path)
    with workers() as pool:
        left = [name for name in chosen if name not in results.index]
        runs = [pool.submit(_run, name, chosen[name], limit, n_splits) for name in left]
        for run in as_completed(runs):
            row = run.result()
            print(f"{row['name']}: {row['seconds']:.1f} s", flush=True)
            results.loc[row.pop("name")] = row
            results.to_csv(path, float_format="%.6g")
    return results.loc[list(chosen)]


def comparison(results: pd.DataFrame, baseline: pd.DataFrame, chosen: dict[str, Entry]) -> str:
    """A line for each set, and then one for each kind. A missing error is a fit out of time."""
    before = baseline.reindex(results.index)
    table = pd.DataFrame({"kind": [chosen[name].kind for name in results.index]}, results.index)
    for score in _SCORES:
        table[score], table[f"{score} was"] = results[score], before[score]
    table["over peer"] = results.error / [chosen[name].peer_error for name in results.index]

    def summary(rows: pd.DataFrame) -> dict[str, float]:
        return {
            "error over baseline": np.exp(np.log(rows.error / rows["error was"]).mean()),
            "worst": (rows.error / rows["error was"]).max(),
            "crps over baseline": np.exp(np.log(rows.crps / rows["crps was"]).mean()),
            "error over peer": np.exp(np.log(rows["over peer"]).mean()),
            "worst over peer": rows["over peer"].max(),
            "least coverage": rows.coverage.min(),
            "seconds": rows.seconds.sum(),
            "seconds was": rows["seconds was"].sum(),
        }

    kinds = {kind: summary(rows) for kind, rows in table.groupby("kind")} | {"all": summary(table)}
    parts = table.sort_values("kind", kind="stable"), pd.DataFrame(kinds).T
    return "\n\n".join(part.to_string(float_format="{:.4g}".format, na_rep="") for part in parts)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.suite", description=__doc__)
    parser.add_argument("names", nargs="*", help="data sets or kinds; all by default")
    parser.add_argument("--short", action="store_true", help="only the sets that are quick")
    parser.add_argument("--limit", type=float, default=300, help="CPU seconds for one data set")
    parser.add_argument("--splits", type=int, default=0, help="average over random test sets")
    parser.add_argument("--record", action="store_true", help="make these results the baseline")
    options = parser.parse_args()
    try:
        chosen = entries()
    except FileNotFoundError as missing:
        parser.error(f"set SCALEGP_DATA to the folder of data sets; there is no {missing.filename}")
    baseline = _read(BASELINE)
    if unknown := set(options.names) - set(chosen) - {entry.kind for entry in chosen.values()}:
        parser.error(f"there is no {', '.join(unknown)}; choose from {', '.join(chosen)}")
    if options.names:
        chosen = {name: e for name, e in chosen.items() if {name, e.kind} & set(options.names)}
    if options.short:
        quick = baseline.index[baseline.seconds <= _SHORT_SECONDS]
        chosen = {name: entry for name, entry in chosen.items() if name in quick}
    results = measure(chosen, options.limit, options.splits)
    if options.splits:
        print(results.to_string(float_format="{:.4g}".format))
        return
    print(comparison(results, baseline, chosen))
    if options.record:
        kept = baseline.drop(results.index, errors="ignore")
        pd.concat([kept, results]).to_csv(BASELINE, float_format="%.6g")


if __name__ == "__main__":
    main()
