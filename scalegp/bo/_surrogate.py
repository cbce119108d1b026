"""The GP that leads a search, on points in units.

    k(x, z) = Matern(ranges) * Categorical(categories) * exp(-D(x, z) / lengthscale)

The last factor stands once for each category with descriptors, whose levels are D apart. The
hyperpriors are those of a search, in which the rows are few and every range is likely to matter.

A cheaper fidelity or a related campaign is one more output, or *source*, whose number follows the
point as a last input. The real one is 0, and source s is `weight_s f + own_s + offset_s`, where
`own_s` has a second kernel of the form above (after Kennedy and O'Hagan, 2000).
"""

import operator
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial, reduce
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
# Of a source: its weight, and the variance of its own part.
_WEIGHT = _Hyperprior(1.0, 0.7, 1e-3, 30.0)
_OWN_VARIANCE = _Hyperprior(0.1, 1.5, 1e-6, 100.0)
# With sources, learning starts from the medians, and again as if they were unrelated.
_UNRELATED = {_WEIGHT: 0.05, _OWN_VARIANCE: 1.0}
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
    """A factor on the last input, with a number for each of `count` sources beside the real one.

    In the role of a "shape" they are weights, and it is the product of two sources'. As a
    "variance", it is that of the source where both are the same, and otherwise 0.
    """

    takes_arrays = True

    def __init__(self, count: int, role: Role, is_learned: bool = True) -> None:
        self._numbers = Positive(np.ones(count), lambda: np.ones(count), role=role, free=is_learned)
        self._are_weights = role == "shape"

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
    """The kernel's factors, and the hyperprior of each number that they learn, in order.

    The first factor has the variance, unless that is `fixed`.
    """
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
        lengthscale, held = np.ones(len(categories)), ("variance",) if ranges else fixed
        factors.append(kernels.Categorical(lengthscale, 1.0, fixed=held, columns=[*categories]))
        hyperpriors += [
            _LEVEL_LENGTHSCALE if one.descriptors is None else _LEVEL_LENGTHSCALE_BESIDE_DESCRIPTORS
            for one in categories.values()
        ]
    if not fixed:
        hyperpriors.insert(len(ranges or categories), _VARIANCE)
    for column, category in categories.items():
        if category.descriptors is not None:
            factors.append(_Described(category, column))
            hyperpriors.append(_DESCRIPTOR_LENGTHSCALE)
    return factors, hyperpriors


def _prior(space: Space, rows: ArrayRows, n_others: int) -> tuple[Prior, list[_Hyperprior]]:
    """With the hyperprior of each entry of its vector. `n_others` counts the other sources."""
    data = rows.load()
    scaling = Scaling(data.X.new_zeros(data.X.shape[1]), data.X.new_ones(data.X.shape[1]))
    # One by one, as a product would bind them twice to share out a variance.
    bound = partial(bind, context=Context(scaling, (data.X, data.y), learn=True))
    times = partial(Combined, multiply=True, rebuild=kernels.Product)
    plus = partial(Combined, multiply=False, rebuild=kernels.Sum)

    factors, hyperpriors = _factors(space)
    covariance = reduce(times, map(bound, factors))
    if n_others:
        own_factors, of_own = _factors(space, ("variance",))
        own = reduce(times, [*map(bound, own_factors), _BySource(n_others, "variance")])
        offsets = _BySource(n_others, "variance", is_learned=False)
        covariance = plus(times(covariance, _BySource(n_others, "shape")), plus(own, offsets))
        hyperpriors += [_WEIGHT] * n_others + of_own + [_OWN_VARIANCE] * n_others
    noise = Positive(None, lambda: _NOISE.median, role="noise", free=True)
    trend = Trend.of("constant", rows, ())
    prior = Prior(reduce(operator.mul, factors), covariance, noise, trend, scaling)
    return prior, [*hyperpriors, _NOISE]


def _learn(space: Space, rows: ArrayRows, n_others: int) -> tuple[Prior, float]:
    """The most probable prior for standardised values, and the log of its probability."""
    prior, hyperpriors = _prior(space, rows, n_others)
    vector = prior.vector(rows.count)
    medians, log_stds, lowest, highest = np.transpose(hyperpriors)
    centre, vector.lower, vector.upper = np.log([medians, lowest, highest])
    evidence = ExactEvidence(prior, rows.load())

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

    def learned_from(relation: dict[_Hyperprior, float]) -> tuple[float, np.ndarray]:
        first = [relation.get(one, one.median) for one in hyperpriors[:-1]]
        starts = np.log([[*first, noise] for noise in _FIRST_NOISES])
        vector.set(max(starts, key=score))
        trace = lbfgs(objective, vector, max_iter=_MOST_ITERATIONS, tolerance=_TOLERANCE)
        return trace.history[-1], vector.get()

    ends = map(learned_from, [{}, _UNRELATED] if n_others else [{}])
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


def _conditioned(prior: Prior, U: np.ndarray, y: np.ndarray) -> DensePosterior | WeightPosterior:
    """Exactly, or on many rows by FITC."""
    rows = ArrayRows(U, y, noise_share=np.ones(len(y)))
    if len(y) <= _MOST_EXACT_ROWS:
        return DensePosterior.condition(prior, rows.load())
    points = as_tensor(np.unique(U[_best_and_random(y, _INDUCING_POINTS)], axis=0))
    basis = NystromBasis.at(prior.covariance, points, torch.float64)
    fitc = LinearModel(prior, basis, absorbs=True)
    return WeightPosterior(fitc, fitc.sums(rows, torch.float64))


@dataclass(frozen=True)
class Surrogate:
    """The posterior of one outcome's gains. It takes and gives arrays.

    `space` is None unless there are several sources.
    """

    posterior: DensePosterior | WeightPosterior
    scale: Scale
    space: Space | None

    @classmethod
    def fit(
        cls,
        space: Space,
        U: np.ndarray,
        losses: np.ndarray,
        sources: np.ndarray | None = None,
        *,
        may_warp: bool = False,
    ) -> "Surrogate":
        """To the losses (n,) at U (n, d) that are not NaN, on the scale that is most probable."""
        is_known, n_others = ~np.isnan(losses), 0
        U, losses = U[is_known], losses[is_known]
        if sources is not None:
            sources = sources[is_known]
            U, losses = np.column_stack([U, sources]), _in_real_units(losses, sources)
            n_others = int(max(sources.max(), space.n_fidelities - 1))

        def learned(origin: float | None) -> tuple[float, Scale, Prior]:
            scale = Scale.of(losses, origin)
            y = scale.gains(losses)
            few = _best_and_random(y, _MOST_LEARNED_ROWS)
            prior, score = _learn(space, ArrayRows(U[few], y[few]), n_others)
            return score * (len(y) / len(few)) + scale.log_jacobian(losses), scale, prior

        fits = map(learned, _origins(losses) if may_warp else [None])
        _, scale, prior = max(fits, key=lambda fit: fit[0])
        posterior = _conditioned(prior, U, scale.gains(losses))
        return cls(posterior, scale, None if sources is None else space)

    @property
    def noise(self) -> float:
        return float(self.posterior.prior.noise())

    def _inputs(self, U: np.ndarray, is_real: bool) -> np.ndarray:
        if self.space is None:
            return U
        return np.column_stack([U, self.space.sources(U) * (not is_real)])

    def moments(self, U: np.ndarray, is_real: bool = True) -> tuple[np.ndarray, np.ndarray]:
        """The mean and std (q,) of the real gain, or else of that at U's own fidelities."""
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

    def loss_moments(self, U: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean and std (q,) of the loss, at U's own fidelities."""
        (mean, std), scale = self.moments(U, is_real=False), self.scale
        median, std = scale.losses(mean), std * scale.unit
        if scale.origin is None:
            return median, std
        above = (median - scale.origin) * np.exp(std**2 / 2)
        return scale.origin + above, above * np.sqrt(np.expm1(std**2))
