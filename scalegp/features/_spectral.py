"""Kernel PCA and spectral clustering, on features Phi (n, M).

The gram matrix `Phi' Phi` has the nonzero eigenvalues of `Phi Phi'`, the approximate kernel matrix,
but is only M by M. For PCA (Schölkopf, Smola and Müller, 1998), with the mean row m:

    Phi' Phi - n m m' = V diag(eigenvalues) V',   and the scores of x are   V' (phi(x) - m)

For clustering (Ng, Jordan and Weiss, 2002), with affinities `A = Phi Phi'` and `D = diag(A 1)`:

    if   Phi' D^-1 Phi = V S V',   then   D^-1/2 Phi V S^-1/2

holds the eigenvectors of `D^-1/2 A D^-1/2`. K-means runs on the rows of the leading ones, scaled to
unit length. That cancels `D^-1/2`, so a new row needs no degree.
"""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from functools import reduce
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.base import (
    BaseEstimator,
    ClassNamePrefixFeaturesOutMixin,
    ClusterMixin,
    TransformerMixin,
)
from sklearn.cluster import KMeans
from sklearn.utils.validation import check_is_fitted
from torch import Tensor
from torch.nn.functional import normalize, pad

from scalegp._numerics.linalg import lower_product
from scalegp._runtime import arguments
from scalegp._runtime.devices import serial_openmp
from scalegp._table import arrays
from scalegp.features._maps import Map, fitted_map

_KMEANS_ROWS = 50_000
# Approximate affinities can be negative, so a degree is at least this share of the mean one.
_LEAST_DEGREE = 1e-4


def _lower_gram(chunks: Iterable[Tensor]) -> Tensor:
    """The lower triangle (M, M) of `Phi' Phi`, from Phi a few rows at a time."""
    return reduce(Tensor.add_, (lower_product(chunk, chunk) for chunk in chunks))


def _leading_eigenpairs(gram: Tensor, count: int, argument: str) -> tuple[Tensor, Tensor]:
    """The largest eigenvalues (count,) of a lower triangle, descending, and vectors (M, count).

    `argument` is the user's name for `count`.
    """
    if count > len(gram):
        raise ValueError(
            f"{argument}={count} is too many: the map has {len(gram)} feature(s), and a Nyström "
            "map has no more than there are distinct rows. Ask for fewer."
        )
    values, vectors = torch.linalg.eigh(gram)
    values, vectors = values[-count:].flip(0), vectors[:, -count:].flip(1)
    # An eigenvector's sign is arbitrary, so its largest entry is made positive.
    largest_at = vectors.abs().argmax(0, keepdim=True)
    signs = vectors.gather(0, largest_at).sign()
    return values.clamp_min(0), vectors * signs


@dataclass(eq=False, repr=False)
class KernelPCA(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Principal components in a kernel's feature space.

    Args:
        kernel: As for `KernelRidge`.
        n_components: How many to keep.
        features: As for `KernelRidge`.
        random_state: Seeds the landmarks of `"auto"`.

    Attributes:
        eigenvalues_: Of the centred kernel matrix, largest first.
        features_: The fitted feature map.
    """

    kernel: Any = None
    n_components: int = 2
    _: KW_ONLY
    features: Any = "auto"
    random_state: Any = 0

    def fit(self, X: ArrayLike, y: ArrayLike | None = None) -> Self:
        """Find the components of inputs (n, d), in one pass."""
        count = arguments.check_count("n_components", self.n_components)
        inputs = arrays.check_inputs(self, X, reset=True, geographic=False)
        n_rows = len(inputs)
        self.features_ = fitted_map(self, X, y, n_rows)

        # With a column of ones, the gram matrix's last row holds the sums of the features.
        chunks = self.features_._chunks(inputs)
        gram = _lower_gram(pad(values, (0, 1), value=1) for _, values in chunks)
        self._centre = gram[-1, :-1] / n_rows
        centred_gram = gram[:-1, :-1] - n_rows * self._centre.outer(self._centre)

        eigenvalues, self._axes = _leading_eigenpairs(centred_gram, count, "n_components")
        self.eigenvalues_ = eigenvalues.numpy()
        self._n_features_out = count
        return self

    def transform(self, X: ArrayLike) -> np.ndarray:
        """The scores (n, n_components) of inputs (n, d)."""
        check_is_fitted(self, "eigenvalues_")
        X = arrays.check_inputs(self, X, reset=False, geographic=False)
        return (self.features_._times(X, self._axes) - self._centre @ self._axes).numpy()


def _normalised_gram(features: Map, X: np.ndarray) -> Tensor:
    """The lower triangle (M, M) of `Phi' D^-1 Phi`, from two passes over X (n, d)."""
    column_sums = reduce(Tensor.add_, (values.sum(0) for _, values in features._chunks(X)))
    total_degree = float(column_sums @ column_sums)
    least_degree = _LEAST_DEGREE * total_degree / len(X)

    def normalised(values: Tensor) -> Tensor:
        degrees = (values @ column_sums).clamp_min(least_degree)
        return values / degrees.sqrt()[:, None]

    return _lower_gram(normalised(values) for _, values in features._chunks(X))


@dataclass(eq=False, repr=False)
class SpectralClustering(ClusterMixin, BaseEstimator):
    """K-means on the leading eigenvectors of the normalised affinities (Ng and others, 2002).

    Args:
        kernel: The affinity. Give it a length scale below the gaps between the clusters.
        n_clusters: How many to find.
        features: As for `KernelRidge`.
        random_state: Seeds k-means, and the landmarks of `"auto"`.

    Attributes:
        labels_: The cluster (n,) of each training row.
        features_: The fitted feature map.
    """

    kernel: Any = None
    n_clusters: int = 8
    _: KW_ONLY
    features: Any = "auto"
    random_state: Any = 0

    def fit(self, X: ArrayLike, y: ArrayLike | None = None) -> Self:
        """Cluster inputs (n, d), in three passes."""
        count = arguments.check_count("n_clusters", self.n_clusters)
        seed = arguments.draw_seed(self.random_state)
        inputs = arrays.check_inputs(self, X, reset=True, geographic=False)
        self.features_ = fitted_map(self, X, y, len(inputs))

        gram = _normalised_gram(self.features_, inputs)
        eigenvalues, eigenvectors = _leading_eigenpairs(gram, count, "n_clusters")
        self._axes = eigenvectors / eigenvalues.clamp_min(1e-12).sqrt()

        embedding = self._embed(inputs)
        sample = np.random.default_rng(seed).permutation(len(inputs))[:_KMEANS_ROWS]
        with serial_openmp():
            self._kmeans = KMeans(count, n_init=10, random_state=seed).fit(embedding[sample])
        self.labels_ = self._kmeans.predict(embedding)
        return self

    def _embed(self, X: np.ndarray) -> np.ndarray:
        """Points (n, n_clusters) on the unit sphere, for checked inputs (n, d)."""
        return normalize(self.features_._times(X, self._axes), eps=1e-100).numpy()

    def predict(self, X: ArrayLike) -> np.ndarray:
        """The cluster (q,) of new inputs (q, d)."""
        check_is_fitted(self, "labels_")
        X = arrays.check_inputs(self, X, reset=False, geographic=False)
        return self._kmeans.predict(self._embed(X))
