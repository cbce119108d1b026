"""The backends on explicit features: random Fourier ones (Rahimi and Recht, 2007), or any map.

Sines and cosines at frequencies drawn from the kernel's spectrum, from `_bases/fourier.py`, are the
features of the linear model in `weights.py`.
"""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from sklearn.base import clone
from torch import Tensor

from scalegp._bases.basis import Basis
from scalegp._bases.fourier import FourierBasis, FourierDraw
from scalegp.backends._base import State
from scalegp.backends._lowrank.backend import LowRank
from scalegp.backends._lowrank.weights import Learnable
from scalegp.backends._problem import Prior, Problem
from scalegp.kernels._dot_product import FeatureCovariance, FeatureKernel, as_given, transformed

_FITTED_ROWS = 100_000


@dataclass(kw_only=True, eq=False, repr=False)
class RFF(LowRank):
    """Bayesian linear regression on random Fourier features. O(n D^2) time, O(D^2) memory.

    It takes stationary and periodic kernels, and their sums and products. With far more rows than
    features, its variance is too small away from the data.

    Args:
        n_features: D, rounded up to an even number.
        method: How the frequencies are drawn, as for `scalegp.features.RandomFourier`.
        max_iter, precision, error_bars, stretch: As for `VFE`.
    """

    name = "rff"
    _rigid = True
    _size = "n_features"

    n_features: int = 1024
    method: str = "iid"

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
        # Shapes change the distribution of the draw, not its scale, so they stay where the start
        # put them.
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


@dataclass(frozen=True)
class _MappedBasis(Basis):
    covariance: FeatureCovariance

    @property
    def size(self) -> int:
        return self.covariance.size

    def features(self, X: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
        return self.covariance.features(X).to(dtype)


@dataclass(kw_only=True, eq=False, repr=False)
class Features(LowRank):
    """Bayesian linear regression on the features of any scikit-learn transformer.

    The features take the place of a kernel, so leave `kernel` out. The fit learns the variance of
    their weights, and the noise. The model can be pickled but not saved, as it holds outside code.

    Args:
        transformer: A copy is fitted to up to 100,000 rows of X, in their own units. It does not
            see y, or the error bars would be too narrow.
        max_iter, precision, error_bars, stretch: As for `VFE`.
    """

    name = "features"

    transformer: Any = field(kw_only=False)

    def _with_own_kernel(self, problem: Problem) -> Problem:
        if isinstance(problem.kernel, FeatureKernel):
            return problem
        if not (problem.kernel is None or isinstance(problem.kernel, str)):
            raise ValueError("The features of this backend are its kernel, so leave kernel= out.")
        if not hasattr(self.transformer, "transform") or isinstance(self.transformer, type):
            raise TypeError(
                "Features takes a scikit-learn transformer, such as PolynomialCountSketch(), not "
                f"{self.transformer!r}."
            )
        if problem.scaling.level_numbers:
            raise ValueError(
                "Features takes only columns of numbers. Encode the categories first, in a "
                'Pipeline, or use backend="svgp".'
            )
        transformer = clone(self.transformer)
        unseeded = [
            name
            for name, value in transformer.get_params().items()
            if name.endswith("random_state") and value is None
        ]
        transformer.set_params(**dict.fromkeys(unseeded, problem.seed))
        rows = problem.rows.sample(_FITTED_ROWS, problem.seed)
        X = as_given(problem.scaling, rows.X)
        transformer.fit(X)
        size = transformed(transformer, X[:2]).shape[1]
        return replace(problem, kernel=FeatureKernel(transformer, size))

    def _basis_size(self, problem: Problem) -> int:
        return problem.kernel.n_features

    def _learnable(self, problem: Problem, prior: Prior) -> Learnable:
        basis = self._restore_basis(prior, {})
        return Learnable(prior, lambda dtype: basis, self._absorbs)

    def _restore_basis(self, prior: Prior, state: State) -> Basis:
        assert isinstance(prior.covariance, FeatureCovariance)
        return _MappedBasis(prior.covariance)
