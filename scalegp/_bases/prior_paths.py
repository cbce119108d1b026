"""Functions drawn from a prior, for pathwise conditioning (Wilson and others, 2020)."""

from functools import reduce

import numpy as np
import torch
from torch import Tensor

from scalegp._bases.fourier import FourierBasis
from scalegp._numerics.linalg import spans
from scalegp._numerics.memory import chunk_rows, require_matrix
from scalegp._numerics.randomness import Independent
from scalegp.kernels._covariance import Covariance, Finite, Spectral

_FREQUENCIES = 1024
_POOL_NUMBERS = 2**20
_TAIL_EMPHASIS = 3


def normal_like(other: Tensor, shape: tuple[int, ...], rng: np.random.Generator) -> Tensor:
    """Standard normal numbers, on the device of `other`."""
    return torch.from_numpy(rng.standard_normal(shape)).to(other)


def _waves(factors: list[Spectral], rng: np.random.Generator) -> FourierBasis:
    """Fourier features of a product of kernels, with far more than their share of fine ones.

    Between dense rows, only the spectrum's thin tail is left uncertain, and a plain draw would miss
    it. So a large pool is sorted by frequency, and cut into strata that narrow towards the top.
    """
    size = max(_POOL_NUMBERS // sum(len(f.inputs) for f in factors), 16 * _FREQUENCIES)
    draws = [factor.draw(Independent(size, len(factor.inputs), rng)) for factor in factors]
    order = torch.cat(draws, 1).square().sum(1).argsort(descending=True).cpu().numpy()
    steps = np.arange(_FREQUENCIES + 1)
    edges = steps + ((size - _FREQUENCIES) * (steps / _FREQUENCIES) ** _TAIL_EMPHASIS).astype(int)
    chosen = order[rng.integers(edges[:-1], edges[1:])]
    frequencies = sum(f.frequencies(draw[chosen]) for f, draw in zip(factors, draws, strict=True))
    variance = torch.stack([factor.variance() for factor in factors]).prod()
    assert isinstance(frequencies, Tensor)
    return FourierBasis(frequencies, (variance * variance.new_tensor(np.diff(edges) / size)).sqrt())


def _outer(first: Tensor, second: Tensor) -> Tensor:
    return (first[:, :, None] * second[:, None]).flatten(1)


class PriorPaths:
    """`n_samples` fixed functions. `X` (n, d) is any example of the inputs."""

    @torch.no_grad()
    def __init__(
        self, covariance: Covariance, X: Tensor, n_samples: int, rng: np.random.Generator
    ) -> None:
        expansion = covariance.expansion()
        if expansion is None:
            raise ValueError(
                "sample_paths needs a kernel with a spectral density or finite features, which "
                "GPyTorch and deep kernels lack. Use sample_y for joint draws at given points."
            )
        self._terms, self._n_samples = [], n_samples
        for term in expansion:
            maps: list[Finite] = [factor for factor in term if isinstance(factor, Finite)]
            if spectral := [factor for factor in term if not isinstance(factor, Finite)]:
                maps.append(_waves(spectral, rng))
            size, remedy = int(np.prod([m.size for m in maps])), "Ask for fewer, or use sample_y."
            require_matrix(size, max(n_samples, 256), copies=3, what="The paths", remedy=remedy)
            self._terms.append((maps, normal_like(X, (size, n_samples), rng)))
        self.width = max(len(weights) for _, weights in self._terms)

    def __call__(self, X: Tensor) -> Tensor:
        """Values (n, n_samples) at X (n, d)."""
        return torch.cat([self._values(X[part]) for part in spans(len(X), chunk_rows(self.width))])

    def _values(self, X: Tensor) -> Tensor:
        parts = [reduce(_outer, [m.features(X) for m in maps]) @ w for maps, w in self._terms]
        return reduce(torch.add, parts)

    def observed(self, X: Tensor, noise: Tensor, rng: np.random.Generator) -> Tensor:
        """Values at X with noise of these variances (n,)."""
        remedy = "Ask for fewer at a time."
        require_matrix(len(X), self._n_samples, copies=4, what="The paths", remedy=remedy)
        return self(X).addcmul_(
            noise.sqrt()[:, None], normal_like(X, (len(X), self._n_samples), rng)
        )
