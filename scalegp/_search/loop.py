"""The one search, for the kernel and any transform of y (after Duvenaud and others, 2013).

It starts from the simplest model, tries each move on the best so far, and keeps a change only if
it clearly lowers the CRPS of held-out rows. Those rows helped to fit the hyperparameters, so p more
of them flatter a model on n rows by about `p / (n - p)` (Hurvich and Tsai, 1989), which is taken
off its gain. `benchmarks/ablation.py` measures what each move and each constant is worth.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from scalegp._numerics.linalg import FactorisationError
from scalegp._search import moves, time_moves
from scalegp._search.fitting import may_filter
from scalegp._search.moves import Move, Proposal
from scalegp._search.starts import PILOT_ROWS
from scalegp._search.trials import MAIN, Judge, Model
from scalegp._table.rows import ArrayRows
from scalegp._table.scaling import Warp
from scalegp.backends import Exact, StateSpace
from scalegp.backends._base import Backend
from scalegp.backends._problem import Problem
from scalegp.backends._state_space.backend import FILTERED_ROWS
from scalegp.kernels import Matern

# A change must gain this many standard errors.
Z = 1.0
# One that adds hyperparameters or a transform must also gain this share of the score.
LEAST_GAIN = 0.01
# The work of all the trials, as `Judge.cost` counts it. No one trial may take over a fifth.
BUDGET = 150.0
MOST_ROWS = 50_000
# On this many rows, a change that doubles the work must gain `LEAST_GAIN`; and on up to ten times
# as many, more in proportion.
PATIENT_ROWS = 20_000
# With fewer rows, one candidate's score is as good as another's.
FEWEST_ROWS = 15


# For `kernel="matern"`.
SHAPE_MOVES: tuple[Move, ...] = (moves.smoothness, moves.rotation, moves.smoothness)


def all_moves(warps: list[Warp | None]) -> tuple[Move, ...]:
    """Cheap and valuable ones come first."""
    return (
        partial(time_moves.series_terms, warps),
        time_moves.seasons,
        moves.group_effects,
        moves.smoothness,
        partial(moves.transforms, warps),
        moves.idle_columns,
        time_moves.terms_in_time,
        time_moves.seasons,
        time_moves.terms_in_time,
        moves.ranked_columns,
        moves.smoothness,
        moves.level_effects,
        moves.rotation,
        moves.whitening,
        moves.learned_metric,
        moves.anova,
        moves.linear_term,
        time_moves.space_and_time,
        partial(time_moves.covariates, warps),
        time_moves.steadier_slope,
        time_moves.changing_cycles,
        time_moves.lasting_jump,
        moves.second_scale,
        moves.smoothness,
        moves.needless_terms,
    )


class Tried(NamedTuple):
    """`gain` and its standard `error` are shares of the held-out score."""

    change: str
    gain: float
    error: float
    is_kept: bool


@dataclass(frozen=True)
class Found:
    """The best model at rough values, and how the search went.

    Attributes:
        held_out: The kinds of fold, in words.
    """

    model: Model | None = None
    held_out: str = ""
    tried: tuple[Tried, ...] = ()
    score: str = Judge.score_name

    @property
    def warp(self) -> Warp | None:
        return None if self.model is None else self.model.warp

    def table(self) -> tuple[str, ...]:
        """Lines of text."""
        lines = [
            f"{one.gain:+7.1%} ± {one.error:5.1%}  {'kept' if one.is_kept else '':4}  {one.change}"
            for one in self.tried
        ]
        return (f"Gains in {self.score}, holding out {self.held_out}:", *lines) if lines else ()


class _Search:
    """`haste` is the gain, in multiples of `LEAST_GAIN`, that is worth twice the work."""

    def __init__(self, judge: Judge, backend: Backend | None, budget: float, haste: float) -> None:
        self._haste = haste
        self.judge = judge
        self.best = judge.first
        self.tried: list[Tried] = []
        self._backend = backend
        self._budget = budget
        self._dearest = budget / 5
        self._seen = {self.best.model.form}

    def _suits_backend(self, model: Model) -> bool:
        """A basis of a few hundred functions can follow neither rough detail nor one site."""
        backend = self._backend
        if isinstance(backend, StateSpace):
            return self.judge.is_filtered(model)
        if backend is None or backend._keeps_rows:
            return True
        is_fine = isinstance(model.main, Matern) and model.main.nu < 1
        is_fine |= any(meaning.startswith(moves.EFFECT) for meaning in model.terms)
        return not (is_fine or backend._refusal(self.judge.problem.changed(kernel=model.kernel)))

    def _flattery(self, model: Model) -> float:
        """The share of its gain over the best that comes from more hyperparameters alone."""
        best, count = self.best.model, self.judge.n_parameters
        difference = count(model) - count(best)
        # The prior has all but held the length scales of idle columns, so they count for little.
        n_more = max(difference, difference / 4)
        clusters = self.judge.clusters if moves.CLUSTERS in best.terms else None
        n_rows = len(clusters.centres) if clusters else self.judge.problem.rows.count
        # At a hot spot a few rows decide the fit, and even a choice of smoothness flatters it.
        n_choices = 0 if n_more < 0 else 1 + min(n_more, 1)
        of_tails = n_choices * (self.best.overdispersion - 1) / n_rows
        return n_more / max(n_rows - n_more, 1) + of_tails

    def _attempt(self, proposal: Proposal) -> bool:
        """Whether it is now the best."""
        model, best = proposal.model, self.best.model
        if model.form in self._seen or not self._suits_backend(model):
            return False
        self._seen.add(model.form)
        cost, flattery = self.judge.cost(model), self._flattery(model)
        is_affordable = cost <= min(self._budget, self._dearest) or proposal.standing == "simpler"
        if not is_affordable or flattery >= 1:
            return False
        self._budget -= cost
        try:
            trial = self.judge.trial(model)
        except (FactorisationError, np.linalg.LinAlgError):
            return False
        design = self.judge.design
        counts = design.is_spare[design.rows] if proposal.has_seen_y else 1.0
        gain, error = design.paired(counts * self.best.scores, counts * trial.scores)
        gain -= flattery
        is_free = (
            self.judge.n_parameters(model) <= self.judge.n_parameters(best)
            and model.warp == best.warp
        )
        slowdown = 0 if self.judge.is_filtered(model) else cost / self.judge.cost(best) - 1
        needed = {
            "rival": max(Z * error, LEAST_GAIN * max(not is_free, self._haste * slowdown)),
            "simpler": -LEAST_GAIN / 4,
            "safer": -np.clip(2 * Z * error, 5 * LEAST_GAIN, 10 * LEAST_GAIN),
        }
        is_kept = bool(gain > needed[proposal.standing])
        self.tried.append(Tried(proposal.change, gain, error, is_kept))
        if is_kept:
            self.best = trial
        return is_kept

    def climb(self, move: Move) -> None:
        """Try what a move proposes, and ask it again whenever the best model changes."""
        while any(map(self._attempt, move(self.best, self.judge))):
            pass


def search(
    problem: Problem,
    steps: tuple[Move, ...],
    warp: Warp | None = None,
    backend: Backend | None = None,
    effort: float = 1.0,
    judge: type[Judge] = Judge,
) -> Found:
    """For Gaussian rows, from one Matérn kernel under the transform `warp`.

    The kernel must suit any `backend`. `effort` multiplies the budget.
    """
    keeps_rows = backend is None or backend._keeps_rows
    # A kernel that is wrongly smooth overshoots far more than a wrongly rough one loses. But a few
    # rows could not clearly show it to be too rough, so they start from the usual one.
    are_few = problem.rows.count < 2 * FEWEST_ROWS
    nu = 2.5 if are_few else moves.SMOOTHNESSES[0 if keeps_rows else 1]
    simplest = Model({MAIN: problem.matern(nu)}, problem.columns, warp=warp)
    if isinstance(backend, StateSpace) and problem.time_column is not None:
        simplest = time_moves.as_series(problem, Matern(nu), warp)
    filters = may_filter(problem) and isinstance(backend, StateSpace | Exact | None)
    if problem.rows.count < FEWEST_ROWS:
        return Found(simplest)
    # A basis sees about as much detail as the exact GP on a few rows.
    haste = min(problem.rows.count / PATIENT_ROWS, 10) / effort
    most = FILTERED_ROWS if len(problem.columns) == 1 else MOST_ROWS
    sample = problem.rows.sample(most if keeps_rows else 2 * PILOT_ROWS, problem.seed)
    is_sampled = len(sample.y) < problem.rows.count
    problem = replace(problem.within("search"), rows=ArrayRows.of(sample), is_chosen=True)
    with problem.progress.stage("Searching for a model") as tick:
        course = _Search(judge(problem, simplest, filters, tick), backend, effort * BUDGET, haste)
        for move in steps:
            course.climb(move)
    model = course.best.model
    if is_sampled and not course.judge.is_filtered(model):
        model = moves.with_longer_scale_held(model)
    return Found(model, course.judge.design.in_words(), tuple(course.tried), judge.score_name)
