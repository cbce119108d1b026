"""A kernel that is looked up in a table of labels."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from sklearn.utils.extmath import randomized_svd
from torch import Tensor

from scalegp._numerics.linalg import add_diagonal, try_cholesky
from scalegp._numerics.parameters import as_tensor
from scalegp._table.columns import Column, label_of
from scalegp._table.scaling import Scaling
from scalegp._table.schema import Schema
from scalegp.kernels._covariance import Context, Covariance
from scalegp.kernels._kernel import parts
from scalegp.kernels._leaf import Leaf, OnColumns, resolve_columns

# Of the mean variance. A table that was computed in float32 is about this far from a covariance.
_ROUNDING = 1e-5
_COORDINATES = 16


@dataclass(eq=False, repr=False)
class Precomputed(OnColumns):
    """`variance * matrix[a, b]` between the levels a and b of one category.

    It is how a kernel on strings, molecules or the nodes of a graph comes in. Parts of the same
    kernel that name no `columns` leave out the one that this reads.

    Args:
        matrix: A symmetric, positive semi-definite DataFrame whose index and columns are the
            labels: all that will be fitted or predicted. An array has the labels 0, 1, 2, ...
        columns: The one column that holds the labels. By default it is the only category.

    The other arguments are those of `RBF`.
    """

    matrix: Any
    variance: float | None = None

    def __call__(self, A: ArrayLike, B: ArrayLike | None = None) -> np.ndarray:
        """The matrix (n, m) between the labels A (n,) and B (m,)."""
        self._checked_labels()
        return (self.variance or 1.0) * self._among(np.ravel(A), np.ravel(A if B is None else B))

    def _among(self, first: Any, second: Any) -> np.ndarray:
        labels = tuple(map(label_of, pd.DataFrame(self.matrix).index))
        column = Column("category", labels, is_closed=True)
        places = (column.read(pd.Series(one)).astype(int) for one in (first, second))
        return self._values()[np.ix_(*places)]

    def _values(self) -> np.ndarray:
        """With the columns in the order of the rows."""
        table = pd.DataFrame(self.matrix)
        return table.rename(columns=label_of)[list(map(label_of, table.index))].to_numpy(float)

    def _checked_labels(self) -> tuple[str, ...]:
        table = pd.DataFrame(self.matrix)
        labels, across = (tuple(map(label_of, axis)) for axis in table.axes)
        if not labels or len({*labels}) < len(labels) or sorted(labels) != sorted(across):
            odd = sorted({*labels} ^ {*across}) or [*table.index[table.index.duplicated()]]
            raise ValueError(
                "Precomputed's matrix must have each label once in its index and once in its "
                f"columns. See to {odd[:5]}."
            )
        values = self._values()
        slack = _ROUNDING * abs(values.diagonal()).mean()
        if not np.isfinite(values).all() or abs(values - values.T).max() > slack:
            raise ValueError("Precomputed's matrix must be finite and symmetric.")
        if try_cholesky(add_diagonal(values, slack)) is None:
            raise ValueError(
                "Precomputed's matrix is not positive semi-definite: its least eigenvalue is "
                f"{np.linalg.eigvalsh(values)[0]:.3g}. Give similarities, not distances; or set "
                "its negative eigenvalues to 0."
            )
        return labels

    def _closing(self, schema: Schema) -> Schema:
        """The schema in which its column has just the table's levels."""
        listed = schema.of_kind("category") if self.columns is None else np.ravel(self.columns)
        if len(listed) != 1:
            raise ValueError("Precomputed reads one column of labels. Name it with its columns=.")
        return schema.with_levels(schema.position(listed[0], "columns"), self._checked_labels())

    def _labelled(self, scaling: Scaling) -> frozenset[int]:
        return frozenset(resolve_columns(self, scaling, list(scaling.levels)))

    def _bind(self, context: Context) -> Covariance:
        return _TableCovariance(self, context)


def tables_in(kernel: Any) -> list[Precomputed]:
    """Those among the parts of a kernel, or of a list of kernels."""
    return [part for part in parts(kernel) if isinstance(part, Precomputed)]


class _TableCovariance(Leaf):
    def __init__(self, kernel: Precomputed, context: Context) -> None:
        super().__init__(kernel, context, ("variance",))
        (column,) = kernel._labelled(context.scaling)
        levels = context.scaling.levels[column]
        values = kernel._among(levels, levels)
        self._table = as_tensor((values + values.T) / 2)
        typical = context.target / values.diagonal().mean()
        self._variance = self.number("variance", "variance", context, lambda: typical)

    def _resolved_columns(self, context: Context) -> list[int]:
        read, level_numbers = self.kernel._labelled(context.scaling), context.scaling.level_numbers
        if len(read) != 1 or not read <= level_numbers.keys():
            raise ValueError("Precomputed reads one category, in a GPRegressor or a GPClassifier.")
        return [level_numbers[column] for column in read]

    def embed(self, A: Tensor) -> Tensor:
        """The levels' numbers (..., n, 1). An inducing point between two takes the nearer."""
        return self.raw(A).round().clamp(0, len(self._table) - 1)

    def _between(self, U: Tensor, V: Tensor, dtype: torch.dtype) -> Tensor:
        # Results must have a gradient in the inputs, which is zero.
        return (self.variance() * self._table.to(U)[U.long(), V.long().mT] + 0 * U).to(dtype)

    def diagonal(self, A: Tensor) -> Tensor:
        return self.variance() * self._table.diagonal().to(A)[self.embed(A)[..., 0].long()]

    @cached_property
    def _coordinates(self) -> Tensor:
        """The leading principal components, whose distances are those that the kernel implies."""
        table = self._table.numpy()
        axes, variances, _ = randomized_svd(table, min(_COORDINATES, len(table)), random_state=0)
        return as_tensor(axes * np.sqrt(variances / table.diagonal().mean()))

    def coordinates(self, A: Tensor) -> Tensor:
        return self._coordinates.to(A)[self.embed(A)[..., 0].long()]
