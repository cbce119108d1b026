"""One stretch of rows, filtered and smoothed; and their evidence, with its derivatives.

With `W = A A' - C^-1` as in `_exact.py`, the evidence changes by `tr(W dC) / 2`. The sums of W that
this takes come from the smoother for the loadings g, and from a second run of the filter for h.
A rate's derivative follows from both, as `exp(-rate (t - s))` is a factor on h(t) and on g(s).

The curvature is the average information (Gilmour, Thompson and Cullis, 1995): with the weights
`alpha = C^-1 (y - H beta)`, it is half the gram matrix of the whitened columns `dC alpha`.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from scalegp._numerics.linalg import SMALLEST_PIVOT, FactorisationError, with_jitter
from scalegp._numerics.parameters import ParameterVector
from scalegp._table.rows import Batch
from scalegp.backends._base import TrendEstimate, from_gram, trend_and_target
from scalegp.backends._problem import Prior
from scalegp.backends._state_space.form import MOST_STATES, StateForm, System
from scalegp.kernels._covariance import Covariance

# The step in a parameter by which `dC alpha` is taken. It steers the search, and moves no optimum.
_PROBE = 1e-6
NO_ROWS = np.empty(0, np.int64)


def _recursions() -> Any:
    from scalegp.backends._state_space import recursions

    return recursions


def _slots(n_rows: int, wanted: np.ndarray) -> np.ndarray:
    slots = np.full(n_rows, -1)
    slots[wanted] = np.arange(len(wanted))
    return slots


class Means(NamedTuple):
    """The errors (n, c), the last states (c, s), and those (m, c, s) after the rows wanted."""

    errors: np.ndarray
    last: np.ndarray
    kept: np.ndarray


def _means(
    system: System,
    ends: tuple[np.ndarray, np.ndarray],
    weights: np.ndarray,
    columns: np.ndarray,
    first: np.ndarray | None = None,
    wanted: np.ndarray = NO_ROWS,
    *,
    backwards: bool = False,
    feeds_back: bool = True,
) -> Means:
    """`run_means`, which reads by the first of the `ends` and writes by the second."""
    errors = np.array(columns, order="C")
    shape = errors.shape[1], len(system.tails)
    states = np.zeros(shape) if first is None else first.copy()
    slots, kept = _slots(len(errors), wanted), np.empty((len(wanted), *shape))
    _recursions().run_means(
        system, *ends, weights, errors, states, backwards, feeds_back, slots, kept
    )
    return Means(errors, states, kept)


class Filter:
    """The filter's run over a system, from the covariance `explained` (s, s) by earlier rows.

    Attributes:
        gains: w (n, s).
        variances: (n,), of each row's latent value, given the rows before it.
        weights: (n,), one over the variance of each innovation.
        explained: S after the last row.
        kept: S (m, s, s) after each of the rows `wanted`.
    """

    def __init__(
        self, system: System, explained: np.ndarray | None = None, wanted: np.ndarray = NO_ROWS
    ) -> None:
        self.system = system
        n_rows, size = system.left.shape
        self.gains, self.variances = np.empty((n_rows, size)), np.empty(n_rows)
        self.explained, self.kept = self.multiply(self.gains[:0], explained, wanted)
        with np.errstate(divide="ignore"):
            self.weights = 1 / (self.variances + system.noise)

    def multiply(
        self,
        products: np.ndarray,
        first: np.ndarray | None = None,
        wanted: np.ndarray = NO_ROWS,
        backwards: bool = False,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Run `run_matrices` on the `products` (n, s), from the matrix `first`.

        Returns the last matrix, and those after the rows `wanted`.
        """
        recursions, (n_rows, size) = _recursions(), self.gains.shape
        work = recursions.Work.of(np.zeros((size, size)) if first is None else first)
        kept = np.empty((len(wanted) + 1, size, size))
        arrays = self.gains, self.variances, products
        recursions.run_matrices(self.system, work, *arrays, backwards, _slots(n_rows, wanted), kept)
        return kept[-1], kept[:-1]

    @property
    def is_sound(self) -> bool:
        """Whether no innovation's variance is lost in the rounding of the prior's."""
        system, ends = self.system, [0, -1]
        scale = np.vecdot(system.left[ends], system.right[ends]).max()
        return bool((self.variances + system.noise / 2).min() > SMALLEST_PIVOT * scale)

    @property
    def log_determinant(self) -> float:
        return -float(np.log(np.where(self.weights > 0, self.weights, 1)).sum())

    def forwards(
        self, columns: np.ndarray, first: np.ndarray | None = None, wanted: np.ndarray = NO_ROWS
    ) -> Means:
        """The errors are the innovations of the columns (n, c)."""
        ends = self.system.left, self.gains
        return _means(self.system, ends, self.weights, columns, first, wanted)

    def backwards(
        self, errors: np.ndarray, first: np.ndarray | None = None, wanted: np.ndarray = NO_ROWS
    ) -> Means:
        """From innovations (n, c) to errors that, times `weights`, are `C^-1` times the columns."""
        ends = self.gains, self.system.left
        return _means(self.system, ends, self.weights, errors, first, wanted, backwards=True)

    def smoothed(
        self, precision: np.ndarray | None = None, wanted: np.ndarray = NO_ROWS
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """From the later rows' N: each row's `N w` (n, s), the new N, and that at the `wanted`."""
        echoes = self.gains.copy()
        return echoes, *self.multiply(echoes, precision, wanted, backwards=True)

    def left_out(self, echoes: np.ndarray, errors: np.ndarray) -> np.ndarray:
        """For each row, (n, 2 + c): its precision given the others, their latent variance there,
        and their errors; from what `smoothed` and `backwards` gave. The trend is taken as known.
        """
        told, weights, variances = np.vecdot(self.gains, echoes), self.weights, self.variances
        growth = 1 + told * weights
        variances = (variances - told * (1 - variances * weights)) / growth
        return np.column_stack([weights * growth, variances, errors / growth[:, None]])

    def carried(self, start: int, stop: int) -> np.ndarray:
        """The map (s, s) of an error in the states, from before row `start` to after `stop - 1`."""
        system, part, size = self.system, slice(start, stop), len(self.explained)
        steps, decays = system.steps[part].copy(), system.decays[part].copy()
        steps[0], decays[0] = 0, 1
        ends, zeros = (system.left[part], self.gains[part]), np.zeros((stop - start, size))
        system = system._replace(steps=steps, decays=decays)
        return _means(system, ends, self.weights[part], zeros, np.eye(size)).last.T


def _times_kernel(system: System, values: np.ndarray) -> np.ndarray:
    """K times the values (n,)."""
    left, right, ones, column = system.left, system.right, np.ones(len(values)), values[:, None]
    earlier = _means(system, (left, right), ones, column, feeds_back=False)
    later = _means(system, (right, left), ones, column, backwards=True, feeds_back=False)
    diagonal = np.vecdot(left, right)
    return (2 + diagonal) * values - (earlier.errors + later.errors)[:, 0]


class Whitened:
    """The filter of some sorted rows at the present parameters, and what it makes of them.

    Attributes:
        innovations: (n, p + 1), as in `TrendFit.projection` but for a factor `sqrt(weights)`.
    """

    def __init__(self, prior: Prior, system: System, columns: np.ndarray) -> None:
        def attempt(jitter: float) -> Filter | None:
            run = Filter(system._replace(noise=system.noise + jitter))
            return run if run.is_sound else None

        self.run, _ = with_jitter(attempt, float(system.left[-1] @ system.right[-1]))
        errors, weights = self.run.forwards(columns).errors, self.run.weights
        gram = torch.from_numpy(errors.T * weights @ errors)
        self.trend = from_gram(prior.trend, gram, self.run.log_determinant, len(errors))
        self.innovations = errors @ orthonormalising(self.trend)

    @property
    def residuals(self) -> np.ndarray:
        """(n,), which under the model are independent and standard normal."""
        return self.innovations[:, -1] * np.sqrt(self.run.weights)

    @cached_property
    def weights(self) -> np.ndarray:
        """alpha (n,)."""
        return self.run.backwards(self.innovations[:, -1:]).errors[:, 0] * self.run.weights

    def gram(self, columns: np.ndarray) -> np.ndarray:
        """(k, k), of columns (n, k) that are whitened, and cleared of the trend."""
        errors = self.run.forwards(columns).errors
        weighted = errors.T * self.run.weights
        along_trend = weighted @ self.innovations[:, :-1]
        return weighted @ errors - along_trend @ along_trend.T

    def by_system(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The evidence's gradient in h (n, s), in g (n, s) and in the noise (n,)."""
        run, system = self.run, self.run.system
        everyone, ends = np.arange(len(run.weights)), (system.left, system.right)
        later = run.backwards(self.innovations, wanted=everyone)
        solved = later.errors * run.weights[:, None]
        earlier = _means(
            system, ends, np.ones(len(solved)), solved, None, everyone, feeds_back=False
        )
        echoes, by_left, by_right = run.smoothed()[0], *np.empty((2, *run.gains.shape))
        precisions = run.weights * (1 + run.weights * np.vecdot(run.gains, echoes))
        sums = earlier.kept, later.kept
        _recursions().sum_residual_products(
            system, run.weights, precisions, solved, *sums, echoes, by_left, by_right
        )
        run.multiply(echoes)
        by_left += echoes
        return by_left, by_right, (np.square(solved).sum(1) - precisions) / 2


def orthonormalising(trend: TrendEstimate) -> np.ndarray:
    """What takes whitened columns `[H, y]` to a basis of the trend and the residual."""
    size = len(trend.coefficients)
    matrix = np.eye(size + 1)
    matrix[:size, :size] = np.linalg.inv(trend.trend_factor.numpy()).T
    matrix[:size, size] = -trend.coefficients.numpy()
    return matrix


def with_trend_left_out(left_out: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's error and latent variance (n,), with the trend estimated anew (Dubrule, 1983).

    `left_out` is as `Filter.left_out` gives it, for the columns that `orthonormalising` makes.
    """
    of_trend = np.square(left_out[:, 2:-1]).sum(1)
    with np.errstate(divide="ignore", invalid="ignore"):
        growth = 1 / (1 - left_out[:, 0] * of_trend)
        return left_out[:, -1] * growth, left_out[:, 1] + of_trend * growth


class StateEvidence:
    """The algebra of some rows, at whatever values the prior's parameters have at each call.

    Attributes:
        rows: In the order of the time, which is the input `axis`.
    """

    def __init__(self, prior: Prior, rows: Batch, axis: int) -> None:
        self._prior, self._axis = prior, axis
        self._order = rows.X[:, axis].numpy().argsort(kind="stable")
        self.rows = rows.take(self._order)
        self._times = np.pad(self.rows.X[:, axis].numpy(), 1, mode="edge")
        self._columns = trend_and_target(prior, self.rows).numpy()

    def _system(self, covariance: Covariance) -> tuple[System, list[torch.Tensor]]:
        """And the tensors behind it: the two loadings, the rates and the noise."""
        form = StateForm(covariance, self._axis)
        if form.size > MOST_STATES:
            raise FactorisationError(f"The kernel needs over {MOST_STATES} states.")
        loadings, noise = form.loadings(self.rows.X), self._prior.noise_of(self.rows)
        system = form.system(self._times, loadings, noise.detach().numpy())
        return system, [*loadings, form.rates, noise]

    @torch.no_grad()
    def whitened(self) -> Whitened:
        return Whitened(self._prior, self._system(self._prior.covariance)[0], self._columns)

    def value(self) -> float:
        """The restricted log evidence."""
        return self.whitened().trend.restricted

    @torch.no_grad()
    def from_others(self, masks: list[np.ndarray | None]) -> Iterator[np.ndarray]:
        """The latent mean and variance (2, n) at each row, from the others that a mask leaves.

        Both go by the order in which the rows were given.
        """
        system, places = self._system(self._prior.covariance)[0], self._order.argsort()
        for mask in masks:
            noise = (
                system.noise if mask is None else np.where(mask[self._order], np.inf, system.noise)
            )
            whitened = Whitened(self._prior, system._replace(noise=noise), self._columns)
            run = whitened.run
            left_out = run.left_out(run.smoothed()[0], run.backwards(whitened.innovations).errors)
            errors, variances = with_trend_left_out(left_out)
            yield np.stack([self._columns[:, -1] - errors, variances])[:, places]

    @torch.enable_grad()
    def with_gradient(self, vector: ParameterVector) -> tuple[Whitened, np.ndarray]:
        system, tensors = self._system(self._prior.covariance)
        whitened = Whitened(self._prior, system, self._columns)
        by_left, by_right, by_noise = whitened.by_system()
        times = self._times[1:-1]
        by_rates = np.einsum("i,ij,ij->j", times, by_right, system.right)
        by_rates -= np.einsum("i,ij,ij->j", times, by_left, system.left)
        return whitened, vector.gradient(tensors, [by_left, by_right, by_rates, by_noise])

    @torch.no_grad()
    def information(self, whitened: Whitened, vector: ParameterVector) -> np.ndarray:
        """About minus the second derivatives (p, p) of the evidence."""
        prior, alpha, point = self._prior, whitened.weights, vector.get()
        changes = np.zeros((len(alpha), vector.size))
        of_noise = float(prior.noise()) * self.rows.filled("noise_share").numpy() * alpha
        changes[:, vector.roles == "noise"] = of_noise[:, None]
        for summand in prior.covariance.summands():
            entries = vector.entries_of(summand.parameters())
            here = _times_kernel(self._system(summand)[0], alpha) if len(entries) else 0.0
            for entry in entries:
                if vector.roles[entry] == "variance" and len(summand.terms() or []) == 1:
                    changes[:, entry] = here
                    continue
                step = _PROBE if point[entry] + _PROBE <= vector.upper[entry] else -_PROBE
                vector.set(point + step * (np.arange(vector.size) == entry))
                changes[:, entry] = (_times_kernel(self._system(summand)[0], alpha) - here) / step
                vector.set(point)
        return whitened.gram(changes) / 2
