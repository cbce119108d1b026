"""Random Fourier features as a torch layer: `a [cos(W x), sin(W x)]`, with W learnable."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from scalegp._bases.fourier import FourierBasis
from scalegp._runtime.arguments import check_count
from scalegp.features._fourier import RandomFourier
from scalegp.kernels import RBF


class FourierLayer(torch.nn.Module):
    """Maps (..., n_inputs) to (..., n_features): cosines, then sines, of learnable frequencies.

    Frequencies overfit easily, so give them a small learning rate, or hold them at first with
    `layer.frequencies.requires_grad_(False)`.

    Args:
        n_inputs: The number of input columns.
        n_features: An even number of output columns.
        kernel: Whose spectrum the frequencies start from. By default an `RBF` with the length
            scale `sqrt(n_inputs)`, which suits standardised inputs.
        method: As for `RandomFourier`.
        random_state: Seeds the draw.
    """

    amplitudes: Tensor

    def __init__(
        self,
        n_inputs: int,
        n_features: int,
        kernel: Any = None,
        *,
        method: str = "sobol",
        random_state: Any = 0,
    ) -> None:
        super().__init__()
        if check_count("n_features", n_features) % 2 != 0:
            raise ValueError(f"n_features must be even, as they come in pairs, not {n_features}.")
        width = check_count("n_inputs", n_inputs)
        if kernel is None:
            kernel = RBF(n_inputs**0.5)
        # Standardising leaves these two rows as they are, so the frequencies suit raw inputs.
        unit_rows = np.outer([-1.0, 1.0], np.ones(width))
        features = RandomFourier(kernel, n_features, method=method, random_state=random_state)
        state = features.fit(unit_rows)._basis.state()
        dtype = torch.get_default_dtype()
        self.frequencies = torch.nn.Parameter(state["frequencies"].to(dtype))
        self.register_buffer("amplitudes", state["amplitudes"].to(dtype))

    def forward(self, X: Tensor) -> Tensor:
        return FourierBasis(self.frequencies, self.amplitudes).features(X, X.dtype)
