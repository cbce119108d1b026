"""Vecchia's (1988) likelihood: a product of each row's density given its earlier neighbours.

    log p(y) = -sum_blocks weight * (log L_last + (u'(y - H beta))^2 / 2 + log(2 pi) / 2)

L and u are those of each block, as in `conditionals.py`. With `z = u'[H, y]`, the sums of `z z'`
and of `log L_last` give the trend by generalised least squares, and the evidence.

Compiled code reads a kernel `sum_t variance_t prod_f c_f(s_f)` as plain arrays, a `Formula`. Every
point is one row of a table, which has the coordinates of all the factors side by side. For a
gradient, compiled code also keeps a stack of derivative matrices for each block: for each factor
`dk / dc_f` times its slope, and times `dc_f / d log alpha` if it has one; and the values of each
term but the first. A `matrix` below is a place in that stack.

The algebra of a point and its neighbours has two routes, compiled and plain torch:

    weights = C^-1 k,      variance = k(x, x) - k' C^-1 k

C is the neighbours' covariance with their noise, and k their covariance with the point x. The
compiled route takes sums and products of the usual kernels on the CPU. The torch route takes any
kernel on any device, is differentiable, and is the other's oracle.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from scalegp._numerics.linalg import (
    ABSENT_NOISE,
    SMALLEST_PIVOT,
    add_diagonal,
    solve_lower,
    solve_lower_transposed,
    with_jitter,
)
from scalegp._numerics.parameters import ParameterVector
from scalegp._numerics.search import builds
from scalegp._runtime.memory import chunk_rows, spans
from scalegp._table.rows import Batch
from scalegp.backends._base import TrendEstimate, from_gram, trend_and_target
from scalegp.backends._problem import Prior
from scalegp.backends._vecchia.neighbours import Conditionals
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
_ROWS_FOR_VARIANCE = 1000
if TYPE_CHECKING:
    from scalegp.backends._vecchia.scores import Scores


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


class Solution(NamedTuple):
    """What k neighbours say about each of q points, about a known mean.

    Attributes:
        weights: (q, k).
        variance: (q,), of the latent function.
        min_pivot: (q,), each block's least squared pivot as a share of its diagonal entry.
    """

    weights: Tensor
    variance: Tensor
    min_pivot: Tensor


def is_compiled(prior: Prior, data: Batch) -> bool:
    """Whether the compiled route takes this prior on these rows."""
    terms = prior.covariance.terms()
    if terms is None or not data.X.is_cpu or not all(term.is_compiled for term in terms):
        return False
    return builds("scalegp.backends._vecchia.scores")


@torch.no_grad()
def typical_variance(prior: Prior, data: Batch) -> float:
    """The prior's mean variance at some of the rows, of which any jitter is a share."""
    return float(prior.covariance.diagonal(data.X[:_ROWS_FOR_VARIANCE]).mean())


def block_spans(rows: np.ndarray, device: torch.device) -> list[slice]:
    """Chunks of the blocks `rows` (n, m) whose matrices stay in cache, or keep a GPU busy."""
    entries_a_block = max(rows.shape[1], 1) ** 2
    return spans(len(rows), chunk_rows(entries_a_block, device, fewest=1))


def block_matrices(prior: Prior, data: Batch, rows: np.ndarray, jitter: float) -> Tensor:
    """The covariances (n, m, m), with noise, of the rows of each block (n, m)."""
    block = data.take(rows)
    absent = torch.from_numpy(rows < 0).to(block.X.device)
    noise = (prior.noise_of(block) + jitter).masked_fill(absent, ABSENT_NOISE)
    return add_diagonal(prior.covariance.matrix(block.X, block.X), noise)


def factorise_blocks(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """Lower factors (n, m, m), and each one's least squared pivot as a share of its diagonal."""
    factors, failed = torch.linalg.cholesky_ex(matrices)
    shares = factors.diagonal(dim1=-2, dim2=-1).square() / matrices.diagonal(dim1=-2, dim2=-1)
    return factors, shares.amin(-1).masked_fill(failed > 0, 0).nan_to_num(0)


class TorchSolver:
    """Kriges from the rows `data` with any kernel, differentiably in the points."""

    def __init__(self, prior: Prior, data: Batch) -> None:
        self._prior = prior
        self._data = data

    def solve(self, X: Tensor, neighbours: np.ndarray, jitter: float) -> Solution:
        """At X (q, d), from the rows `neighbours` (q, k), whose noise is raised by `jitter`."""
        chunks = [
            self._chunk(X[part], neighbours[part], jitter)
            for part in block_spans(neighbours, X.device)
        ]
        return Solution(*(torch.cat(parts) for parts in zip(*chunks, strict=True)))

    def factors(self, rows: np.ndarray, jitter: float) -> tuple[Tensor, Tensor]:
        """As `factorise_blocks`, of the blocks `rows` (n, m)."""
        return factorise_blocks(block_matrices(self._prior, self._data, rows, jitter))

    def _chunk(self, X: Tensor, neighbours: np.ndarray, jitter: float) -> Solution:
        with torch.no_grad():
            factors, min_pivot = self.factors(neighbours, jitter)
            singular = min_pivot <= SMALLEST_PIVOT
            if singular.any():
                # Their results will be discarded, but a NaN would still reach the gradient.
                identity = torch.eye(neighbours.shape[1], dtype=X.dtype, device=X.device)
                factors = torch.where(singular[:, None, None], identity, factors)
        covariance = self._prior.covariance
        cross = covariance.matrix(self._data.X[neighbours], X[:, None])
        explained = solve_lower(factors, cross)
        weights = solve_lower_transposed(factors, explained)[..., 0]
        variance = covariance.diagonal(X) - explained.square().sum((1, 2))
        return Solution(weights, variance, min_pivot)


class CompiledSolver:
    """The same without gradients, for a prior that `is_compiled`, at its present parameters."""

    @torch.no_grad()
    def __init__(self, prior: Prior, data: Batch) -> None:
        self._layout = FormulaLayout(prior.covariance.terms() or [], data.X)
        self._coordinates = self._layout.table(data.X)
        self._noise = prior.noise_of(data).numpy()
        # A noise of its own keeps a point's pivot from vanishing at a training row.
        self._own_noise = typical_variance(prior, data) or 1.0

    def solve(self, X: Tensor, neighbours: np.ndarray, jitter: float) -> Solution:
        # Imported late, as it loads numba.
        from scalegp.backends._vecchia.conditionals import Points, krige

        table = Points(self._coordinates, self._noise + jitter if jitter else self._noise)
        own = Points(self._layout.table(X), np.full(len(X), self._own_noise))
        weights, variance, min_pivot = krige(self._layout.formula, table, own, neighbours)
        return Solution(*map(torch.from_numpy, (weights, variance - own.noise, min_pivot)))

    def solve_each(self, X: Tensor, neighbours: np.ndarray, noises: np.ndarray) -> Solution:
        """The same, (C, q, ...), with each column of `noises` (n, C) as the rows' whole noise."""
        from scalegp.backends._vecchia.conditionals import Points, krige_each

        table = Points(self._coordinates, np.zeros(len(noises)))
        own = Points(self._layout.table(X), np.full(len(X), self._own_noise))
        found = krige_each(self._layout.formula, table, noises, own, neighbours)
        return Solution(*map(torch.from_numpy, found._replace(variance=found.variance - own.noise)))

    def factors(self, rows: np.ndarray, jitter: float) -> tuple[Tensor, Tensor]:
        from scalegp.backends._vecchia.conditionals import Points, factors_of

        table = Points(self._coordinates, self._noise + jitter if jitter else self._noise)
        lower, min_pivot = factors_of(self._layout.formula, table, rows)
        return torch.from_numpy(lower), torch.from_numpy(min_pivot)


@dataclass(frozen=True)
class Evidence(TrendEstimate):
    """What the sums say. `jitter` is the variance that had to be added to every row's noise.

    `gram` is the sum of `z z'`, where it is at hand.
    """

    jitter: float
    gram: Tensor | None = None

    @classmethod
    def of(
        cls,
        prior: Prior,
        gram: Tensor,
        log_pivots: float,
        conditionals: Conditionals,
        jitter: float,
    ) -> Evidence:
        """From the weighted sums of `z z'` and of `log L_last`."""
        trend = from_gram(prior.trend, gram, 2 * log_pivots, conditionals.weights.sum())
        return cls(trend.trend_factor, trend.coefficients, trend.log_evidence, jitter, gram)

    def by_gram(self) -> Tensor:
        """-2 times the gradient of `restricted` in the gram matrix."""
        to_residual = torch.cat([-self.coefficients, self.coefficients.new_ones(1)])
        matrix = to_residual.outer(to_residual)
        matrix[:-1, :-1] += torch.cholesky_inverse(self.trend_factor)
        return matrix


def evidence_of(prior: Prior, conditionals: Conditionals) -> Evidence:
    """By the quicker route that takes this prior."""
    if is_compiled(prior, conditionals.data):
        layout = FormulaLayout(prior.covariance.terms() or [], conditionals.data.X)
        evidence, _ = _solve_compiled(prior, conditionals, layout, NO_DIRECTIONS)
    else:
        evidence, _ = _solve_in_torch(prior, conditionals)
    return evidence


@torch.no_grad()
def _solve_compiled(
    prior: Prior, conditionals: Conditionals, layout: FormulaLayout, directions: Directions
) -> tuple[Evidence, Scores]:
    # Imported late, as they load numba.
    from scalegp.backends._vecchia.conditionals import Points
    from scalegp.backends._vecchia.scores import score

    data = conditionals.data
    coordinates = np.column_stack([layout.table(data.X), data.filled("noise_share").numpy()])
    noise = prior.noise_of(data).numpy()
    columns = trend_and_target(prior, data).numpy()

    def attempt(jitter: float) -> Scores | None:
        table = Points(coordinates, noise + jitter)
        scores, min_pivot = score(
            layout.formula, directions, table, columns, conditionals.blocks, conditionals.weights
        )
        return scores if min_pivot > SMALLEST_PIVOT else None

    scores, jitter = with_jitter(attempt, typical_variance(prior, data))
    gram = torch.from_numpy(scores.gram)
    return Evidence.of(prior, gram, float(scores.log_pivots), conditionals, jitter), scores


class Scored:
    """The restricted evidence and its slopes in `vector`'s entries, if the prior `is_compiled`.

    They are also known with the kernel and the noise times any `exp(t)`. That divides the misfit Q
    of n degrees of freedom by `exp(t)`, and is best at `t = log(Q / n)`.
    """

    def __init__(self, prior: Prior, conditionals: Conditionals, vector: ParameterVector) -> None:
        data = conditionals.data
        layout = FormulaLayout(prior.covariance.terms() or [], data.X, with_tangents=True)
        directions, amounts = layout.directions(prior.noise())
        self._evidence, self._scores = _solve_compiled(prior, conditionals, layout, directions)
        # For the chain rule, from the directions to the parameters.
        self._jacobian = vector.jacobian(amounts)
        lower = self._scores.information
        self.information = self._jacobian.T @ (lower + np.tril(lower, -1).T) @ self._jacobian

        self._to_residual = np.r_[-self._evidence.coefficients.numpy(), 1]
        self._misfit = float(self._to_residual @ self._scores.gram @ self._to_residual)
        self._n_free = conditionals.weights.sum() - prior.trend.size
        self._point = vector.get()
        self._scaled = np.isin(vector.roles, ["variance", "noise"])
        # Those entries scale it all, unless a part of the covariance is held.
        as_one = np.r_[np.zeros(len(amounts) - 2), 1, amounts[-1].item()]
        is_one_scale = np.allclose(self._jacobian @ self._scaled, as_one, rtol=1e-9, atol=1e-14)
        has_held_part = prior.trend.has_prior or data.noise_var.any()
        self.log_scales = [0.0]
        if is_one_scale and not has_held_part and min(self._misfit, self._n_free) > 0:
            lowest = (vector.lower - self._point)[self._scaled].max()
            highest = (vector.upper - self._point)[self._scaled].min()
            self.log_scales.append(np.log(self._misfit / self._n_free).clip(lowest, highest))

    def at(self, t: float) -> tuple[np.ndarray, float, np.ndarray]:
        """The point (p,), the value and the gradient (p,) at one of `log_scales`."""
        growth, scores = np.expm1(-t), self._scores
        value = self._evidence.restricted - (growth * self._misfit + t * self._n_free) / 2
        of_misfit = np.outer(self._to_residual, self._to_residual)
        by_gram = self._evidence.by_gram().numpy() + growth * of_misfit
        gradient = -scores.pivot_slopes - np.tensordot(scores.gram_slopes, by_gram)
        return self._point + t * self._scaled, value, gradient @ self._jacobian


class _Solved(NamedTuple):
    """For n blocks of m rows, and c columns `[H, y]`.

    Attributes:
        u: (n, m).
        z: (n, c).
        by_neighbours: (n, m, c). The neighbours' columns times the inverse of their own
            covariance, and then a row of zeros.
    """

    u: Tensor
    z: Tensor
    by_neighbours: Tensor

    @classmethod
    def of(cls, factors: Tensor, columns: Tensor) -> _Solved:
        """From the blocks' factors (n, m, m) and columns (n, m, c)."""
        whitened = solve_lower(factors, columns)
        # One back substitution serves both, with the last unit vector as a further column.
        right = pad(whitened[:, :-1], (0, 1, 0, 1))
        right[:, -1, -1] = 1
        solved = solve_lower_transposed(factors, right)
        return cls(u=solved[..., -1], z=whitened[:, -1], by_neighbours=solved[..., :-1])


@torch.no_grad()
def _solve_in_torch(prior: Prior, conditionals: Conditionals) -> tuple[Evidence, _Solved]:
    data = conditionals.data
    columns = trend_and_target(prior, data)

    def attempt(jitter: float) -> _Solved | None:
        chunks = []
        for part in block_spans(conditionals.blocks, conditionals.data.X.device):
            rows = conditionals.blocks[part]
            matrices = block_matrices(prior, data, rows, jitter)
            factors, min_pivot = factorise_blocks(matrices)
            if min_pivot.min() <= SMALLEST_PIVOT:
                return None
            chunks.append(_Solved.of(factors, columns[rows]))
        return _Solved(*(torch.cat(parts) for parts in zip(*chunks, strict=True)))

    solved, jitter = with_jitter(attempt, typical_variance(prior, data))
    weights = columns.new_tensor(conditionals.weights)
    gram = solved.z.T * weights @ solved.z
    log_pivots = -float(weights @ solved.u[:, -1].log())
    return Evidence.of(prior, gram, log_pivots, conditionals, jitter), solved


def torch_objective(
    prior: Prior, conditionals: Conditionals, vector: ParameterVector
) -> tuple[float, np.ndarray]:
    """The restricted evidence and its gradient, for any kernel on any device.

    Each block adds `a' dB u`, where `a = by_neighbours G z + (z'G z - 1) u / 2` and G is the
    evidence's `by_gram`.
    """
    evidence, (u, z, by_neighbours) = _solve_in_torch(prior, conditionals)
    Gz = z @ evidence.by_gram()
    a = (by_neighbours @ Gz[..., None])[..., 0] + ((Gz * z).sum(1, keepdim=True) - 1) / 2 * u
    a *= z.new_tensor(conditionals.weights)[:, None]
    gradient = np.zeros(vector.size)
    for part in block_spans(conditionals.blocks, conditionals.data.X.device):
        rows = conditionals.blocks[part]
        matrices = block_matrices(prior, conditionals.data, rows, evidence.jitter)
        gradient += vector.gradient([matrices], [a[part, :, None] * u[part, None]])
    return evidence.restricted, gradient
