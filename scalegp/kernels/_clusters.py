"""An effect of each cluster of similar rows, such as the repeated readings of one subject.

A point near a centre is moved onto it. A very short RBF kernel then joins the points of one
cluster, and no others. Unlike any kernel of the distance alone, it is flat within a cluster. The
other terms see the moved points too, or the jitter within clusters would flatten their slopes.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from scalegp._numerics.linalg import Array
from scalegp._numerics.parameters import as_tensor
from scalegp._numerics.tracing import Tree
from scalegp.kernels._covariance import Context, Covariance, InputMap
from scalegp.kernels._leaf import OnColumns
from scalegp.kernels._stationary import RBF, GaussianCovariance

_LENGTHSCALES_A_RADIUS = 10.0


@dataclass(eq=False, repr=False)
class Clusters(OnColumns):
    """`variance` between points of one cluster, and 0 between others.

    A point belongs to the nearest centre within `radius`, and is otherwise a cluster of its own.
    The other parts of the same kernel read it at that centre.

    Args:
        centres: (m, d), in the units of the kernel's columns.
        radius: In those units: one number, one per column, or (m, d) for each cluster its own.

    The other arguments are those of `RBF`.
    """

    centres: ArrayLike
    radius: ArrayLike
    variance: float | None = None

    def _bind(self, context: Context) -> Covariance:
        return _ClusterCovariance(self, context)

    def _input_map(self, context: Context) -> InputMap | None:
        return _ClusterCovariance(self, context).input_map


@dataclass(frozen=True, eq=False)
class _ToCentres:
    """For standardised rows. `centres` and `radii` (m, k) are those of the `inputs` (k,)."""

    inputs: Tensor
    centres: Tensor
    radii: Tensor

    @cached_property
    def _tree(self) -> Tree:
        return Tree((self.centres / self.radii.amin(0)).numpy())

    def __call__(self, A: Array) -> Array:
        if isinstance(A, np.ndarray):
            return self(torch.tensor(A)).numpy()
        inputs = self.inputs.to(A.device)
        own = A[..., inputs]
        points = (own.detach().cpu() / self.radii.amin(0)).nan_to_num(0, 0, 0)
        nearest = torch.as_tensor(self._tree.query(points.numpy())[1])
        centres, radii = self.centres[nearest].to(A), self.radii[nearest].to(A)
        is_near = ((own - centres) / radii).norm(dim=-1, keepdim=True) < 1
        return A.index_copy(-1, inputs, centres.where(is_near, own))


class _ClusterCovariance(GaussianCovariance):
    def __init__(self, kernel: Clusters, context: Context) -> None:
        centres, radius = np.asarray(kernel.centres, float), np.asarray(kernel.radius, float)
        self.kernel = kernel
        width = len(self._resolved_columns(context))
        if centres.shape[1:] != (width,) or not (centres.size and np.isfinite(centres).all()):
            raise ValueError(f"Clusters needs finite centres of shape (m, {width}) for m clusters.")
        if radius.shape not in ((), centres.shape[1:], centres.shape) or not (radius > 0).all():
            raise ValueError(
                "Clusters needs a positive radius: one number, one for each column, or an array "
                f"of the centres' shape, {centres.shape}."
            )
        radii = np.broadcast_to(radius, centres.shape)
        fixed = [kernel.fixed] if isinstance(kernel.fixed, str) else kernel.fixed or ()
        short = radii.min(0) / _LENGTHSCALES_A_RADIUS
        settings: dict[str, Any] = {"columns": kernel.columns, "bounds": kernel.bounds}
        super().__init__(
            RBF(short, kernel.variance, fixed=("lengthscale", *fixed), **settings), context
        )
        self._described = kernel
        rows = np.zeros((len(centres), context.scaling.n_columns))
        rows[:, self.columns] = centres
        standardised = context.scaling.encode(as_tensor(rows)).cpu()[:, self.inputs]
        self.input_map = _ToCentres(
            self.inputs, standardised, torch.tensor(radii)[:, self.owners] / self.scale.cpu()
        )

    def describe(self) -> "Clusters":
        return Clusters(**self._described.get_params() | {"variance": self.numbers()["variance"]})
