"""The GP that leads a search, on points in units.

    k(x, z) = Matern(ranges) * Categorical(categories) * exp(-D(x, z) / lengthscale)

The last factor stands once for each category with descriptors, whose levels are D apart. The
hyperpriors are those of a search, in which the rows are few and every range is likely to matter.

A cheaper fidelity or a related campaign is one more output, or *source*, whose number follows the
point as a last input. The real one is 0, and source s is `weight_s f + own_s + offset_s`, where
`own_s` has a second kernel of the form above (after Kennedy and O'Hagan, 2000).
"""

import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import cycle
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from scalegp import kernels
from scalegp._bases.nystrom import NystromBasis
from scalegp._numerics.linalg import Array, namespace
from scalegp._numerics.optimize import lbfgs
from scalegp._numerics.parameters import Parameter, Positive, Role, as_tensor
from scalegp._runtime.devices import on_host
from scalegp._runtime.memory import spans
from scalegp._table.rows import ArrayRows
from scalegp._table.scaling import Scaling
from scalegp._table.trend import Trend
from scalegp.backends._exact import DensePosterior, ExactEvidence
from scalegp.backends._lowrank.posterior import WeightPosterior
from scalegp.backends._lowrank.weights import LinearModel
from scalegp.backends._problem import Prior
from scalegp.bo._parameters import Categorical
from scalegp.bo._space import Space
from scalegp.kernels._categorical import CategoricalCovariance
from scalegp.kernels._covariance import Combined, Context, Covariance, Pullback
from scalegp.kernels._kernel import bind

_MOST_LEARNED_ROWS = 600  # with more, the hyperparameters come from a sample of this size
_MOST_EXACT_ROWS = 1000  # with more, the rows are summed onto inducing points
_INDUCING_POINTS = 400
_NUMBERS_AT_ONCE = 2**17  # of a prediction, so that they stay in the processor's cache
_MOST_ITERATIONS = 60
_TOLERANCE = 0.05  # nats
# The logarithms have Student's tails, so that a very smooth function can leave its prior behind.
_PRIOR_DF = 8
# Noise variances, in the units of standardised values: the starts, and a believed point's.
_FIRST_NOISES = (1e-6, 3e-3, 0.2)
_BELIEVED_NOISE = 1e-8
# A loss is a penalty if it is the worst, and lies this many times the others' range beyond them.
_PENALTY_GAP = 8
_FEWEST_VALID = 3
# A logarithm is tried if the worst loss is this many times as far from the best as the median is.
_HEAVY_TAIL = 10


class _Hyperprior(NamedTuple):
    """Of a positive number: its median, the scale of its logarithm, and its bounds."""

    median: float
    log_std: float
    lowest: float
    highest: float


# A range's median is this times the root of the number of ranges (Hvarfner and others, 2024).
_RANGE_LENGTHSCALE = _Hyperprior(0.2, 0.7, 0.01, 100.0)
# Two runs that differ in one category have a correlation of about 0.6.
_LEVEL_LENGTHSCALE = _Hyperprior(2.0, 0.7, 0.1, 1e3)
_LEVEL_LENGTHSCALE_BESIDE_DESCRIPTORS = _Hyperprior(10.0, 1.5, 0.1, 1e4)
_DESCRIPTOR_LENGTHSCALE = _Hyperprior(2.0, 1.2, 0.01, 1e3)
_VARIANCE = _Hyperprior(1.0, 1.5, 1e-3, 1e5)
_NOISE = _Hyperprior(3e-3, 3.0, 1e-10, 2.0)
# Of a source: its weight, and the variance of its own part. Learning starts from each of two pairs.
_WEIGHT = _Hyperprior(1.0, 0.7, 1e-3, 30.0)
_OWN_VARIANCE = _Hyperprior(0.1, 1.5, 1e-6, 100.0)
_RELATED_OR_NOT = ((1.0, 0.1), (0.05, 1.0))
# A source whose values are this many times as spread out or as far off is in other units.
_OTHER_UNITS = 20.0


class _Described(kernels.Categorical):
    """`exp(-D / lengthscale)` on the column of a `category` that has descriptors."""

    def __init__(self, category: Categorical, column: int) -> None:
        super().__init__(1.0, 1.0, fixed="variance", columns=column)
        self.category = category

    def _bind(self, context: Context) -> Covariance:
        return _DescribedCovariance(self, context)


class _DescribedCovariance(CategoricalCovariance):
    def _distances(self, U: Array, V: Array) -> Iterator[Array]:
        distances = self.kernel.category._distances(on_host(U[:, 0]), on_host(V[:, 0]))
        yield namespace(U).asarray(distances)

    def terms(self) -> None:
        return None


class _BySource(Covariance):
    """A factor on the last input: the product of two sources' `numbers`, if they are weights.

    If they are variances, it is that of the source where both are the same, and otherwise 0.
    """

    takes_arrays = True

    def __init__(self, numbers: Positive, are_weights: bool) -> None:
        self._numbers, self._are_weights = numbers, are_weights

    def _table(self) -> Tensor:
        """Between all the sources."""
        values = torch.cat([as_tensor([float(self._are_weights)]), self._numbers()])
        return values.outer(values) if self._are_weights else values.diag()

    def matrix(self, A: Array, B: Array, dtype: torch.dtype = torch.float64) -> Array:
        first, second = (on_host(points[..., -1]).astype(int) for points in (A, B))
        table = self._table().detach().numpy()
        return namespace(A).asarray(table[first[..., :, None], second[..., None, :]])

    def diagonal(self, A: Array) -> Array:
        return self.matrix(A[..., None, :], A[..., None, :])[..., 0, 0]

    def band(self, X: Array, start: int) -> tuple[Array, Pullback]:
        table = self._table()
        members = np.eye(len(table))[on_host(X[:, -1]).astype(int)]
        matrix = self.matrix(X[start:], X)
        return matrix, lambda by: [(table, members[start:].T @ on_host(by) @ members)]

    def parameters(self) -> list[Parameter]:
        return [self._numbers]

    def describe(self) -> None:
        """A search's model is never shown as a kernel."""

    def coordinates(self, A: Tensor) -> Tensor:
        return A[..., -1:]


def _factors(
    space: Space, fixed: tuple[str, ...] = ()
) -> tuple[list[kernels.Kernel], list[_Hyperprior]]:
    """The kernel's factors, and the hyperpriors of all their length scales, in order."""
    ranges = np.flatnonzero(~space.is_category).tolist()
    categories = {
        column: one
        for column, one in enumerate(space.parameters)
        if isinstance(one, Categorical) and column != space.fidelity
    }
    factors: list[kernels.Kernel] = []
    hyperpriors = []
    if ranges:
        factors.append(kernels.Matern(2.5, np.ones(len(ranges)), 1.0, fixed=fixed, columns=ranges))
        median = _RANGE_LENGTHSCALE.median * len(ranges) ** 0.5
        hyperpriors += [_RANGE_LENGTHSCALE._replace(median=median)] * len(ranges)
    if categories:
        fixed = ("variance",) if ranges else fixed
        lengthscale = np.ones(len(categories))
        factors.append(kernels.Categorical(lengthscale, 1.0, fixed=fixed, columns=[*categories]))
        hyperpriors += [
            _LEVEL_LENGTHSCALE if one.descriptors is None else _LEVEL_LENGTHSCALE_BESIDE_DESCRIPTORS
            for one in categories.values()
        ]
    for column, category in categories.items():
        if category.descriptors is not None:
            factors.append(_Described(category, column))
            hyperpriors.append(_DESCRIPTOR_LENGTHSCALE)
    return factors, hyperpriors


def _learn(space: Space, rows: ArrayRows, n_others: int) -> tuple[Prior, float]:
    """The most probable prior for standardised values, and the log of its probability.

    With `n_others` sources beside the real one, the rows end in their source.
    """
    data = rows.load()
    scaling = Scaling(data.X.new_zeros(data.X.shape[1]), data.X.new_ones(data.X.shape[1]))
    context = Context(scaling, (data.X, data.y), learn=True)
    # One by one, as a product would bind them twice to share out a variance.
    times = partial(Combined, multiply=True, rebuild=kernels.Product)
    plus = partial(Combined, multiply=False, rebuild=kernels.Sum)

    def of_points(*fixed: str) -> Covariance:
        return reduce(times, [bind(factor, context) for factor in _factors(space, fixed)[0]])

    def by_source(role: Role, is_learned: bool = True) -> Covariance:
        ones = np.ones(n_others)
        return _BySource(Positive(ones, lambda: ones, role=role, free=is_learned), role == "shape")

    factors, of_lengthscales = _factors(space)
    covariance, of_sources = of_points(), []
    if n_others:
        weights, variances = by_source("shape"), by_source("variance")
        own = plus(times(of_points("variance"), variances), by_source("variance", False))
        covariance, of_sources = plus(times(covariance, weights), own), [weights, variances]
    noise = Positive(None, lambda: _NOISE.median, role="noise", free=True)
    trend = Trend.of("constant", rows, ())
    prior = Prior(reduce(operator.mul, factors), covariance, noise, trend, scaling)

    vector = prior.vector(rows.count)
    places = [vector.entries_of(one.parameters()) for one in of_sources]
    known = {
        entry: hyperprior
        for entries, hyperprior in zip(places, (_WEIGHT, _OWN_VARIANCE), strict=False)
        for entry in entries
    }
    in_order = cycle(of_lengthscales)
    by_role = {"variance": _VARIANCE, "noise": _NOISE}
    hyperpriors = [
        known.get(entry) or by_role.get(role) or next(in_order)
        for entry, role in enumerate(vector.roles)
    ]
    medians, log_stds, lowest, highest = np.transpose(hyperpriors)
    centre, vector.lower, vector.upper = np.log([medians, lowest, highest])
    evidence = ExactEvidence(prior, data)

    def log_hyperprior() -> tuple[float, np.ndarray]:
        z = (vector.get() - centre) / log_stds
        value = -(_PRIOR_DF + 1) / 2 * np.log1p(z**2 / _PRIOR_DF).sum()
        return value, -(_PRIOR_DF + 1) * z / (_PRIOR_DF + z**2) / log_stds

    def objective() -> tuple[float, np.ndarray]:
        (value, gradient), (penalty, slope) = evidence.with_gradient(vector), log_hyperprior()
        return value + penalty, gradient + slope

    def score(start: np.ndarray) -> float:
        vector.set(start)
        return evidence.value() + log_hyperprior()[0]

    def learned_from(relation: tuple[float, float]) -> tuple[float, np.ndarray]:
        first = centre.copy()
        for entries, value in zip(places, relation, strict=False):
            first[entries] = math.log(value)
        starts = [np.where(vector.roles == "noise", math.log(one), first) for one in _FIRST_NOISES]
        vector.set(max(starts, key=score))
        trace = lbfgs(objective, vector, max_iter=_MOST_ITERATIONS, tolerance=_TOLERANCE)
        return trace.history[-1], vector.get()

    ends = map(learned_from, _RELATED_OR_NOT if n_others else _RELATED_OR_NOT[:1])
    best, point = max(ends, key=lambda end: end[0])
    vector.set(point)
    for parameter in vector.parameters:
        assert isinstance(parameter, Positive)
        parameter.hold()
    return prior, best


def _best_and_random(y: np.ndarray, size: int) -> np.ndarray:
    """At most `size` rows. A quarter are the highest, as that is where the model must be right."""
    if len(y) <= size:
        return np.arange(len(y))
    order = np.argsort(-y, kind="stable")
    others = np.random.default_rng(0).choice(order[size // 4 :], size - size // 4, replace=False)
    return np.r_[order[: size // 4], others]


def _with_inducing(posterior: WeightPosterior, U: np.ndarray) -> WeightPosterior:
    """The same distribution, with more inducing points U (m, d), of which the rows say nothing."""
    linear, sums = posterior.linear, posterior.sums
    assert isinstance(linear.basis, NystromBasis)
    points = torch.cat([linear.basis.points, as_tensor(U)])
    basis = NystromBasis.at(linear.prior.covariance, points, torch.float64)
    new = np.full(len(U), linear.basis.size)
    gram = np.insert(np.insert(sums.gram.numpy(), new, 0, axis=0), new, 0, axis=1)
    return WeightPosterior(replace(linear, basis=basis), sums._replace(gram=as_tensor(gram)))


@dataclass(frozen=True)
class Surrogate:
    """A posterior that takes and gives arrays.

    Attributes:
        score: The log probability of the hyperparameters, scaled to all the rows.
        space: None unless there are several sources.
    """

    posterior: DensePosterior | WeightPosterior
    score: float
    space: Space | None = None

    @classmethod
    def fit(
        cls, space: Space, U: np.ndarray, y: np.ndarray, sources: np.ndarray | None = None
    ) -> "Surrogate":
        """To standardised values (n,) at points (n, d), from any sources (n,).

        High values matter most.
        """
        n_others, kept = 0, None
        if sources is not None:
            U, kept = np.column_stack([U, sources]), space
            n_others = int(max(sources.max(), space.n_fidelities - 1))
        few = _best_and_random(y, _MOST_LEARNED_ROWS)
        prior, score = _learn(space, ArrayRows(U[few], y[few]), n_others)
        score *= len(y) / len(few)
        rows = ArrayRows(U, y, noise_share=np.ones(len(y)))
        if len(y) <= _MOST_EXACT_ROWS:
            return cls(DensePosterior.condition(prior, rows.load()), score, kept)
        points = as_tensor(np.unique(U[_best_and_random(y, _INDUCING_POINTS)], axis=0))
        basis = NystromBasis.at(prior.covariance, points, torch.float64)
        fitc = LinearModel(prior, basis, absorbs=True)
        return cls(WeightPosterior(fitc, fitc.sums(rows, torch.float64)), score, kept)

    @property
    def noise(self) -> float:
        return float(self.posterior.prior.noise())

    def _inputs(self, U: np.ndarray, is_real: bool) -> np.ndarray:
        if self.space is None:
            return U
        return np.column_stack([U, self.space.sources(U) * (not is_real)])

    def moments(self, U: np.ndarray, is_real: bool = True) -> tuple[np.ndarray, np.ndarray]:
        """The mean and std (q,) of the real function, or else of that at U's own fidelities."""
        U = self._inputs(U, is_real)
        mean, variance = np.empty((2, len(U)))
        for part in spans(len(U), _NUMBERS_AT_ONCE // self.posterior.width):
            moments = self.posterior.quick_marginals(U[part])
            assert moments is not None
            mean[part], variance[part] = moments
        return mean, np.sqrt(np.maximum(variance, 1e-16))

    @torch.no_grad()
    def revisions(self, U: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The real function's mean (q,), and the std by which a run at U would move it."""
        pairs = np.stack([self._inputs(U, True), self._inputs(U, False)], 1)
        mean, covariance = map(on_host, self.posterior.joint(as_tensor(pairs)))
        std = np.abs(covariance[:, 0, 1]) / np.sqrt(covariance[:, 1, 1].clip(0) + self.noise)
        return mean[:, 0], std.clip(1e-8)

    def believing(self, U: np.ndarray) -> "Surrogate":
        """As if its mean had been seen at U (m, d), which changes only the variance."""
        if not len(U):
            return self
        posterior, (mean, _) = self.posterior, self.moments(U, is_real=False)
        U = self._inputs(U, is_real=False)
        if isinstance(posterior, WeightPosterior):
            # Or else the variance that the inducing points miss would stay.
            posterior = _with_inducing(posterior, U)
        rows = ArrayRows(U, mean, np.full(len(U), _BELIEVED_NOISE), noise_share=np.zeros(len(U)))
        return replace(self, posterior=posterior.update(rows))


def are_penalties(losses: np.ndarray) -> np.ndarray:
    """Marks the losses (n,) that only stand for "this did not work", such as 1e9."""
    distinct = np.unique(losses[~np.isnan(losses)])
    if len(distinct) <= _FEWEST_VALID:
        return np.zeros(len(losses), bool)
    best, *_, worst_valid, worst = distinct
    return (losses == worst) & (worst - worst_valid > _PENALTY_GAP * (worst_valid - best))


@dataclass(frozen=True)
class Scale:
    """Takes losses to *gains*, which are standardised, and of which more is better.

    With an `origin`, a gain follows the logarithm of the loss's distance from there.
    """

    origin: float | None
    centre: float = 0.0
    unit: float = 1.0

    @classmethod
    def of(cls, losses: np.ndarray, origin: float | None) -> "Scale":
        warped = cls(origin).gains(losses)
        size = float(np.abs(warped).max()) or 1.0  # whose square might overflow
        return cls(origin, size * (warped / size).mean(), size * (warped / size).std() or size)

    def gains(self, losses: np.ndarray) -> np.ndarray:
        warped = losses if self.origin is None else np.log(losses - self.origin)
        return (-warped - self.centre) / self.unit

    def losses(self, gains: np.ndarray) -> np.ndarray:
        warped = -(gains * self.unit + self.centre)
        return warped if self.origin is None else np.exp(warped) + self.origin

    def log_jacobian(self, losses: np.ndarray) -> float:
        of_warp = 0.0 if self.origin is None else np.log(losses - self.origin).sum()
        return float(-of_warp - len(losses) * np.log(self.unit))


def _origins(losses: np.ndarray) -> list[float | None]:
    best, quartile, median, worst = np.quantile(np.unique(losses), [0, 0.25, 0.5, 1])
    if not worst - best > _HEAVY_TAIL * (median - best) or best - (quartile - best) >= best:
        return [None]
    # A positive loss that spans decades has its natural origin at 0.
    return [None, 0.0 if 0 < best < quartile / 2 else best - (quartile - best)]


def _in_real_units(losses: np.ndarray, sources: np.ndarray) -> np.ndarray:
    """The losses (n,), with those of any source in quite other units moved to the real ones'."""
    real, losses = losses[sources == 0], losses.copy()
    for source in np.unique(sources[sources > 0]) if len(np.unique(real)) >= _FEWEST_VALID else ():
        own = losses[sources == source]
        ratio, offset = (own.std() or real.std()) / real.std(), abs(own.mean() - real.mean())
        if max(ratio, 1 / ratio, offset / max(own.std(), real.std())) > _OTHER_UNITS:
            losses[sources == source] = real.mean() + (own - own.mean()) / ratio
    return losses


@dataclass(frozen=True)
class Outcome:
    """A surrogate of its gains."""

    surrogate: Surrogate
    scale: Scale

    @classmethod
    def fit(
        cls,
        space: Space,
        U: np.ndarray,
        losses: np.ndarray,
        sources: np.ndarray | None = None,
        *,
        may_warp: bool,
    ) -> "Outcome":
        """To the losses (n,) that are not NaN, on whichever scale makes them most probable."""
        is_known = ~np.isnan(losses)
        U, losses = U[is_known], losses[is_known]
        if sources is not None:
            sources = sources[is_known]
            losses = _in_real_units(losses, sources)
        scales = [Scale.of(losses, origin) for origin in (_origins(losses) if may_warp else [None])]
        fits = [cls(Surrogate.fit(space, U, one.gains(losses), sources), one) for one in scales]
        return max(fits, key=lambda fit: fit.surrogate.score + fit.scale.log_jacobian(losses))

    def believing(self, U: np.ndarray) -> "Outcome":
        return replace(self, surrogate=self.surrogate.believing(U))

    def predicted(self, U: np.ndarray) -> np.ndarray:
        """The median loss (q,)."""
        return self.scale.losses(self.surrogate.moments(U)[0])

    def moments(self, U: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean and std (q,) of the loss, at U's own fidelities."""
        (mean, std), scale = self.surrogate.moments(U, is_real=False), self.scale
        median, std = scale.losses(mean), std * scale.unit
        if scale.origin is None:
            return median, std
        above = (median - scale.origin) * np.exp(std**2 / 2)
        return scale.origin + above, above * np.sqrt(np.expm1(std**2))
