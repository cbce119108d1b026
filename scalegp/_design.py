"""Where to measure next: the points that lower the latent variance most (Cohn, 1996).

With k the posterior covariance and w the targets' weights, a reading at c removes

    sum_t w_t k(t, c)^2 / (k(c, c) + noise_c)

The best is chosen, k is updated by one rank, and so on. If the points are too many for one matrix,
the candidates are cut to a short list. The targets near each are then taken in rings of ever
thinner samples, and fall with the candidate's own variance. Only the farthest are updated exactly.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.spatial import KDTree
from scipy.special import ndtr

from scalegp._estimator.base import GPModel
from scalegp._model.fitted import FittedModel
from scalegp._model.probabilities import averaged, calibrated
from scalegp._numerics.grid import label_rows
from scalegp._numerics.optimize import bisect
from scalegp._numerics.parameters import as_tensor
from scalegp._runtime.arguments import check_count
from scalegp._runtime.devices import on_host, own_settings, serial_blas
from scalegp._runtime.memory import chunk_rows, require_matrix, spans
from scalegp._table.scaling import LARGEST_LOG
from scalegp.likelihoods._base import Outcomes
from scalegp.likelihoods._quadrature import Normal

# The covariance of so many points takes a few seconds, and 128 MB.
_DENSE_POINTS = 4000
_SHORT_LIST = 1200
# Each ring has up to so many targets, from a sample that is this much thinner than the last one's.
_RING = 12
_THINNING = 4
# Rings end where the rest hold this share of the gain, as so many candidates show.
_NEGLIGIBLE = 0.02
_PROBES = 24
_ROUNDING = 1e-12
# The outcomes over which a reading's information is averaged.
_LEVELS = (np.arange(16) + 0.5) / 16


class Design(NamedTuple):
    """The `positions` (n,) of the chosen candidates, and the share of the variance `removed`."""

    positions: np.ndarray
    removed: np.ndarray


class _Points(NamedTuple):
    """Features (n, D), with the moments (n, C) of each latent function in the user's units.

    Attributes:
        ratio: (n,), the factor by which the error bars stretch the stationary std.
        weight: (n,), what a unit of that variance counts for.
        noise: (n,), of a Gaussian reading.
    """

    X: np.ndarray
    mean: np.ndarray
    variance: np.ndarray
    ratio: np.ndarray
    weight: np.ndarray
    noise: np.ndarray

    def take(self, index: Any) -> "_Points":
        return _Points(*(values[index] for values in self))

    def join(self, other: "_Points") -> "_Points":
        return _Points(*map(np.concatenate, zip(self, other, strict=True)))

    @property
    def doubt(self) -> np.ndarray:
        return self.weight * self.variance.sum(1)


def _latent_threshold(model: FittedModel, threshold: float) -> float:
    """The latent value at which y's mean, or the second class's chance, is the threshold."""
    if model.warp is not None:
        model.warp.check(np.array([threshold]))
        return float(model.warp.forward(np.array([threshold]))[0])
    if model.likelihood._identity_link:
        return threshold

    def mean_at(latent: np.ndarray) -> np.ndarray:
        if model.schema.classes is None:
            return model.with_shape(latent, 0 * latent, {}, None).mean
        chances = averaged(latent[:, None], 0 * latent[:, None], model.backend.stretch)
        return calibrated(model, chances)[:, 1]

    if len(model.pseudo.functions) > 1:
        raise ValueError("A threshold is for amounts, or for the chance of one of two classes.")
    if model.schema.classes is not None and not 0 < threshold < 1:
        raise ValueError(f"A classifier's threshold is a chance between 0 and 1, not {threshold}.")
    return float(bisect(mean_at, np.array([threshold]), LARGEST_LOG)[0])


def _points(model: FittedModel, X: np.ndarray, threshold: float | None) -> _Points:
    ones = np.ones(len(X))
    if model.schema.classes is not None:
        latent = model.pseudo.latent_marginals
        mean, variance = model.in_chunks(lambda at: torch.stack(latent(at), 1), X).swapaxes(0, 1)
        points = _Points(model.filled(X), mean, variance.clip(0), ones, ones, 0 * ones)
    else:
        # A gap's own uncertainty is none that a reading could remove.
        X = model.filled(X)
        mean, uniform = model.uniform_latent(X)
        shape = model.shape(X, mean, uniform)
        noise_ratio, _, ratio = model.final_shape(uniform, shape)
        variance, weight = ratio**2 * uniform, ones
        if model.unasked is not None and threshold is None:
            function = model.function(model.observed(mean, uniform, {}, shape))
            weight = function.std**2 / (variance + 1e-300)
        noise = noise_ratio**2 * model.noise + model.latent_noise_var + model.jitter
        points = _Points(X, mean[:, None], variance[:, None], ratio, weight, noise)
    if threshold is None:
        return points
    margin = points.mean[:, 0] - _latent_threshold(model, threshold)
    z = margin / np.sqrt(points.variance[:, 0] + 1e-300)
    return points._replace(weight=4 * ndtr(z) * ndtr(-z))


def _noise(model: FittedModel, points: _Points) -> np.ndarray:
    """(n, C), of the Gaussian reading that would tell as much as a real one is expected to."""
    likelihood, n_points = model.likelihood, len(points.X)
    if likelihood._conjugate:
        return points.noise[:, None]
    mean, variance = points.mean, points.variance + 1e-12
    cavity = Normal(mean, variance) if mean.shape[1] > 1 else Normal(mean[:, 0], variance[:, 0])
    if model.schema.classes is None:
        predictive = model.with_shape(*cavity, {}, None)
        outcomes = [predictive.quantile(np.full(n_points, level)) for level in _LEVELS]
    else:
        outcomes = [np.full(n_points, float(label)) for label in range(len(model.schema.classes))]
    tilts = [likelihood._tilt(Outcomes.plain(y), cavity, model.noise) for y in outcomes]
    logs, _, curvatures = (np.array(parts) for parts in zip(*tilts, strict=True))
    chances = np.ones_like(logs) if model.schema.classes is None else np.exp(logs) + 1e-300
    curvatures = curvatures.reshape(len(logs), n_points, -1)
    information = (chances[..., None] * curvatures).sum(0) / chances.sum(0)[:, None]
    return (1 / information.clip(1e-12) - variance).clip(0)


@torch.no_grad()
def _covariance(model: FittedModel, points: _Points) -> np.ndarray:
    """(C, ..., q, q), within sets of points (..., q)."""
    X = model.scaling.encode(as_tensor(points.X))
    stretch = model.target.scale * points.ratio
    each = [function.posterior.joint(X)[1].cpu().numpy() for function in model.pseudo.functions]
    return np.stack(each) * stretch[..., None] * stretch[..., None, :]


def _best_of_strata(scores: np.ndarray, order: np.ndarray, count: int) -> np.ndarray:
    """The best of each of `count` runs along `order`, which have equal shares of the scores."""
    ordered = scores[order] + 1e-300
    strata = (ordered.cumsum() - ordered / 2) * count // ordered.sum()
    by_score = np.lexsort([-ordered, strata])
    return order[by_score[np.flatnonzero(np.diff(strata[by_score], prepend=-1))]]


@dataclass
class _Rings:
    """Ever thinner samples of the targets, whose coordinates are (m, k). The last is `far`."""

    model: FittedModel
    targets: _Points
    coordinates: np.ndarray
    most_far: int

    def __post_init__(self) -> None:
        # A k-d tree's order keeps near points together, so every stride through it is spread out.
        self.order = KDTree(self.coordinates, balanced_tree=False).indices
        n_rings = math.ceil(math.log(max(len(self.order) / self.most_far, 1), _THINNING))
        self._samples = [self.order[:: _THINNING**level] for level in range(n_rings + 1)]
        self.far = self._samples[-1]
        self._trees = [KDTree(self.coordinates[sample]) for sample in self._samples]

    def sums(self, points: _Points, at: np.ndarray, n_rings: int) -> tuple[np.ndarray, np.ndarray]:
        """Of `w k^2` over each ring (C, n, n_rings), and how far the last of them reaches (n,)."""
        members, weights, reach = [], [], np.full(len(at), -1.0)
        for sample, tree in zip(self._samples[:n_rings], self._trees, strict=False):
            distances, places = tree.query(at, range(1, min(_RING, len(sample)) + 1))
            members.append(sample[places])
            stands_for = len(self.order) / len(sample) * (distances > reach[:, None])
            weights.append(stands_for * self.targets.weight[members[-1]])
            reach = np.maximum(reach, distances[:, -1])
        sums = np.zeros((points.mean.shape[1], len(at), n_rings))
        starts = np.cumsum([0, *(ring.shape[1] for ring in members)])
        width = (starts[-1] + 1) * self.model.posterior.width
        for part in spans(len(at), chunk_rows(width, fewest=1)) if n_rings else ():
            near = self.targets.take(np.hstack([ring[part] for ring in members]))
            pairs = zip(points.take(part), near, strict=True)
            sets = _Points(*(np.concatenate([own[:, None], theirs], 1) for own, theirs in pairs))
            squares = _covariance(self.model, sets)[..., 0, 1:] ** 2
            squares *= np.hstack([ring[part] for ring in weights])
            sums[:, part] = np.add.reduceat(squares, starts[:-1], axis=-1)
        return sums, reach

    def needed(self, points: _Points, at: np.ndarray) -> tuple[int, bool]:
        """How many rings these candidates take, and whether the far targets count too."""
        n_rings = len(self._samples) - 1
        if not n_rings:
            return 0, True
        some = slice(None, None, max(len(at) // _PROBES, 1))
        totals = self.sums(points.take(some), at[some], n_rings + 1)[0].sum((0, 1))
        beyond = totals[::-1].cumsum()[::-1] > _NEGLIGIBLE * totals.sum()
        return min(max(int(beyond.sum()), 1), n_rings), bool(beyond[-1])


class _Gains:
    """What each of m candidates would remove, as readings are added."""

    def __init__(self, points: _Points, at: np.ndarray, rings: _Rings, is_shared: bool) -> None:
        """`is_shared` says that the candidates are the far targets themselves."""
        model, count = rings.model, len(at)
        self._model, self._points, self._tree = model, points, KDTree(at)
        n_rings, reaches_far = rings.needed(points, at)
        near, reach = rings.sums(points, at, n_rings)
        # A simulator's posterior variances can be as small as the rounding of the prior's.
        of_prior = model.prior.covariance.diagonal(model.scaling.encode(as_tensor(points.X)))
        rounding = _ROUNDING * on_host(of_prior) * (model.target.scale * points.ratio) ** 2
        self._noise = _noise(model, points).T + rounding + 1e-300
        self._variance = points.variance.T + 1e-300
        self._near = near.sum(-1) / self._variance**2
        self._roots = np.empty((0, *self._variance.shape))
        far = rings.far if reaches_far else rings.far[:0]
        weights = rings.targets.weight[far] * len(rings.order) / len(rings.far)
        self._weights = np.broadcast_to(weights[:, None], (len(far), count))
        if n_rings and reaches_far:
            distances = torch.cdist(as_tensor(rings.coordinates[far]), as_tensor(at)).numpy()
            self._weights = self._weights * (distances > reach * (1 + 1e-6))
        self._among: np.ndarray | None = None
        self._to_far = np.zeros((len(self._variance), 0, count))
        if reaches_far:
            joined = points if is_shared else points.join(rings.targets.take(far))
            size, what = len(joined.X), "The covariance of the candidates"
            copies = 3 * len(self._variance) + 2
            require_matrix(size, size, copies=copies, what=what, remedy="Ask for fewer points.")
            covariance = _covariance(model, joined)
            self._among = covariance[:, :count, :count]
            self._to_far = covariance[:, far if is_shared else np.arange(count, size), :count]

    def __call__(self) -> np.ndarray:
        far = np.einsum("tm,ctm,ctm->cm", self._weights, self._to_far, self._to_far)
        return ((far + self._near * self._variance**2) / (self._variance + self._noise)).sum(0)

    def _column(self, chosen: int) -> np.ndarray:
        """Its covariances (C, m) before any reading. Without far targets, few are not 0."""
        if self._among is not None:
            return self._among[:, chosen]
        count = min(2 * _RING, self._tree.n)
        others = self._tree.query(self._tree.data[chosen], range(1, count + 1))[1]
        members = np.r_[chosen, others[others != chosen]]
        column = np.zeros_like(self._variance)
        column[:, members] = _covariance(self._model, self._points.take(members))[:, 0]
        return column

    def add(self, chosen: int) -> None:
        column = self._column(chosen) - (self._roots * self._roots[..., [chosen]]).sum(0)
        std = np.sqrt(self._variance[:, chosen] + self._noise[:, chosen])[:, None]
        root = (column / std).clip(-np.sqrt(self._variance), np.sqrt(self._variance))
        self._to_far -= (self._to_far[..., chosen] / std)[..., None] * root[:, None]
        self._variance = (self._variance - root**2).clip(0)
        self._roots = np.concatenate([self._roots, root[None]])


def _checked_costs(cost: Any, count: int) -> np.ndarray:
    costs = np.asarray(1.0 if cost is None else on_host(cost), float)
    if costs.ndim and costs.shape != (count,):
        raise ValueError(f"cost has shape {costs.shape}. Give one for each of {count} candidates.")
    costs = np.broadcast_to(costs, count)
    if len(wrong := np.flatnonzero(~((costs > 0) & np.isfinite(costs)))):
        raise ValueError(
            f"Every cost must be positive and finite, but candidate {wrong[0]} (from 0) has "
            f"{costs[wrong[0]]:g}. Leave out those that cannot be measured."
        )
    return costs


def _features(model: FittedModel, table: Any, what: str) -> np.ndarray:
    if not len(getattr(table, "X", table)):
        raise ValueError(f"{what} has no rows. Give a table of points with the model's columns.")
    return model.schema.inputs(table)


def _require_distinct(X: np.ndarray, new_levels: np.ndarray, count: int) -> None:
    if len(X) < count:
        raise ValueError(f"There are {len(X):,} candidates, too few to choose {count:,}.")
    # Adding 0 turns -0 into 0.
    labels = label_rows(np.column_stack([np.nan_to_num(X, nan=np.inf) + 0.0, new_levels]))
    if labels.max() + 1 < len(X):
        first, second = np.flatnonzero(labels == np.bincount(labels).argmax())[:2]
        raise ValueError(
            f"The candidates {first} and {second} (from 0) are the same point. List each just "
            "once, as with drop_duplicates()."
        )


def choose_points(
    gp: GPModel, candidates: Any, n: int, over: Any, cost: Any, threshold: float | None
) -> Design:
    """The arguments are those of `next_points`."""
    if not isinstance(gp, GPModel):
        raise TypeError(f"next_points needs a fitted model, not a {type(gp).__name__}.")
    model, count = gp._fitted("next_points"), check_count("n", n)
    if threshold is not None and not math.isfinite(threshold):
        raise ValueError(f"threshold must be a finite number, not {threshold!r}.")
    X = _features(model, candidates, "candidates")
    _require_distinct(X, model.schema.new_levels(candidates, X), count)
    costs = _checked_costs(cost, len(X))
    with own_settings(), serial_blas():
        points = targets = _points(model, X, threshold)
        at = of_targets = model.coordinates(X)
        if over is not None:
            targets = _points(model, _features(model, over, "over"), threshold)
            of_targets = model.coordinates(targets.X)
        if not targets.doubt.any():
            raise ValueError("The model has no doubt at these points that a reading could remove.")
        dense = _DENSE_POINTS // math.isqrt(points.mean.shape[1])
        n_points = len(X) + (over is not None) * len(targets.X)
        rings = _Rings(model, targets, of_targets, dense if n_points <= dense else dense // 2)
        listed = np.arange(len(X))
        if n_points > dense and len(X) > max(_SHORT_LIST, 4 * count):
            listed = _short_list(
                points, at, rings, costs, max(_SHORT_LIST, 4 * count), over is None
            )
        is_shared = over is None and len(listed) == len(X) == len(rings.far)
        gains = _Gains(points.take(listed), at[listed], rings, is_shared)
        chosen: list[int] = []
        removed = []
        for _ in range(count):
            each = gains()
            merits = each / costs[listed]
            merits[chosen] = -np.inf
            chosen.append(int(merits.argmax()))
            removed.append(each[chosen[-1]])
            gains.add(chosen[-1])
    return Design(listed[chosen], (np.cumsum(removed) / targets.doubt.sum()).clip(max=1))


def _short_list(
    points: _Points, at: np.ndarray, rings: _Rings, costs: np.ndarray, size: int, are_targets: bool
) -> np.ndarray:
    """The places of candidates from all over, but mostly where the doubt is."""
    variance = points.variance.sum(1)
    told = variance / (variance + points.noise + 1e-300) / costs
    if are_targets:
        order, doubt = rings.order, points.doubt
    else:
        # Each takes on the doubt of the targets that it is nearest to.
        tree = KDTree(at, balanced_tree=False)
        some = rings.order[:: max(len(rings.order) // (20 * size), 1)]
        nearest = tree.query(rings.coordinates[some])[1]
        order, doubt = tree.indices, np.bincount(nearest, rings.targets.doubt[some], len(at))
        doubt += doubt.sum() * variance / (4 * variance.sum() + 1e-300)
    scores = doubt * told
    return np.union1d(_best_of_strata(scores, order, size), scores.argsort()[-(size // 4) :])


def next_points(
    gp: GPModel,
    candidates: Any,
    n: int,
    *,
    over: Any = None,
    cost: Any = None,
    threshold: float | None = None,
) -> np.ndarray:
    """The positions (n,) of the `candidates` to measure next, in order of choice.

    Together they lower the variance of the latent function most, for each unit of cost.

    Args:
        gp: A fitted regressor or classifier.
        candidates: A table of distinct points, with the model's columns.
        over: The points at which the variance counts; by default the candidates.
        cost: Of a reading at each candidate.
        threshold: A value of y, or a chance of the second of two classes. Points then count as far
            as it is unsure on which side of it they lie.
    """
    return choose_points(gp, candidates, n, over, cost, threshold).positions
