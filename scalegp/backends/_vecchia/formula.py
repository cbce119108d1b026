"""A kernel's terms as the plain arrays that compiled code reads.

    k(x, z) = sum_t variance_t prod_f c_f(s_f)

Every point is one row of a table, which has the coordinates of all the factors side by side. For a
gradient, compiled code also keeps a stack of derivative matrices for each block: for each factor
`dk / dc_f` times its slope, and times `dc_f / d log alpha` if it has one; and the values of each
term but the first. A `matrix` below is a place in that stack.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from scalegp.kernels._covariance import Factor, Term
from scalegp.kernels._profiles import Family

# A term's factors are those from `start` to `stop`, and so are a factor's columns of the table.
_TERM = np.dtype([("variance", "f8"), ("start", "i8"), ("stop", "i8"), ("matrix", "i8")])
_FACTOR = np.dtype(
    [("family", "i8"), ("alpha", "f8"), ("start", "i8"), ("stop", "i8"), ("matrix", "i8")]
)
# One summand of a direction's dB: a derivative matrix, times the gaps in the columns `source` and
# `target`. Only the sign of the target's gap counts if `is_cityblock`.
_SUMMAND = np.dtype(
    [
        ("direction", "i8"),
        ("matrix", "i8"),
        ("source", "i8"),
        ("target", "i8"),
        ("is_cityblock", "i8"),
    ]
)
# As a summand's `source`, it says that the derivative matrix is taken as it is.
NO_COLUMN = -1


class Formula(NamedTuple):
    """Records of the terms and of their factors, and the height of the stack of derivatives."""

    terms: np.ndarray
    factors: np.ndarray
    n_matrices: int


class Directions(NamedTuple):
    """The ways in which a block's covariance B can change.

    After these come two that need no summands: the log of a scale on the whole kernel, and the
    noise variance.
    """

    summands: np.ndarray
    n_directions: int


class _Columns(NamedTuple):
    """A factor's coordinates are the columns from `start` to `stop`. Its tangents follow."""

    start: int
    stop: int


class FormulaLayout:
    """Where each factor stands in the table, and the `formula` at the present parameters."""

    @torch.no_grad()
    def __init__(self, terms: list[Term], X: Tensor, *, with_tangents: bool = False) -> None:
        """X (n, d) is any example of the inputs. Only `directions` need the tangents."""
        self._terms = terms
        self._with_tangents = with_tangents
        self._columns: dict[Factor, _Columns] = {}
        width = 0
        for term in terms:
            for factor in term.varying_factors:
                if factor not in self._columns:
                    widths = [part.shape[1] for part in self._parts(factor, X[:1])]
                    self._columns[factor] = _Columns(width, width + widths[0])
                    width += sum(widths)
        self.formula = self._formula()

    def _parts(self, factor: Factor, X: Tensor) -> list[Tensor]:
        """The factor's coordinates, and then any tangents."""
        if self._with_tangents:
            return [factor.embed(X), factor.tangents(X)]
        return [factor.embed(X)]

    @torch.no_grad()
    def table(self, X: Tensor) -> np.ndarray:
        """The rows (n, width) for standardised inputs (n, d)."""
        parts = [part for factor in self._columns for part in self._parts(factor, X)]
        # A constant kernel has no columns at all.
        return torch.cat(parts or [X[:, :0]], 1).contiguous().numpy()

    def _formula(self) -> Formula:
        terms: list[tuple[float, int, int, int]] = []
        factors: list[tuple[Family | None, float, int, int, int]] = []
        n_matrices = 0
        for term in self._terms:
            start = len(factors)
            for factor in term.varying_factors:
                alpha = factor.alpha()
                shape = 1.0 if alpha is None else float(alpha)
                factors.append((factor.profile.family, shape, *self._columns[factor], n_matrices))
                n_matrices += 1 if alpha is None else 2
            terms.append((float(term.variance()), start, len(factors), n_matrices))
            if len(terms) > 1:
                n_matrices += 1
        return Formula(np.array(terms, _TERM), np.array(factors, _FACTOR), n_matrices)

    def directions(self, noise: Tensor) -> tuple[Directions, Tensor]:
        """The directions that free parameters move, and the differentiable amount (P,) of each."""
        summands: list[tuple[int, int, int, int, bool]] = []
        amounts: list[Tensor] = []

        def add_whole_matrix(matrix: int, amount: Tensor) -> None:
            if amount.requires_grad:
                summands.append((len(amounts), matrix, NO_COLUMN, NO_COLUMN, False))
                amounts.append(amount)

        factors = [factor for term in self._terms for factor in term.varying_factors]
        for factor, matrix in zip(factors, self.formula.factors["matrix"], strict=True):
            start = self._columns[factor].start
            is_cityblock = factor.profile.distance == "cityblock"
            for direction in factor.directions():
                for source, target in direction.pairs:
                    columns = start + source, start + target
                    summands.append((len(amounts), matrix, *columns, is_cityblock))
                amounts.append(direction.amount)
            if (alpha := factor.alpha()) is not None:
                add_whole_matrix(matrix + 1, alpha.log())

        # The first term's variance is the scale of the whole kernel, and the others are relative.
        log_scale = self._terms[0].variance().log()
        for term, matrix in zip(self._terms[1:], self.formula.terms["matrix"][1:], strict=True):
            add_whole_matrix(matrix, term.variance().log() - log_scale)
        amounts += [log_scale, noise]
        return Directions(np.array(summands, _SUMMAND), len(amounts)), torch.stack(amounts)


NO_DIRECTIONS = Directions(np.zeros(0, _SUMMAND), 0)


def example_formula() -> Formula:
    """An RBF kernel on one column, on which to run compiled code for the first time."""
    terms = np.array([(1.0, 0, 1, 1)], _TERM)
    factors = np.array([(Family.GAUSSIAN, 1.0, 0, 1, 0)], _FACTOR)
    return Formula(terms, factors, n_matrices=1)
