"""Nyström features (Williams and Seeger, 2001).

With landmarks Z and `L L' = k(Z, Z)`,

    phi(x) = L^-1 k(Z, x),   so that   phi(x)' phi(z) = k(x, Z) k(Z, Z)^-1 k(Z, z).
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.utils.validation import column_or_1d

from scalegp._bases.basis import Basis
from scalegp._bases.landmarks import check_method, choose_landmarks, given_landmarks
from scalegp._bases.nystrom import NystromBasis
from scalegp._data import arrays
from scalegp._data.rows import Rows
from scalegp._runtime.devices import on_host
from scalegp._runtime.memory import require_matrix
from scalegp.features._feature_map import FeatureMap
from scalegp.kernels._covariance import Covariance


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
        stratified = isinstance(self.landmarks, str) and self.landmarks == "stratified"
        if not stratified:
            return None
        if y is None:
            raise ValueError('landmarks="stratified" needs y. Call fit(X, y).')
        labels = column_or_1d(on_host(y))
        arrays.require_length(labels, n_rows)
        _, strata = np.unique(labels, return_inverse=True)
        return strata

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
