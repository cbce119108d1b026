"""Feature maps phi, with `phi(x)' phi(z)` close to `k(x, z)`, as scikit-learn transformers.

Random Fourier features (Rahimi and Recht, 2007), with m frequencies w_j drawn from the spectral
density of a kernel of variance s^2:

    phi(x) = s / sqrt(m) [cos(w_1'x), ..., cos(w_m'x), sin(w_1'x), ..., sin(w_m'x)]

Nyström features (Williams and Seeger, 2001), with landmarks Z and `L L' = k(Z, Z)`:

    phi(x) = L^-1 k(Z, x),   so that   phi(x)' phi(z) = k(x, Z) k(Z, Z)^-1 k(Z, z)
"""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin, clone
from sklearn.utils.validation import check_is_fitted, column_or_1d
from torch import Tensor

from scalegp._bases.basis import Basis
from scalegp._bases.fourier import FourierBasis, FourierDraw, PositiveBasis
from scalegp._bases.landmarks import (
    check_method,
    choose_landmarks,
    given_landmarks,
    pivoted_cholesky,
)
from scalegp._bases.nystrom import NystromBasis
from scalegp._numerics.linalg import solve_lower
from scalegp._numerics.parameters import as_tensor
from scalegp._runtime.arguments import check_count, draw_seed
from scalegp._runtime.devices import on_host, serial_blas
from scalegp._runtime.memory import chunk_rows, require_matrix, spans
from scalegp._table import arrays
from scalegp._table.rows import ArrayRows, Rows
from scalegp._table.scaling import Scaling
from scalegp.backends._problem import SAMPLE_ROWS
from scalegp.kernels import RBF, Kernel
from scalegp.kernels._covariance import Context, Covariance
from scalegp.kernels._dot_product import transformed
from scalegp.kernels._kernel import bind

_EXACT_UP_TO = 2000
_CANDIDATES_A_LANDMARK = 4


def bind_to_rows(
    owner: BaseEstimator, kernel: Any, X: np.ndarray, y: np.ndarray | None, seed: int
) -> tuple[Covariance, Scaling, Rows]:
    """`kernel`, or else an RBF, with its missing hyperparameters taken from X (n, d).

    It acts on inputs that the scaling has standardised, such as the rows. `owner` is the estimator
    that knows the names of the columns.
    """
    if kernel is None:
        kernel = RBF()
    if y is None:
        y = np.broadcast_to(0.0, len(X))
    raw = ArrayRows(X, y)
    names = tuple(getattr(owner, "feature_names_in_", ())) or None
    moments = Scaling.of(raw, known_mean=None, geographic=False, names=names)
    # Only X is standardised, so that the kernel's variance stays as the user gave it.
    scaling = Scaling(moments.centre, moments.scale, names=names)
    rows = raw.mapped(scaling)
    sample = rows.sample(SAMPLE_ROWS, seed)
    context = Context(scaling, (sample.X, sample.y), unit_variances=True)
    return bind(kernel, context), scaling, rows


class Map:
    """Features Phi (n, M) of checked inputs (n, d), which are never held for all the rows."""

    _n_features_out: int

    @abstractmethod
    def _features(self, X: np.ndarray) -> Tensor: ...

    def _chunks(self, X: np.ndarray) -> Iterator[tuple[slice, Tensor]]:
        """A few rows at a time, and which rows."""
        for part in spans(len(X), chunk_rows(self._n_features_out)):
            with torch.no_grad():
                features = self._features(X[part])
            yield part, features

    def _times(self, X: np.ndarray, weights: Tensor) -> Tensor:
        """`Phi weights`, for weights (M,) or (M, t)."""
        result = weights.new_empty(len(X), *weights.shape[1:])
        for part, features in self._chunks(X):
            result[part] = features @ weights
        return result


class FeatureMap(Map, ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Features whose dot products approximate a kernel."""

    kernel: Any
    n_features: int
    random_state: Any

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    @abstractmethod
    def _make_basis(self, covariance: Covariance, rows: Rows, seed: int) -> Basis:
        """The basis for a kernel, given the standardised training rows. Sets `_n_features_out`."""

    def _strata(self, y: Any, n_rows: int) -> np.ndarray | None:
        """The group (n,) of each row, if the map has a use for y."""
        return None

    def fit(self, X: ArrayLike, y: ArrayLike | None = None) -> Self:
        """Draw the map for inputs (n, d). Nothing is optimised."""
        check_count("n_features", self.n_features)
        seed = draw_seed(self.random_state)
        X = arrays.check_inputs(self, X, reset=True, geographic=False)
        with torch.no_grad(), serial_blas():
            strata = self._strata(y, len(X))
            covariance, self._scaling, rows = bind_to_rows(self, self.kernel, X, strata, seed)
            self._basis = self._make_basis(covariance, rows, seed)
        self.kernel_ = covariance.describe()
        return self

    def _features(self, X: np.ndarray) -> Tensor:
        return self._basis.features(self._scaling.encode(as_tensor(X)))

    def _checked(self, X: Any) -> np.ndarray:
        return arrays.check_inputs(self, X, reset=False, geographic=False)

    def transform(self, X: ArrayLike) -> np.ndarray:
        """The features (n, size) of inputs (n, d)."""
        check_is_fitted(self, "kernel_")
        X = self._checked(X)
        remedy = "Transform fewer rows at a time."
        require_matrix(len(X), self._n_features_out, copies=1, what="The features", remedy=remedy)
        dtype = float if X.dtype == object else np.result_type(X, np.float32)
        result = np.empty((len(X), self._n_features_out), dtype)
        for part, features in self._chunks(X):
            torch.from_numpy(result[part]).copy_(features)
        return result


@dataclass(eq=False, repr=False)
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

    kernel: Any = None
    n_features: int = 1024
    _: KW_ONLY
    method: str = "sobol"
    random_state: Any = 0

    def _make_basis(self, covariance: Covariance, rows: Rows, seed: int) -> Basis:
        spectrum = covariance.spectrum()
        if spectrum is None:
            raise ValueError(
                "Random Fourier features need a kernel with a spectral density, which only "
                "scalegp's own stationary and periodic kernels have. Use Nystrom."
            )
        self._n_features_out, width = self.n_features, self._scaling.n_columns + 256
        require_matrix(
            self.n_features, width, copies=4, what="The frequencies", remedy="Ask for fewer."
        )
        if self.method == "positive":
            return PositiveBasis.of(covariance, rows.sample(1, seed).X, self.n_features, seed)
        return FourierDraw(spectrum, self.n_features, self.method, seed).basis()

    def _features(self, X: np.ndarray) -> Tensor:
        features = super()._features(X)
        one_too_many = self._n_features_out < self._basis.size
        if one_too_many:
            # The last cosine and sine become their sum, which is unbiased on its own.
            last_cosine = self._basis.size // 2 - 1
            features[:, last_cosine] += features[:, -1]
        return features[:, : self._n_features_out]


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


def _objects(X: Any) -> np.ndarray:
    """(n,). Those of a table are its rows."""
    if isinstance(X, str) or not len(X):
        raise ValueError("With a function as the kernel, pass a list of at least one object.")
    return np.fromiter(X.to_numpy() if isinstance(X, pd.DataFrame) else X, object, len(X))


def _values(function: Any, objects: Any, other: Any) -> Tensor:
    values = as_tensor([function(one, other) for one in objects])
    if values.ndim != 1 or not values.isfinite().all():
        raise ValueError("The kernel function must give one finite number for two objects.")
    return values


def _pivoted(function: Any, objects: np.ndarray, size: int) -> tuple[np.ndarray, Tensor]:
    """At most `size` objects, each the least explained by those before; and their factor L."""
    variances = torch.cat([_values(function, [one], one) for one in objects])
    chosen, factor, left = pivoted_cholesky(
        variances,
        lambda row: _values(function, objects, objects[row]),
        min(size, len(objects)),
        1e-10,
    )
    if not left.min() >= -1e-4 * variances.abs().max():  # as for NaN
        raise ValueError(
            "The kernel function is not positive semi-definite on these objects. It must give "
            "similarities, not distances."
        )
    return objects[chosen], factor[:, chosen].T.tril()


@dataclass(eq=False, repr=False)
class Nystrom(FeatureMap):
    """Nyström features of any kernel: exact at the landmarks, and too small far from them.

    Args:
        kernel: As for `RandomFourier`, or any other kernel; or a function of two objects, such as
            strings or graphs. X is then a list of them.
        n_features: How many landmarks, at most.
        landmarks: `"kmeans"`; `"uniform"`; `"stratified"` by the classes or quantiles of y;
            `"mixed"`, four fifths k-means and the rest uniform; `"leverage"`, by ridge leverage
            scores; `"greedy"`, by pivoted Cholesky; `"grid"`, for up to three inputs; or points
            (M, d). With a function they are `"uniform"`, a list of objects, or else greedy.
        random_state: Seeds the choice, which looks at a sample of the rows.

    Attributes:
        kernel_: The kernel, with every number filled in.
        landmarks_: The points (M, d), or the objects.
    """

    kernel: Any = None
    n_features: int = 512
    _: KW_ONLY
    landmarks: str | ArrayLike = "kmeans"
    random_state: Any = 0

    @property
    def _takes_objects(self) -> bool:
        is_ours = isinstance(self.kernel, Kernel | torch.nn.Module | type)
        return callable(self.kernel) and not is_ours

    def fit(self, X: Any, y: ArrayLike | None = None) -> Self:
        """Choose the landmarks among inputs (n, d), or among n objects. Nothing is optimised."""
        if not self._takes_objects:
            return super().fit(X, y)
        size = check_count("n_features", self.n_features)
        rng = np.random.default_rng(draw_seed(self.random_state))
        if isinstance(self.landmarks, str):
            check_method("landmarks", self.landmarks)
            pool = size if self.landmarks == "uniform" else _CANDIDATES_A_LANDMARK * size
            candidates = rng.permutation(_objects(X))[:pool]
        else:
            candidates = _objects(self.landmarks)
        self.landmarks_, self._factor = _pivoted(self.kernel, candidates, size)
        self.kernel_, self._n_features_out = self.kernel, len(self._factor)
        return self

    def _checked(self, X: Any) -> np.ndarray:
        return _objects(X) if self._takes_objects else super()._checked(X)

    def _features(self, X: np.ndarray) -> Tensor:
        if not self._takes_objects:
            return super()._features(X)
        cross = torch.stack([_values(self.kernel_, X, one) for one in self.landmarks_])
        return solve_lower(self._factor, cross).T

    def _strata(self, y: Any, n_rows: int) -> np.ndarray | None:
        stratified = isinstance(self.landmarks, str) and self.landmarks == "stratified"
        if not stratified:
            return None
        if y is None:
            raise ValueError('landmarks="stratified" needs y. Call fit(X, y).')
        labels = column_or_1d(on_host(y))
        arrays.require_length(labels, n_rows)
        return np.unique(labels, return_inverse=True)[1]

    def _make_basis(self, covariance: Covariance, rows: Rows, seed: int) -> Basis:
        size = min(self.n_features, rows.count)
        require_matrix(size, size, copies=6, what="The Nyström map", remedy="Ask for fewer.")
        if isinstance(self.landmarks, str):
            check_method("landmarks", self.landmarks)
            points, _ = choose_landmarks(
                self.landmarks, self.n_features, rows, covariance, self._scaling, seed
            )
        else:
            points = given_landmarks("landmarks", self.landmarks, self._scaling)
        self.landmarks_, self._n_features_out = self._scaling.decode(points).numpy(), len(points)
        return NystromBasis.at(covariance, points, torch.float64)


class Transformer(Map, BaseEstimator):
    """A fitted copy of `transformer`, which is `transformer_`."""

    kernel_ = None

    def __init__(self, transformer: Any) -> None:
        self.transformer = transformer

    def fit(self, X: Any, y: Any = None) -> Self:
        self._names = list(X.columns) if isinstance(X, pd.DataFrame) else None
        inputs = np.asarray(X, float)
        self.transformer_ = clone(self.transformer).fit(self._named(inputs), y)
        self._n_features_out = self.transform(inputs[:2]).shape[1]
        return self

    def _named(self, X: np.ndarray) -> Any:
        return X if self._names is None else pd.DataFrame(X, columns=self._names)

    def transform(self, X: Any) -> np.ndarray:
        return self._features(np.asarray(X, float)).numpy()

    def _features(self, X: np.ndarray) -> Tensor:
        return transformed(self.transformer_, self._named(X))


def wants_exact(features: Any, n_rows: int) -> bool:
    """Whether `features` asks for the kernel itself on this many rows."""
    if hasattr(features, "transform") and not isinstance(features, type):
        return False
    if not isinstance(features, str) or features not in ("auto", "exact"):
        raise ValueError(
            'features must be "auto", "exact", a RandomFourier, a Nystrom or any scikit-learn '
            f"transformer, not {features!r}."
        )
    return features == "exact" or n_rows <= _EXACT_UP_TO


def fitted_map(owner: Any, X: Any, y: Any, n_rows: int) -> FeatureMap | Transformer:
    """The map that an estimator's `kernel`, `features` and `random_state` describe."""
    if wants_exact(owner.features, n_rows):
        # With every row as a landmark, the features reproduce the kernel matrix.
        chosen = Nystrom(n_features=n_rows, landmarks="uniform", random_state=owner.random_state)
    elif isinstance(owner.features, FeatureMap):
        chosen = clone(owner.features)
    elif isinstance(owner.features, str):
        chosen = Nystrom(random_state=owner.random_state)
    elif owner.kernel is None:
        return Transformer(owner.features).fit(X, y)
    else:
        raise ValueError("The features of a transformer are the kernel, so leave kernel= out.")
    if owner.kernel is not None:
        chosen.set_params(kernel=owner.kernel)
    return chosen.fit(X, y)
