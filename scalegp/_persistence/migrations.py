"""Bringing the contents of an older file up to the current format, one version at a time.

A step is never changed once it is released, and it spells out every value that it supplies.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from scalegp._registry import LIKELIHOODS
from scalegp.likelihoods import StudentT
from scalegp.likelihoods._classes import Classes

Contents = dict[str, Any]


def _posterior_from_1(state: Contents) -> Contents:
    """Version 1 kept plain numbers in one tensor, by position."""
    state = dict(state)
    if "left_out" in state:
        state["residual_variance"] = state.pop("left_out")
    elif "grams" in state:
        n_rows, bound = state.pop("numbers").tolist()
        state |= {"n_rows": int(n_rows), "bound": bound}
    elif "numbers" in state:
        log_evidence, jitter, seed, *counts = state.pop("numbers").tolist()
        uses = ("likelihood", "prediction", "in_gaps")
        state |= {
            "log_evidence": log_evidence,
            "jitter": jitter,
            "seed": int(seed),
            "neighbours": dict(zip(uses, map(int, counts), strict=True)),
            "noise_share": None,
            "multiscale": False,
            "gap_ratio": 0.4,
        }
    return state


def _backend_from_1(backend: Any) -> Any:
    """Vecchia had one metric for a whole sum, and pooled nothing."""
    if "multiscale" in backend.get_params():
        backend.set_params(multiscale=False, pooling="none")
    return backend


def _likelihood_from_1(old: Contents) -> Any:
    if "classes" in old:
        return Classes(len(old["classes"]))
    return LIKELIHOODS[old["likelihood"]]() if old["df"] is None else StudentT(old["df"])


def _mean_noise_var_from_1(old: Contents) -> float:
    """From the rows if they were kept, and otherwise from the geometric mean of their noises."""
    state = old["posterior"]
    unit = old["scaling"]["y_scale"] ** 2
    if "noise_var" in state:
        return float(state["noise_var"].mean()) * unit
    # FITC's noises include what its inducing points miss.
    if "log_noise" not in state or old["backend"]._absorbs:
        return 0.0
    typical_noise = math.exp(state["log_noise"] / state["n_rows"]) * unit
    excess = typical_noise - max(old["noise"], 1e-6 * unit)
    return excess if excess > 1e-9 * typical_noise else 0.0


def _model_from_1(old: Contents) -> Contents:
    scaling, arguments, calibration = old["scaling"], old["arguments"], old.get("calibration")
    is_classifier = "classes" in old
    posterior = _posterior_from_1(old["posterior"])
    n_rows = int(posterior["n_rows"]) if "n_rows" in posterior else len(posterior["y"])
    learned_any = arguments["optimize"] or arguments.get("noise") is None
    if calibration is not None:
        calibration = calibration | {"barred": None, "usual_std": None}
    if calibration is not None and calibration["local"] is not None:
        points, errors = calibration["local"]
        calibration = calibration | {"local": {"points": points, "errors": errors}}
    return {
        "kind": "classifier" if is_classifier else "regressor",
        "arguments": arguments,
        "schema": {
            "owner": "GPClassifier" if is_classifier else "GPRegressor",
            "n_columns": len(scaling["centre"]) - (1 if scaling["geographic"] else 0),
            "names": scaling["names"],
            "geographic": scaling["geographic"],
            "target_name": old.get("target"),
            "classes": old.get("classes"),
            "time_column": None,
        },
        "inputs": {"centre": scaling["centre"], "scale": scaling["scale"]},
        "target": {"centre": scaling["y_centre"], "scale": scaling["y_scale"]},
        "trend": {"mixing": old["trend"], "axes": tuple(range(len(old["trend"]) - 1))},
        "kernel": old["kernel"],
        "noise": old["noise"],
        "likelihood": _likelihood_from_1(old),
        "backend": _backend_from_1(old["backend"]),
        "posterior": posterior,
        "extent": {"inputs": old["extremes"], "target": old["extremes"].new_full((2,), -torch.inf)},
        "record": {name: old[name] for name in ("converged", "history", "choices")},
        "mean_noise_var": _mean_noise_var_from_1(old),
        "calibration": calibration,
        "watch": {"learned_from": n_rows, "looked_at": n_rows} if learned_any else None,
        "local": None,
        "transform": None,
        "log_jacobian": 0.0,
    }


def _search_from_1(old: Contents) -> Contents:
    fields = ("whole", "low", "high", "log")
    ranges = [dict(zip(fields, values, strict=True)) for values in old["ranges"]]
    return old | {"kind": "search", "ranges": ranges, "names": None}


def _from_1(old: Contents) -> Contents:
    """Version 1 did not say what kind of file it was."""
    if "identity" in old:
        return old | {"kind": "checkpoint"}
    return _search_from_1(old) if "ranges" in old else _model_from_1(old)


def _search_from_2(old: Contents) -> Contents:
    """It had unnamed ranges, and minimised one value."""
    parameters = [
        (
            f"x{place}",
            "integer" if one["whole"] else "real",
            {"low": one["low"], "high": one["high"], "log": one["log"]},
        )
        for place, one in enumerate(old["ranges"])
    ]
    problem = {
        "parameters": parameters,
        "objectives": [("value", "min")],
        "constraints": [],
        "is_named": False,
        "candidates": None,
    }
    Y = old["y"][:, None]
    ledger = {"X": old["X"], "Y": Y, "awaited": np.zeros(Y.shape), "pending": old["pending"]}
    return old | {"problem": problem, "ledger": ledger}


def _from_2(old: Contents) -> Contents:
    """Version 2 took only complete tables of numbers."""
    if old["kind"] == "search":
        return _search_from_2(old)
    if old["kind"] not in ("regressor", "classifier"):
        return old
    schema = old["schema"] | {"columns": None, "encoding": None, "exposure_name": None}
    return old | {"schema": schema, "gaps": None}


def _schema_from_3(schema: Contents, extent: Contents) -> Contents:
    """A time without a zone was taken as UTC. The range of y was kept only after any transform."""
    dates = {"zone": "UTC", "day_first": None, "years": (1969, 2068)}
    columns = schema["columns"] and tuple(
        column | {"dates": dates if column["kind"] == "time" else None}
        for column in schema["columns"]
    )
    ranges = np.tile([-np.inf, np.inf], (schema["n_columns"] + 1, 1))
    for place in range(schema["n_columns"]):
        if not columns or columns[place]["kind"] == "number":
            ranges[place] = extent["inputs"][:, place].numpy() * [-1, 1]
    return schema | {"columns": columns, "ranges": ranges}


def _from_3(old: Any) -> Any:
    """Version 3 kept no style of dates and no ranges. Several outputs hold models within theirs."""
    if isinstance(old, list):
        return list(map(_from_3, old))
    if not isinstance(old, dict):
        return old
    new = old | {
        key: _from_3(old[key]) for key in old.keys() & {"model", "groups", "state", "bands"}
    }
    if "schema" in old:
        new["schema"] = _schema_from_3(old["schema"], old["extent"])
    return new


# The step that leads from each version to the next.
_STEPS: dict[int, Callable[[Contents], Contents]] = {1: _from_1, 2: _from_2, 3: _from_3}
FORMAT_VERSION = len(_STEPS) + 1


def migrated(contents: Contents) -> Contents:
    for version in range(contents.get("format_version", 1), FORMAT_VERSION):
        contents = _STEPS[version](contents)
    return contents
