"""A model's predictions taken apart: by the columns that matter, and by the terms of its kernel.

A column's Shapley effect (Owen, 2014) is what drawing it anew adds to `E (f(x) - f(x'))^2`,
averaged over the orders in which the columns can be drawn (Song, Nelson and Staum, 2016). Each is
drawn given those that are still held. With the normal scores `z = L e`, for the Cholesky factor L
in one order, that is to take the last entries of e from another row.
"""

from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd
import torch
from scipy.linalg import solve_triangular

from scalegp._model.fitted import FittedModel
from scalegp._model.gradient import slopes_of_mean
from scalegp._model.parts import Joint, Latent, Outputs, Part
from scalegp._runtime.devices import serial_blas
from scalegp._table.copula import Copula
from scalegp._table.dates import dates_of

# The shares rest on about this many predictions, along twice this many orders.
_PREDICTIONS = 30_000
_ORDERS = 24
_FEWEST_PAIRS = 3
# An effect is taken at this many values, and averaged over this many rows.
_VALUES = 60
_AVERAGED_ROWS = 100
_NO_ROWS = "This model's file is too old to say how its columns are spread. Fit it again."

_shares: WeakKeyDictionary[Outputs, np.ndarray] = WeakKeyDictionary()


def _means(part: Part, X: np.ndarray) -> np.ndarray:
    """(n, b, c): a classifier's latent means, or each output's mean at its latent mean."""
    first = part.first
    if first.schema.classes is None:
        pairs = zip(part.models, part.latent_means(X).T, strict=True)
        return np.stack([one.observed(f, 0 * f, {}, None).mean for one, f in pairs], 1)[..., None]
    posteriors = [function.posterior for function in first.pseudo.functions]
    return first.in_chunks(lambda at: torch.stack([p.mean(at) for p in posteriors], 1), X)[:, None]


def _shapley_effects(part: Part) -> np.ndarray:
    """(b, d)."""
    schema, X = part.first.schema, part.background
    if X is None:
        raise AttributeError(_NO_ROWS)
    rng, width = np.random.default_rng(0), schema.n_columns
    if width == 1:
        return np.ones((len(part.outputs), 1))
    copula, own = Copula(X, schema.owners, rng), _means(part, X)
    n_pairs = max(_PREDICTIONS // (2 * _ORDERS * width), _FEWEST_PAIRS)
    effects = np.zeros((width, len(part.outputs)))
    for _ in range(_ORDERS):
        shuffled, pairs = rng.permutation(width), rng.integers(len(X), size=(2, n_pairs))
        # With the reverse order, each of any two columns comes first equally often.
        for order in (shuffled, shuffled[::-1]):
            root = np.linalg.cholesky(copula.correlation[np.ix_(order, order)])
            first, second = copula.scores[pairs][..., order]
            changes = solve_triangular(root, (second - first).T, lower=True)
            scores = first + (changes[..., None] * root.T[:, None])[::-1].cumsum(0)
            rows = copula.features(scores[..., order.argsort()].reshape(-1, width))
            moves = _means(part, rows).reshape(width, n_pairs, *own.shape[1:]) - own[pairs[0]]
            effects[order[::-1]] += np.diff(np.square(moves).sum((1, 3)), axis=0, prepend=0)
    effects = effects.clip(0)
    effects[:, ~effects.any(0)] = 1
    return (effects / effects.sum(0)).T


def importances(model: Outputs) -> np.ndarray:
    """The columns' shares (d,) or (t, d) of the mean's variance; equal, if the mean is constant."""
    if model not in _shares:
        with serial_blas():
            _shares[model] = model.stacked(model.each(_shapley_effects), 0)
    return _shares[model].copy()


def _values(model: FittedModel, X: np.ndarray, place: int) -> tuple[np.ndarray, pd.Index]:
    """The cells at which a column's effect is taken, and how the user knows them."""
    column = model.schema.column(place)
    if column.kind == "category":
        return np.arange(len(column.levels), dtype=float), pd.Index(column.levels)
    low, high = model.extent.ranges(model.schema.n_columns)[place]
    cells = np.linspace(low, high, _VALUES)
    if (X[:, place] % 1 == 0).all():
        cells = cells.round()
    cells = np.unique(cells)
    if column.kind == "time":
        return cells, dates_of(cells, column.zone)
    return cells, pd.to_timedelta(cells, "D") if column.kind == "duration" else pd.Index(cells)


def _effects(part: Part, place: int) -> list[pd.DataFrame]:
    schema, X = part.first.schema, part.background
    if X is None:
        raise ValueError(_NO_ROWS)
    cells, index = _values(part.first, X, place)
    # Rows that are evenly spread over the predictions stand best for them all.
    count = 1 if schema.n_columns == 1 else min(_AVERAGED_ROWS, len(X))
    order = part.latent_means(X)[:, 0].argsort()
    rows = X[order[(2 * np.arange(count) + 1) * len(X) // (2 * count)]]

    def average(model: FittedModel, joint: Joint) -> list[float]:
        predictive, covariance = joint
        latent = Latent(predictive.latent_mean, predictive.latent_variance, None)
        slopes, _ = slopes_of_mean(model, latent, {})
        return [predictive.mean.mean(), max(slopes @ covariance @ slopes, 0) ** 0.5 / count]

    found = []
    for features in schema.features_of(np.outer(cells, np.arange(schema.n_columns) == place)):
        points = np.where(schema.owners == place, features, rows)
        joints = part.joints(points, [{}] * len(part.models), np.full(count, -1), "An effect", "")
        found.append(list(map(average, part.models, joints)))
    index = index.rename(schema.label(place))
    return [pd.DataFrame(own, index, ["mean", "std"]) for own in np.swapaxes(found, 0, 1)]


def effects(model: Outputs, column: Any) -> list[pd.DataFrame]:
    """Each output's partial dependence (Friedman, 2001), and the std of that average."""
    return model.each(partial(_effects, place=model.schema.position(column, "column")))


def terms(model: FittedModel, X: np.ndarray, verbose: bool | str) -> tuple[np.ndarray, np.ndarray]:
    """The means and variances (n, t) of the trend and of each summand of the kernel."""
    moments = model.in_chunks(lambda at: torch.stack(model.posterior.terms(at), 1), X, verbose)
    means = moments[:, 0] * model.target.scale
    # The level of y belongs to the trend alone.
    means[:, 0] += model.target.centre
    variances = moments[:, 1].clip(0) * model.target.variance_unit
    if not model.is_uniform:
        _, variance, shape = model.latent(X)
        variances *= model.final_shape(variance, shape).latent_ratio[:, None] ** 2
    if model.unasked is None:
        return means, variances

    # In y's units, each counts by the secant from the middle of the data. What that leaves of the
    # mean, mostly what the spread adds to it, goes to the kernel's terms as far as they are unsure.
    function = model.function(model.predictive(X, {}))
    middle = np.full(len(X), model.target.centre)
    rise = means.sum(1) - middle
    rise += np.copysign(1e-8 * model.target.scale, rise)
    low, high = (replace(function, latent_mean=f).mean for f in (middle, middle + rise))
    shares = means * ((high - low) / rise)[:, None]
    shares[:, 0] = model.tangent.inverse(means[:, 0])
    doubts = variances[:, 1:] + 1e-100
    shares[:, 1:] += ((function.mean - shares.sum(1)) / doubts.sum(1))[:, None] * doubts
    ratio = function.std**2 / (function.latent_variance + 1e-100)
    return shares, variances * ratio[:, None]
