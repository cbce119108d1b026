"""Random Fourier features, in cosine and sine pairs (Rahimi and Recht, 2007)."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from scalegp._bases.basis import Basis
from scalegp._numerics.randomness import METHODS
from scalegp.kernels._covariance import Spectral


class _Waves(torch.autograd.Function):
    """`[cos(phase), sin(phase)] * amplitude`, whose gradient needs only its own output."""

    @staticmethod
    def forward(ctx: Any, phase: Tensor, amplitude: Tensor) -> Tensor:
        waves = phase.new_empty((*phase.shape[:-1], 2, phase.shape[-1]))
        torch.mul(phase.cos(), amplitude, out=waves[..., 0, :])
        torch.mul(phase.sin(), amplitude, out=waves[..., 1, :])
        ctx.save_for_backward(waves, amplitude)
        return waves

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        waves, amplitude = ctx.saved_tensors
        (cos, sin), (to_cos, to_sin) = waves.unbind(-2), grad.unbind(-2)
        to_phase = (to_sin * cos).addcmul_(to_cos, sin, value=-1)
        return to_phase, (grad * waves).sum_to_size(amplitude.shape) / amplitude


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

    def state(self) -> dict[str, Tensor]:
        return {"frequencies": self.frequencies, "amplitudes": self.amplitudes}


class FourierDraw:
    """One draw from a spectrum, which stays the same while length scales and variances change.

    Each term of a sum gets an equal share of the frequencies; those of a product add.
    """

    def __init__(
        self, spectrum: list[list[Spectral]], n_features: int, method: str, seed: int
    ) -> None:
        if not isinstance(method, str) or method not in METHODS:
            raise ValueError(f"method must be one of {list(METHODS)}, not {method!r}.")
        source = METHODS[method]
        if source.needs_isotropy and not all(f.isotropic for term in spectrum for f in term):
            raise ValueError(
                f'method="{method}" needs an isotropic kernel, which Laplacian and Periodic are '
                'not. Use "sobol" or "iid".'
            )
        pairs = -(-n_features // 2)
        if pairs < len(spectrum):
            raise ValueError(
                f"This kernel has {len(spectrum)} terms, so it needs n_features of at least "
                f"{2 * len(spectrum)}, not {n_features}."
            )
        rng = np.random.default_rng(seed)
        counts = [len(part) for part in np.array_split(range(pairs), len(spectrum))]
        self._terms = [
            [(factor, factor.draw(source(count, len(factor.inputs), rng))) for factor in term]
            for term, count in zip(spectrum, counts, strict=True)
        ]

    def basis(self) -> FourierBasis:
        """The features at the kernel's current parameters."""
        frequencies, amplitudes = [], []
        for term in self._terms:
            summed = torch.stack([factor.frequencies(draws) for factor, draws in term]).sum(0)
            variance = torch.stack([factor.variance() for factor, _ in term]).prod()
            frequencies.append(summed)
            amplitudes.append((variance / len(summed)).sqrt().expand(len(summed)))
        return FourierBasis(torch.cat(frequencies), torch.cat(amplitudes))
