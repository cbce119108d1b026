"""Switch off each move and each constant of the search in turn, and print what the suite loses.

A move is switched off only on the data sets on which one of its changes was kept. As with the
suite, a run that was stopped goes on where it was.
"""

import argparse
import math
from collections.abc import Iterator
from concurrent.futures import as_completed
from contextlib import ExitStack
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import numpy as np
import pandas as pd

from benchmarks.measure import Row
from benchmarks.suite import results_file, scores, workers
from benchmarks.suite_tasks import Entry, Task, entries

_WHOLE = "the whole search"
_MORE_SETS = ["bike", "california", "jura", "meuse", "noaa", "pm10", "pol", "sic97", "walker"]
_TEST_ROWS = 2000
_CONSTANTS = {
    "no standard error": ("scalegp._search.loop.Z", 0.0),
    "no least gain": ("scalegp._search.loop.LEAST_GAIN", 0.0),
    "no price for hyperparameters": ("scalegp._search.loop._Search._flattery", lambda *_: 1e-9),
    "no budget": ("scalegp._search.loop.BUDGET", math.inf),
    "no blocks": ("scalegp._search.folds._blocks", lambda _: []),
    "no tie between length scales": ("scalegp.backends._problem._TIE", math.inf),
}


def _no_proposals(*_: Any) -> Iterator[Any]:
    return iter(())


def _shortened(entry: Entry, n_rows: int) -> Task:
    """Random rows; or of a series, the latest."""
    task, rng = entry.load(), np.random.default_rng(0)
    train, test = np.flatnonzero(~task.is_test), np.flatnonzero(task.is_test)
    train = train[-n_rows:] if entry.kind == "series" else rng.permutation(train)[:n_rows]
    kept = np.sort(np.r_[train, rng.permutation(test)[:_TEST_ROWS]])
    return replace(task, X=task.X.iloc[kept], y=task.y.iloc[kept], is_test=task.is_test.iloc[kept])


def _run(switch: str, name: str, entry: Entry, n_rows: int) -> Row:
    """The scores, and the moves that changed the model."""
    from scalegp._search import loop, moves, time_moves

    climb, used = loop._Search.climb, set()

    def watched(search: Any, move: Any) -> None:
        before = search.best
        climb(search, move)
        if search.best is not before:
            used.add(getattr(move, "func", move).__name__)

    with ExitStack() as stack:
        stack.enter_context(patch.object(loop._Search, "climb", watched))
        if switch in _CONSTANTS:
            stack.enter_context(patch(*_CONSTANTS[switch]))
        elif switch != _WHOLE:
            module = moves if hasattr(moves, switch) else time_moves
            stack.enter_context(patch.object(module, switch, _no_proposals))
        found = scores(_shortened(entry, n_rows))
    return {"switch": switch, "name": name, "used": " ".join(sorted(used))} | found


def measure(chosen: dict[str, Entry], n_rows: int) -> pd.DataFrame:
    path = results_file(f"-ablation-{n_rows}")
    rows = pd.read_csv(path, keep_default_na=False).to_dict("records") if path.exists() else []

    def complete(pairs: list[tuple[str, str]]) -> None:
        left = set(pairs) - {(row["switch"], row["name"]) for row in rows}
        runs = [pool.submit(_run, *pair, chosen[pair[1]], n_rows) for pair in sorted(left)]
        for run in as_completed(runs):
            rows.append(run.result())
            pd.DataFrame(rows).to_csv(path, index=False)

    with workers() as pool:
        complete([(_WHOLE, name) for name in chosen])
        used = {row["name"]: row["used"].split() for row in rows if row["switch"] == _WHOLE}
        complete([(switch, name) for name in chosen for switch in (*used[name], *_CONSTANTS)])
    return pd.DataFrame(rows).set_index(["switch", "name"]).sort_index()


def losses(results: pd.DataFrame) -> pd.DataFrame:
    """Over the whole search, on the data sets on which each switch was tried."""
    whole = results.loc[_WHOLE]
    table = {}
    for switch, rows in results.drop(_WHOLE).groupby("switch"):
        own = rows.droplevel("switch")
        logs = np.log(own[["error", "crps"]] / whole.loc[own.index, ["error", "crps"]])
        table[switch] = {
            "sets": len(own),
            "error": np.exp(logs.error.mean()),
            "crps": np.exp(logs.crps.mean()),
            "worst crps": np.exp(logs.crps.max()),
            "on": logs.crps.idxmax(),
            "seconds": own.seconds.sum() / whole.seconds[own.index].sum(),
        }
    return pd.DataFrame.from_dict(table, orient="index").sort_values("crps", ascending=False)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.ablation", description=__doc__)
    parser.add_argument("--rows", type=int, default=1000, help="the most training rows of a set")
    options = parser.parse_args()
    chosen = {
        name: entry
        for name, entry in entries().items()
        if entry.kind in ("regression", "survey", "series") or name in _MORE_SETS
    }
    print(losses(measure(chosen, options.rows)).to_string(float_format="{:.3f}".format))


if __name__ == "__main__":
    main()
