import pickle
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial

import numpy as np
import optuna
import pytest
from optuna.distributions import IntDistribution
from optuna.trial import TrialState
from scipy.spatial.distance import pdist

from scalegp.backends import VFE
from scalegp.bo import Optimizer, OptunaSampler, _optuna
from scalegp.kernels import RBF
from tests.helpers import held


def new_study(seed=0, n_startup_trials=4, **options):
    sampler = OptunaSampler(seed=seed, n_startup_trials=n_startup_trials)
    return optuna.create_study(sampler=sampler, study_name="s", load_if_exists=True, **options)


def bowl(trial):
    return (trial.suggest_float("x", 0, 1) - 0.3) ** 2 + (trial.suggest_float("y", 0, 1) - 0.6) ** 2


def points_of(trials):
    return np.array([[trial.params["x"], trial.params["y"]] for trial in trials])


def optimize(study, objective, n_trials, until):
    """For so many trials, or `until` the study is good enough."""
    study.optimize(objective, n_trials, callbacks=[lambda *_: until() and study.stop()])


def picks_of(study):
    return [trial.params["pick"] for trial in study.trials]


@pytest.mark.parametrize("sign", [1, -1])
def test_every_kind_of_parameter_in_either_direction(sign, monkeypatch):
    def objective(trial):
        value = (trial.suggest_float("x", -3, 3) - 1) ** 2
        value += np.log10(trial.suggest_float("rate", 1e-4, 1, log=True) / 0.01) ** 2
        value += abs(trial.suggest_int("depth", 2, 20, step=2) - 8) / 5
        value += abs(trial.suggest_float("share", 0.1, 0.7, step=0.2) - 0.7)
        value += {"a": 3, None: 0, 7: 2}[trial.suggest_categorical("kind", ["a", None, 7])]
        if trial.number == 4:
            raise optuna.TrialPruned
        return sign * (np.nan if trial.number == 6 else value)

    sampler, drawn = OptunaSampler(seed=0), set()
    fallback = sampler.sample_independent
    monkeypatch.setattr(
        sampler, "sample_independent", lambda s, t, *a: drawn.add(t.number) or fallback(s, t, *a)
    )
    study = optuna.create_study(sampler=sampler, direction="minimize" if sign > 0 else "maximize")
    study.optimize(objective, 12)
    optimize(study, objective, 28, until=lambda: sign * study.best_value < 0.7)
    assert drawn == {0}
    assert study.best_params["kind"] is None
    assert sign * study.best_value < 0.7


@pytest.mark.parametrize("seed", range(3))
def test_noisy_choices_under_the_default_pruner_finish_and_favour_the_best(seed):
    rng = np.random.default_rng(seed)

    def objective(trial):
        value = trial.suggest_categorical("pick", range(6)) + rng.normal(0, 0.5)
        trial.report(value, 0)
        if trial.should_prune():
            raise optuna.TrialPruned
        return value

    study = new_study(seed, n_startup_trials=10)
    study.optimize(objective, 40)
    assert len(study.get_trials(states=[TrialState.PRUNED])) > 6
    assert sorted(picks_of(study)[:6]) == list(range(6))
    assert np.bincount(picks_of(study)).argmax() == 0


def test_a_point_that_was_pruned_once_gets_another_chance_but_not_every_chance():
    rng = np.random.default_rng(0)

    def objective(trial):
        pick = trial.suggest_int("pick", 0, 4)
        first_try = picks_of(trial.study).count(pick) == 1
        if pick == 4 or (pick == 0 and first_try):
            raise optuna.TrialPruned
        return pick + rng.normal(0, 0.3)

    study = new_study()
    study.optimize(objective, 25)
    assert np.bincount(picks_of(study)).argmax() == 0
    assert picks_of(study).count(4) <= 3


def test_a_study_goes_on_when_every_point_has_failed():
    def objective(trial):
        trial.suggest_int("pick", 0, 2)
        return 1.0 if trial.number == 0 else np.nan

    study = new_study()
    study.optimize(objective, 3)
    study.tell(study.ask({"pick": IntDistribution(0, 2)}), np.inf)
    study.optimize(objective, 5)
    # Only the first point has ever worked, so its failures are taken as bad luck.
    assert picks_of(study)[3:] == picks_of(study)[:1] * 6

    hopeless = new_study()
    hopeless.optimize(lambda trial: trial.suggest_int("pick", 0, 2) + np.inf, 9)
    assert np.bincount(picks_of(hopeless)).tolist() == [3, 3, 3]


@pytest.mark.parametrize("finished", [0, 1, 6])
def test_samplers_with_one_seed_on_one_storage_propose_distinct_points(finished, tmp_path):
    on_disk = f"sqlite:///{tmp_path / 'study.db'}"
    storage = on_disk if finished == 1 else optuna.storages.InMemoryStorage()
    new_study(storage=storage).optimize(bowl, finished)
    trials = [new_study(storage=storage).ask() for _ in range(3)]
    for name in ("x", "y"):  # so each proposes while the others' points are half written
        for trial in trials:
            trial.suggest_float(name, 0, 1)
    assert pdist(points_of(trials)).min() > 0.01


@pytest.mark.parametrize("finished", [1, 6])
def test_samplers_that_propose_at_the_same_moment_part_ways(finished, monkeypatch):
    storage = optuna.storages.InMemoryStorage()
    new_study(storage=storage).optimize(bowl, finished)
    trials = [new_study(storage=storage).ask() for _ in range(2)]
    both_have_read, waited, propose = threading.Barrier(2), set(), _optuna.propose

    def propose_together(*arguments):
        if threading.get_ident() not in waited:
            waited.add(threading.get_ident())
            both_have_read.wait(60)
        return propose(*arguments)

    monkeypatch.setattr(_optuna, "propose", propose_together)
    monkeypatch.setattr(_optuna, "_turn", nullcontext())  # processes share no lock
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(bowl, trials))
    assert pdist(points_of(trials)).min() > 0.01


@pytest.mark.parametrize("seed", range(3))
def test_first_trials_in_a_small_space_are_distinct(seed):
    storage = optuna.storages.InMemoryStorage()
    points = set()
    for _ in range(12):
        trial = new_study(seed, storage=storage).ask()
        flag = trial.suggest_categorical("flag", [False, True])
        size = trial.suggest_int("size", 1, 3, log=True)
        points.add((flag, size, trial.suggest_float("share", 0, 0.5, step=0.5)))
    assert len(points) == 12


def test_a_resumed_or_pickled_study_goes_on_as_it_would_have():
    def objective(trial):
        optional = trial.suggest_float("z", 0, 1) if trial.number % 2 else 0
        return bowl(trial) + optional

    whole = new_study()
    whole.optimize(objective, 4)
    copied = pickle.loads(pickle.dumps(whole))
    whole.optimize(objective, 4)
    copied.optimize(objective, 4)
    storage = optuna.storages.InMemoryStorage()
    for _ in range(8):
        resumed = new_study(storage=storage)
        resumed.optimize(objective, 1)
    for study in (copied, resumed):
        assert [t.params for t in study.trials] == [t.params for t in whole.trials]
    assert len({trial.params["z"] for trial in resumed.trials[1::2]}) == 4


def test_the_brackets_of_hyperband_do_not_repeat_each_other():
    def objective(trial):
        value = bowl(trial)
        trial.report(value, 0)
        trial.should_prune()
        return value

    study = new_study(n_startup_trials=10, pruner=optuna.pruners.HyperbandPruner(1, 27))
    study.optimize(objective, 10)
    assert pdist(points_of(study.trials)).min() > 0.01


@pytest.fixture
def filterers(monkeypatch):
    """The packages that swap the warning filters, which all threads share."""
    filterers = set()

    class Watched(warnings.catch_warnings):
        def __enter__(self):
            filterers.add(sys._getframe(1).f_globals["__name__"].split(".")[0])
            return super().__enter__()

    monkeypatch.setattr(warnings, "catch_warnings", Watched)
    return filterers


def test_a_fit_on_rows_that_all_but_coincide_neither_warns_nor_filters(filterers, rng):
    X = np.repeat(rng.random((10, 2)), 40, axis=0) + 1e-13 * rng.random((400, 2))
    gp = held(RBF(0.05), 0.01, VFE(n_inducing=32, inducing="kmeans")).fit(X, X[:, 0])
    assert gp.score(X, X[:, 0]) > 0.99
    assert "scalegp" not in filterers


def test_parallel_jobs_are_distinct_and_keep_every_warning(filterers):
    def objective(trial):
        value = bowl(trial)
        warnings.warn(f"trial {trial.number}", stacklevel=1)
        return value

    study = new_study()
    with pytest.warns(UserWarning, match="trial") as caught:
        study.optimize(objective, 12, n_jobs=3)
    assert len(caught) == 12
    assert not filterers & {"scalegp", "botorch"}
    assert pdist(points_of(study.trials)).min() > 0


@pytest.mark.parametrize("way", ["set_constraint", "constraints_func"])
def test_a_constraint_is_respected(way):
    def shortfall(trial):
        return [1 - trial.params["x"] - trial.params["y"]]

    def objective(trial):
        value = trial.suggest_float("x", -2, 2) ** 2 + trial.suggest_float("y", -2, 2) ** 2
        if way == "set_constraint":
            trial.set_constraint("c", *shortfall(trial))
        return value

    function = shortfall if way == "constraints_func" else None
    study = optuna.create_study(sampler=OptunaSampler(seed=0, constraints_func=function))
    study.optimize(objective, 6)
    optimize(study, objective, 24, until=lambda: study.best_value < 0.51)
    assert 0.5 <= study.best_value < 0.51


def test_two_objectives_give_a_front():
    def objective(trial):
        x, y = trial.suggest_float("x", 0, 1), trial.suggest_float("y", 0, 1)
        return 1 - (x - 1) ** 2 - y, x**2 + y

    study = new_study(directions=["maximize", "minimize"])
    study.optimize(objective, 20)
    assert np.count_nonzero(points_of(study.best_trials)[:, 1] < 0.01) > 10


def test_conditional_parameters_are_modelled():
    def objective(trial):
        if trial.suggest_categorical("kind", ["trees", "network"]) == "trees":
            return 0.2 + (trial.suggest_float("share", 0, 1) - 0.6) ** 2
        return bowl(trial)

    study = new_study(n_startup_trials=8)
    optimize(study, objective, 28, until=lambda: study.best_value < 1e-3)
    assert study.best_value < 1e-3


suite = pytest.importorskip("optuna.testing.pytest_samplers")


@pytest.mark.filterwarnings("ignore::UserWarning:optuna")
class TestOptunasOwnSuite(
    suite.BasicSamplerTestCase, suite.RelativeSamplerTestCase, suite.MultiObjectiveSamplerTestCase
):
    @pytest.fixture
    def sampler(self):
        return lambda: OptunaSampler(n_startup_trials=1, seed=0)


@pytest.mark.parametrize(("width", "n_blind"), [(2, 6), (30, 10)])
def test_every_way_in_starts_with_as_many_blind_runs(width, n_blind):
    names = [f"x{place}" for place in range(width)]

    def by_optuna(sign):
        study = optuna.create_study(sampler=OptunaSampler(seed=0))
        study.optimize(lambda t: sign * sum(t.suggest_float(n, 0, 1) for n in names), n_blind + 1)
        return np.array([list(trial.params.values()) for trial in study.trials])

    def by_optimizer(sign, bounds):
        optimizer = Optimizer(bounds)
        for _ in range(n_blind + 1):
            X = optimizer.ask()
            optimizer.tell(X, sign * np.asarray(X).sum(1))
        return np.asarray(optimizer.X)

    for runs in (
        by_optuna,
        partial(by_optimizer, bounds=[(0, 1)] * width),
        partial(by_optimizer, bounds=dict.fromkeys(names, (0, 1))),
    ):
        assert (runs(1) == runs(-1)).all(axis=1).tolist() == [True] * n_blind + [False]
