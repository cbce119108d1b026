"""Kernel PCA and spectral clustering, from the eigenvectors of the features' gram matrix."""

from collections.abc import Iterable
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

from scalegp._estimator import validation
from scalegp._numerics.linalg import lower_product
from scalegp._numerics.threads import serial_openmp
from scalegp.features._maps import FeatureMap, fitted_map

_KMEANS_ROWS = 50_000
# Approximate affinities can be negative, so a degree is at least this share of the mean one.
_LEAST_DEGREE = 1e-4


def _leading(gram: Tensor, count: int, name: str) -> tuple[Tensor, Tensor]:
    """The largest eigenvalues of a matrix's lower triangle, and vectors of a definite sign."""
    if count > len(gram):
        raise ValueError(
            f"{name}={count} is too many: the map has {len(gram)} feature(s), and a Nyström map "
            "has no more than there are distinct rows. Ask for fewer."
        )
    values, vectors = (part[..., -count:].flip(-1) for part in torch.linalg.eigh(gram))
    return values.clamp_min(0), vectors * vectors.gather(0, vectors.abs().argmax(0)[None]).sign()


def _total(parts: Iterable[Tensor]) -> Tensor:
    return reduce(Tensor.add_, parts)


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

    def __init__(
        self,
        kernel: Any = None,
        n_components: int = 2,
        *,
        features: str | FeatureMap = "auto",
        random_state: Any = 0,
    ) -> None:
        self.kernel = kernel
        self.n_components = n_components
        self.features = features
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: ArrayLike | None = None) -> Self:
        """Find the components of inputs (n, d), in one pass."""
        count = validation.check_count("n_components", self.n_components)
        inputs = validation.check_inputs(self, X, reset=True, geographic=False)
        self.features_ = fitted_map(self, X, y, len(inputs))
        chunks = (
            torch.nn.functional.pad(v, (0, 1), value=1) for _, v in self.features_._chunks(inputs)
        )
        sums = _total(lower_product(columns, columns) for columns in chunks)
        self._centre = sums[-1, :-1] / len(inputs)
        gram = sums[:-1, :-1] - len(inputs) * self._centre.outer(self._centre)
        values, self._axes = _leading(gram, count, "n_components")
        self.eigenvalues_, self._n_features_out = values.numpy(), count
        return self

    def transform(self, X: ArrayLike) -> np.ndarray:
        """The scores (n, n_components) of inputs (n, d)."""
        check_is_fitted(self, "eigenvalues_")
        X = validation.check_inputs(self, X, reset=False, geographic=False)
        scores = np.empty((len(X), self._n_features_out))
        for part, values in self.features_._chunks(X):
            scores[part] = ((values - self._centre) @ self._axes).numpy()
        return scores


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
        features: str | FeatureMap = "auto",
        random_state: Any = 0,
    ) -> None:
        self.kernel = kernel
        self.n_clusters = n_clusters
        self.features = features
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: ArrayLike | None = None) -> Self:
        """Cluster inputs (n, d), in three passes."""
        count = validation.check_count("n_clusters", self.n_clusters)
        seed = validation.draw_seed(self.random_state)
        inputs = validation.check_inputs(self, X, reset=True, geographic=False)
        self.features_ = features = fitted_map(self, X, y, len(inputs))
        total = _total(values.sum(0) for _, values in features._chunks(inputs))
        least = _LEAST_DEGREE * float(total @ total) / len(inputs)
        scaled = (
            v / (v @ total).clamp_min(least).sqrt()[:, None] for _, v in features._chunks(inputs)
        )
        values, vectors = _leading(_total(lower_product(v, v) for v in scaled), count, "n_clusters")
        self._axes = vectors / values.clamp_min(1e-12).sqrt()
        embedding = self._embed(inputs)
        sample = np.random.default_rng(seed).permutation(len(inputs))[:_KMEANS_ROWS]
        with serial_openmp():
            self._kmeans = KMeans(count, n_init=10, random_state=seed).fit(embedding[sample])
        self.labels_ = self._kmeans.predict(embedding)
        return self

    def _embed(self, X: np.ndarray) -> np.ndarray:
        embedding = np.empty((len(X), self._axes.shape[1]))
        for part, values in self.features_._chunks(X):
            embedding[part] = torch.nn.functional.normalize(values @ self._axes, eps=1e-100).numpy()
        return embedding

    def predict(self, X: ArrayLike) -> np.ndarray:
        """The cluster (q,) of new inputs (q, d)."""
        check_is_fitted(self, "labels_")
        X = validation.check_inputs(self, X, reset=False, geographic=False)
        return self._kmeans.predict(self._embed(X))
