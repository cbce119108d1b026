"""Random Fourier features, in cosine and sine pairs (Rahimi and Recht, 2007).

    k(x, z) = s2 E[cos(w'(x - z))],      phi(x) = sqrt(2 s2 / D) [cos(W x), sin(W x)]

s2 is the kernel's variance, and the D/2 rows of W are draws of w from its spectral density.

They also give functions drawn from a prior, for pathwise conditioning (Wilson and others, 2020):

    f(x) = sum_t phi_t(x)'v_t,      v_t ~ N(0, I)

t runs over the terms of the kernel. A term's features are the outer product of those of its
factors: exact ones for a finite factor, such as a linear one, and Fourier ones for all the rest.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from scalegp._bases.basis import Basis, Share
from scalegp._numerics.randomness import METHODS, Tailed
from scalegp._runtime.devices import on_host
from scalegp._runtime.memory import chunk_rows, require_matrix, spans
from scalegp.kernels._covariance import Covariance, Factor, Finite, InputMap, Spectral, Term
from scalegp.kernels._profiles import Family

_FREQUENCIES = 1024
_POOL_NUMBERS = 2**19  # the pool's frequencies times their columns
_TAIL_EMPHASIS = 5  # the power by which strata narrow towards the highest frequencies
_LEAST_STRATUM = 1e-8  # in a thinner one, a rough kernel's waves would be lost to rounding


class _Waves(torch.autograd.Function):
    """`[cos(phase), sin(phase)] * amplitude`, whose gradient needs only its own output."""

    @staticmethod
    def forward(ctx: Any, phase: Tensor, amplitude: Tensor) -> Tensor:
        """(..., 2, D/2), from phases (..., D/2) and amplitudes (D/2,)."""
        waves = phase.new_empty((*phase.shape[:-1], 2, phase.shape[-1]))
        torch.mul(phase.cos(), amplitude, out=waves[..., 0, :])
        torch.mul(phase.sin(), amplitude, out=waves[..., 1, :])
        ctx.save_for_backward(waves, amplitude)
        return waves

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        waves, amplitude = ctx.saved_tensors
        cos, sin = waves.unbind(-2)
        grad_cos, grad_sin = grad.unbind(-2)
        grad_phase = (grad_sin * cos).addcmul_(grad_cos, sin, value=-1)
        grad_amplitude = (grad * waves).sum_to_size(amplitude.shape) / amplitude
        return grad_phase, grad_amplitude


@dataclass(frozen=True)
class FourierBasis(Basis):
    """`frequencies` (D/2, d) for standardised inputs, and an amplitude (D/2,) for each."""

    frequencies: Tensor
    amplitudes: Tensor

    @property
    def size(self) -> int:
        return 2 * len(self.frequencies)

    def features(self, X: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
        phase = X.to(dtype) @ self.frequencies.to(X.device, dtype).T
        return _Waves.apply(phase, self.amplitudes.to(phase)).flatten(-2)

    def shares(self, summands: list[Covariance], X: Tensor) -> Iterator[Share]:
        """Each frequency was drawn for one summand, in the order of `FourierDraw`."""
        spectra = [summand.spectrum() or [] for summand in summands]
        terms = [term for spectrum in spectra for term in spectrum]
        owner_of_term = np.repeat(range(len(spectra)), [len(spectrum) for spectrum in spectra])
        owner_of_pair = np.repeat(owner_of_term, _shares(terms, len(self.frequencies)))
        owners = torch.from_numpy(np.tile(owner_of_pair, 2)).to(X.device)
        features = self.features(X)
        for owner in range(len(summands)):
            yield Share(features * (owners == owner), X.new_zeros(len(X)))

    def state(self) -> dict[str, Tensor]:
        return {"frequencies": self.frequencies, "amplitudes": self.amplitudes}


def _shares(spectrum: list[list[Spectral]], n_pairs: int) -> list[int]:
    """How many frequencies each term gets. One is enough for a constant term."""
    varies = np.array([not all(factor.is_constant for factor in term) for term in spectrum])
    sharing = np.flatnonzero(varies) if varies.any() else np.arange(len(spectrum))
    n_shared = n_pairs - (len(spectrum) - len(sharing))
    counts = np.ones(len(spectrum), int)
    counts[sharing] = [len(share) for share in np.array_split(range(n_shared), len(sharing))]
    return counts.tolist()


class FourierDraw:
    """One draw from a spectrum, which stays the same while length scales and variances change.

    Each term of a sum gets an equal share of the frequencies; those of a product add. `spectrum`
    lists the terms, and each term its factors.
    """

    def __init__(
        self, spectrum: list[list[Spectral]], n_features: int, method: str, seed: int
    ) -> None:
        if not isinstance(method, str) or method not in METHODS:
            raise ValueError(f"method must be one of {list(METHODS)}, not {method!r}.")
        source = METHODS[method]
        isotropic = all(factor.isotropic for term in spectrum for factor in term)
        if source.needs_isotropy and not isotropic:
            raise ValueError(
                f'method="{method}" needs an isotropic kernel, which Laplacian and Periodic are '
                'not. Use "sobol" or "iid".'
            )
        n_pairs = (n_features + 1) // 2
        if n_pairs < len(spectrum):
            raise ValueError(
                f"This kernel has {len(spectrum)} terms, so it needs n_features of at least "
                f"{2 * len(spectrum)}, not {n_features}."
            )
        rng = np.random.default_rng(seed)
        # Each term, with its factors' frequencies before any length scale.
        self._terms = [
            (Term(tuple(term)), [one.draw(source(count, len(one.inputs), rng)) for one in term])
            for term, count in zip(spectrum, _shares(spectrum, n_pairs), strict=True)
        ]

    def basis(self) -> FourierBasis:
        """The features at the kernel's current parameters."""
        frequencies, amplitudes = [], []
        for term, draws in self._terms:
            each = [one.frequencies(own) for one, own in zip(term.stationary, draws, strict=True)]
            frequencies.append(torch.stack(each).sum(0))
            amplitudes.append((term.variance() / len(each[0])).sqrt().expand(len(each[0])))
        return FourierBasis(torch.cat(frequencies), torch.cat(amplitudes))


@dataclass(frozen=True)
class PositiveBasis(Basis):
    """Positive random features of the RBF kernel (Choromanski and others, 2021).

        phi(x) = s / sqrt(D) exp(G u - |u|^2),      E phi(x)'phi(z) = s^2 exp(-|u - v|^2 / 2)

    u and v are x and z in length scales from the rows' mean, and G (D, d) is standard normal.
    """

    factor: Factor
    draws: Tensor

    @classmethod
    def of(cls, covariance: Covariance, X: Tensor, size: int, seed: int) -> "PositiveBasis":
        """X (n, d) is any example of the inputs."""
        factor = covariance.single_factor()
        if factor is None or factor.is_constant or factor.profile.family != Family.GAUSSIAN:
            raise ValueError('method="positive" takes a single RBF kernel. Use "sobol" or "iid".')
        width = factor.embed(X).shape[1]
        # Each draw with its mirror image, which lowers the variance.
        half = np.random.default_rng(seed).standard_normal(((size + 1) // 2, width))
        return cls(factor, torch.from_numpy(np.r_[half, -half][:size]))

    @property
    def size(self) -> int:
        return len(self.draws)

    def features(self, X: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
        u = self.factor.embed(X)
        exponents = u @ self.draws.T - u.square().sum(-1, keepdim=True)
        return ((self.factor.variance() / self.size).sqrt() * exponents.exp()).to(dtype)


def normal_like(other: Tensor, shape: tuple[int, ...], rng: np.random.Generator) -> Tensor:
    """Standard normal numbers, on the device of `other`."""
    return torch.from_numpy(rng.standard_normal(shape)).to(other)


class _MappedWaves(NamedTuple):
    """Fourier features of several maps of the inputs, side by side. None is the identity."""

    maps: list[InputMap | None]
    basis: FourierBasis

    @property
    def size(self) -> int:
        return self.basis.size

    def features(self, X: Tensor) -> Tensor:
        return self.basis.features(torch.cat([one(X) if one else X for one in self.maps], 1))


def _weight_above(frequencies: Tensor, weights: np.ndarray) -> np.ndarray:
    """For each of the frequencies (n, d), the total `weights` (n,) of those at least as high."""
    falling = on_host(frequencies.square().sum(1)).argsort()[::-1]
    totals = np.empty_like(weights)
    totals[falling] = weights[falling].cumsum()
    return totals


def _waves(factors: tuple[Spectral, ...], rng: np.random.Generator) -> Finite:
    """Fourier features of a product of kernels, with far more than their share of fine ones.

    Between dense rows, only the spectrum's thin tail is left uncertain, and a plain draw would miss
    it. So a large pool is sorted by frequency, and cut into strata that narrow towards the top.
    """
    n_columns = sum(len(factor.inputs) for factor in factors)
    pool_size = max(_POOL_NUMBERS // n_columns, 16 * _FREQUENCIES)
    sources = [Tailed(pool_size, len(factor.inputs), rng) for factor in factors]
    pools = [f.frequencies(f.draw(source)) for f, source in zip(factors, sources, strict=True)]
    weights = np.prod([source.weights for source in sources], 0)
    # A wave is rare if it is so in any factor, whose scales need not compare.
    highest_first = np.prod([_weight_above(pool, weights) for pool in pools], 0).argsort()

    # The strata's edges are shares of the whole spectrum, and each gives one frequency.
    steps = np.arange(_FREQUENCIES + 1)
    edges = (steps / _FREQUENCIES) ** _TAIL_EMPHASIS + _LEAST_STRATUM * steps
    edges /= edges[-1]
    totals = weights[highest_first].cumsum()
    chosen = highest_first[totals.searchsorted(totals[-1] * rng.uniform(edges[:-1], edges[1:]))]

    by_map: dict[InputMap | None, Tensor] = {}
    for factor, pool in zip(factors, pools, strict=True):
        by_map[factor.input_map] = pool[chosen] + by_map.get(factor.input_map, 0)
    variance = Term(factors).variance()
    stratum_shares = variance.new_tensor(np.diff(edges))
    basis = FourierBasis(torch.cat([*by_map.values()], 1), (variance * stratum_shares).sqrt())
    return _MappedWaves([*by_map], basis)


def outer_by_row(first: Tensor, second: Tensor) -> Tensor:
    """Row by row: (n, a) and (n, b) give (n, a * b)."""
    return (first[:, :, None] * second[:, None]).flatten(1)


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
        # For each term, its factors' maps, and weights (the product of their sizes, n_samples).
        self._terms: list[tuple[list[Finite], Tensor]] = []
        for term in terms:
            maps: list[Finite] = list(term.finite)
            if term.stationary:
                maps.append(_waves(term.stationary, rng))
            size = int(np.prod([feature_map.size for feature_map in maps]))
            remedy = "Ask for fewer, or use sample_y."
            require_matrix(size, max(n_samples, 256), copies=3, what="The paths", remedy=remedy)
            self._terms.append((maps, normal_like(X, (size, n_samples), rng)))
        self.width = max(len(weights) for _, weights in self._terms)

    def __call__(self, X: Tensor) -> Tensor:
        """Values (n, n_samples) at standardised inputs (n, d)."""
        return torch.cat([self._values(X[part]) for part in spans(len(X), chunk_rows(self.width))])

    def _values(self, X: Tensor) -> Tensor:
        terms = (
            reduce(outer_by_row, [one.features(X) for one in maps]) @ v for maps, v in self._terms
        )
        return reduce(torch.add, terms)

    def observed(self, X: Tensor, noise: Tensor, rng: np.random.Generator) -> Tensor:
        """Values (n, n_samples) at X (n, d), with noise of these variances (n,)."""
        remedy = "Ask for fewer at a time."
        require_matrix(len(X), self._n_samples, copies=4, what="The paths", remedy=remedy)
        values = self(X)
        return values.addcmul_(noise.sqrt()[:, None], normal_like(X, values.shape, rng))
