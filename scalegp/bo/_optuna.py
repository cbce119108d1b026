"""The optimiser as an Optuna sampler."""

import threading
from typing import Any

import numpy as np
from optuna import Study
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.samplers import BaseSampler, RandomSampler
from optuna.search_space import intersection_search_space
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from scalegp._estimator.validation import check_count, draw_seed
from scalegp.bo._proposals import History, propose
from scalegp.bo._space import Choice, Integer, Real, Space

# Parallel trials propose in turn, so that each sees the points of the others.
_turn = threading.Lock()


def _counts_steps(distribution: Any) -> bool:
    return not distribution.log and distribution.step is not None


def _range(distribution: Any) -> Real:
    if isinstance(distribution, CategoricalDistribution):
        return Choice(0, len(distribution.choices) - 1)
    if _counts_steps(distribution):
        return Integer(0, round((distribution.high - distribution.low) / distribution.step))
    kind = Integer if isinstance(distribution, IntDistribution) else Real
    return kind(distribution.low, distribution.high, distribution.log)


def _to_number(distribution: Any, value: Any) -> float:
    number = distribution.to_internal_repr(value)
    if isinstance(distribution, CategoricalDistribution) or not _counts_steps(distribution):
        return number
    return (number - distribution.low) / distribution.step


def _to_value(distribution: Any, number: float) -> Any:
    if not isinstance(distribution, CategoricalDistribution) and _counts_steps(distribution):
        number = min(distribution.low + number * distribution.step, distribution.high)
    return distribution.to_external_repr(number)


class OptunaSampler(BaseSampler):
    """Proposes trials as `Optimizer` does, for studies with one objective.

    Pruned and failed trials repel later ones. Parameters that only some trials have are drawn at
    random.

    Args:
        n_startup_trials: How many trials are spread evenly before the model leads.
        seed: Seeds everything.
    """

    def __init__(self, *, n_startup_trials: int = 10, seed: int | None = None) -> None:
        self._n_initial = check_count("n_startup_trials", n_startup_trials)
        self._seed = draw_seed(seed)
        self._random = RandomSampler(self._seed)
        self._proposed: dict[tuple[str, int], dict[str, Any]] = {}

    def reseed_rng(self) -> None:
        self._random.reseed_rng()

    def infer_relative_search_space(
        self, study: Study, trial: FrozenTrial
    ) -> dict[str, BaseDistribution]:
        if len(study.directions) > 1:
            raise ValueError(
                "OptunaSampler takes one objective. For several, use as_botorch with qLogNEHVI."
            )
        shared = intersection_search_space(study.get_trials(deepcopy=False))
        return {name: found for name, found in shared.items() if not found.single()}

    def _history(self, study: Study, distributions: dict[str, Any], space: Space) -> History:
        rows, values, running = [], [], []
        sign = -1 if study.direction == StudyDirection.MAXIMIZE else 1
        for trial in study.get_trials(deepcopy=False):
            params = self._proposed.get((study.study_name, trial.number), {}) | {
                name: value
                for name, value in trial.params.items()
                if trial.distributions[name] == distributions.get(name)
            }
            if params.keys() >= distributions.keys():
                rows.append([_to_number(d, params[name]) for name, d in distributions.items()])
                values.append(
                    sign * (trial.value or 0) if trial.state == TrialState.COMPLETE else np.nan
                )
                running.append(not trial.state.is_finished())
        points, ok, pending = space.encode(np.array(rows)), np.isfinite(values), np.array(running)
        return History(points[ok], np.array(values)[ok], points[~ok & ~pending], points[pending])

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        if not search_space:
            return {}
        space = Space([_range(distribution) for distribution in search_space.values()])
        with _turn:
            history = self._history(study, search_space, space)
            (point,) = space.decode(propose(space, history, 1, self._n_initial, self._seed))
            pairs = zip(search_space.items(), point.tolist(), strict=True)
            params = {name: _to_value(distribution, x) for (name, distribution), x in pairs}
            self._proposed[study.study_name, trial.number] = params
        return params

    def sample_independent(
        self,
        study: Study,
        trial: FrozenTrial,
        param_name: str,
        param_distribution: BaseDistribution,
    ) -> Any:
        return self._random.sample_independent(study, trial, param_name, param_distribution)
