"""The optimiser as an Optuna sampler.

It keeps nothing between trials. All that it knows is in the study's storage, so samplers in other
threads and processes, and those of a resumed study, know the same.
"""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
from optuna import Study
from optuna.distributions import BaseDistribution
from optuna.samplers import BaseSampler
from optuna.search_space import intersection_search_space
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from scalegp._runtime.arguments import check_count, draw_seed
from scalegp.bo._distributions import random_value, range_of, to_internal, to_number
from scalegp.bo._history import History, visits
from scalegp.bo._proposals import propose
from scalegp.bo._space import Space

Distributions = dict[str, BaseDistribution]

# Optuna stores each parameter only when the objective asks for it. The whole point is stored at
# once under this key, as Optuna's own samplers do, so that others see it from the start.
_PROPOSAL = "scalegp:proposal"
# Two searches for one maximum end nearer than this, as a share of each range.
_CLASHES_WITHIN = 0.01
_MOST_ATTEMPTS = 32
# Threads propose in turn, which spares them the repeated attempts that processes may need.
_turn = threading.Lock()


def _all_trials(study: Study) -> list[FrozenTrial]:
    """Under Hyperband, `get_trials` shows a sampler only those of one bracket."""
    return study._get_trials(deepcopy=False)


def _refuse_constraints(trials: list[FrozenTrial]) -> None:
    for trial in trials:
        # `constraints_func` writes the key "constraints", and `set_constraint` "constraints:name".
        if any(key.partition(":")[0] == "constraints" for key in trial.system_attrs):
            raise ValueError(
                f"Trial {trial.number} has constraints, which OptunaSampler cannot respect. Go on "
                "with optuna.samplers.GPSampler or TPESampler, or start a study whose objective "
                "adds a penalty instead."
            )


class _Trials:
    """The trials whose points are known, but for the `current` one, as the storage has them now."""

    def __init__(
        self, study: Study, current: FrozenTrial, distributions: Distributions, space: Space
    ) -> None:
        self._sign = -1 if study.direction == StudyDirection.MAXIMIZE else 1
        self._trials: list[FrozenTrial] = []
        rows = []
        for trial in _all_trials(study):
            internal = dict(trial.system_attrs.get(_PROPOSAL, {}))
            for name, distribution in distributions.items():
                if trial.distributions.get(name) == distribution:
                    internal[name] = distribution.to_internal_repr(trial.params[name])
            if trial.number != current.number and internal.keys() >= distributions.keys():
                self._trials.append(trial)
                rows.append([to_number(d, internal[name]) for name, d in distributions.items()])
        self._points = space.encode(np.reshape(rows, (len(rows), len(distributions))))

    def history(self) -> History:
        def in_state(*states: TrialState) -> np.ndarray:
            return np.array([trial.state in states for trial in self._trials], bool)

        points = self._points
        values = self._sign * np.array([trial.value for trial in self._trials], float)
        succeeded = in_state(TrialState.COMPLETE) & np.isfinite(values)
        pending = in_state(TrialState.RUNNING, TrialState.WAITING)
        valueless = ~succeeded & ~pending
        # A failure proves no more than pruning does, at a point that has also worked.
        has_worked = visits(points, points[succeeded]) > 0
        inconclusive = valueless & (in_state(TrialState.PRUNED) | has_worked)
        return History(
            points=points[succeeded],
            values=values[succeeded],
            failed=points[valueless & ~inconclusive],
            pruned=points[inconclusive],
            pending=points[pending],
        )

    def clashes_since(self, earlier: "_Trials", point: np.ndarray) -> bool:
        """Whether a trial has taken `point` (1, width), unknown to `earlier`."""
        return not self._numbers_near(point) <= earlier._numbers_near(point)

    def _numbers_near(self, point: np.ndarray) -> set[int]:
        distances = np.abs(self._points - point).max(1)
        return {self._trials[row].number for row in np.flatnonzero(distances < _CLASHES_WITHIN)}


class OptunaSampler(BaseSampler):
    """Proposes trials as `Optimizer` does, for studies with one objective and no constraints.

    Pruned and failed trials repel later ones. Parameters that only some trials have are drawn at
    random. Workers that share a storage may share a seed too.

    Args:
        n_startup_trials: How many trials are spread evenly before the model leads.
        seed: Seeds everything.
    """

    def __init__(self, *, n_startup_trials: int = 10, seed: int | None = None) -> None:
        self._n_initial = check_count("n_startup_trials", n_startup_trials)
        self._seed = draw_seed(seed)

    def infer_relative_search_space(self, study: Study, trial: FrozenTrial) -> Distributions:
        if len(study.directions) > 1:
            raise ValueError(
                "OptunaSampler takes one objective. For several, use as_botorch with qLogNEHVI."
            )
        trials = _all_trials(study)
        _refuse_constraints(trials)
        shared = intersection_search_space(trials)
        return {name: found for name, found in shared.items() if not found.single()}

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: Distributions
    ) -> dict[str, Any]:
        if not search_space:
            return {}
        space = Space([range_of(distribution) for distribution in search_space.values()])
        with _turn:
            known = _Trials(study, trial, search_space, space)
            for _ in range(_MOST_ATTEMPTS):
                point = propose(space, known.history(), 1, self._n_initial, self._seed)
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
        # Optuna still stores the trial, and `optimize(catch=...)` cannot swallow this error.
        _refuse_constraints(_all_trials(study))
