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


def _function_from_3(state: Contents, absorbs: bool) -> Contents:
    """FITC's way with its sums followed from the backend. Before version 3, nothing blended."""
    if "neighbours" in state:
        return {"blend": False} | state
    return state | {"absorbs": absorbs} if "log_noise" in state else state


def _pseudo_from_3(model: Contents, has_exposure: bool) -> Contents:
    """There was a kind of posterior for sites, for SVGP's sites, and for Gaussian rows."""
    old, backend = model["posterior"], model["backend"]
    new = {"noise": model["noise"], "is_gaussian": True, "rows": None, "sites": None}
    if "grams" in old:
        zero = old["grams"].new_zeros(())
        basis = {name: old[name] for name in old.keys() - {"grams", "n_rows", "bound"}}
        sums = {"log_noise": zero, "residual_variance": zero, "n_rows": zero + old["n_rows"]}
        functions = [basis | sums | {"gram": gram, "absorbs": False} for gram in old["grams"]]
        changes = {"noise": 0.0, "is_gaussian": False, "log_evidence": old["bound"]}
        return new | changes | {"functions": {str(c): f for c, f in enumerate(functions)}}
    if "sites" not in old:
        function = _function_from_3(old, backend.name == "fitc")
        return new | {"functions": {"0": function}, "log_evidence": None}

    sites = dict(old["sites"])
    X = sites.pop("X")
    rows = {"y": sites["values"][:, 0], "noise_var": sites["known_noise"]}
    if "outcomes" in old:
        y, known, censored = (old["outcomes"][name] for name in ("y", "known", "censored"))
        rows = {"y": y, "noise_var": known, "censored": censored}
        if has_exposure:
            rows |= {"noise_var": 0 * known, "exposure": known}
        elif not model["likelihood"]._has_noise:
            rows["noise_var"] = 0 * known
    absorbs = backend.name in ("fitc", "vfe", "svgp")
    return {
        "functions": {c: _function_from_3(f, absorbs) for c, f in old["posteriors"].items()},
        "noise": old["noise"],
        "log_evidence": old["log_evidence"],
        "is_gaussian": "outcomes" not in old,
        "rows": {"X": X} | {name: torch.tensor(part, dtype=X.dtype) for name, part in rows.items()},
        "sites": sites if backend.name in ("exact", "vecchia") else None,
    }


def _local_from_3(points: np.ndarray, errors: np.ndarray) -> Contents:
    """A calibration scaled by the mean error of 20 neighbours. The widest range is as many."""
    weights = np.zeros(9)
    weights[[0, 6]] = -math.log(errors.mean() + 0.01), 1.0
    ranges = np.tile([[-np.inf], [np.inf]], 8)
    return {
        "errors": {"points": points, "sizes": np.column_stack([errors**2, errors])},
        "rule": {"ranges": ranges, "weights": weights, "df": 1e7, "usual_isolation": 1.0},
        "is_calibrations": True,
    }


def _error_bars_from_3(model: Contents) -> Contents:
    """A calibration kept all its scores, of the stationary GP, and moved only intervals."""
    old = model["calibration"]
    if old is None:
        return {}
    scores, local = old["scores"], old["local"]
    stretch = math.sqrt(np.mean(scores**2)) or 1.0
    ranks = np.ceil((len(scores) + 1) * np.array([0.5, 0.8, 0.9, 0.95, 0.99, 0.999]) - 1e-9)
    knots = (scores[ranks[ranks <= len(scores)].astype(int) - 1] / stretch).clip(max=7)
    is_split = old["held_out"] and local is not None
    calibration = {
        "stretch": stretch,
        "knots": knots + 1e-9 * np.arange(1, len(knots) + 1),
        "n_scores": len(scores),
        "n_rows": len(scores) + (len(local["errors"]) if is_split else 0),
        "held_out": old["held_out"],
        "excluded": old["barred"],
        "usual_std": old["usual_std"],
    }
    return {"calibration": calibration, "local": local and _local_from_3(**local)}


def _model_from_3(old: Contents) -> Contents:
    """An exposure travelled as the known noise."""
    takes_exposure = old["likelihood"]._takes_exposure
    has_exposure = takes_exposure and old["mean_noise_var"] > 0
    return old | {
        "schema": _schema_from_3(old["schema"], old["extent"]),
        "pseudo": _pseudo_from_3(old, has_exposure),
        "has_exposure": has_exposure,
        "mean_noise_var": 0.0 if takes_exposure else old["mean_noise_var"],
        **_error_bars_from_3(old),
    }


def _outputs_from_3(old: Contents) -> Contents:
    """It did not keep which rows had which outputs, nor the values behind principal components."""
    n_outputs = len(old["names"])
    groups = []
    for group in old["groups"]:
        state = group["state"]
        if group["kind"] == "components":
            bands = [b | {"variances": b["scores"].var(0), "pulls": None} for b in state["bands"]]
            state = state | {"bands": bands, "Y": np.full((len(state["X"]), n_outputs), np.nan)}
        groups.append(group | {"state": state})
    return old | {
        "schema": _schema_from_3(old["schema"], old["extent"]),
        "groups": groups,
        "calibrations": [None] * n_outputs,
        "measured": np.zeros((0, n_outputs), np.uint8),
    }


def _from_3(old: Any) -> Any:
    """Version 3 kept no style of dates and no ranges. Several outputs hold models within theirs."""
    if isinstance(old, list):
        return list(map(_from_3, old))
    if not isinstance(old, dict):
        return old
    new = old | {
        key: _from_3(old[key]) for key in old.keys() & {"model", "groups", "state", "bands"}
    }
    if "arguments" in old and "checkpoint" in old["arguments"]:
        new["arguments"] = old["arguments"] | {"checkpoint": None}
    if "posterior" in old:
        return _model_from_3(new)
    return _outputs_from_3(new) if "groups" in old else new


# The step that leads from each version to the next.
_STEPS: dict[int, Callable[[Contents], Contents]] = {1: _from_1, 2: _from_2, 3: _from_3}
FORMAT_VERSION = len(_STEPS) + 1


def migrated(contents: Contents) -> Contents:
    for version in range(contents.get("format_version", 1), FORMAT_VERSION):
        contents = _STEPS[version](contents)
    return contents
