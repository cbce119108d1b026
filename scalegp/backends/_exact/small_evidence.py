"""The formulas of `evidence.py` for a few hundred rows, where torch's overhead would dominate.

The algebra runs in LAPACK, and each pair of rows is visited once. With `G = A A' - C^-1`, a factor
with coordinates U and slopes S, times the rest R of its term, has the gradient

    d evidence / dU = P U - diag(P 1) U,      P = G * R * S, entry by entry.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from scipy.linalg import lapack
from scipy.spatial.distance import pdist, squareform
from torch import Tensor

from scalegp._data.rows import Batch
from scalegp._numerics.linalg import SMALLEST_PIVOT
from scalegp._numerics.parameters import ParameterVector
from scalegp.backends._prior import Prior
from scalegp.backends._trend_estimate import log_density, trend_and_target
from scalegp.kernels._radial import weighted_offsets
from scalegp.kernels._terms import Factor, Term

_MOST_ROWS = 300

# Tensors that depend on the parameters, each with the evidence's derivative by it.
_Derivatives = list[tuple[Tensor, np.ndarray]]


class _FactorValues:
    """A factor's correlations for each pair of rows, in the order of `pdist`."""

    def __init__(self, factor: Factor, X: Tensor, with_gradient: bool) -> None:
        profile = factor.profile
        self._stretch = profile.stretch
        self._coordinates = factor.embed(X)
        self._stretched = self._coordinates.detach().numpy() * self._stretch
        distances = torch.from_numpy(pdist(self._stretched))
        self._alpha = factor.alpha() if with_gradient else None
        if self._alpha is not None:
            self._by_alpha = profile.by_alpha(distances).numpy()
        values, self._slopes = profile(distances, with_gradient)
        self.correlations = values.numpy()

    def derivatives(self, by_correlations: np.ndarray) -> _Derivatives:
        """From the evidence's derivative by each pair's correlation."""
        assert self._slopes is not None
        U = torch.from_numpy(self._stretched)
        P = torch.from_numpy(squareform(by_correlations * self._slopes.numpy(), checks=False))
        found = [(self._coordinates, self._stretch * weighted_offsets(P, U, U).numpy())]
        if self._alpha is not None:
            found.append((self._alpha, by_correlations @ self._by_alpha))
        return found


class _TermValues:
    """A term's variance, and its correlations for each pair of rows."""

    def __init__(self, term: Term, X: Tensor, with_gradient: bool) -> None:
        self._variance = term.variance()
        self._factors = [_FactorValues(factor, X, with_gradient) for factor in term.factors]
        self.variance = self._variance.item()
        self.correlations = self._factors[0].correlations
        for factor in self._factors[1:]:
            self.correlations = self.correlations * factor.correlations

    def derivatives(self, by_pairs: np.ndarray, by_diagonal: np.ndarray) -> _Derivatives:
        """From the evidence's derivatives by each pair's covariance, and by the whole diagonal."""
        found = [(self._variance, by_pairs @ self.correlations + by_diagonal)]
        for factor in self._factors:
            by_correlations = by_pairs * self.variance
            for other in self._factors:
                if other is not factor:
                    by_correlations *= other.correlations
            found += factor.derivatives(by_correlations)
        return found


class _Solution(NamedTuple):
    """L, and the QR decomposition of `L^-1 [H, y]` and the trend's prior, as LAPACK packs it."""

    factor: np.ndarray
    packed: np.ndarray
    reflectors: np.ndarray

    def restricted_evidence(self) -> float:
        # R's diagonal is that of the trend's factor, and then the length of the residual.
        lengths = np.abs(self.packed.diagonal())
        log_determinant = 2 * np.log(self.factor.diagonal()).sum()
        log_evidence = log_density(lengths[-1] ** 2, log_determinant, len(self.factor))
        return log_evidence - float(np.log(lengths[:-1]).sum())

    def by_covariance(self) -> np.ndarray:
        """G, on and above the diagonal only. Overwrites L."""
        projection = lapack.dorgqr(self.packed, self.reflectors)[0][: len(self.factor)]
        # The last column of Q is the residual at unit length.
        projection[:, -1] *= self.packed.diagonal()[-1]
        A = lapack.dtrtrs(self.factor, projection, lower=True, trans=1)[0]
        return A @ A.T - lapack.dpotri(self.factor, lower=True, overwrite_c=True)[0].T


@dataclass(frozen=True)
class SmallEvidence:
    """Its answers are None where the matrix needs jitter. `columns` is `[H, y]`."""

    prior: Prior
    data: Batch
    terms: list[Term]
    columns: np.ndarray
    prior_rows: np.ndarray

    @classmethod
    def of(cls, prior: Prior, data: Batch) -> "SmallEvidence | None":
        """None unless the rows are few and on the CPU, and all the kernel's terms are radial."""
        if not (data.X.is_cpu and prior.trend.size < len(data.y) <= _MOST_ROWS):
            return None
        terms = prior.covariance.terms()
        if terms is None or not all(term.is_radial for term in terms):
            return None
        columns = trend_and_target(prior, data)
        return cls(prior, data, terms, columns.numpy(), prior.trend.prior_rows(columns).numpy())

    def _solve(self, terms: list[_TermValues], noise: Tensor) -> _Solution | None:
        pairs = terms[0].variance * terms[0].correlations
        for term in terms[1:]:
            pairs += term.variance * term.correlations
        matrix = squareform(pairs, checks=False)
        variance = sum(term.variance for term in terms)
        diagonal = variance + noise.detach().numpy()
        np.fill_diagonal(matrix, diagonal)
        factor, failed = lapack.dpotrf(matrix.T, lower=True, overwrite_a=True)
        if failed or not (factor.diagonal() ** 2 > SMALLEST_PIVOT * diagonal).all():
            return None
        whitened = lapack.dtrtrs(factor, self.columns, lower=True)[0]
        packed, reflectors, *_ = lapack.dgeqrf(np.concatenate([whitened, self.prior_rows]))
        return _Solution(factor, packed, reflectors)

    @torch.no_grad()
    def value(self) -> float | None:
        """The restricted log evidence."""
        terms = [_TermValues(term, self.data.X, with_gradient=False) for term in self.terms]
        solution = self._solve(terms, self.prior.noise_of(self.data))
        return None if solution is None else solution.restricted_evidence()

    def with_gradient(self, vector: ParameterVector) -> tuple[float, np.ndarray] | None:
        """The same, and its gradient in the entries of `vector`."""
        terms = [_TermValues(term, self.data.X, with_gradient=True) for term in self.terms]
        noise = self.prior.noise_of(self.data)
        solution = self._solve(terms, noise)
        if solution is None:
            return None
        value = solution.restricted_evidence()
        G = solution.by_covariance()
        # A pair stands for two entries of the matrix, which cancels the half in the formula.
        by_pairs = squareform(G, checks=False)
        by_diagonal = G.trace() / 2
        derivatives = [(noise, G.diagonal() / 2)]
        for term in terms:
            derivatives += term.derivatives(by_pairs, by_diagonal)
        outputs = [output for output, _ in derivatives]
        cotangents = [torch.from_numpy(np.asarray(derivative)) for _, derivative in derivatives]
        return value, vector.gradient(outputs, cotangents)
