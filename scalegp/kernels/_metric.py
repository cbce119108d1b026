"""Length scales and rotations: the linear map under every stationary kernel."""

from abc import abstractmethod
from typing import Any

import numpy as np
import scipy.linalg
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from scalegp._numerics.parameters import Parameter, as_tensor
from scalegp._numerics.randomness import Independent
from scalegp.kernels._covariance import Context, Expansion
from scalegp.kernels._leaf import Leaf, median_distance
from scalegp.kernels._profiles import Family


def _principal_axes(mapping: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rotation nearest the identity, and length scales, with the distances of `x @ mapping`."""
    # With its largest rows first, the decomposition stays accurate when units differ wildly.
    order = np.argsort(-np.linalg.norm(mapping, axis=1))
    vectors, values, _ = scipy.linalg.svd(mapping[order], lapack_driver="gesvd")
    vectors = vectors[np.argsort(order)]
    _, axes = linear_sum_assignment(-np.abs(vectors))
    rotation = vectors[:, axes].T
    return rotation * np.where(np.diag(rotation) < 0, -1, 1)[:, None], 1 / values[axes]


class StartingRotation(np.ndarray):
    """A rotation that was learned, and that a warm start goes on learning."""


class MetricCovariance(Leaf):
    """A function of the difference between `coordinates`, which are linear in the inputs.

    A rotation is learned as a shear after the length scales wherever only Euclidean distance
    matters: a shear has no units, and has a gradient even while the length scales are equal.
    """

    family: Family | None = None

    def __init__(
        self, kernel: Any, context: Context, *, extra: tuple[str, ...] = (), euclidean: bool = True
    ) -> None:
        super().__init__(kernel, context, ("lengthscale", "variance", "rotation", *extra))
        size, self.isotropic = len(self.inputs), euclidean
        learned = isinstance(kernel.rotation, str) and kernel.rotation == "learn"
        if self.on_globe and (kernel.rotation is not None or not euclidean):
            raise ValueError(
                "Longitude and latitude have one length scale in every direction, so with "
                "geographic=True a kernel on them takes no rotation and cannot be Laplacian. "
                "Use Matern(nu=0.5), or project the coordinates."
            )
        self._rotation = None if learned else self._checked_rotation(kernel.rotation, size)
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
            self._learned_rotation = Parameter(entries, "rotation", -50.0, 50.0, spread=1.0)
        self._sheared = euclidean and self._lengthscale.free and not (shared or context.rigid)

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

    def _typical_lengthscale(self, context: Context, shared: bool) -> float | np.ndarray:
        assert context.sample is not None
        points = self.centred(context.sample[0])
        if shared:
            return median_distance(points)
        spread = self.scale
        if self._rotation is not None:
            points = points @ self._rotation.T
            spread = (self._rotation.square() @ spread.square()).sqrt()
        typical = np.empty(len(self.columns))
        typical[self.owners.numpy()] = median_distance(points / spread) * spread.numpy()
        return self._tie_globe(typical)

    def _tie_globe(self, lengthscale: np.ndarray) -> np.ndarray:
        if self.on_globe:
            lengthscale[self.columns.index(1)] = lengthscale[self.columns.index(0)]
        return lengthscale

    def _triangle(self, turn: Parameter) -> Tensor:
        size = len(self.inputs)
        rows, columns = (torch.from_numpy(index) for index in np.tril_indices(size, -1))
        return turn.value.new_zeros(size, size).index_put((rows, columns), turn.value)

    def _rigid_rotation(self) -> Tensor | None:
        if self._learned_rotation is None or self._sheared:
            return self._rotation
        triangle = self._triangle(self._learned_rotation)
        turn = torch.linalg.matrix_exp(triangle - triangle.T)
        return turn if self._rotation is None else turn @ self._rotation

    def mapping(self) -> Tensor:
        """The matrix (k, k) that takes the standardised `inputs` to coordinates."""
        lengthscale = self._lengthscale()
        if lengthscale.ndim:
            lengthscale = lengthscale[self.owners]
        rotation = self._rigid_rotation()
        stretch = self.scale.diag() if rotation is None else self.scale[:, None] * rotation.T
        stretch = stretch / lengthscale
        if self._learned_rotation is None or not self._sheared:
            return stretch
        return stretch + stretch @ self._triangle(self._learned_rotation)

    def coordinates(self, A: Tensor) -> Tensor:
        return A[..., self.inputs] @ self.mapping().to(A)

    @abstractmethod
    def between(self, U: Tensor, V: Tensor, dtype: torch.dtype) -> Tensor:
        """The covariances between two sets of coordinates."""

    def matrix(self, A: Tensor, B: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
        mapping = self.mapping().to(A)
        U = A[..., self.inputs] @ mapping
        return self.between(U, U if B is A else B[..., self.inputs] @ mapping, dtype)

    def variance(self) -> Tensor:
        return self._variance()

    def alpha(self) -> Tensor:
        """The shape parameter, for the family that has one."""
        return self.scale.new_ones(())

    @property
    def learns_rotation(self) -> bool:
        """Whether learning can mix the coordinates, and not only stretch them."""
        return self._learned_rotation is not None

    def diagonal(self, A: Tensor) -> Tensor:
        return self.variance().to(A).expand(A.shape[:-1])

    @abstractmethod
    def draw(self, source: Independent) -> Tensor: ...

    def frequencies(self, draws: Tensor) -> Tensor:
        return self.widen(draws @ self.mapping().T)

    def expansion(self) -> Expansion:
        return [[self]]

    def parameters(self) -> list[Parameter]:
        return super().parameters() + (
            [] if self._learned_rotation is None else [self._learned_rotation]
        )

    def numbers(self) -> dict[str, Any]:
        numbers = super().numbers()
        if np.ndim(numbers["lengthscale"]):
            self._tie_globe(numbers["lengthscale"])
        if self._learned_rotation is not None:
            rotation = self._rigid_rotation()
            if rotation is None or self._sheared:
                mapping = (self.mapping().detach() / self.scale[:, None]).numpy()
                numbers["rotation"], numbers["lengthscale"] = _principal_axes(mapping)
            else:
                numbers["rotation"] = rotation.detach().numpy()
        return numbers
