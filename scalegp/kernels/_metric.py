"""Length scales and rotations: the linear map under every stationary kernel.

    u = R x / lengthscale                 with a given rotation or projection R, or a rigid one
    u = (I + T') (R x / lengthscale)      with a learned shear T, which is strictly lower triangular

A learned rotation is rigid where the axes must stay in place, and is otherwise a shear.
"""

from itertools import product
from typing import Any

import numpy as np
import scipy.linalg
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from scalegp._numerics.linalg import Array, like
from scalegp._numerics.parameters import Parameter, as_tensor
from scalegp.kernels._covariance import Context, Direction, Pullback
from scalegp.kernels._leaf import Leaf, Radial, median_distance

# The bound on each entry of a learned shear, or of a learned rotation's generator.
_LARGEST_ENTRY = 50.0


def _principal_axes(mapping: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rotation nearest the identity, and length scales, with the distances of `x @ mapping`."""
    # With its largest rows first, the decomposition stays accurate when units differ wildly.
    order = np.argsort(-np.linalg.norm(mapping, axis=1))
    vectors, values, _ = scipy.linalg.svd(mapping[order], lapack_driver="gesvd")
    vectors = vectors[np.argsort(order)]
    _, axes = linear_sum_assignment(-np.abs(vectors))
    rotation = vectors[:, axes].T
    signs = np.where(np.diag(rotation) < 0, -1, 1)
    return rotation * signs[:, None], 1 / values[axes]


class StartingRotation(np.ndarray):
    """A rotation that was learned, and that a warm start goes on learning."""


class Metric(Leaf):
    """A function of the difference between `coordinates`, which are linear in the inputs.

    A rotation is learned as a shear after the length scales wherever only Euclidean distance
    matters: a shear has no units, and has a gradient even while the length scales are equal.
    """

    def __init__(
        self,
        kernel: Any,
        context: Context,
        *,
        learnable: tuple[str, ...] = (),
        others: tuple[str, ...] = (),
        euclidean: bool = True,
    ) -> None:
        """`learnable` and `others` name any further settings, as for a `Leaf`."""
        super().__init__(
            kernel, context, ("lengthscale", "variance", *learnable), ("rotation", *others)
        )
        self.isotropic = euclidean
        size = len(self.inputs)
        learned = isinstance(kernel.rotation, str) and kernel.rotation == "learn"
        projection = getattr(kernel, "projection", None)
        self._is_projected = projection is not None
        mixes_columns = kernel.rotation is not None or self._is_projected
        if self.on_globe and (mixes_columns or not euclidean):
            raise ValueError(
                "Longitude and latitude have one length scale in every direction, so with "
                "geographic=True a kernel on them takes no rotation and cannot be Laplacian. "
                "Use Matern(nu=0.5), or project the coordinates."
            )
        self._rotation = None if learned else self._checked_rotation(kernel.rotation, size)
        if self._is_projected:
            self._rotation = self._checked_projection(projection, size)
            self.n_axes = len(self._rotation)
        shared = kernel.lengthscale is not None and np.size(kernel.lengthscale) == 1
        self._lengthscale = self.number(
            "lengthscale",
            "lengthscale",
            context,
            lambda: self._typical_lengthscale(context, shared),
            per_column=True,
        )
        self._variance = self.number("variance", "variance", context, lambda: context.target)
        self._learned_rotation = None
        if learned or isinstance(kernel.rotation, StartingRotation):
            entries = as_tensor(np.zeros(size * (size - 1) // 2))
            entries.requires_grad_(self.is_free("rotation", context))
            self._learned_rotation = Parameter(
                entries, "rotation", -_LARGEST_ENTRY, _LARGEST_ENTRY, spread=1.0
            )
        # A shear changes the principal length scales too, so each must be free to move.
        lengthscales_are_free = (
            self._lengthscale.free and not shared and "lengthscale" not in self._bounds
        )
        self._sheared = euclidean and lengthscales_are_free and not context.rigid
        self._only_scales = not (mixes_columns or self.on_globe)
        self._held_mapping: Tensor | None = None
        if not context.learn and not self._only_scales:
            self._held_mapping = self.mapping()

    def _checked_rotation(self, rotation: Any, size: int) -> Tensor | None:
        if rotation is None:
            return None
        matrix = np.asarray(rotation)
        if (
            matrix.dtype.kind not in "iuf"
            or matrix.shape != (size, size)
            or not np.allclose(matrix @ matrix.T, np.eye(size), atol=1e-5)
        ):
            raise ValueError(
                f'{self.name}\'s rotation must be None, "learn" or an orthogonal {size} x {size} '
                f"matrix, not {rotation!r}."
            )
        return as_tensor(matrix)

    def _checked_projection(self, projection: Any, size: int) -> Tensor:
        matrix = np.asarray(projection)
        is_matrix = matrix.dtype.kind in "iuf" and matrix.shape[1:] == (size,)
        is_valid = is_matrix and 0 < len(matrix) <= size and np.isfinite(matrix).all()
        if not is_valid or self.kernel.rotation is not None:
            raise ValueError(
                f"{self.name}'s projection must be a matrix of {size} columns and at most as many "
                f"rows, and takes the place of a rotation. It is {projection!r}."
            )
        return as_tensor(matrix)

    def _typical_lengthscale(self, context: Context, shared: bool) -> float | np.ndarray:
        """The median distance between rows, shared out by each axis's standard deviation."""
        assert context.sample is not None
        points = self.centred(context.sample[0])
        if self._rotation is not None:
            points = points @ self._rotation.T
        if shared or self._is_projected:
            # The rows of a projection have their own lengths, which say how much each axis matters.
            return np.full(() if shared else self.n_axes, median_distance(points))
        deviation = self.scale
        if self._rotation is not None:
            deviation = (self._rotation.square() @ deviation.square()).sqrt()
        typical = np.empty(len(self.columns))
        typical[self.owners.numpy()] = median_distance(points / deviation) * deviation.numpy()
        return self._tie_globe(typical)

    def _tie_globe(self, lengthscale: np.ndarray) -> np.ndarray:
        """Give the latitude the length scale of the longitude, in place."""
        if self.on_globe:
            lengthscale[self.columns.index(1)] = lengthscale[self.columns.index(0)]
        return lengthscale

    def _triangle(self, entries: Parameter) -> Tensor:
        """The strictly lower triangular matrix (k, k) with these entries."""
        size = len(self.inputs)
        rows, columns = torch.tril_indices(size, size, -1, device=entries.value.device)
        return entries.value.new_zeros(size, size).index_put((rows, columns), entries.value)

    def _rigid_rotation(self) -> Tensor | None:
        """R, which is applied before the length scales."""
        if self._learned_rotation is None or self._sheared:
            return self._rotation
        triangle = self._triangle(self._learned_rotation)
        learned = torch.linalg.matrix_exp(triangle - triangle.T)
        return learned if self._rotation is None else learned @ self._rotation

    def mapping(self) -> Tensor:
        """The matrix (inputs, axes) that takes the standardised `inputs` to coordinates."""
        if self._held_mapping is not None:
            return self._held_mapping
        lengthscale = self._lengthscale()
        # Off the globe, the inputs are the columns.
        if self.on_globe and lengthscale.ndim > 0:
            lengthscale = lengthscale[self.owners]
        rotation = self._rigid_rotation()
        rotated = self.scale.diag() if rotation is None else self.scale[:, None] * rotation.T
        scaled = rotated / lengthscale
        if self._learned_rotation is None or not self._sheared:
            return scaled
        return scaled + scaled @ self._triangle(self._learned_rotation)

    def embed(self, A: Array) -> Array:
        if self._only_scales:
            return self.selected(A) * (like(self.scale, A) / self._lengthscale.like(A))
        return self.selected(A) @ like(self.mapping(), A)

    def coordinates(self, A: Tensor) -> Tensor:
        return self.embed(A)

    def directions(self) -> list[Direction]:
        if self._learned_rotation is not None and self._learned_rotation.free:
            return self._mixing_directions()
        if not self._lengthscale.free:
            return []
        if self._learned_rotation is not None and self._sheared:
            return self._mixing_directions()
        # Each length scale stretches its own axes and no others.
        log_lengthscale = self._lengthscale.value
        owners = range(self.n_axes) if self._is_projected else self.owners.tolist()
        if log_lengthscale.ndim == 0:
            return [Direction(-log_lengthscale, [(axis, axis) for axis in range(len(owners))])]
        pairs: dict[int, list[tuple[int, int]]] = {}
        for axis, owner in enumerate(owners):
            pairs.setdefault(owner, []).append((axis, axis))
        return [Direction(-log_lengthscale[owner], pairs[owner]) for owner in pairs]

    def _mixing_directions(self) -> list[Direction]:
        """The entries of `M^-1 dM` for the mapping M, each of which adds one axis to another."""
        mapping = self.mapping()
        # Rows of equal length keep the solve accurate when the length scales differ wildly.
        balanced = mapping / mapping.detach().norm(dim=1, keepdim=True)
        mixing = torch.linalg.solve(balanced.detach(), balanced)
        axes = range(len(mapping))
        pairs = list(product(axes, axes))
        if self.isotropic:
            # Adding axis a to axis b changes a Euclidean distance just as adding b to a does.
            mixing = mixing + mixing.triu(1).T
            pairs = [(source, target) for source, target in pairs if source >= target]
        return [Direction(mixing[pair], [pair]) for pair in pairs]

    def frequencies(self, draws: Tensor) -> Tensor:
        mapping = self.mapping()
        return self.widen(draws[:, : mapping.shape[1]] @ mapping.T)

    def parameters(self) -> list[Parameter]:
        if self._learned_rotation is None:
            return super().parameters()
        return [*super().parameters(), self._learned_rotation]

    def numbers(self) -> dict[str, Any]:
        numbers = super().numbers()
        if np.ndim(numbers["lengthscale"]) > 0:
            self._tie_globe(numbers["lengthscale"])
        if self._learned_rotation is None:
            return numbers
        rotation = self._rigid_rotation()
        if rotation is None or self._sheared:
            mapping = (self.mapping().detach() / self.scale[:, None]).numpy()
            numbers["rotation"], numbers["lengthscale"] = _principal_axes(mapping)
        else:
            numbers["rotation"] = rotation.detach().numpy()
        return numbers


class MetricCovariance(Metric, Radial):
    """One with a profile and a spectrum, which the quick routes need."""

    def _embed_with_pullback(self, X: Array) -> tuple[Array, Pullback]:
        """The points, and the map from a gradient in them to gradients in the parameters."""
        if not self._only_scales:
            inputs, mapping = self.selected(X), self.mapping()
            U = inputs @ like(mapping.detach(), X)
            return U, lambda by_points: [(mapping, inputs.T @ by_points)]
        with torch.no_grad():
            U = self.embed(X)
        return U, lambda by_points: [self._lengthscale.summed(-U * by_points)]
