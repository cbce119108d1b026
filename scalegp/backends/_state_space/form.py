"""A kernel of one time in the form that a filter takes. For x no earlier than z, by the lag tau:

    k(x, z) = h(x)' A(tau) g(z),        A(tau) = exp(-rates tau) exp(J tau)

A Matérn kernel is a polynomial in tau times an exponential, and has a chain of states, one for each
power. J hands each of them its successor. Every other factor is a dot product of loadings: of any
columns for a linear kernel, and of harmonics for a cycle (Solin and Särkkä, 2014). In a product,
rates add up, polynomials multiply, and every combination of loadings has a chain.
"""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from scalegp._bases.fourier import outer_by_row
from scalegp.kernels._covariance import Covariance, Term
from scalegp.kernels._metric import Metric
from scalegp.kernels._profiles import MaternProfile

# The work for each row grows as the square of this.
MOST_STATES = 512
# In powers of the rate times the lag.
_POLYNOMIALS = {0.5: (1.0,), 1.5: (1.0, 1.0), 2.5: (1.0, 1.0, 1 / 3)}
# The product of two smaller decays would be a slow subnormal number.
_LARGEST_EXPONENT = 150.0

# From standardised inputs (n, d) to the two loadings (n, r), as in `Covariance.terms`.
Loadings = Callable[[Tensor], tuple[Tensor, Tensor]]


class System(NamedTuple):
    """n rows in the order of time, and s states.

    Attributes:
        steps: (n + 1,), the lags that lead to each row, and on from the last.
        decays: (n + 1, b), `exp(-rate tau)` at those, for each block of states.
        blocks: (s,), the block of each state.
        tails: (s,), how many states follow each in its chain.
        left, right: (n, s), the loadings h and g.
        noise: (n,). A row with an infinite one is left out.
    """

    steps: np.ndarray
    decays: np.ndarray
    blocks: np.ndarray
    tails: np.ndarray
    left: np.ndarray
    right: np.ndarray
    noise: np.ndarray


def _is_markov(factor: Any) -> bool:
    profile = factor.profile
    is_matern = isinstance(profile, MaternProfile) and profile.nu in _POLYNOMIALS
    return is_matern and isinstance(factor, Metric) and factor.input_map is None


def _has_states(term: Term) -> bool:
    return all(
        factor.is_constant
        or (len(factor.inputs) == 1 and (_is_markov(factor) or hasattr(factor, "loadings")))
        for factor in term.stationary
    )


def time_axes(covariance: Covariance) -> set[int] | None:
    """The inputs by which it needs the rows to be ordered; or None if it has no such form."""
    terms = covariance.terms()
    if terms is None or not all(map(_has_states, terms)):
        return None
    factors: list[Any] = [factor for term in terms for factor in term.varying_factors]
    in_time = [one for one in factors if _is_markov(one) or hasattr(one, "loadings")]
    return {int(factor.inputs[0]) for factor in in_time}


def _product(first: list[Tensor], second: list[Tensor]) -> list[Tensor]:
    """Of two polynomials."""
    product = [first[0].new_zeros(())] * (len(first) + len(second) - 1)
    for i, one in enumerate(first):
        for j, other in enumerate(second):
            product[i + j] = product[i + j] + one * other
    return product


def _twice(features: Callable[[Tensor], Tensor]) -> Loadings:
    return lambda X: (features(X),) * 2


class _Block:
    """The states of one term, at the present values of its parameters."""

    def __init__(self, term: Term) -> None:
        self.rate = torch.zeros((), dtype=torch.float64)
        polynomial = [torch.ones((), dtype=torch.float64)]
        self._loadings: list[Loadings] = []
        n_chains = 1
        factor: Any
        for factor in term.factors:
            if hasattr(factor, "loadings"):
                self._loadings.append(factor.loadings)
                n_chains *= factor.n_loadings
            elif factor in term.finite:
                self._loadings.append(_twice(factor.features))
                n_chains *= factor.size
            elif factor.is_constant:
                polynomial = _product(polynomial, [factor.variance()])
            else:
                rate = factor.mapping().abs().sum() * factor.profile.stretch
                shares, variance = _POLYNOMIALS[factor.profile.nu], factor.variance()
                own = [variance * share * rate**power for power, share in enumerate(shares)]
                self.rate, polynomial = self.rate + rate, _product(polynomial, own)
        self._powers = torch.stack([c * math.factorial(j) for j, c in enumerate(polynomial)])
        self.tails = np.tile(np.arange(len(polynomial))[::-1], n_chains)

    def loadings(self, X: Tensor) -> tuple[Tensor, Tensor]:
        heads = torch.eye(1, len(self._powers), dtype=X.dtype)
        if not self._loadings:
            return heads.expand(len(X), -1), self._powers.expand(len(X), -1)
        sides = zip(*(one(X) for one in self._loadings), strict=True)
        left, right = (reduce(outer_by_row, side) for side in sides)
        if len(self._powers) > 1:
            left = outer_by_row(left, heads)
        return left, outer_by_row(right, self._powers[None])


class StateForm:
    """Of a covariance whose only `time_axes` is `axis`, at the present values of its parameters.

    Attributes:
        summands: (s,), the place among the covariance's summands of each state's own.
    """

    def __init__(self, covariance: Covariance, axis: int) -> None:
        self.axis = axis
        numbered = [
            (place, _Block(term))
            for place, summand in enumerate(covariance.summands())
            for term in summand.terms() or []
        ]
        self._blocks = [block for _, block in numbered]
        sizes = [len(block.tails) for block in self._blocks]
        self._block_of_state = np.arange(len(sizes)).repeat(sizes)
        self.summands = np.repeat([place for place, _ in numbered], sizes)
        self.tails = np.concatenate([block.tails for block in self._blocks])
        self.size = len(self.tails)
        self.rates = torch.cat([block.rate.expand(len(block.tails)) for block in self._blocks])

    def loadings(self, X: Tensor) -> tuple[Tensor, Tensor]:
        """h and g (n, s), differentiable in the inputs (n, d) and in the parameters."""
        lefts, rights = zip(*(block.loadings(X) for block in self._blocks), strict=True)
        return torch.cat(lefts, 1), torch.cat(rights, 1)

    def system(
        self, times: np.ndarray, loadings: tuple[Tensor, Tensor], noise: np.ndarray
    ) -> System:
        """`times` (n + 2,) include those of the rows before and after."""
        steps = np.diff(times)
        rates = np.array([float(block.rate.detach()) for block in self._blocks])
        decays = np.exp(np.maximum(steps[:, None] * -rates, -_LARGEST_EXPONENT))
        left, right = (np.ascontiguousarray(side.detach().numpy()) for side in loadings)
        return System(steps, decays, self._block_of_state, self.tails, left, right, noise)

    def moved(self, states: Tensor, lags: Tensor, backwards: bool = False) -> Tensor:
        """`A(lag)`, or its transpose, times each of the vectors (q, s), for lags (q,)."""
        lags = lags[:, None]
        is_linked = torch.from_numpy(self.tails[:-1] > 0)
        total = shifted = states
        for power in range(1, self.tails.max() + 1):
            sources = shifted[:, :-1] if backwards else shifted[:, 1:]
            shifted = torch.nn.functional.pad(sources * is_linked, (1, 0) if backwards else (0, 1))
            total = total + lags**power / math.factorial(power) * shifted
        return total * torch.exp(-(lags * self.rates).clamp(max=_LARGEST_EXPONENT))
