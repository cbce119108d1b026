"""Spectral clustering (Ng, Jordan and Weiss, 2002), on features Phi (n, M).

The affinities are `A = Phi Phi'`, and the degrees `D = diag(A 1)`. If

    Phi' D^-1 Phi = V S V',   then   D^-1/2 Phi V S^-1/2

holds the eigenvectors of `D^-1/2 A D^-1/2`. K-means runs on the rows of the leading ones, scaled to
unit length. That cancels `D^-1/2`, so a new row needs no degree.
"""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClusterMixin
from sklearn.cluster import KMeans
from sklearn.utils.validation import check_is_fitted
from torch import Tensor
from torch.nn.functional import normalize

from scalegp._data import arrays
from scalegp._runtime import arguments
from scalegp._runtime.threads import serial_openmp
from scalegp.features._choice import Map, fitted_map
from scalegp.features._gram import leading_eigenpairs, lower_gram, sum_in_place

_KMEANS_ROWS = 50_000
# Approximate affinities can be negative, so a degree is at least this share of the mean one.
_LEAST_DEGREE = 1e-4


def _normalised_gram(features: Map, X: np.ndarray) -> Tensor:
    """The lower triangle (M, M) of `Phi' D^-1 Phi`, from two passes over X (n, d)."""
    column_sums = sum_in_place(values.sum(0) for _, values in features._chunks(X))
    total_degree = float(column_sums @ column_sums)
    least_degree = _LEAST_DEGREE * total_degree / len(X)

    def normalised(values: Tensor) -> Tensor:
        degrees = (values @ column_sums).clamp_min(least_degree)
        return values / degrees.sqrt()[:, None]

    return lower_gram(normalised(values) for _, values in features._chunks(X))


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

    def __init__(
        self,
        kernel: Any = None,
        n_clusters: int = 8,
        *,
        features: Any = "auto",
        random_state: Any = 0,
    ) -> None:
        self.kernel = kernel
        self.n_clusters = n_clusters
        self.features = features
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: ArrayLike | None = None) -> Self:
        """Cluster inputs (n, d), in three passes."""
        count = arguments.check_count("n_clusters", self.n_clusters)
        seed = arguments.draw_seed(self.random_state)
        inputs = arrays.check_inputs(self, X, reset=True, geographic=False)
        self.features_ = fitted_map(self, X, y, len(inputs))

        gram = _normalised_gram(self.features_, inputs)
        eigenvalues, eigenvectors = leading_eigenpairs(gram, count, "n_clusters")
        self._axes = eigenvectors / eigenvalues.clamp_min(1e-12).sqrt()

        embedding = self._embed(inputs)
        sample = np.random.default_rng(seed).permutation(len(inputs))[:_KMEANS_ROWS]
        with serial_openmp():
            self._kmeans = KMeans(count, n_init=10, random_state=seed).fit(embedding[sample])
        self.labels_ = self._kmeans.predict(embedding)
        return self

    def _embed(self, X: np.ndarray) -> np.ndarray:
        """Points (n, n_clusters) on the unit sphere, for checked inputs (n, d)."""
        embedding = np.empty((len(X), self._axes.shape[1]))
        for part, values in self.features_._chunks(X):
            embedding[part] = normalize(values @ self._axes, eps=1e-100).numpy()
        return embedding

    def predict(self, X: ArrayLike) -> np.ndarray:
        """The cluster (q,) of new inputs (q, d)."""
        check_is_fitted(self, "labels_")
        X = arrays.check_inputs(self, X, reset=False, geographic=False)
        return self._kmeans.predict(self._embed(X))
