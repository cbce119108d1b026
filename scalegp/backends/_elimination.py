"""Leaving rows out of a Gaussian model by way of its precision matrix (Dubrule, 1983).

With P the precision of the observations y, and w = P y, the rows T given all others have

    covariance = P_TT^-1,      y_T - mean = P_TT^-1 w_T

Forgetting the rows D leaves the Schur complement `P - P_.D P_DD^-1 P_D.`, and likewise for w. So a
`Branch` forgets its dropped rows once for all its folds. For nested folds, these steps add up to
one blocked Cholesky factorisation, in the order of time.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from scalegp._numerics.linalg import FactorisationError, invert_lower, solve_lower, try_cholesky
from scalegp._validation.folds import Branch

# With so few rows pending, halving the folds further would cost more in overhead than it saves.
_FEW_ROWS = 48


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


def _part(matrix: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    # Several times faster than indexing both ways at once.
    return matrix.index_select(0, rows).gather(1, columns.expand(len(rows), -1))


def _factor(precision: Tensor, scale: Tensor) -> Tensor:
    """With no jitter, which would change the answer by more than it mends."""
    factor = try_cholesky(precision, scale)
    if factor is None:
        raise FactorisationError(
            "The training rows determine each other so closely that rounding errors would swamp "
            "the result of leaving several out. Give a larger noise, or fit without those rows "
            "and use evaluate."
        )
    return factor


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

    def within(self, branch: Branch) -> "Precision":
        """For the branch's pending rows, with its dropped rows forgotten."""
        if len(branch.pending) == len(self.rows):
            return self
        kept = self._index(branch.pending)
        matrix = _part(self.matrix, kept, kept)
        weights = self.weights[kept]
        forgotten = self.forgotten
        if len(branch.dropped):
            dropped = self._index(branch.dropped)
            factor = _factor(_part(self.matrix, dropped, dropped), self.scale[dropped])
            side = solve_lower(factor, _part(self.matrix, dropped, kept))
            whitened = solve_lower(factor, self.weights[dropped])
            matrix.addmm_(side.T, side, alpha=-1)
            weights.addmm_(side.T, whitened, alpha=-1)
            forgotten = forgotten + whitened.T @ whitened
        return Precision(branch.pending, matrix, weights, self.scale[kept], forgotten)

    def without(self, branch: Branch) -> "Precision":
        """With the branch's pending rows forgotten too, so that only `forgotten` is left."""
        return self.within(replace(branch, dropped=branch.pending, pending=branch.pending[:0]))

    def predict(self, branch: Branch, y: Tensor) -> Iterator[Predictions]:
        """The distribution of each predicted observation of a branch whose pending rows these are.

        `y` (n,) are all the targets, and the only column of Y.
        """
        if branch.is_one_fold:
            root = invert_lower(_factor(self.matrix, self.scale))
            errors = root.T @ (root @ self.weights[:, 0])
            yield Predictions(self.rows, y[self.rows] - errors, root.square().sum(0))
        elif len(self.rows) <= _FEW_ROWS:
            yield self._side_by_side(branch, y)
        else:
            for half in branch.halves():
                yield from self.within(half).predict(half, y)

    def _side_by_side(self, branch: Branch, y: Tensor) -> Predictions:
        """All the folds in one batch. Each has a copy of P with only the rows that it excludes."""
        numbers = branch.folds.number[branch.predicted]
        _, firsts, fold_of_row = np.unique(numbers, return_index=True, return_inverse=True)
        exclusions = branch.folds.excludes(branch.predicted[firsts, None], self.rows)
        is_excluded = torch.from_numpy(exclusions).to(y.device)
        both_excluded = is_excluded[:, :, None] & is_excluded[:, None, :]
        factors = _factor(self.matrix.where(both_excluded, self.scale.diag()), self.scale)
        roots = solve_lower(factors, torch.ones_like(self.scale).diag())
        errors = (roots.mT @ (roots @ self.weights))[..., 0]
        variances = roots.square().sum(1)
        own = fold_of_row, self.rows.searchsorted(branch.predicted)
        return Predictions(branch.predicted, y[branch.predicted] - errors[own], variances[own])
