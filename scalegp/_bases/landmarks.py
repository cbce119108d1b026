"""Choosing the points of a Nyström basis."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from scipy.optimize import brentq
from torch import Tensor

from scalegp._bases.kmeans import cluster_labels
from scalegp._data.rows import Rows
from scalegp._data.scaling import Scaling
from scalegp._numerics.linalg import spans
from scalegp._numerics.memory import chunk_rows, require_matrix
from scalegp._numerics.parameters import as_tensor
from scalegp.kernels._covariance import Covariance

_ROWS_PER_LANDMARK = 16
# Rare classes and the corners of the data need a larger sample.
_WIDE_SAMPLE = 200_000
_CENTRES_IN_A_MIX = 0.8
_MOST_CLASSES, _QUANTILES = 100, 10


@dataclass(frozen=True)
class _Candidates:
    """Distinct rows in random order. `X` is on the model's device."""

    X: Tensor
    y: np.ndarray
    coordinates: np.ndarray
    covariance: Covariance
    scaling: Scaling
    seed: int


def _uniform(pool: _Candidates, count: int) -> Tensor:
    return pool.X[:count]


def _stratified(pool: _Candidates, count: int) -> Tensor:
    """From each class, or tenth of the targets, in proportion to its size but at least one."""
    values, strata = np.unique(pool.y, return_inverse=True)
    if len(values) > _MOST_CLASSES:
        strata = np.searchsorted(np.quantile(pool.y, np.arange(1, _QUANTILES) / _QUANTILES), pool.y)
    turn = np.empty(len(strata))
    for stratum in np.unique(strata):
        members = strata == stratum
        turn[members] = np.arange(members.sum()) / members.sum()
    return pool.X[np.argsort(turn, kind="stable")[:count]]


def _kmeans(pool: _Candidates, count: int) -> Tensor:
    labels = cluster_labels(pool.coordinates, count, pool.seed)
    X, members = pool.X.cpu(), torch.from_numpy(np.unique(labels, return_inverse=True)[1])
    sizes = members.bincount()
    return X.new_zeros(len(sizes), X.shape[1]).index_add_(0, members, X) / sizes[:, None]


def _mixed(pool: _Candidates, count: int) -> Tensor:
    points = torch.cat([_kmeans(pool, round(_CENTRES_IN_A_MIX * count)), pool.X.cpu().flip(0)])
    return points[_first_of_equals(points.numpy())[:count]]


def _leverage(pool: _Candidates, count: int) -> Tensor:
    """In proportion to ridge leverage, at the ridge whose effective dimension is `count / 2`."""
    pilot, matrix = pool.X[: 2 * count], pool.covariance.matrix
    values, vectors = torch.linalg.eigh(matrix(pilot, pilot))
    values = values.clamp_min(0)
    spectrum = (values / values[-1]).cpu().numpy()

    def excess(log_ridge: float) -> float:
        return (spectrum / (spectrum + np.exp(log_ridge))).sum() - count / 2

    ridge = np.exp(brentq(excess, -22, 22) if excess(-22) > 0 else -22) * float(values[-1])
    whitener, parts = vectors / (values + ridge).sqrt(), spans(len(pool.X), chunk_rows(len(pilot)))
    explained = torch.cat([(matrix(pool.X[p], pilot) @ whitener).square().sum(1) for p in parts])
    scores = (pool.covariance.diagonal(pool.X) - explained).clamp(1e-6 * ridge, None).cpu().numpy()
    rng = np.random.default_rng(pool.seed)
    return pool.X[rng.choice(len(scores), count, replace=False, p=scores / scores.sum())]


def _greedy(pool: _Candidates, count: int) -> Tensor:
    """The pivots of a Cholesky factorisation: each time, the row that is least explained."""
    X, what = pool.X, "Greedy selection"
    require_matrix(count, len(X), copies=1, what=what, remedy='Ask for fewer, or use "kmeans".')
    left = pool.covariance.diagonal(X).clone()
    chosen: list[int] = []
    factor, least = X.new_empty(count, len(X)), 1e-12 * float(left.max())
    for step in range(count):
        if left[pivot := int(left.argmax())] <= least and chosen:
            break
        column = pool.covariance.matrix(X[pivot, None], X)[0] - factor[:step, pivot] @ factor[:step]
        factor[step] = column / left[pivot].sqrt()
        left -= factor[step].square()
        chosen.append(pivot)
    return X[chosen]


def _grid(pool: _Candidates, count: int) -> Tensor:
    """The centres of equal cells that fill the bounding box."""
    X = pool.scaling.decode(pool.X.cpu())
    low, sides = X.amin(0), X.amax(0) - X.amin(0)
    if (width := int((sides > 0).sum())) > 3:
        raise ValueError(f'A "grid" suits at most 3 inputs, not {width}. Use "kmeans".')
    cells = int(count ** (1 / width) + 1e-9)
    steps = [(np.arange(cells) + 0.5) / cells if side else [0.0] for side in sides]
    unit = as_tensor(np.stack(np.meshgrid(*steps), -1).reshape(-1, len(sides)))
    return pool.scaling.encode(low + sides * unit)


_METHODS: dict[str, Callable[[_Candidates, int], Tensor]] = {
    "uniform": _uniform,
    "stratified": _stratified,
    "kmeans": _kmeans,
    "mixed": _mixed,
    "leverage": _leverage,
    "greedy": _greedy,
    "grid": _grid,
}


def check_method(argument: str, method: str) -> None:
    if method not in _METHODS:
        raise ValueError(
            f"{argument} must be one of {list(_METHODS)} or an array of points, not {method!r}."
        )


def given_landmarks(argument: str, points: object, scaling: Scaling) -> Tensor:
    """The user's points (M, d) in internal units, on the CPU."""
    names, width = scaling.names, scaling.n_columns
    if names and tuple(getattr(points, "columns", names)) != names:
        raise ValueError(f"{argument} must have the columns of X, in their order: {names}.")
    values = as_tensor(np.asarray(points))
    if values.ndim != 2 or values.shape[1] != width or not len(values):
        raise ValueError(
            f"{argument} has shape {tuple(values.shape)}. Give one row per point and the "
            f"{width} columns of X."
        )
    if not values.isfinite().all():
        raise ValueError(f"{argument} has NaN or infinite values. Remove those points.")
    return scaling.encode(values).cpu()


def _first_of_equals(points: np.ndarray) -> np.ndarray:
    return np.sort(np.unique(points, axis=0, return_index=True)[1])


@torch.no_grad()
def choose_landmarks(
    method: str, count: int, rows: Rows, covariance: Covariance, scaling: Scaling, seed: int
) -> tuple[Tensor, bool]:
    """At most `count` points on the CPU, and whether they are every distinct row."""
    size = _ROWS_PER_LANDMARK * count
    X, y, _ = rows.sample(
        max(size, _WIDE_SAMPLE) if method in ("stratified", "grid") else size, seed
    )
    coordinates = covariance.coordinates(X).cpu().numpy()
    keep = _first_of_equals(coordinates)
    if len(keep) == 1 or (len(keep) <= count and method != "grid"):
        return X[keep].cpu(), len(X) == rows.count
    pool = _Candidates(X[keep], y.cpu().numpy()[keep], coordinates[keep], covariance, scaling, seed)
    return _METHODS[method](pool, count).cpu(), False


def spacing(points: Tensor, coordinates: Tensor) -> np.ndarray:
    """For each column, the mean gap between a point and the one nearest in `coordinates`."""
    if len(points) == 1:
        return np.ones(points.shape[1])
    nearest = torch.cdist(coordinates, coordinates).fill_diagonal_(torch.inf).argmin(1).cpu()
    return (points - points[nearest]).abs().mean(0).clamp_min(1e-3).numpy()
