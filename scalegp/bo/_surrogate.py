"""The GP that leads a search, on points in units.

    k(x, z) = s * Matern52(|x - z| / l) * exp(-sum_j r_j D_j(x, z))

The Matérn factor reads the ranges. Each D_j is 1 where a category differs, or is the distance
between two levels' descriptors. Its priors are those of a search, in which the rows are few and
every range is likely to matter. It is plain NumPy, as on a few dozen rows nearly all the time of a
`GPRegressor` inside BoTorch goes on the calls themselves.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack
from scipy.optimize import minimize
from scipy.spatial.distance import cdist

from scalegp._runtime.memory import chunk_rows, spans
from scalegp.bo._parameters import Categorical
from scalegp.bo._space import Space

_MOST_LEARNED_ROWS = 600  # with more, the hyperparameters come from a sample of this size
_MOST_EXACT_ROWS = 1000  # with more, the rows are summed onto inducing points
_INDUCING_POINTS = 400
# The logarithms have Student's tails, so that a very smooth function can leave its prior behind.
_PRIOR_DF = 8
_JITTERS = np.geomspace(1e-14, 1, 8)
# The noise of a believed point, in the units of standardised values.
_BELIEVED_NOISE = 1e-8


class _Prior(NamedTuple):
    """Of a positive number: its median, the scale of its logarithm, and its bounds."""

    median: float
    log_std: float
    lowest: float
    highest: float


# The length scale's median is this times the root of the number of ranges (Hvarfner and others,
# 2024). Two runs that differ in one category have a correlation of about 0.6.
_LENGTHSCALE = _Prior(0.2, 0.7, 0.01, 100.0)
_RATE = _Prior(0.5, 0.7, 1e-3, 10.0)
_RATE_BESIDE_DESCRIPTORS = _Prior(0.1, 1.5, 1e-4, 10.0)
_RATE_OF_DESCRIPTORS = _Prior(0.5, 1.2, 1e-3, 100.0)
_VARIANCE = _Prior(1.0, 1.5, 1e-3, 1e5)
_NOISE = _Prior(3e-3, 3.0, 1e-10, 2.0)


def _level_distances(space: Space, A: np.ndarray, B: np.ndarray) -> list[np.ndarray]:
    distances = []
    for column, parameter in enumerate(space.parameters):
        if isinstance(parameter, Categorical):
            distances.append(A[:, column, None] != B[:, column])
            if parameter.descriptors is not None:
                distances.append(parameter._distances(A[:, column], B[:, column]))
    return distances


def _priors(space: Space) -> np.ndarray:
    """(4, p), for the length scales, the rates, the variance and the noise."""
    n_ranges = np.count_nonzero(~space.is_category)
    priors = [_LENGTHSCALE._replace(median=_LENGTHSCALE.median * n_ranges**0.5)] * n_ranges
    for parameter in space.parameters:
        if isinstance(parameter, Categorical):
            is_bare = parameter.descriptors is None
            priors += [_RATE] if is_bare else [_RATE_BESIDE_DESCRIPTORS, _RATE_OF_DESCRIPTORS]
    return np.array([*priors, _VARIANCE, _NOISE]).T


@dataclass(frozen=True)
class Kernel:
    space: Space
    lengthscales: np.ndarray
    rates: np.ndarray
    variance: float
    noise: float

    @classmethod
    def of(cls, space: Space, logarithms: np.ndarray) -> "Kernel":
        values = np.exp(logarithms)
        n_ranges = np.count_nonzero(~space.is_category)
        return cls(space, values[:n_ranges], values[n_ranges:-2], values[-2], values[-1])

    def scaled(self, U: np.ndarray) -> np.ndarray:
        return U[:, ~self.space.is_category] * (5**0.5 / self.lengthscales)

    def parts(
        self, A: np.ndarray, B: np.ndarray, distances: list[np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray]:
        """The Matérn's distance r, and `s exp(-r - sum_j r_j D_j)`; each (n, m)."""
        r = cdist(self.scaled(A), self.scaled(B))
        exponent = math.log(self.variance) - r
        for rate, distance in zip(self.rates, distances, strict=True):
            exponent -= rate * distance
        return r, np.exp(exponent, out=exponent)

    def __call__(self, A: np.ndarray, B: np.ndarray) -> np.ndarray:
        r, decay = self.parts(A, B, _level_distances(self.space, A, B) if len(self.rates) else [])
        return decay * (1 + r * (1 + r / 3))


def _inverse_factor(matrix: np.ndarray, variance: float) -> np.ndarray:
    """`L^-1`, after adding as small a share of `variance` to the diagonal as it takes."""
    for share in _JITTERS:
        factor, failed = lapack.dpotrf(matrix + share * variance * np.eye(len(matrix)), lower=True)
        if not failed:
            return lapack.dtrtri(factor, lower=True, overwrite_c=True)[0]
    raise ValueError("The search's model cannot be fitted. Check the results for extreme values.")


def _level_and_weights(inverse: np.ndarray, y: np.ndarray) -> tuple[float, np.ndarray]:
    """The constant mean by generalised least squares, and `C^-1 (y - level)`."""
    ones, whitened = inverse.sum(1), inverse @ y
    level = float(ones @ whitened / (ones @ ones))
    return level, (whitened - level * ones) @ inverse


def evidence(
    kernel: Kernel, U: np.ndarray, y: np.ndarray, distances: list[np.ndarray]
) -> tuple[float, np.ndarray]:
    """Up to a constant, with its gradient in the logarithms of the kernel's numbers."""
    r, decay = kernel.parts(U, U, distances)
    K = decay * (1 + r * (1 + r / 3))
    inverse = _inverse_factor(K + kernel.noise * np.eye(len(y)), kernel.variance)
    level, weights = _level_and_weights(inverse, y)
    value = np.log(inverse.diagonal()).sum() - (y - level) @ weights / 2
    G = (np.outer(weights, weights) - inverse.T @ inverse) / 2
    P, scaled, GK = G * decay * (1 + r) / 3, kernel.scaled(U), G * K
    by_lengthscales = 2 * (P.sum(1) @ scaled**2 - (scaled * (P @ scaled)).sum(0))
    by_rates = -kernel.rates * [np.vdot(GK, distance) for distance in distances]
    return value, np.concatenate([by_lengthscales, by_rates, [GK.sum(), kernel.noise * G.trace()]])


def learn(space: Space, U: np.ndarray, y: np.ndarray) -> tuple[Kernel, float]:
    """The most probable kernel for standardised y (n,), and the log of its probability."""
    medians, log_stds, lowest, highest = _priors(space)
    centre = np.log(medians)
    distances = _level_distances(space, U, U)

    def loss(logarithms: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = evidence(Kernel.of(space, logarithms), U, y, distances)
        offsets = (logarithms - centre) / log_stds
        penalty = (_PRIOR_DF + 1) / 2 * np.log1p(offsets**2 / _PRIOR_DF).sum()
        slopes = (_PRIOR_DF + 1) * offsets / (_PRIOR_DF + offsets**2) / log_stds
        return penalty - value, slopes - gradient

    noisy = np.r_[centre[:-1], math.log(0.2)]
    start = min(centre, noisy, key=lambda logarithms: loss(logarithms)[0])
    bounds = np.log([lowest, highest]).T
    options = {"maxiter": 60, "ftol": 1e-5, "gtol": 0.02}
    found = minimize(loss, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options)
    return Kernel.of(space, found.x), -found.fun


@dataclass(frozen=True)
class Surrogate:
    """With `c = k(x, points)`, the mean is `level + c weights`, and the variance `s - |root c|^2`.

    Attributes:
        score: The log probability of the kernel, on the rows that it was learned from.
    """

    kernel: Kernel
    points: np.ndarray
    level: float
    weights: np.ndarray
    root: np.ndarray
    score: float

    def moments(self, U: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The function's mean and std (q,)."""
        mean, variance = np.empty((2, len(U)))
        for part in spans(len(U), chunk_rows(8 * len(self.points))):
            cross = self.kernel(U[part], self.points)
            explained = cross @ self.root.T
            mean[part] = self.level + cross @ self.weights
            variance[part] = self.kernel.variance - np.vecdot(explained, explained)
        return mean, np.sqrt(variance.clip(1e-16 * self.kernel.variance))

    def believing(self, U: np.ndarray) -> "Surrogate":
        """As if its mean had been seen at U (m, d), which changes only the variance."""
        if not len(U):
            return self
        explained = self.kernel(U, self.points) @ self.root.T
        left = self.kernel(U, U) - explained @ explained.T
        inverse = _inverse_factor(left + _BELIEVED_NOISE * np.eye(len(U)), self.kernel.variance)
        old = np.pad(self.root, ((0, 0), (0, len(U))))
        root = np.vstack([old, np.hstack([-inverse @ explained @ self.root, inverse])])
        weights = np.pad(self.weights, (0, len(U)))
        return replace(self, points=np.vstack([self.points, U]), weights=weights, root=root)


def _best_and_random(y: np.ndarray, size: int) -> np.ndarray:
    """At most `size` rows. A quarter are the highest, as that is where the model must be right."""
    order = np.argsort(-y, kind="stable")
    if len(y) <= size:
        return np.arange(len(y))
    others = np.random.default_rng(0).choice(order[size // 4 :], size - size // 4, replace=False)
    return np.r_[order[: size // 4], others]


def _on_inducing_points(kernel: Kernel, U: np.ndarray, y: np.ndarray, score: float) -> Surrogate:
    """FITC, in which what the points miss counts as noise."""
    points = np.unique(U[_best_and_random(y, _INDUCING_POINTS)], axis=0)
    whitener = _inverse_factor(kernel(points, points), 1e6 * kernel.variance)
    precision, projected = np.eye(len(points)), np.zeros(len(points))
    for part in spans(len(y), chunk_rows(len(points))):
        features = kernel(U[part], points) @ whitener.T
        missed = (kernel.variance - np.vecdot(features, features)).clip(0)
        weighted = features / (kernel.noise + missed)[:, None]
        precision += weighted.T @ features
        projected += y[part] @ weighted
    gains, axes = np.linalg.eigh(precision)
    weights = (axes / gains) @ (projected @ axes) @ whitener
    root = np.sqrt((1 - 1 / gains).clip(0))[:, None] * axes.T @ whitener
    return Surrogate(kernel, points, 0.0, weights, root, score)


def fit_surrogate(space: Space, U: np.ndarray, y: np.ndarray) -> Surrogate:
    """Of standardised values (n,) at points (n, d). High ones matter most."""
    rows = _best_and_random(y, _MOST_LEARNED_ROWS)
    kernel, score = learn(space, U[rows], y[rows])
    if len(y) > _MOST_EXACT_ROWS:
        return _on_inducing_points(kernel, U, y, score * len(y) / len(rows))
    inverse = _inverse_factor(kernel(U, U) + kernel.noise * np.eye(len(y)), kernel.variance)
    level, weights = _level_and_weights(inverse, y)
    return Surrogate(kernel, U, level, weights, inverse, score * len(y) / len(rows))
