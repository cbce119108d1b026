"""Random Fourier features (Rahimi and Recht, 2007).

With m frequencies w_j drawn from the spectral density of a kernel of variance s^2,

    phi(x) = s / sqrt(m) [cos(w_1'x), ..., cos(w_m'x), sin(w_1'x), ..., sin(w_m'x)]

and the expectation of `phi(x)' phi(z)` is `k(x, z)`.
"""

from typing import Any

from torch import Tensor

from scalegp._bases.basis import Basis
from scalegp._bases.fourier import FourierDraw
from scalegp._bases.positive import PositiveBasis
from scalegp._data.rows import Rows
from scalegp._runtime.memory import require_matrix
from scalegp.features._feature_map import FeatureMap
from scalegp.kernels._covariance import Covariance


class RandomFourier(FeatureMap):
    """Random Fourier features of a stationary or periodic kernel. They are unbiased for it.

    Args:
        kernel: From `scalegp.kernels`; `RBF()` by default. A length scale left as `None` comes
            from the median distance between rows, and a variance is 1.
        n_features: How many columns to make.
        method: How the frequencies are drawn: `"sobol"`, `"iid"`, or for isotropic kernels
            `"orthogonal"` or `"fastfood"`. All are applied as one dense product. For an RBF kernel,
            `"positive"` gives exponentials in place of waves, so that no kernel value is negative.
        random_state: Seeds the draw.

    Attributes:
        kernel_: The kernel, with every number filled in.
    """

    def __init__(
        self,
        kernel: Any = None,
        n_features: int = 1024,
        *,
        method: str = "sobol",
        random_state: Any = 0,
    ) -> None:
        self.kernel = kernel
        self.n_features = n_features
        self.method = method
        self.random_state = random_state

    def _make_basis(self, covariance: Covariance, rows: Rows, seed: int) -> Basis:
        spectrum = covariance.spectrum()
        if spectrum is None:
            raise ValueError(
                "Random Fourier features need a kernel with a spectral density, which only "
                "scalegp's own stationary and periodic kernels have. Use Nystrom."
            )
        require_matrix(
            self.n_features,
            self._scaling.n_columns + 256,
            copies=4,
            what="The frequencies",
            remedy="Ask for fewer.",
        )
        if self.method == "positive":
            return PositiveBasis.of(covariance, rows.sample(1, seed).X, self.n_features, seed)
        return FourierDraw(spectrum, self.n_features, self.method, seed).basis()

    def _most_features(self) -> int:
        return self.n_features

    def _features(self, X: Tensor) -> Tensor:
        features = self._basis.features(X)
        one_too_many = self._n_features_out < self._basis.size
        if one_too_many:
            # The last cosine and sine become their sum, which is unbiased on its own.
            last_cosine = self._basis.size // 2 - 1
            features[:, last_cosine] += features[:, -1]
        return features[:, : self._n_features_out]
