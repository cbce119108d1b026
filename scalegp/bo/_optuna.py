"""The optimiser as an Optuna sampler.

It keeps nothing between trials. All that it knows is in the study's storage, so samplers in other
threads and processes, and those of a resumed study, know the same.

Here a category's number is its position, and a stepped value's is its steps above the lowest.
"""

import math
import threading
import zlib
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd
from optuna import Study
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.samplers import BaseSampler
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState
from sklearn.tree import DecisionTreeClassifier

from scalegp._runtime.arguments import check_count, draw_seed
from scalegp.bo._history import History
from scalegp.bo._parameters import Categorical, Integer, Parameter, Real
from scalegp.bo._proposals import propose
from scalegp.bo._space import Space, visits

Distributions = dict[str, BaseDistribution]

# With more values than this, plain random draws seldom coincide.
_MOST_SHUFFLED = 10_000
# Optuna stores each parameter only when the objective asks for it. The whole point is stored at
# once under this key, as Optuna's own samplers do, so that others see it from the start.
_PROPOSAL = "scalegp:proposal"
_CONSTRAINTS = "constraints"
# Two searches for one maximum end nearer than this, as a share of each range.
_CLASHES_WITHIN = 0.01
_MOST_ATTEMPTS = 32
# Threads propose in turn, which spares them the repeated attempts that processes may need.
_turn = threading.Lock()


def _is_stepped(distribution: Any) -> bool:
    if isinstance(distribution, CategoricalDistribution):
        return False
    return not distribution.log and distribution.step is not None


def range_of(distribution: Any) -> Parameter:
    if isinstance(distribution, CategoricalDistribution):
        return Categorical(range(len(distribution.choices)))
    if _is_stepped(distribution):
        return Integer(0, round((distribution.high - distribution.low) / distribution.step))
    kind = Integer if isinstance(distribution, IntDistribution) else Real
    return kind(distribution.low, distribution.high, distribution.log)


def _hull(first: Any, second: Any) -> Any:
    """The range that holds both, or None if their steps differ."""
    if first is None or first == second:
        return first
    if isinstance(first, CategoricalDistribution) or type(first) is not type(second):
        return None
    is_off_step = first.step is not None and (first.low - second.low) % first.step > 0
    if (first.log, first.step) != (second.log, second.step) or is_off_step:
        return None
    low, high = min(first.low, second.low), max(first.high, second.high)
    return type(first)(low, high, log=first.log, step=first.step)


def union_of(trials: list[FrozenTrial]) -> dict[str, BaseDistribution]:
    """Every parameter that varies in a completed trial, in the order in which they first came."""
    found: dict[str, Any] = {}
    for trial in trials:
        for name, own in trial.distributions.items() if trial.state == TrialState.COMPLETE else ():
            found[name] = _hull(found.get(name, own), own)
    return {name: one for name, one in found.items() if one is not None and not one.single()}


def to_number(distribution: Any, internal: float) -> float:
    """From Optuna's internal representation of a value."""
    if _is_stepped(distribution):
        return (internal - distribution.low) / distribution.step
    return internal


def to_internal(distribution: Any, number: float) -> float:
    """The inverse of `to_number`."""
    if _is_stepped(distribution):
        # Optuna silently drops a value that rounding has put above its range.
        return min(distribution.low + number * distribution.step, distribution.high)
    return number


def random_value(trial: FrozenTrial, name: str, distribution: BaseDistribution, seed: int) -> Any:
    """A random value, which differs from trial to trial however many samplers share the seed.

    Few values are dealt like shuffled cards. The trial's number is read as a numeral with a digit
    for each such parameter, so no combination comes twice before all have come once.
    """
    bound, stream = range_of(distribution), [seed, zlib.crc32(name.encode())]
    space = Space([bound])
    if space.counts[0] > _MOST_SHUFFLED or space.listed is None:
        number = space.decode(np.random.default_rng([*stream, trial.number]).random((1, 1))).item()
    else:
        earlier = Space([*map(range_of, trial.distributions.values()), bound]).counts[:-1]
        n_earlier = math.prod(map(int, earlier[earlier <= _MOST_SHUFFLED]))
        later_digits, earlier_digits = divmod(trial.number, n_earlier)
        numbers = space.decode(space.listed)[:, 0]
        odds = 1 / numbers if isinstance(bound, Real) and bound.log else np.ones(len(numbers))
        rng = np.random.default_rng([*stream, earlier_digits])
        shuffled = rng.choice(numbers, len(numbers), replace=False, p=odds / odds.sum())
        number = float(shuffled[later_digits % len(numbers)])
    return distribution.to_external_repr(to_internal(distribution, number))


class Branches(Space):
    """A space in which some parameters exist only for some values of earlier ones.

    An absent parameter rests at one value, so that points in its branch do not differ in it.
    When each is present is learned from numbers X (n, d), in which NaN marks the absent ones.
    """

    def __init__(self, parameters: list[Parameter], X: np.ndarray) -> None:
        super().__init__(parameters)
        self._at_rest = super().snap(self.from_cube(np.full((1, self.width), 0.5)))[0]
        is_present = ~np.isnan(X)
        self._rules: dict[int, tuple[np.ndarray, DecisionTreeClassifier]] = {}
        U = self.encode(X)
        for column in np.flatnonzero(~is_present.all(axis=0)):
            earlier = np.arange(self.width) < column
            # Among a few trials, some range would tell the branches apart by chance.
            for read in (earlier & ~self.is_fine, earlier):
                features = self._features(U, is_present, read)
                tree = DecisionTreeClassifier(random_state=0).fit(features, is_present[:, column])
                if tree.score(features, is_present[:, column]) == 1:
                    self._rules[int(column)] = read, tree
                    break

    def _features(self, U: np.ndarray, is_present: np.ndarray, read: np.ndarray) -> np.ndarray:
        return np.c_[np.zeros(len(U)), np.where(is_present, U, -1)[:, read]]

    def encode(self, X: np.ndarray) -> np.ndarray:
        U = super().encode(X)
        return np.where(np.isnan(U), self._at_rest, U) if np.isnan(U).any() else U

    def snap(self, U: np.ndarray) -> np.ndarray:
        U = super().snap(U)
        is_present = np.ones(U.shape, bool)
        for column, (read, tree) in self._rules.items():
            is_present[:, column] = tree.predict(self._features(U, is_present, read))
        return np.where(is_present, U, self._at_rest)

    @cached_property
    def listed(self) -> np.ndarray | None:
        U = super().listed
        return None if U is None else np.unique(self.snap(U), axis=0)


def _all_trials(study: Study) -> list[FrozenTrial]:
    """Under Hyperband, `get_trials` shows a sampler only those of one bracket."""
    return study._get_trials(deepcopy=False)


def _constraints(trial: FrozenTrial) -> dict[str, float]:
    """`constraints_func` writes a list under one key, and `set_constraint` a key for each."""
    attributes = trial.system_attrs
    listed = {str(place): value for place, value in enumerate(attributes.get(_CONSTRAINTS) or ())}
    prefix = f"{_CONSTRAINTS}:"
    return listed | {key: value for key, value in attributes.items() if key.startswith(prefix)}


def _bounded(measures: np.ndarray) -> np.ndarray:
    """An infinite constraint (n, c) is as far out as the farthest of the others."""
    largest = np.abs(np.where(np.isfinite(measures), measures, 0)).max(axis=0, initial=0)
    largest[largest == 0] = 1
    return measures.clip(-largest, largest)


def _numbers(trial: FrozenTrial, distributions: Distributions) -> list[float]:
    """NaN for a parameter that it lacks. One that is running may yet take all that was proposed."""
    is_over = trial.state == TrialState.COMPLETE
    internal = {} if is_over else dict(trial.system_attrs.get(_PROPOSAL, {}))
    for name, own in trial.distributions.items():
        if name in distributions:
            value = own.to_internal_repr(trial.params[name])
            is_comparable = type(own) is type(distributions[name])
            if is_comparable and distributions[name]._contains(value):
                internal[name] = value
    return [to_number(one, internal.get(name, np.nan)) for name, one in distributions.items()]


class _Trials:
    """The trials whose points are known, but for the `current` one, as the storage has them now."""

    def __init__(
        self, study: Study, current: FrozenTrial, distributions: Distributions, space: Space
    ) -> None:
        self._signs = np.array(
            [-1 if way == StudyDirection.MAXIMIZE else 1 for way in study.directions]
        )
        others = [trial for trial in _all_trials(study) if trial.number != current.number]
        X = np.reshape([_numbers(trial, distributions) for trial in others], (-1, space.width))
        is_absent = np.isnan(X)
        has_branches = isinstance(space, Branches)
        is_placed = ~(is_absent.all(axis=1) if has_branches else is_absent.any(axis=1))
        is_complete = np.array([trial.state == TrialState.COMPLETE for trial in others], bool)
        is_placed |= is_complete & has_branches
        self._trials = list(compress(others, is_placed))
        self._points = space.encode(X[is_placed])
        # A proposal holds a value for every parameter, of which its branch takes only some.
        if has_branches and (is_open := ~is_complete[is_placed]).any():
            self._points[is_open] = space.snap(self._points[is_open])

    def history(self) -> History:
        def in_state(*states: TrialState) -> np.ndarray:
            return np.array([trial.state in states for trial in self._trials], bool)

        points = self._points
        unknown = [np.nan] * len(self._signs)
        values = [trial.values or unknown for trial in self._trials]
        losses = self._signs * np.reshape(values, (len(points), len(self._signs)))
        succeeded = in_state(TrialState.COMPLETE) & np.isfinite(losses).all(axis=1)
        pending = in_state(TrialState.RUNNING, TrialState.WAITING)
        valueless = ~succeeded & ~pending
        # A failure proves no more than pruning does, at a point that has also worked.
        has_worked = visits(points, points[succeeded]) > 0
        inconclusive = valueless & (in_state(TrialState.PRUNED) | has_worked)
        measures = pd.DataFrame(list(map(_constraints, compress(self._trials, succeeded))))
        return History(
            points=points[succeeded],
            losses=losses[succeeded],
            measures=_bounded(measures.to_numpy(float)),
            limits=np.tile([-np.inf, 0.0], (measures.shape[1], 1)),
            failed=points[valueless & ~inconclusive],
            pruned=points[inconclusive],
            pending=points[pending],
            counts=np.ones(succeeded.sum(), bool),
        )

    def clashes_since(self, earlier: "_Trials", point: np.ndarray) -> bool:
        """Whether a trial has taken `point` (1, width), unknown to `earlier`."""
        return not self._numbers_near(point) <= earlier._numbers_near(point)

    def _numbers_near(self, point: np.ndarray) -> set[int]:
        distances = np.abs(self._points - point).max(1)
        return {self._trials[row].number for row in np.flatnonzero(distances < _CLASHES_WITHIN)}


class OptunaSampler(BaseSampler):
    """Proposes trials as `Optimizer` does, for any number of objectives and constraints.

    Pruned and failed trials teach it where not to go. Parameters that only some trials have are
    modelled too. Workers that share a storage may share a seed.

    Args:
        n_startup_trials: The number of space-filling trials, as for `Optimizer`'s `n_initial`.
        seed: Seeds everything.
        constraints_func: As for Optuna's own samplers: a trial is feasible if no value that this
            gives for it is above 0. `trial.set_constraint` needs no such argument.
    """

    def __init__(
        self,
        *,
        n_startup_trials: int | None = None,
        seed: int | None = None,
        constraints_func: Callable[[FrozenTrial], Sequence[float]] | None = None,
    ) -> None:
        self._constraints_func = constraints_func
        if n_startup_trials is not None:
            n_startup_trials = check_count("n_startup_trials", n_startup_trials)
        self._n_initial = n_startup_trials
        self._seed = draw_seed(seed)

    def infer_relative_search_space(self, study: Study, trial: FrozenTrial) -> Distributions:
        return union_of(_all_trials(study))

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: Distributions
    ) -> dict[str, Any]:
        if not search_space:
            return {}
        parameters = list(map(range_of, search_space.values()))
        completed = [one for one in _all_trials(study) if one.state == TrialState.COMPLETE]
        X = np.array([_numbers(one, search_space) for one in completed])
        space = Branches(parameters, X) if np.isnan(X).any() else Space(parameters)
        n_initial = self._n_initial or space.n_initial
        with _turn:
            known = _Trials(study, trial, search_space, space)
            for _ in range(_MOST_ATTEMPTS):
                point = propose(space, known.history(), 1, n_initial, self._seed)
                numbers = dict(zip(search_space, space.decode(point)[0].tolist(), strict=True))
                proposal = {name: to_internal(d, numbers[name]) for name, d in search_space.items()}
                # Of two processes that each write and then read, at least one sees the other.
                study._storage.set_trial_system_attr(trial._trial_id, _PROPOSAL, proposal)
                latest = _Trials(study, trial, search_space, space)
                if not latest.clashes_since(known, point):
                    break
                known = latest
        return {name: d.to_external_repr(proposal[name]) for name, d in search_space.items()}

    def sample_independent(
        self,
        study: Study,
        trial: FrozenTrial,
        param_name: str,
        param_distribution: BaseDistribution,
    ) -> Any:
        return random_value(trial, param_name, param_distribution, self._seed)

    def after_trial(
        self, study: Study, trial: FrozenTrial, state: TrialState, values: Sequence[float] | None
    ) -> None:
        if self._constraints_func is not None and state in (TrialState.COMPLETE, TrialState.PRUNED):
            constraints = tuple(map(float, self._constraints_func(trial)))
            if np.isnan(constraints).any():
                raise ValueError(f"constraints_func gave NaN for trial {trial.number}.")
            study._storage.set_trial_system_attr(trial._trial_id, _CONSTRAINTS, constraints)
