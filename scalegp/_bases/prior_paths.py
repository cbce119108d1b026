"""Functions drawn from a prior, for pathwise conditioning (Wilson and others, 2020).

    f(x) = sum_t phi_t(x)'v_t,      v_t ~ N(0, I)

t runs over the terms of the kernel. A term's features are the outer product of those of its
factors: exact ones for a finite factor, such as a linear one, and Fourier ones for all the rest.
"""

from functools import reduce
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from scalegp._bases.fourier import FourierBasis
from scalegp._numerics.randomness import Independent
from scalegp._runtime.memory import chunk_rows, require_matrix, spans
from scalegp.kernels._covariance import Covariance
from scalegp.kernels._terms import Finite, Spectral

_FREQUENCIES = 1024
_POOL_NUMBERS = 2**20  # the pool's frequencies times their columns
_TAIL_EMPHASIS = 3  # the power by which strata narrow towards the highest frequencies


def normal_like(other: Tensor, shape: tuple[int, ...], rng: np.random.Generator) -> Tensor:
    """Standard normal numbers, on the device of `other`."""
    return torch.from_numpy(rng.standard_normal(shape)).to(other)


def _waves(factors: list[Spectral], rng: np.random.Generator) -> FourierBasis:
    """Fourier features of a product of kernels, with far more than their share of fine ones.

    Between dense rows, only the spectrum's thin tail is left uncertain, and a plain draw would miss
    it. So a large pool is sorted by frequency, and cut into strata that narrow towards the top.
    """
    n_columns = sum(len(factor.inputs) for factor in factors)
    pool_size = max(_POOL_NUMBERS // n_columns, 16 * _FREQUENCIES)
    draws = [factor.draw(Independent(pool_size, len(factor.inputs), rng)) for factor in factors]
    highest_first = torch.cat(draws, 1).square().sum(1).argsort(descending=True).cpu().numpy()

    # Each stratum has one frequency for certain, and a growing share of the spare ones.
    steps = np.arange(_FREQUENCIES + 1)
    n_spare = pool_size - _FREQUENCIES
    edges = steps + (n_spare * (steps / _FREQUENCIES) ** _TAIL_EMPHASIS).astype(int)
    chosen = highest_first[rng.integers(edges[:-1], edges[1:])]

    parts = [factor.frequencies(draw[chosen]) for factor, draw in zip(factors, draws, strict=True)]
    variance = torch.stack([factor.variance() for factor in factors]).prod()
    stratum_shares = variance.new_tensor(np.diff(edges) / pool_size)
    return FourierBasis(reduce(torch.add, parts), (variance * stratum_shares).sqrt())


def _outer(first: Tensor, second: Tensor) -> Tensor:
    """Row by row: (n, a) and (n, b) give (n, a * b)."""
    return (first[:, :, None] * second[:, None]).flatten(1)


class _Term(NamedTuple):
    """The feature maps of a term's factors, and weights (their sizes' product, n_samples)."""

    maps: list[Finite]
    weights: Tensor

    def values(self, X: Tensor) -> Tensor:
        features = reduce(_outer, [feature_map.features(X) for feature_map in self.maps])
        return features @ self.weights


class PriorPaths:
    """`n_samples` fixed functions. `X` (n, d) is any example of the inputs."""

    @torch.no_grad()
    def __init__(
        self, covariance: Covariance, X: Tensor, n_samples: int, rng: np.random.Generator
    ) -> None:
        terms = covariance.terms()
        if terms is None:
            raise ValueError(
                "sample_paths needs a kernel with a spectral density or finite features, which "
                "this one lacks. Use sample_y for joint draws at given points."
            )
        self._n_samples = n_samples
        self._terms: list[_Term] = []
        for term in terms:
            maps: list[Finite] = list(term.finite)
            if term.stationary:
                maps.append(_waves(list(term.stationary), rng))
            size = int(np.prod([feature_map.size for feature_map in maps]))
            remedy = "Ask for fewer, or use sample_y."
            require_matrix(size, max(n_samples, 256), copies=3, what="The paths", remedy=remedy)
            self._terms.append(_Term(maps, normal_like(X, (size, n_samples), rng)))
        self.width = max(len(term.weights) for term in self._terms)

    def __call__(self, X: Tensor) -> Tensor:
        """Values (n, n_samples) at standardised inputs (n, d)."""
        return torch.cat([self._values(X[part]) for part in spans(len(X), chunk_rows(self.width))])

    def _values(self, X: Tensor) -> Tensor:
        return reduce(torch.add, [term.values(X) for term in self._terms])

    def observed(self, X: Tensor, noise: Tensor, rng: np.random.Generator) -> Tensor:
        """Values (n, n_samples) at X (n, d), with noise of these variances (n,)."""
        remedy = "Ask for fewer at a time."
        require_matrix(len(X), self._n_samples, copies=4, what="The paths", remedy=remedy)
        values = self(X)
        return values.addcmul_(
            noise.sqrt()[:, None], normal_like(X, (len(X), self._n_samples), rng)
        )
