"""The random Fourier feature backend (Rahimi and Recht, 2007).

Sines and cosines at frequencies drawn from the kernel's spectrum, from `_bases/fourier.py`, are
the features of the linear model in `weights.py`.
"""

from scalegp._bases.basis import Basis
from scalegp._bases.fourier import FourierBasis, FourierDraw
from scalegp.backends._lowrank.backend import LowRank
from scalegp.backends._lowrank.learnable import Learnable
from scalegp.backends._posterior import State
from scalegp.backends._prior import Prior
from scalegp.backends._problem import Problem


class RFF(LowRank):
    """Bayesian linear regression on random Fourier features. O(n D^2) time, O(D^2) memory.

    It takes stationary and periodic kernels, and their sums and products. With far more rows than
    features, its variance is too small away from the data.

    Args:
        n_features: D, rounded up to an even number.
        method: How the frequencies are drawn, as for `scalegp.features.RandomFourier`.
        max_iter, precision, error_bars: As for `VFE`.
    """

    name = "rff"
    _rigid = True
    _size = "n_features"

    def __init__(
        self,
        *,
        n_features: int = 1024,
        method: str = "iid",
        max_iter: int | None = None,
        precision: str = "auto",
        error_bars: str | None = None,
    ) -> None:
        self.n_features = n_features
        self.method = method
        self.max_iter = max_iter
        self.precision = precision
        self.error_bars = error_bars

    def _refusal(self, problem: Problem) -> str | None:
        if problem.bind(problem.given_kernel).covariance.spectrum() is None:
            return (
                "needs a kernel with a known spectral density, which only scalegp's own stationary "
                'and periodic kernels have. A linear term can be had from mean="linear"'
            )
        return super()._refusal(problem)

    def _basis_size(self, problem: Problem) -> int:
        self._require_counts("n_features")
        return self.n_features

    def _learnable(self, problem: Problem, prior: Prior) -> Learnable:
        # Shapes change the law of the draw, not its scale, so they stay where the start put them.
        for parameter in prior.covariance.parameters():
            if parameter.role == "shape":
                parameter.value.requires_grad_(False)
        spectrum = prior.covariance.spectrum()
        assert spectrum is not None
        draw = FourierDraw(spectrum, self.n_features, self.method, problem.seed)
        return Learnable(prior, lambda dtype: draw.basis(), self._absorbs)

    def _settled(self, learnable: Learnable) -> "RFF":
        return self._changed(n_features=self.n_features + self.n_features % 2)

    def _restore_basis(self, prior: Prior, state: State) -> Basis:
        return FourierBasis(state["frequencies"], state["amplitudes"])
