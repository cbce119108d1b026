"""The posterior, from the filter's state before a point and the smoother's after it.

The rows lie in segments, and only the states between those are stored. So memory does not grow with
the square of the states, and later rows are added without a look at the earlier ones. For a point
with the loadings h and g, that lies `tau` after one row and `tau'` before the next:

    a = A(tau)' h,      b = A(tau') (g - A(tau) S a)
    mean = m'a + r'b,      variance = k(x, x) - a'S a - b'N b

m and r are the states of `run_means`, forwards and backwards. They are kept for each column of
`[H, y]`, which gives the trend's part as in universal kriging.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from scalegp._bases.fourier import PriorPaths, normal_like
from scalegp._numerics.linalg import solve_lower, with_jitter
from scalegp._runtime.devices import one_ahead
from scalegp._runtime.memory import chunk_rows, spans
from scalegp._table.rows import Batch, Rows, places_of
from scalegp._validation.folds import Branch, Folds
from scalegp.backends._base import Means, Paths, Posterior, State, from_gram
from scalegp.backends._elimination import Precision, Predictions, gathered
from scalegp.backends._problem import Prior
from scalegp.backends._state_space.form import StateForm, System
from scalegp.backends._state_space.passes import (
    NO_ROWS,
    Filter,
    orthonormalising,
    with_trend_left_out,
)

# A segment has at most so many rows, and the states' covariances at them so many numbers.
_SEGMENT_ROWS = 2**14
_SEGMENT_NUMBERS = 2**22
_SAMPLED_SEGMENTS = 16
# Folds that exclude at most so many rows share one block of the precision. It is found from their
# posterior covariance, which loses its digits below this noise.
_BLOCK_ROWS = 512
_LEAST_BLOCK_NOISE = 1e-4


class _Edge(NamedTuple):
    """What the rows on one side say at the `time` of the nearest: S and m (c, s), or N and r."""

    time: float
    matrix: np.ndarray
    states: np.ndarray


class _Past(NamedTuple):
    """Up to some row: the filter's state, and the sums of the whitened columns `[H, y]`."""

    edge: _Edge
    gram: np.ndarray
    log_determinant: float


class _Segment(NamedTuple):
    """Rows in the order of time, and their `numbers` in the order given."""

    rows: Batch
    numbers: np.ndarray
    before: _Past
    after: _Past


class _Near(NamedTuple):
    """At q points, whose `places` are among those asked for. The vectors are (q, s).

    Attributes:
        gaps: (q, 2), the segment and the place in it of the next row.
        widths: The time between the two rows.
        means: (q, c), of the columns `[H, y]`.
        grams: (q, c, c), of the whitened columns before each point, if only those rows count.
    """

    places: Tensor
    gaps: Tensor
    widths: Tensor
    a: Tensor
    b: Tensor
    S_a: Tensor
    N_b: Tensor
    means: Tensor
    grams: Tensor

    @property
    def explained(self) -> Tensor:
        return (self.a * self.S_a + self.b * self.N_b).sum(1)


def _in_order(parts: Iterator[tuple[Tensor, ...]]) -> list[Tensor]:
    """Parts that begin with their places, joined and put in the order of those."""
    places, *joined = map(torch.cat, zip(*parts, strict=True))
    order = places.argsort()
    return [values[order] for values in joined]


def _times(matrices: np.ndarray, vectors: Tensor) -> Tensor:
    """Each of q matrices (q, c, s), or the only one, times its vector (q, s)."""
    return (torch.from_numpy(matrices) @ vectors[..., None])[..., 0]


class _Filtering(NamedTuple):
    """Runs the filter of a held prior."""

    prior: Prior
    form: StateForm
    jitter: float

    @property
    def length(self) -> int:
        """The most rows in a segment."""
        return min(_SEGMENT_ROWS, max(_SEGMENT_NUMBERS // self.form.size**2, 64))

    def posed(self, rows: Batch, earlier: float, later: float) -> tuple[System, np.ndarray]:
        """The system of sorted rows that lie between two times, and their columns `[H, y]`."""
        form = self.form
        times = np.concatenate([[earlier], rows.X[:, form.axis].numpy(), [later]])
        noise = (self.prior.noise_of(rows) + self.jitter).numpy()
        columns = np.column_stack([self.prior.trend(rows.X.numpy()), rows.y.numpy()])
        return form.system(times, form.loadings(rows.X), noise), columns

    def segments(self, past: _Past, data: Batch, numbers: np.ndarray) -> list[_Segment] | None:
        """Of rows in any order, that come after the `past`. None if they need more jitter."""
        times = data.X[:, self.form.axis].numpy()
        if (times[1:] < times[:-1]).any():
            order = times.argsort(kind="stable")
            data, numbers, times = data.take(order), numbers[order], times[order]
        parts = spans(len(numbers), self.length)
        ends = [past.edge.time, *(float(times[part.stop - 1]) for part in parts)]
        posed = map(self.posed, map(data.take, parts), ends, ends[1:])
        # The filter cannot be shared among threads, but another can prepare its next segment.
        ready = one_ahead(posed) if len(parts) > 1 else posed
        segments = []
        for (system, columns), part, end in zip(ready, parts, ends[1:], strict=True):
            run = Filter(system, past.edge.matrix)
            if not run.is_sound:
                return None
            errors, means, _ = run.forwards(columns, past.edge.states)
            gram = past.gram + errors.T * run.weights @ errors
            log_determinant = past.log_determinant + run.log_determinant
            after = _Past(_Edge(end, run.explained, means), gram, log_determinant)
            segments.append(_Segment(data.take(part), numbers[part], past, after))
            past = after
        return segments


class StatePosterior(Posterior):
    """The exact posterior. For paths, y may have several columns (n, k)."""

    def __init__(self, filtering: _Filtering, segments: tuple[_Segment, ...]) -> None:
        self._filtering = filtering
        prior, form, self.jitter = filtering
        self.prior, self._form = prior, form
        # The input that is the time.
        self.axis = form.axis
        self._segments = segments
        self.count = sum(len(segment.numbers) for segment in segments)
        self._ends = np.array([segment.after.edge.time for segment in segments])
        end = segments[-1].after
        # What the later rows say, after each segment. It is filled in from the last one back.
        nothing = _Edge(end.edge.time, *map(np.zeros_like, end.edge[1:]))
        self._later = {len(segments) - 1: nothing, len(segments): nothing}
        size = prior.trend.size + 1
        gram = torch.from_numpy(end.gram[:size, :size])
        self._trend = from_gram(prior.trend, gram, end.log_determinant, self.count)
        self.coefficients = self._trend.coefficients
        self.log_evidence = self._trend.reported(prior.trend)

    @classmethod
    @torch.no_grad()
    def condition(cls, prior: Prior, axis: int, data: Batch) -> "StatePosterior":
        form = StateForm(prior.covariance, axis)
        width = prior.trend.size + data.y[0].numel()
        edge = _Edge(
            float(data.X[:, axis].min()), np.zeros((form.size,) * 2), np.zeros((width, form.size))
        )
        start, numbers = _Past(edge, np.zeros((width, width)), 0.0), np.arange(len(data.y))
        segments, jitter = with_jitter(
            lambda jitter: _Filtering(prior, form, jitter).segments(start, data, numbers),
            float(prior.covariance.diagonal(data.spread(100).X).mean()),
        )
        posterior = cls(_Filtering(prior, form, jitter), tuple(segments))
        vars(posterior)["training_rows"] = data
        return posterior

    def given(self, data: Batch) -> "StatePosterior":
        return self.condition(self.prior, self.axis, data)

    @torch.no_grad()
    def update(self, rows: Rows) -> "StatePosterior":
        """Filters on from the last row; or for earlier ones, from the segment that they reach."""
        new, filtering = rows.load(), self._filtering
        first = float(new.X[:, self.axis].min())
        n_kept = int(self._ends.searchsorted(first, "right"))
        kept, reached = self._segments[:n_kept], self._segments[n_kept:]
        start = kept[-1].after if kept else reached[0].before
        start = start._replace(edge=start.edge._replace(time=min(start.edge.time, first)))
        numbers = [one.numbers for one in reached] + [self.count + np.arange(rows.count)]
        data = Batch.join(*(one.rows for one in reached), new)
        added = filtering.segments(start, data, np.concatenate(numbers))
        if added is None:
            return self.given(self.training_rows.join(new))
        if kept and len(kept[-1].numbers) + len(added[0].numbers) <= filtering.length:
            last, following = kept[-1], added[0]
            joined = last.rows.join(following.rows), np.r_[last.numbers, following.numbers]
            kept, added[0] = kept[:-1], _Segment(*joined, last.before, following.after)
        return StatePosterior(filtering, (*kept, *added))

    def state(self) -> State:
        return self.training_rows.tensors()

    def _as_given(self, by_segment: list[np.ndarray]) -> np.ndarray:
        values = np.concatenate(by_segment)
        ordered = np.empty_like(values)
        ordered[np.concatenate([segment.numbers for segment in self._segments])] = values
        return ordered

    @cached_property
    def training_rows(self) -> Batch:
        rows = Batch.join(*(segment.rows for segment in self._segments))
        return rows.take(self._as_given([np.arange(self.count)]))

    def some_rows(self, count: int) -> Batch:
        if 2 * count > self.count:
            return self.training_rows
        # A bounded number of segments, or each added row would cost a look at them all.
        segments = self._segments[:: -(-len(self._segments) // min(count, _SAMPLED_SEGMENTS))]
        stride = max(sum(len(one.numbers) for one in segments) // count, 1)
        return Batch.join(*(one.rows.take(slice(None, None, stride)) for one in segments))

    # Points between the rows.

    @property
    def width(self) -> int:
        """Little, since it parts the points by their segments, which it must then run once."""
        return 8 + len(self._segments[0].after.gram)

    def _run(
        self, place: int, wanted: np.ndarray = NO_ROWS
    ) -> tuple[Filter, np.ndarray, np.ndarray]:
        """A segment's filter, its innovations, and m after the rows `wanted`."""
        segment, following = self._segments[place], self._segments[place + 1 : place + 2]
        earlier = segment.before.edge
        later = float(following[0].rows.X[0, self.axis]) if following else segment.after.edge.time
        system, columns = self._filtering.posed(segment.rows, earlier.time, later)
        run = Filter(system, earlier.matrix, wanted)
        innovations, _, means = run.forwards(columns, earlier.states, wanted)
        return run, innovations, means

    @torch.no_grad()
    def _smooth(self, place: int) -> np.ndarray:
        """A segment's `Filter.left_out`, for the columns `[H, y]`."""
        run, innovations, _ = self._run(place)
        later = self._later[place]
        echoes, precision, _ = run.smoothed(later.matrix)
        errors, states, _ = run.backwards(innovations, later.states)
        time = float(self._segments[place].rows.X[0, self.axis])
        self._later[place - 1] = _Edge(time, precision, states)
        return run.left_out(echoes, errors)

    @torch.no_grad()
    def _edges(self, place: int, gaps: np.ndarray, causal: bool) -> list[np.ndarray]:
        """For distinct gaps in a segment: the three parts of each side's `_Edge`, and the grams."""
        if place == len(self._segments):
            end = self._segments[-1].after
            return [np.array([part]) for part in (*end.edge, *self._later[place], end.gram)]
        segment = self._segments[place]
        run, innovations, means = self._run(place, gaps[gaps > 0] - 1)
        earlier, explained = segment.before.edge, run.kept
        if gaps[0] == 0:
            explained = np.concatenate([earlier.matrix[None], explained])
            means = np.concatenate([earlier.states[None], means])
        times = np.r_[earlier.time, segment.rows.X[:, self.axis].numpy()]
        grams = np.empty((len(gaps), 0, 0))
        if causal:
            each = np.einsum("i,ij,ik->ijk", run.weights, innovations, innovations)
            grams = np.concatenate([segment.before.gram[None], each]).cumsum(0)[gaps]
            precisions, later_means = np.zeros_like(explained), np.zeros_like(means)
        else:
            for following in range(min(self._later), place, -1):
                self._smooth(following)
            later = self._later[place]
            precisions = run.smoothed(later.matrix, gaps)[2]
            later_means = run.backwards(innovations, later.states, gaps).kept
        return [times[gaps], explained, means, times[gaps + 1], precisions, later_means, grams]

    def _near(self, X: Tensor, summand: int | None = None, causal: bool = False) -> Iterator[_Near]:
        """At X (q, d), in parts. If `causal`, only the rows before each point's time count."""
        form = self._form
        times = X[:, form.axis].detach().numpy()
        order = times.argsort(kind="stable")
        segments = self._ends.searchsorted(times[order], "left" if causal else "right")
        for place, start, count in zip(*np.unique(segments, True, False, True), strict=True):
            places, gaps = order[start : start + count], np.zeros(count, int)
            if place < len(self._segments):
                own = self._segments[place].rows.X[:, form.axis].numpy()
                gaps = own.searchsorted(times[places], "left" if causal else "right")
            distinct, which = np.unique(gaps, return_inverse=True)
            edges = self._edges(place, distinct, causal)
            copied = (edges[1][0].size + edges[2][0].size) * (len(distinct) > 1)
            for part in spans(count, chunk_rows(copied + 8 * form.size + self.width)):
                picked = edges if len(distinct) == 1 else [one[which[part]] for one in edges]
                labels = np.column_stack([np.full(len(gaps[part]), place), gaps[part]])
                found = self._between(X[places[part]], picked, summand)
                yield _Near(*map(torch.from_numpy, (places[part], labels)), *found)

    def _between(self, X: Tensor, edges: list[np.ndarray], summand: int | None) -> list[Tensor]:
        form, times = self._form, X[:, self.axis]
        last, explained, means, following, precision, later_means, grams = edges
        h, g = form.loadings(X)
        if summand is not None:
            is_own = torch.from_numpy(form.summands == summand)
            h, g = h * is_own, g * is_own
        since = (times - torch.from_numpy(last)).clamp(min=0)
        until = (torch.from_numpy(following) - times).clamp(min=0)
        a = form.moved(h, since, backwards=True)
        S_a = _times(explained, a)
        b = form.moved(g - form.moved(S_a, since), until)
        columns = _times(means, a) + _times(later_means, b)
        each = torch.from_numpy(grams).expand(len(X), -1, -1)
        return [(since + until).detach(), a, b, S_a, _times(precision, b), columns, each]

    def _moments(self, X: Tensor, summand: int | None = None) -> list[Tensor]:
        """The kriged columns (q, c), and the variance (q,) that the rows explain."""
        return _in_order((at.places, at.means, at.explained) for at in self._near(X, summand))

    def _with_trend(self, trend: Tensor | float, columns: Tensor) -> tuple[Tensor, Tensor]:
        """The mean (q,), and a root (q, p) of the covariance that the trend's error adds."""
        missed = trend - columns[:, :-1]
        root = solve_lower(self._trend.trend_factor, missed.T).T
        return columns[:, -1] + missed @ self.coefficients, root

    def marginals(self, X: Tensor) -> tuple[Tensor, Tensor]:
        flat = X.reshape(-1, X.shape[-1])
        columns, explained = self._moments(flat)
        mean, root = self._with_trend(self.prior.trend(flat), columns)
        variance = self.prior.covariance.diagonal(flat) - explained + root.square().sum(1)
        return mean.reshape(X.shape[:-1]), variance.reshape(X.shape[:-1])

    def mean(self, X: Tensor) -> Tensor:
        return self.marginals(X)[0]

    def terms(self, X: Tensor) -> tuple[Tensor, Tensor]:
        trend = self.prior.trend(X)
        mean, root = self._with_trend(trend, trend.new_zeros(len(X), trend.shape[1] + 1))
        means, variances = [mean], [root.square().sum(1)]
        for place, summand in enumerate(self.prior.covariance.summands()):
            columns, explained = self._moments(X, place)
            mean, root = self._with_trend(0.0, columns)
            means.append(mean)
            variances.append(summand.diagonal(X) - explained + root.square().sum(1))
        return torch.stack(means, 1), torch.stack(variances, 1)

    def coefficient_covariance(self) -> Tensor:
        return torch.cholesky_inverse(self._trend.trend_factor)

    @torch.no_grad()
    def _carriers(self, gaps: list[list[int]]) -> Iterator[Tensor]:
        """For each of these sorted gaps, the map (s, s) of an error from its end to the next."""
        form, runs = self._form, {}
        for (first, start), (last, stop) in pairwise(gaps):
            carrier = torch.eye(form.size, dtype=torch.float64)
            for place in range(first, last + (stop > 0)):
                if place not in runs:
                    runs = {place: self._run(place)[0]}
                run = runs[place]
                if place > first:
                    carrier = form.moved(carrier.T, carrier.new_tensor(run.system.steps[:1])).T
                span = start * (place == first), stop if place == last else len(run.weights)
                carrier = torch.from_numpy(run.carried(*span)) @ carrier
            yield carrier

    def joint(self, X: Tensor) -> tuple[Tensor, Tensor]:
        if X.shape[-2] == 1:
            mean, variance = self.marginals(X)
            return mean, variance[..., None]
        if X.ndim > 2:
            means, covariances = zip(*map(self.joint, X), strict=True)
            return torch.stack(means), torch.stack(covariances)
        parts = (one._replace(grams=one.widths) for one in self._near(X))
        at = _Near(*map(torch.cat, zip(*parts, strict=True)))
        form, points = self._form, X[at.places]
        gaps, counts = at.gaps.unique_consecutive(dim=0, return_counts=True)
        readers = at.a - form.moved(at.N_b, at.widths, backwards=True)
        carriers = self._carriers(gaps.tolist())
        # What the errors at the earlier points have become in the states, (earlier, s).
        carried, bands = at.a[:0], []
        for stop, count in zip(counts.cumsum(0).tolist(), counts.tolist(), strict=True):
            own = slice(stop - count, stop)
            within = self.prior.covariance.matrix(points[own], points[own])
            within = within - at.a[own] @ at.S_a[own].T - at.b[own] @ at.N_b[own].T
            later = within.new_zeros(count, len(X) - stop)
            bands.append(torch.cat([readers[own] @ carried.T, within / 2, later], 1))
            if stop < len(X):
                carried = torch.cat([form.moved(carried, at.widths[own][:1]), at.b[own]])
                carried = carried @ next(carriers).T
        lower, order = torch.cat(bands), at.places.argsort()
        mean, root = self._with_trend(self.prior.trend(X), at.means[order])
        return mean, (lower + lower.T)[order][:, order] + root @ root.T

    def means_for(self, rows: Batch, Y: Tensor, shifts: Tensor | float = 0.0) -> Means:
        """`shifts` add to `H' C^-1 Y`."""
        other, size = self.given(self.training_rows._replace(y=Y)), self.prior.trend.size
        sums = torch.from_numpy(other._segments[-1].after.gram[:size, size:]) + shifts
        coefficients = self.coefficient_covariance() @ sums

        def means(X: Tensor) -> Tensor:
            columns, _ = other._moments(X)
            return columns[:, size:] + (self.prior.trend(X) - columns[:, :size]) @ coefficients

        return means

    def paths(self, n_samples: int, rng: np.random.Generator) -> Paths:
        """A prior draw, plus the posterior mean given the rows less that draw (Matheron's rule)."""
        prior, data = self.prior, self.training_rows
        unconditioned = PriorPaths(prior.covariance, data.X, n_samples, rng)
        observed = unconditioned.observed(data.X, prior.noise_of(data) + self.jitter, rng)
        of_trend = normal_like(data.X, (prior.trend.size, n_samples), rng) * prior.trend.has_prior
        update = self.means_for(data, data.y[:, None] - observed, of_trend)
        return lambda X: unconditioned(X) + update(X)

    # Rows that are left out.

    @cached_property
    def _left_out(self) -> tuple[Tensor, Tensor]:
        """The latent mean and variance (n,) at each row from the others."""
        backwards = [self._smooth(place) for place in reversed(range(len(self._segments)))]
        found = self._as_given(backwards[::-1])
        found[:, 2:] = found[:, 2:] @ orthonormalising(self._trend)
        errors, variances = map(torch.from_numpy, with_trend_left_out(found))
        return self.training_rows.y - errors, variances

    def leave_one_out(self, rows: Batch | None) -> tuple[Tensor, Tensor]:
        data, (mean, variance) = self.training_rows, self._left_out
        places = slice(None) if rows is None else places_of(rows, data)
        return mean[places], (variance + self.prior.noise_of(data) + self.jitter)[places]

    def _without(self, excluded: np.ndarray) -> tuple[Tensor, Tensor]:
        data = self.training_rows
        noise_var = data.noise_var.masked_fill(torch.from_numpy(excluded), np.inf)
        return self.given(data._replace(noise_var=noise_var))._left_out

    def without(self, folds: list[np.ndarray]) -> list[tuple[Tensor, Tensor]]:
        return [self._without(mask) for mask in folds]

    def _from_the_past(self, X: Tensor) -> tuple[Tensor, Tensor]:
        parts = self._near(X, causal=True)
        columns, explained, grams = _in_order(
            (at.places, at.means, at.explained, at.grams) for at in parts
        )
        trend = self.prior.trend
        missed, of_prior = trend(X) - columns[:, :-1], trend.prior_rows(X)
        precisions = (grams + of_prior.T @ of_prior)[:, :-1, :-1]
        solved = torch.linalg.solve(precisions, missed[..., None])[..., 0]
        variance = self.prior.covariance.diagonal(X) - explained + (solved * missed).sum(1)
        return columns[:, -1] + (solved * grams[:, :-1, -1]).sum(1), variance

    def _in_folds(
        self, branch: Branch, dropped: np.ndarray, noise: Tensor
    ) -> Iterator[Predictions]:
        """Of the observations. Few rows take a block of the precision, and many a run without."""
        data, dropped = self.training_rows, np.union1d(dropped, branch.dropped)
        rows = np.union1d(dropped, branch.pending)
        if len(rows) <= _BLOCK_ROWS and noise[rows].min() > _LEAST_BLOCK_NOISE:
            (mean, covariance), own = self.joint(data.X[rows]), noise[rows]
            matrix = (own.diag() - covariance) / own.outer(own)
            whole = Precision.of(rows, matrix, ((data.y[rows] - mean) / own)[:, None])
            yield from whole.within(replace(branch, dropped=dropped)).predict(branch, data.y)
        elif branch.is_one_fold:
            mean, variance = self._without(np.isin(np.arange(self.count), rows))
            own_rows = branch.predicted
            yield Predictions(own_rows, mean[own_rows], (variance + noise)[own_rows])
        else:
            for half in branch.halves():
                yield from self._in_folds(half, dropped, noise)

    def held_out(self, data: Batch, folds: Folds, predicted: np.ndarray) -> tuple[Tensor, Tensor]:
        if folds.is_nested:
            _, ranks = np.unique(data.X[:, self.axis].numpy(), return_inverse=True)
            if np.array_equal(folds.number, ranks):
                return self._from_the_past(data.X[predicted])
        noise = self.prior.noise_of(data) + self.jitter
        mean, variance = gathered(self._in_folds(folds.trunk(predicted), predicted[:0], noise))
        return mean, variance - noise[predicted]
