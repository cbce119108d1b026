"""The random Fourier feature backend."""

from torch import Tensor

from scalegp._bases.basis import Basis
from scalegp._bases.fourier import FourierBasis, FourierDraw
from scalegp.backends._lowrank.backend import LowRank
from scalegp.backends._lowrank.bound import Learnable
from scalegp.backends._problem import Prior, Problem


class RFF(LowRank):
    """Bayesian linear regression on random Fourier features. O(n D^2) time, O(D^2) memory.

    It takes stationary and periodic kernels, and their sums and products. With far more rows than
    features, its variance is too small away from the data.

    Args:
        n_features: D, rounded up to an even number.
        method: How the frequencies are drawn, as for `scalegp.features.RandomFourier`.
        max_iter, precision: As for `VFE`.
    """

    name = "rff"
    _rigid, _size = True, "n_features"

    def __init__(
        self,
        *,
        n_features: int = 1024,
        method: str = "iid",
        max_iter: int | None = None,
        precision: str = "auto",
    ) -> None:
        self.n_features = n_features
        self.method = method
        self.max_iter = max_iter
        self.precision = precision

    def _check(self, problem: Problem, prior: Prior) -> int:
        self._require_counts("n_features")
        if prior.covariance.spectrum() is None:
            raise ValueError(
                'The "rff" backend needs a kernel with a known spectral density, which Linear, '
                "Polynomial, Deep and GPyTorch kernels lack. This kernel works on the backends "
                '"exact", "fitc", "vfe", "svgp" and "vecchia". For a linear term, use '
                'mean="linear".'
            )
        return self.n_features

    def _learnable(self, problem: Problem, prior: Prior) -> Learnable:
        # Shapes change the law of the draw, not its scale, so they stay where the start put them.
        for parameter in prior.covariance.parameters():
            if parameter.role == "shape":
                parameter.value.requires_grad_(False)
        draw = FourierDraw(
            prior.covariance.spectrum() or [], self.n_features, self.method, problem.seed
        )
        return Learnable(prior, lambda dtype: draw.basis(), self._absorbs)

    def _settled(self, learnable: Learnable) -> "RFF":
        return self._changed(n_features=self.n_features + self.n_features % 2)

    def _restore_basis(self, prior: Prior, state: dict[str, Tensor]) -> Basis:
        return FourierBasis(state["frequencies"], state["amplitudes"])
