"""Random Fourier features, in cosine and sine pairs (Rahimi and Recht, 2007).

    k(x, z) = s2 E[cos(w'(x - z))],      phi(x) = sqrt(2 s2 / D) [cos(W x), sin(W x)]

s2 is the kernel's variance, and the D/2 rows of W are draws of w from its spectral density.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from scalegp._bases.basis import Basis, Share
from scalegp._numerics.randomness import METHODS
from scalegp.kernels._covariance import Covariance
from scalegp.kernels._terms import Spectral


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

    @property
    def target(self) -> None:
        return None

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


class _DrawnFactor(NamedTuple):
    """One factor of a product of kernels, and its frequencies before any length scale."""

    kernel: Spectral
    draws: Tensor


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
        self._terms: list[list[_DrawnFactor]] = []
        for term, count in zip(spectrum, _shares(spectrum, n_pairs), strict=True):
            drawn = []
            for factor in term:
                randomness = source(count, len(factor.inputs), rng)
                drawn.append(_DrawnFactor(factor, factor.draw(randomness)))
            self._terms.append(drawn)

    def basis(self) -> FourierBasis:
        """The features at the kernel's current parameters."""
        frequencies = []
        amplitudes = []
        for term in self._terms:
            summed = torch.stack([kernel.frequencies(draws) for kernel, draws in term]).sum(0)
            variance = torch.stack([kernel.variance() for kernel, _ in term]).prod()
            n_pairs = len(summed)
            frequencies.append(summed)
            amplitudes.append((variance / n_pairs).sqrt().expand(n_pairs))
        return FourierBasis(torch.cat(frequencies), torch.cat(amplitudes))
