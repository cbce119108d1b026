"""The ANOVA kernel (Durrande and others, 2013), with an exponential factor for each column.

    k(x, z) = variance * prod_j c_j,      c_j = 1 - w_j + w_j exp(-r_j),      r_j = |u_j - v_j|

u and v are x and z in length scales. With the log-odds t_j of w_j, and `q_j = sigmoid(t_j - r_j)`:

    d log k / d t_j = q_j - w_j,      d log k / d r_j = -q_j

The gaps are made a few rows at a time, and again for a gradient, so no column keeps a matrix.
"""

import math
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from scalegp._numerics.linalg import Array, like
from scalegp._numerics.parameters import BoundReached, as_tensor
from scalegp._numerics.randomness import Independent
from scalegp._runtime.memory import chunk_rows, spans
from scalegp.kernels._covariance import Context, Covariance, Direction, Pullback, Term
from scalegp.kernels._leaf import (
    Bounded,
    ColumnFactor,
    Leaf,
    OnColumns,
    Range,
)
from scalegp.kernels._profiles import AnovaProfile, exp_neg

# Chunks so many times smaller than usual stay in the cache through their several passes.
_FOR_CACHE = 8


@dataclass(eq=False, repr=False)
class Anova(OnColumns):
    """`variance * prod_j (1 - weight_j + weight_j exp(-|x_j - z_j| / lengthscale_j))`.

    A sum of rough effects of single columns, of their pairs, and so on. It suits the tables on
    which trees do well.

    Args:
        weight: Between 0 and 1: one number, or one per column. Small weights leave only the effects
            of single columns, and near 1 the kernel is `Laplacian`.

    The other arguments are those of `RBF`.
    """

    lengthscale: ArrayLike | None = None
    weight: ArrayLike | None = None
    variance: float | None = None
    _: KW_ONLY
    ranks: Any = None

    def _bind(self, context: Context) -> Covariance:
        return _AnovaCovariance(self, context)


def _gaps(U: Tensor, V: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Between points (..., n, k) and (..., m, k): some of the n rows, and (..., k, rows, m)."""
    left, right = U.mT.contiguous()[..., None], V.mT.contiguous()[..., None, :]
    n_rows = U.shape[-2]
    width = max(right.numel(), U[..., :1, :].numel() * V.shape[-2])
    width *= _FOR_CACHE if U.is_cpu else 1
    for rows in spans(n_rows, chunk_rows(width, U.device, fewest=1)):
        yield rows, left[..., rows, :] - right


def _correlations(U: Tensor, V: Tensor, log_odds: Tensor) -> Tensor:
    """(..., n, m), outside autograd."""
    weights = log_odds.sigmoid()[:, None, None]
    batch = np.broadcast_shapes(U.shape[:-2], V.shape[:-2])
    matrix = U.new_empty(*batch, U.shape[-2], V.shape[-2])
    for rows, gaps in _gaps(U, V):
        matrix[..., rows, :] = exp_neg(gaps.abs_()).lerp_(U.new_ones(()), 1 - weights).prod(-3)
    return matrix


def _pull_back(U: Tensor, V: Tensor, log_odds: Tensor, by_log: Tensor) -> tuple[Tensor, ...]:
    """From a gradient in the logarithm of the correlations, those in their three arguments."""
    *batch, n, m = by_log.shape
    by_left, by_right = (U.new_zeros(*batch, len(log_odds), count) for count in (n, m))
    by_log_odds = -log_odds.sigmoid() * by_log.sum()
    for rows, gaps in _gaps(U, V):
        pulls = (log_odds[:, None, None] - gaps.abs()).sigmoid_().mul_(by_log[..., None, rows, :])
        by_log_odds += pulls.sum((-2, -1)).sum_to_size(log_odds.shape)
        pulls *= gaps.sign_()
        by_left[..., rows] = -pulls.sum(-1)
        by_right += pulls.sum(-2)
    return by_left.mT, by_right.mT, by_log_odds


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, U: Tensor, V: Tensor, log_odds: Tensor) -> Tensor:
        matrix = _correlations(U, V, log_odds)
        ctx.save_for_backward(U, V, log_odds, matrix)
        return matrix

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        U, V, log_odds, matrix = ctx.saved_tensors
        return _pull_back(U, V, log_odds, grad * matrix)


def _odds(weights: np.ndarray) -> np.ndarray:
    with np.errstate(divide="ignore"):
        return weights / (1 - weights).clip(0)


class _Odds(Bounded):
    def bounds_reached(self) -> list[BoundReached]:
        """None, as weights of 0 and 1 are valid kernels."""
        return []


class _AnovaCovariance(Leaf):
    takes_arrays = True

    def __init__(self, kernel: Anova, context: Context) -> None:
        super().__init__(kernel, context, ("lengthscale", "weight", "variance"))
        self.refuse_globe()
        scale = self.scale if self.lengthscale_shape() else self.scale.log().mean().exp()
        typical = math.e * scale.numpy()
        self.lengthscale = self.number(
            "lengthscale", "lengthscale", context, lambda: typical, per_column=True
        )
        self.odds = self._numbers["weight"] = self._odds_of_weights(context)
        self._variance = self.number("variance", "variance", context, lambda: context.target)
        self._factors = tuple(_OneColumn(self, place) for place in range(len(self.inputs)))

    def _odds_of_weights(self, context: Context) -> _Odds:
        """They start where about two columns interact, however many there are."""
        given, allowed = self.kernel.weight, self.range_of("weight", per_column=True)
        if given is not None:
            given = self._checked("weight", given, per_column=True)
            if (given >= 1).any() or (allowed.clip(given) != given).any():
                raise ValueError(
                    f"Anova's weight must be below 1 and within its bounds, not {given.tolist()}."
                )
        if (allowed.low >= 1).any():
            raise ValueError("Anova's weight is below 1, so its lower bound must be too.")
        count = len(self.inputs)
        return _Odds(
            None if given is None else _odds(given),
            lambda: np.full(count if given is None else given.shape, 2 / (count + 1)),
            Range(*map(_odds, allowed)),
            role="shape",
            free=self.is_free("weight", context),
            unit=1.0,
            name="Anova's weight",
        )

    def log_odds(self) -> Tensor:
        """One for each column."""
        return self.odds.value.expand(len(self.inputs))

    def embed(self, A: Array) -> Array:
        return self.centred(A) / self.lengthscale.like(A)

    def _between(self, U: Array, V: Array, dtype: torch.dtype) -> Array:
        left, right = torch.as_tensor(U).to(dtype), torch.as_tensor(V).to(dtype)
        correlations = _Differentiable.apply(left, right, self.log_odds().to(left))
        matrix = self._variance.like(left) * correlations
        return matrix if isinstance(U, Tensor) else like(matrix, U)

    @torch.no_grad()
    def band(self, X: Array, start: int) -> tuple[Array, Pullback]:
        U = torch.as_tensor(self.embed(X))
        log_odds = self.log_odds().detach().to(U)
        matrix = _correlations(U[start:], U, log_odds).mul_(self._variance.like(U))

        def pull_back(by_matrix: Array) -> list[tuple[Tensor, Array]]:
            by_log = torch.as_tensor(by_matrix) * matrix
            by_left, by_points, by_log_odds = _pull_back(U[start:], U, log_odds, by_log)
            by_points[start:] += by_left
            return [
                self.lengthscale.summed(-U * by_points),
                self.odds.summed(by_log_odds[None]),
                (self._variance.value, by_log.sum()),
            ]

        return like(matrix, X), pull_back

    def lost_correlations(self) -> Tensor:
        """Over one standard deviation of each column, which is then as long as that."""
        return -torch.expm1(-self.scale / self.lengthscale()) * self.log_odds().sigmoid()

    def coordinates(self, A: Tensor) -> Tensor:
        return self.selected(A) * self.lost_correlations().to(A)

    def terms(self) -> list[Term]:
        return [Term(stationary=self._factors)]

    def numbers(self) -> dict[str, Any]:
        numbers = super().numbers()
        weights = self.kernel.weight
        if self.odds.free or weights is None:
            weights = numbers["weight"] / (1 + numbers["weight"])
        weights = self.range_of("weight", per_column=True).clip(weights)
        return numbers | {"weight": weights if weights.ndim else float(weights)}


class _OneColumn(ColumnFactor):
    def __post_init__(self) -> None:
        super().__post_init__()
        self.input_map = self.whole.input_map

    def _selected(self, A: Array) -> Array:
        """Its own column (..., n, 1), without the work of ranking the others."""
        ranks = self.whole.ranks
        input_map = ranks.of_column(self.place) if ranks else self.input_map
        return (input_map(A) if input_map else A)[..., int(self.inputs), None]

    @property
    def profile(self) -> AnovaProfile:
        return AnovaProfile(float(self.alpha().detach()))

    def alpha(self) -> Tensor:
        return self.whole.log_odds()[self.place].sigmoid()

    def embed(self, A: Array) -> Array:
        stretches = self.whole.scale / self.whole.lengthscale()
        return self._selected(A) * like(stretches[self._column], A)

    def coordinates(self, A: Tensor) -> Tensor:
        return self._selected(A) * self.whole.lost_correlations()[self._column].to(A)

    def _log_lengthscale(self) -> Tensor:
        return self.whole.lengthscale.value.expand(len(self.whole.inputs))[self.place]

    def directions(self) -> list[Direction]:
        is_free = self.whole.lengthscale.free
        return [Direction(-self._log_lengthscale(), [(0, 0)])] if is_free else []

    def draw(self, source: Independent) -> Tensor:
        """Cauchy's distribution with the weight as its chance, and otherwise the frequency 0."""
        shares = source.uniform() / self.profile.alpha
        return as_tensor(np.where(shares < 1, np.tan(math.pi * (shares - 0.5)), 0.0))

    def frequencies(self, draws: Tensor) -> Tensor:
        return super().frequencies(draws / self._log_lengthscale().exp())
