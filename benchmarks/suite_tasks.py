"""The real data sets on which the defaults are judged, each as a user would pass it.

`$SCALEGP_DATA/suite/index.csv` lists some, with the error of the best untuned peer. Each of those
is a Parquet file with the columns `target` and `test`. The others lie in `$SCALEGP_DATA` itself.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from benchmarks import data, frames, surveys, targets


@dataclass(frozen=True)
class Task:
    """`settings` say only what the data are, such as counts or places on the globe."""

    X: pd.DataFrame
    y: pd.Series
    is_test: pd.Series
    settings: dict[str, Any] = field(default_factory=dict)
    exposure: pd.Series | None = None
    has_classes: bool = False


@dataclass(frozen=True)
class Entry:
    kind: str
    load: Callable[[], Task]
    peer_error: float = np.nan


def _listed(name: str, kind: str, coordinates: Any) -> Task:
    rows = surveys.table(f"suite/{name}.parquet")
    settings = {"geographic": True} if coordinates == "lon lat" else {}
    X = rows.drop(columns=["target", "test"])
    return Task(X, rows.target, rows.test, settings, has_classes=kind == "classification")


def _arrays(name: str, has_classes: bool = False, **settings: Any) -> Task:
    with np.load(data.path_of(name)) as file:
        X, y = pd.DataFrame(file["X"].astype(float)), pd.Series(file["y"].astype(float))
        return Task(X, y, pd.Series(file["test"]), settings, has_classes=has_classes)


def _columns(file: str, inputs: str, target: str, **settings: Any) -> Task:
    """A file without a split is tested on every fifth row."""
    rows = surveys.table(file).dropna(subset=target).reset_index(drop=True)
    if "date" in rows:
        rows["date"] = pd.to_datetime(rows.date)
    is_test = rows.get("test", pd.Series(rows.index % 5 == 2))
    return Task(rows[inputs.split()], rows[target], is_test, settings)


def _two_files(train: str, test: str, target: str) -> Task:
    parts = surveys.table(train).assign(test=False), surveys.table(test).assign(test=True)
    rows = pd.concat(parts, ignore_index=True)
    return Task(rows[["x", "y"]], rows[target], rows.test)


def _frame(name: str) -> Task:
    case = frames.CASES[name]()
    return Task(case.X, case.y, case.is_test)


def _species(name: str) -> Task:
    case = targets.CASES[name]
    rows, trend = case.load(), case.covariates if case.has_trend else []
    has_classes = case.likelihood == "classes"
    settings = {"mean": trend} | ({} if has_classes else {"likelihood": case.likelihood})
    X, y = rows[case.place + trend], rows[case.target]
    return Task(X, y, rows.test, settings, rows.get(case.exposure), has_classes)


_UNLISTED = {
    **{name: partial(_arrays, name) for name in ("kin40k", "protein", "pol", "elevators")},
    **{name: partial(_arrays, name) for name in ("flights", "etopo", "heaton", "snelson")},
    "jason3": partial(_arrays, "jason3", geographic=True),
    "banana": partial(_arrays, "banana", has_classes=True),
    "ames": partial(_frame, "ames, log price"),
    "california": partial(_frame, "california"),
    "bike": partial(_frame, "bike"),
    "bike_future": partial(_frame, "bike, the last quarter"),
    "meuse": partial(_columns, "meuse.csv", "x y", "zinc"),
    "jura": partial(_columns, "jura.csv", "Xloc Yloc", "Cd"),
    "sic97": partial(_columns, "sic97.csv", "x y", "rainfall"),
    "sic2004": partial(_two_files, "sic2004_train.csv", "sic2004_test.csv", "dayx"),
    "walker": partial(_two_files, "walker_sample.csv", "walker_exhaustive.csv.gz", "V"),
    "pm10": partial(_columns, "pm10.csv.gz", "x y date", "PM10"),
    "noaa": partial(_columns, "noaa.parquet", "lon lat date", "Tmax", geographic=True),
    "argo": partial(_columns, "argo2016.csv.gz", "lon lat day", "temp100", geographic=True),
    **{name: partial(_species, name) for name in ("hemlock", "bei", "yelloweye", "pcod")},
}


def entries() -> dict[str, Entry]:
    listed = {
        row.name: Entry(
            row.kind, partial(_listed, row.name, row.kind, row.coordinates), row.peer_error
        )
        for row in surveys.table("suite/index.csv").itertuples()
    }
    return listed | {name: Entry("development", load) for name, load in _UNLISTED.items()}
