"""Leaving rows out of a Gaussian model by way of its precision matrix (Dubrule, 1983).

With P the precision of the observations y, and w = P y, the rows T given all others have

    covariance = P_TT^-1,      y_T - mean = P_TT^-1 w_T

Forgetting the rows D leaves the Schur complement `P - P_.D P_DD^-1 P_D.`, and likewise for w. So
a `Branch` forgets its dropped rows once for all its folds. For nested folds, these steps add up to
one blocked Cholesky factorisation, in the order of time.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from scalegp._evaluation.folds import Branch
from scalegp._numerics.linalg import FactorisationError, invert_lower, solve_lower, try_cholesky


class Predictions(NamedTuple):
    """The mean and variance (q,) at the training rows whose positions are `rows`."""

    rows: np.ndarray
    mean: Tensor
    variance: Tensor


def gathered(parts: Iterator[Predictions]) -> tuple[Tensor, Tensor]:
    """The means and variances of all the parts, in the order of their rows."""
    rows, means, variances = zip(*parts, strict=True)
    order = np.concatenate(rows).argsort()
    return torch.cat(means)[order], torch.cat(variances)[order]


@dataclass(frozen=True)
class Precision:
    """The part of a precision matrix P that belongs to some of the rows.

    Attributes:
        rows: (m,), their positions, sorted.
        matrix: (m, m).
        weights: (m, c), their part of `P Y`, for some columns Y of values at all the rows.
        scale: (m,), the diagonal before any row was forgotten, on which rounding errors depend.
        forgotten: (c, c), how much `Y' P Y` has fallen by forgetting rows.
    """

    rows: np.ndarray
    matrix: Tensor
    weights: Tensor
    scale: Tensor
    forgotten: Tensor

    @classmethod
    def of(cls, rows: np.ndarray, matrix: Tensor, weights: Tensor) -> "Precision":
        n_columns = weights.shape[1]
        forgotten = weights.new_zeros(n_columns, n_columns)
        return cls(rows, matrix, weights, matrix.diagonal().clone(), forgotten)

    def _index(self, rows: np.ndarray) -> Tensor:
        return torch.from_numpy(np.searchsorted(self.rows, rows)).to(self.matrix.device)

    def _factor(self, index: Tensor) -> Tensor:
        factor = try_cholesky(self.matrix[index[:, None], index], self.scale[index])
        if factor is None:
            raise FactorisationError(
                "The training rows determine each other so closely that rounding errors would "
                "swamp the result of leaving several out. Give a larger noise, or fit without "
                "those rows and use evaluate."
            )
        return factor

    def within(self, branch: Branch) -> "Precision":
        """For the branch's pending rows, with its dropped rows forgotten."""
        kept = self._index(branch.pending)
        matrix = self.matrix[kept[:, None], kept]
        weights = self.weights[kept]
        forgotten = self.forgotten
        if len(branch.dropped):
            dropped = self._index(branch.dropped)
            factor = self._factor(dropped)
            side = solve_lower(factor, self.matrix[dropped[:, None], kept])
            whitened = solve_lower(factor, self.weights[dropped])
            matrix.addmm_(side.T, side, alpha=-1)
            weights.addmm_(side.T, whitened, alpha=-1)
            forgotten = forgotten + whitened.T @ whitened
        return Precision(branch.pending, matrix, weights, self.scale[kept], forgotten)

    def without(self, branch: Branch) -> "Precision":
        """With the branch's pending rows forgotten too, so that only `forgotten` is left."""
        return self.within(replace(branch, dropped=branch.pending, pending=branch.pending[:0]))

    def predict(self, branch: Branch, y: Tensor) -> Iterator[Predictions]:
        """The law of each predicted observation of a branch whose pending rows these are.

        `y` (n,) are all the targets, and the only column of Y.
        """
        if not branch.is_one_fold:
            for half in branch.halves():
                yield from self.within(half).predict(half, y)
            return
        root = invert_lower(self._factor(self._index(branch.predicted)))
        errors = root.T @ (root @ self.weights[:, 0])
        yield Predictions(branch.predicted, y[branch.predicted] - errors, root.square().sum(0))
