"""How much each column matters to a model's predictions, and how they change with it.

A column's Shapley effect (Owen, 2014) is what drawing it anew adds to `E (f(x) - f(x'))^2`,
averaged over the orders in which the columns can be drawn (Song, Nelson and Staum, 2016). Each is
drawn given those that are still held. With the normal scores `z = L e`, for the Cholesky factor L
in one order, that is to take the last entries of e from another row.
"""

from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd
import torch
from scipy.linalg import solve_triangular

from scalegp._model.fitted import FittedModel
from scalegp._model.gradient import through_the_distribution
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

_shares: WeakKeyDictionary[FittedModel, np.ndarray] = WeakKeyDictionary()


def _means(model: FittedModel, X: np.ndarray) -> np.ndarray:
    """(n, c): a classifier's latent means, or the mean of y at the latent mean."""
    if model.schema.classes is None:
        return model.observed(model.latent_mean(X), np.zeros(len(X)), {}, None).mean[:, None]
    functions = model.pseudo.functions
    return model.in_chunks(lambda at: torch.stack([f.posterior.mean(at) for f in functions], 1), X)


def _shapley_effects(model: FittedModel, X: np.ndarray) -> np.ndarray:
    rng, width = np.random.default_rng(0), model.schema.n_columns
    copula, own = Copula(X, model.schema.owners, rng), _means(model, X)
    n_pairs = max(_PREDICTIONS // (2 * _ORDERS * width), _FEWEST_PAIRS)
    effects = np.zeros(width)
    for _ in range(_ORDERS):
        shuffled, pairs = rng.permutation(width), rng.integers(len(X), size=(2, n_pairs))
        # With the reverse order, each of any two columns comes first equally often.
        for order in (shuffled, shuffled[::-1]):
            root = np.linalg.cholesky(copula.correlation[np.ix_(order, order)])
            first, second = copula.scores[pairs][..., order]
            changes = solve_triangular(root, (second - first).T, lower=True)
            scores = first + (changes[..., None] * root.T[:, None])[::-1].cumsum(0)
            rows = copula.features(scores[..., order.argsort()].reshape(-1, width))
            moves = _means(model, rows).reshape(width, n_pairs, -1) - own[pairs[0]]
            effects[order[::-1]] += np.diff(np.square(moves).sum((1, 2)), prepend=0)
    effects = effects.clip(0)
    return effects / effects.sum() if effects.any() else np.full(width, 1 / width)


def importances(model: FittedModel) -> np.ndarray:
    """The columns' shares (d,) of the variance of the mean. They are equal if that is constant."""
    if model.background is None:
        raise AttributeError(_NO_ROWS)
    if model not in _shares:
        with serial_blas():
            _shares[model] = _shapley_effects(model, model.background)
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


def effects(model: FittedModel, column: Any) -> pd.DataFrame:
    """The partial dependence of the mean of y (Friedman, 2001), and the std of that average."""
    schema, X = model.schema, model.background
    place = schema.position(column, "column")
    if X is None:
        raise ValueError(_NO_ROWS)
    cells, index = _values(model, X, place)
    # Rows that are evenly spread over the predictions stand best for them all.
    count = 1 if schema.n_columns == 1 else min(_AVERAGED_ROWS, len(X))
    rows = X[model.latent_mean(X).argsort()[(2 * np.arange(count) + 1) * len(X) // (2 * count)]]
    given = partial(model.observed, extras={}, shape=None)
    found = []
    for features in schema.features_of(np.outer(cells, np.arange(schema.n_columns) == place)):
        points = np.where(schema.owners == place, features, rows)
        predictive, covariance = model.joint(points, {}, np.full(count, -1), "An effect", "")
        moments = predictive.latent_mean, predictive.latent_variance
        slopes, _ = through_the_distribution(given, *moments, model.target.scale)
        found.append([predictive.mean.mean(), max(slopes @ covariance @ slopes, 0) ** 0.5 / count])
    return pd.DataFrame(found, index.rename(schema.label(place)), ["mean", "std"])
