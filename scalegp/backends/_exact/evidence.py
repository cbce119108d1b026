"""The exact GP's restricted log evidence and its gradient (Rasmussen and Williams, 2006, 5.4).

    d evidence = tr((A A' - C^-1) dC) / 2,      A = L^-T [basis, residual]

`C = L L'` is the covariance of y, and `basis` and `residual` are those of the trend's `Projection`.
"""

import numpy as np
import torch
from torch import Tensor

from scalegp._data.rows import Batch
from scalegp._numerics.linalg import invert_lower
from scalegp._numerics.parameters import ParameterVector
from scalegp._runtime.memory import spans
from scalegp.backends._exact.posterior import BAND_ROWS, dense_evidence, estimate_trend, factorise
from scalegp.backends._exact.small_evidence import SmallEvidence
from scalegp.backends._prior import Prior

# Every part of a kernel keeps matrices of its own for its gradient. Beyond this many rows, such a
# kernel is evaluated a second time instead, so that memory does not grow with its parts.
_GRAPHS_UP_TO = 1000


def _keeps_graphs(prior: Prior, n_rows: int) -> bool:
    """Whether the kernel's autograd graphs are small enough to keep until the gradient."""
    factor = prior.covariance.single_factor()
    is_one_radial_kernel = factor is not None and factor.profile.distance == "euclidean"
    return is_one_radial_kernel or n_rows <= _GRAPHS_UP_TO


def dense_objective(prior: Prior, data: Batch, vector: ParameterVector) -> tuple[float, np.ndarray]:
    """The restricted log evidence and its gradient, for any kernel on any device.

    Only the lower triangle of `A A' - C^-1` is formed, one band of rows at a time.
    """
    keeps_graphs = _keeps_graphs(prior, len(data.y))
    bands: list[Tensor] = []
    with torch.set_grad_enabled(keeps_graphs):
        factor, _ = factorise(prior, data, bands if keeps_graphs else None)
    estimate, projection = estimate_trend(prior, data, factor)
    inverse = invert_lower(factor)
    del factor
    A = inverse.T @ torch.cat([projection.basis, projection.residual[:, None]], 1)

    by_bands = []
    by_noise = A.new_zeros(len(A))
    gradient = np.zeros(vector.size)
    for part in spans(len(A), BAND_ROWS):
        below = inverse[part.start :]
        by_band = A[part] @ A[: part.stop].T
        by_band.addmm_(below[:, part].T, below[:, : part.stop], alpha=-1)
        # Entries left of the diagonal block stand for their mirror images too, so are not halved.
        by_noise[part] = by_band[:, part].mul_(0.5).diagonal()
        if keeps_graphs:
            by_bands.append(by_band)
        else:
            band = prior.covariance.matrix(data.X[part], data.X[: part.stop])
            gradient += vector.gradient([band], [by_band])
    gradient += vector.gradient([*bands, prior.noise_of(data)], [*by_bands, by_noise])
    return estimate.restricted, gradient


class ExactEvidence:
    """The restricted log evidence of `data` at the present parameters, by the quickest route."""

    def __init__(self, prior: Prior, data: Batch, vector: ParameterVector) -> None:
        self._prior = prior
        self._data = data
        self._vector = vector
        self._small = SmallEvidence.of(prior, data)

    def value(self) -> float:
        found = None if self._small is None else self._small.value()
        return dense_evidence(self._prior, self._data) if found is None else found

    def __call__(self) -> tuple[float, np.ndarray]:
        """With its gradient in the entries of the vector."""
        found = None if self._small is None else self._small.with_gradient(self._vector)
        return found or dense_objective(self._prior, self._data, self._vector)
