"""The two feature maps, on the bases that the backends use."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin, clone
from sklearn.utils.validation import check_is_fitted, column_or_1d
from torch import Tensor

from scalegp._bases.basis import Basis
from scalegp._bases.fourier import FourierDraw
from scalegp._bases.landmarks import check_method, choose_landmarks, given_landmarks
from scalegp._bases.nystrom import NystromBasis
from scalegp._data.rows import ArrayRows, Rows
from scalegp._data.scaling import Scaling
from scalegp._estimator import validation
from scalegp._numerics.linalg import spans
from scalegp._numerics.memory import chunk_rows, require_matrix
from scalegp._numerics.parameters import as_tensor
from scalegp._numerics.threads import serial_blas
from scalegp.backends._problem import SAMPLE_ROWS
from scalegp.kernels import RBF
from scalegp.kernels._covariance import Context, Covariance
from scalegp.kernels._kernel import bind

_EXACT_UP_TO = 2000


def bound_kernel(
    owner: BaseEstimator, kernel: Any, X: np.ndarray, y: np.ndarray | None, seed: int
) -> tuple[Covariance, Scaling, Rows]:
    """The kernel with its missing numbers taken from X, and the standardised rows."""
    raw = ArrayRows(X, np.broadcast_to(0.0, len(X)) if y is None else y)
    of_rows = Scaling.of(raw, None, False, tuple(getattr(owner, "feature_names_in_", ())) or None)
    scaling = Scaling(of_rows.centre, of_rows.scale, names=of_rows.names)
    rows = raw.mapped(scaling)
    context = Context(scaling, rows.sample(SAMPLE_ROWS, seed)[:2], unit_variances=True)
    return bind(RBF() if kernel is None else kernel, context), scaling, rows


class FeatureMap(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Features whose dot products approximate a kernel."""

    kernel: Any
    n_features: int
    random_state: Any

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    @abstractmethod
    def _make_basis(self, covariance: Covariance, rows: Rows, seed: int) -> Basis: ...

    def _strata(self, y: Any, n_rows: int) -> np.ndarray | None:
        return None

    def fit(self, X: ArrayLike, y: ArrayLike | None = None) -> Self:
        """Draw the map for inputs (n, d). Nothing is optimised."""
        validation.check_count("n_features", self.n_features)
        seed = validation.draw_seed(self.random_state)
        X = validation.check_inputs(self, X, reset=True, geographic=False)
        with torch.no_grad(), serial_blas():
            strata = self._strata(y, len(X))
            covariance, self._scaling, rows = bound_kernel(self, self.kernel, X, strata, seed)
            self._basis = self._make_basis(covariance, rows, seed)
        self.kernel_ = covariance.describe()
        self._n_features_out = min(self._basis.size, self._most_features())
        return self

    def _most_features(self) -> int:
        return self._basis.size

    def _features(self, X: Tensor) -> Tensor:
        return self._basis.features(X)

    def _chunks(self, X: np.ndarray) -> Iterator[tuple[slice, Tensor]]:
        """The features of checked inputs, a few rows at a time."""
        for part in spans(len(X), chunk_rows(self._basis.size)):
            with torch.no_grad():
                features = self._features(self._scaling.encode(as_tensor(X[part])))
            yield part, features

    def transform(self, X: ArrayLike) -> np.ndarray:
        """The features (n, size) of inputs (n, d)."""
        check_is_fitted(self, "kernel_")
        X = validation.check_inputs(self, X, reset=False, geographic=False)
        remedy = "Transform fewer rows at a time."
        require_matrix(len(X), self._n_features_out, copies=1, what="The features", remedy=remedy)
        result = np.empty((len(X), self._n_features_out), np.result_type(X, np.float32))
        for part, features in self._chunks(X):
            torch.from_numpy(result[part]).copy_(features)
        return result


class RandomFourier(FeatureMap):
    """Random Fourier features of a stationary or periodic kernel. They are unbiased for it.

    Args:
        kernel: From `scalegp.kernels`; `RBF()` by default. A length scale left as `None` comes
            from the median distance between rows, and a variance is 1.
        n_features: How many columns to make.
        method: How the frequencies are drawn: `"sobol"`, `"iid"`, or for isotropic kernels
            `"orthogonal"` or `"fastfood"`. All are applied as one dense product.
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
        if (spectrum := covariance.spectrum()) is None:
            raise ValueError(
                "Random Fourier features need a kernel with a spectral density, which Linear, "
                "Polynomial, Deep and GPyTorch kernels lack. Use Nystrom."
            )
        what, width = "The frequencies", self._scaling.n_columns
        require_matrix(self.n_features, width + 256, copies=4, what=what, remedy="Ask for fewer.")
        return FourierDraw(spectrum, self.n_features, self.method, seed).basis()

    def _most_features(self) -> int:
        return self.n_features

    def _features(self, X: Tensor) -> Tensor:
        features = self._basis.features(X)
        if self._n_features_out % 2:
            # The last cosine and sine become their sum, which is unbiased on its own.
            features[:, self._basis.size // 2 - 1] += features[:, -1]
        return features[:, : self._n_features_out]


class Nystrom(FeatureMap):
    """Nyström features of any kernel: exact at the landmarks, and too small far from them.

    Args:
        kernel: As for `RandomFourier`, or any other kernel.
        n_features: How many landmarks, at most.
        landmarks: `"kmeans"`; `"uniform"`; `"stratified"` by the classes or quantiles of y;
            `"mixed"`, four fifths k-means and the rest uniform; `"leverage"`, by ridge leverage
            scores; `"greedy"`, by pivoted Cholesky; `"grid"`, for up to three inputs; or points
            (M, d).
        random_state: Seeds the choice, which looks at a sample of the rows.

    Attributes:
        kernel_: The kernel, with every number filled in.
        landmarks_: The points (M, d).
    """

    def __init__(
        self,
        kernel: Any = None,
        n_features: int = 512,
        *,
        landmarks: str | ArrayLike = "kmeans",
        random_state: Any = 0,
    ) -> None:
        self.kernel = kernel
        self.n_features = n_features
        self.landmarks = landmarks
        self.random_state = random_state

    def _strata(self, y: Any, n_rows: int) -> np.ndarray | None:
        if not (isinstance(self.landmarks, str) and self.landmarks == "stratified"):
            return None
        if y is None:
            raise ValueError('landmarks="stratified" needs y. Call fit(X, y).')
        validation.require_length(labels := column_or_1d(y), n_rows)
        return np.unique(labels, return_inverse=True)[1]

    def _make_basis(self, covariance: Covariance, rows: Rows, seed: int) -> Basis:
        size = min(self.n_features, rows.count)
        require_matrix(
            size, size, copies=6, what="The Nyström map", remedy="Ask for fewer features."
        )
        if isinstance(self.landmarks, str):
            check_method("landmarks", self.landmarks)
            points, _ = choose_landmarks(
                self.landmarks, self.n_features, rows, covariance, self._scaling, seed
            )
        else:
            points = given_landmarks("landmarks", self.landmarks, self._scaling)
        self.landmarks_ = self._scaling.decode(points).numpy()
        return NystromBasis.at(covariance, points, torch.float64)


def wants_exact(features: Any, n_rows: int) -> bool:
    """What an estimator's `features` argument says."""
    if isinstance(features, FeatureMap):
        return False
    if not isinstance(features, str) or features not in ("auto", "exact"):
        raise ValueError(
            f'features must be "auto", "exact", a RandomFourier or a Nystrom, not {features!r}.'
        )
    return features == "exact" or n_rows <= _EXACT_UP_TO


def fitted_map(owner: Any, X: Any, y: Any, n_rows: int) -> FeatureMap:
    """The map that an estimator's `kernel`, `features` and `random_state` describe."""
    if wants_exact(owner.features, n_rows):
        chosen = Nystrom(n_features=n_rows, landmarks="uniform", random_state=owner.random_state)
    elif isinstance(owner.features, FeatureMap):
        chosen = clone(owner.features)
    else:
        chosen = Nystrom(random_state=owner.random_state)
    return chosen.set_params(kernel=chosen.kernel if owner.kernel is None else owner.kernel).fit(
        X, y
    )
