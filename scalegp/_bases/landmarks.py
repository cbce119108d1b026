"""Choosing the points Z of a Nyström basis, so that the variance that they leave out is small:

    t(x) = k(x, x) - k(x, Z) k(Z, Z)^-1 k(Z, x)

Each method takes some candidates and a count, and gives at most that many points (M, d) in internal
units.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from scipy.optimize import brentq
from sklearn.cluster import kmeans_plusplus
from torch import Tensor

from scalegp._numerics.parameters import as_tensor
from scalegp._runtime.devices import on_host, serial_blas
from scalegp._runtime.memory import chunk_rows, require_matrix, spans
from scalegp._table.rows import Rows
from scalegp._table.scaling import Scaling
from scalegp.kernels._covariance import Covariance

_START_ROWS_PER_CENTRE = 4
_MOST_STEPS = 8  # of k-means
# The centres have settled once their summed squared moves are this share of a column's variance.
_SETTLED = 1e-4
_DISTANCES_AT_ONCE = 2**16  # so that they stay in the processor's cache
_ROWS_PER_LANDMARK = 16
# Rare classes and the corners of the data need a larger sample.
_WIDE_SAMPLE = 200_000
_CENTRES_IN_A_MIX = 0.8
_MOST_CLASSES = 100  # targets with more distinct values are cut at quantiles
_QUANTILES = 10
_LOG_RIDGE_LIMIT = 22  # either way from the largest eigenvalue
_MOST_GRID_INPUTS = 3


def _nearest_centres(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """Labels (n,), from `|c|^2 - 2 x'c`: the squared distance, less the `|x|^2` that all share."""
    squared_norms = np.einsum("ij,ij->i", centres, centres)
    directions = -2 * centres.T
    labels = np.empty(len(points), np.int64)
    for part in spans(len(points), max(_DISTANCES_AT_ONCE // len(centres), 64)):
        distances = points[part] @ directions
        distances += squared_norms
        labels[part] = distances.argmin(1)
    return labels


def _means(points: np.ndarray, labels: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """The mean (k, d) of each cluster. An empty one keeps its centre."""
    sizes = np.bincount(labels, minlength=len(centres))[:, None]
    totals = np.column_stack([np.bincount(labels, column, len(centres)) for column in points.T])
    return np.divide(totals, sizes, out=centres.copy(), where=sizes > 0)


def _cluster_labels(points: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Labels (n,) below `count` for points (n, d) in random order. Some labels may go unused.

    Lloyd's (1982) steps, from a k-means++ start (Arthur and Vassilvitskii, 2007). scikit-learn's
    `KMeans` takes the same. But it warns when a cluster ends up empty, as it does among rows that
    all but coincide, and a filter on that warning would act on every thread.
    """
    with serial_blas():
        start_rows = points[: _START_ROWS_PER_CENTRE * count]
        centres, _ = kmeans_plusplus(start_rows, count, random_state=seed, n_local_trials=2)
        # Expanded squares lose their digits far from the origin.
        origin = points.mean(0)
        points, centres = points - origin, centres - origin
        least_move = _SETTLED * points.var(0).mean()
        for _ in range(_MOST_STEPS):
            previous = centres
            centres = _means(points, _nearest_centres(points, centres), centres)
            if np.square(centres - previous).sum() <= least_move:
                break
        return _nearest_centres(points, centres)


@dataclass(frozen=True)
class _Candidates:
    """Distinct rows in random order.

    `X` (n, d) is on the model's device. Distances between `coordinates` are in length scales.
    """

    X: Tensor
    y: np.ndarray
    coordinates: np.ndarray
    covariance: Covariance
    scaling: Scaling
    seed: int


def _uniform(candidates: _Candidates, count: int) -> Tensor:
    return candidates.X[:count]


def _stratified(candidates: _Candidates, count: int) -> Tensor:
    """From each class, or tenth of the targets, in proportion to its size but at least one."""
    values, strata = np.unique(candidates.y, return_inverse=True)
    if len(values) > _MOST_CLASSES:
        strata = np.searchsorted(
            np.quantile(candidates.y, np.arange(1, _QUANTILES) / _QUANTILES), candidates.y
        )
    # Each stratum's rows are spaced evenly from 0 to 1, so any first few are in proportion.
    turn = np.empty(len(strata))
    for stratum in np.unique(strata):
        members = strata == stratum
        turn[members] = np.arange(members.sum()) / members.sum()
    return candidates.X[np.argsort(turn, kind="stable")[:count]]


def _kmeans(candidates: _Candidates, count: int) -> Tensor:
    """The mean inputs of clusters that are found in the kernel's coordinates."""
    labels = _cluster_labels(candidates.coordinates, count, candidates.seed)
    X = on_host(candidates.X)
    return as_tensor(_means(X, labels, X[:count])[np.unique(labels)])


def _mixed(candidates: _Candidates, count: int) -> Tensor:
    """Mostly k-means centres, and then random rows."""
    centres = _kmeans(candidates, round(_CENTRES_IN_A_MIX * count))
    rows = candidates.X.cpu().flip(0)  # from the end, as k-means started from the first ones
    points = torch.cat([centres, rows])
    return points[_first_of_equals(points.numpy())[:count]]


def _ridge_for(eigenvalues: Tensor, dimension: float) -> float:
    """The ridge at which `sum(e / (e + ridge))`, over ascending eigenvalues e, is `dimension`."""
    largest = eigenvalues[-1]
    relative = (eigenvalues / largest).cpu().numpy()

    def excess(log_ridge: float) -> float:
        return (relative / (relative + np.exp(log_ridge))).sum() - dimension

    log_ridge = -_LOG_RIDGE_LIMIT
    is_reachable = excess(log_ridge) > 0
    if is_reachable:
        log_ridge = brentq(excess, -_LOG_RIDGE_LIMIT, _LOG_RIDGE_LIMIT)
    return np.exp(log_ridge) * float(largest)


def _leverage(candidates: _Candidates, count: int) -> Tensor:
    """In proportion to ridge leverage (Alaoui and Mahoney, 2015), estimated from pilot rows J:

    k(x, x) - k(x, J) (k(J, J) + ridge I)^-1 k(J, x), at an effective dimension of `count / 2`.
    """
    covariance = candidates.covariance
    pilot = candidates.X[: 2 * count]
    eigenvalues, eigenvectors = torch.linalg.eigh(covariance.matrix(pilot, pilot))
    eigenvalues = eigenvalues.clamp_min(0)
    ridge = _ridge_for(eigenvalues, count / 2)
    whitener = eigenvectors / (eigenvalues + ridge).sqrt()
    explained = [
        (covariance.matrix(candidates.X[part], pilot) @ whitener).square().sum(1)
        for part in spans(len(candidates.X), chunk_rows(len(pilot)))
    ]
    unexplained = covariance.diagonal(candidates.X) - torch.cat(explained)
    scores = unexplained.clamp_min(1e-6 * ridge).cpu().numpy()
    rng = np.random.default_rng(candidates.seed)
    return candidates.X[rng.choice(len(scores), count, replace=False, p=scores / scores.sum())]


def pivoted_cholesky(
    variances: Tensor, column: Callable[[int], Tensor], count: int, negligible: float
) -> tuple[list[int], Tensor, Tensor]:
    """At most `count` of n rows, each the one with the largest t(x) given those before it.

    It stops once t is a `negligible` share of the largest of the `variances` (n,). `column` gives
    a row's covariances (n,). With the M rows come the factor (M, n), and t (n,).
    """
    left, least = variances.clone(), negligible * float(variances.abs().max())
    factor = variances.new_empty(count, len(variances))
    chosen: list[int] = []
    for step in range(count):
        pivot = int(left.argmax())
        if chosen and not left[pivot] > least:
            break
        factor[step] = (column(pivot) - factor[:step, pivot] @ factor[:step]) / left[pivot].sqrt()
        left -= factor[step].square()
        chosen.append(pivot)
    return chosen, factor[: len(chosen)], left


def _greedy(candidates: _Candidates, count: int) -> Tensor:
    X, covariance = candidates.X, candidates.covariance
    remedy = 'Ask for fewer, or use "kmeans".'
    require_matrix(count, len(X), copies=1, what="Greedy selection", remedy=remedy)
    chosen, _, _ = pivoted_cholesky(
        covariance.diagonal(X), lambda row: covariance.matrix(X[row, None], X)[0], count, 1e-12
    )
    return X[chosen]


def _grid(candidates: _Candidates, count: int) -> Tensor:
    """The centres of equal cells that fill the bounding box."""
    X = candidates.scaling.decode(candidates.X.cpu())
    low = X.amin(0)
    sides = X.amax(0) - low
    n_varying = int((sides > 0).sum())
    if n_varying > _MOST_GRID_INPUTS:
        raise ValueError(
            f'A "grid" suits at most {_MOST_GRID_INPUTS} inputs, not {n_varying}. Use "kmeans".'
        )
    cells_a_side = int(count ** (1 / n_varying) + 1e-9)  # an exact root may round down
    centres = (np.arange(cells_a_side) + 0.5) / cells_a_side
    axes = [centres if side > 0 else [0.0] for side in sides]
    shares = as_tensor(np.stack(np.meshgrid(*axes), -1).reshape(-1, len(sides)))
    return candidates.scaling.encode(low + sides * shares)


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
    """`argument` is what the user called it, for the error."""
    if method not in _METHODS:
        raise ValueError(
            f"{argument} must be one of {list(_METHODS)} or an array of points, not {method!r}."
        )


def given_landmarks(argument: str, points: object, scaling: Scaling) -> Tensor:
    """The user's points (M, d) in internal units, on the CPU."""
    names = scaling.names
    width = scaling.n_columns
    if names and tuple(getattr(points, "columns", names)) != names:
        raise ValueError(f"{argument} must have the columns of X, in their order: {names}.")
    values = as_tensor(np.asarray(on_host(points)))
    if values.ndim != 2 or values.shape[1] != width or not len(values):
        raise ValueError(
            f"{argument} has shape {tuple(values.shape)}. Give one row per point and the "
            f"{width} columns of X."
        )
    if not values.isfinite().all():
        raise ValueError(f"{argument} has NaN or infinite values. Remove those points.")
    return scaling.encode(values).cpu()


def _first_of_equals(points: np.ndarray) -> np.ndarray:
    """The positions, in order, of the rows that repeat no earlier one."""
    _, positions = np.unique(points, axis=0, return_index=True)
    return np.sort(positions)


@torch.no_grad()
def choose_landmarks(
    method: str, count: int, rows: Rows, covariance: Covariance, scaling: Scaling, seed: int
) -> tuple[Tensor, bool]:
    """At most `count` points (M, d) on the CPU, and whether they are every distinct row."""
    size = _ROWS_PER_LANDMARK * count
    if method in ("stratified", "grid"):
        size = max(size, _WIDE_SAMPLE)
    sample = rows.sample(size, seed)
    coordinates = covariance.coordinates(sample.X).cpu().numpy()
    distinct = _first_of_equals(coordinates)
    all_are_wanted = len(distinct) <= count and method != "grid"
    if all_are_wanted or len(distinct) == 1:
        sampled_every_row = len(sample.X) == rows.count
        return sample.X[distinct].cpu(), sampled_every_row
    X, y = sample.X[distinct], on_host(sample.y)[distinct]
    candidates = _Candidates(X, y, coordinates[distinct], covariance, scaling, seed)
    return _METHODS[method](candidates, count).cpu(), False


def spacing(points: Tensor, coordinates: Tensor) -> np.ndarray:
    """In each column (d,), the mean distance from one of `points` (M, d) to its nearest.

    Which is nearest is judged in the kernel's `coordinates` of those points.
    """
    if len(points) == 1:
        return np.ones(points.shape[1])
    distances = torch.cdist(coordinates, coordinates).fill_diagonal_(torch.inf)
    nearest = distances.argmin(1).cpu()
    return (points - points[nearest]).abs().mean(0).clamp_min(1e-3).numpy()
