"""Named searches, as a laboratory runs them."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

from scalegp.bo import Categorical, Constraint, Integer, Optimizer, Real

LIGANDS = {"amber": 0.0, "blue": 30.0, "cyan": 10.0, "dun": 20.0}
SPACE = {"ligand": Categorical(list(LIGANDS)), "heat": Real(60, 120, step=5), "a": Real(0, 1)}


def yields(runs):
    return 60 + runs.ligand.map(LIGANDS) - (runs.heat - 95) ** 2 / 50 - 40 * (runs.a - 0.3) ** 2


def run(lab, results, rounds, n=4):
    for _ in range(rounds):
        runs = lab.ask(n)
        lab.tell(runs, results(runs))
    return lab


def new_lab(**settings):
    return Optimizer(SPACE, **{"objectives": {"yield": "max"}} | settings)


def test_a_mixed_space_is_maximised_on_its_steps():
    lab = run(new_lab(), yields, 7)
    point, value = lab.best
    assert (point["ligand"], point["heat"]) == ("blue", 95)
    assert value == lab.history["yield"].max() > 89.9
    assert list(lab.history) == ["ligand", "heat", "a", "yield"]
    assert (lab.history.heat % 5 == 0).all()
    assert set(lab.history.ligand[:4]) == set(LIGANDS)
    assert lab.recommend()["ligand"] == "blue"


@pytest.mark.parametrize("step", [None, 0.05])
def test_every_proposal_meets_a_mixture_and_a_limit(step):
    names = list("abcd")
    constraints = [
        Constraint(dict.fromkeys(names, 1), 1, 1),
        Constraint({"a": 2, "b": 1}, high=0.9),
    ]
    lab = Optimizer(dict.fromkeys(names, Real(0, 1, step=step)), constraints=constraints)
    run(lab, lambda runs: ((runs - [0.5, 0.4, 0.1, -0.2]) ** 2).sum(axis=1), 8, 3)
    X = pd.concat([lab.X, lab.ask(40)]).to_numpy()
    np.testing.assert_allclose(X.sum(1), 1, atol=1e-9)
    assert (X >= 0).all()
    assert (X @ [2, 1, 0, 0] <= 0.9 + 1e-9).all()
    assert len(np.unique(X, axis=0)) == len(X)
    assert step is None or np.allclose(X / step, np.rint(X / step))
    # By Lagrange's multipliers, the least is 0.17 at (0.25, 0.4, 0.35, 0).
    assert lab.best[1] < 0.17


def test_a_measured_constraint_is_learned_and_best_obeys_it():
    lab = Optimizer({"x": (0, 1), "y": (0, 1)}, constraints=[Constraint("sum", low=1)])
    run(lab, lambda runs: {"value": runs.x**2 + runs.y**2, "sum": runs.x + runs.y}, 20, 1)
    assert 0.5 <= lab.best[1] < 0.505
    assert lab.history.value.min() < 0.5


def two_objectives(runs):
    return {"yield": 1 - (runs.x - 1) ** 2 - runs.y, "cost": runs.x**2 + runs.y}


@pytest.fixture(scope="module")
def traded():
    lab = Optimizer({"x": (0, 1), "y": (0, 1)}, objectives={"yield": "max", "cost": "min"})
    return run(lab, two_objectives, 6)


def test_the_front_is_found_and_holds_just_the_undominated_runs(traded):
    front, runs = traded.pareto_front, traded.history
    beats = (runs["yield"].to_numpy()[:, None] > runs["yield"].to_numpy()) & (
        runs.cost.to_numpy()[:, None] < runs.cost.to_numpy()
    )
    assert set(front.index) == set(np.flatnonzero(~beats.any(axis=0)))
    assert front.y.median() < 0.01
    assert np.diff(np.sort(np.r_[0, front.x, 1])).max() < 0.15
    with pytest.raises(ValueError, match="pareto_front"):
        _ = traded.best


def test_limits_on_objectives_are_where_the_volume_is_measured_from():
    """From a far limit, the front's very end adds more volume than any gap within it."""

    def proposal(*constraints):
        lab = Optimizer(
            {"x": Real(0, 1)},
            objectives={"gain": "max", "cost": "min"},
            constraints=constraints,
            random_state=0,
        )
        x = np.array([0.02, 0.06, 0.1, 0.15, 0.2, 0.8, 0.85, 0.9, 0.94, 0.98])
        return lab.tell(pd.DataFrame({"x": x, "gain": x, "cost": x**2})).ask().x.item()

    assert 0.3 < proposal() < 0.7
    assert proposal(Constraint("cost", high=100)) > 0.99
    assert proposal(Constraint("gain", low=-1000)) < 0.01


def test_the_figures_show_the_search(traded):
    assert [ax.get_ylabel() for ax in traded.plot().axes] == ["yield", "cost"]
    assert (traded.plot_front().axes[0].lines[0].get_ydata() == traded.pareto_front.cost).all()
    x, cost = traded.plot_effects("cost").axes[0].lines[0].get_data()
    np.testing.assert_allclose(cost, x**2, atol=0.03)
    levels = run(new_lab(), yields, 4).plot_effects().axes[0].get_xticklabels()
    assert levels[0].get_text() == "blue"
    plt.close("all")


@pytest.mark.parametrize("as_bits", [False, True])
def test_descriptors_lead_to_a_level_that_has_not_been_tried(as_bits, rng):
    sizes = rng.permutation(60)
    names = [f"m{number}" for number in range(60)]
    table = np.arange(60) < sizes[:, None] if as_bits else sizes[:, None]
    descriptors = pd.DataFrame(table.astype(int), names)[::-1]
    lab = Optimizer({"molecule": Categorical(names, descriptors)})
    run(
        lab,
        lambda runs: runs.molecule.map(dict(zip(names, (sizes - 41.0) ** 2, strict=True))),
        14,
        1,
    )
    assert lab.best[1] <= 1


def test_a_pool_is_used_up_without_repeats():
    pool = Optimizer(SPACE).ask(11)
    lab = new_lab(candidates=pd.concat([pool, pool]).assign(note="spare"))
    run(lab, yields, 2)
    held = lab.ask(3)
    with pytest.raises(ValueError, match="pool is exhausted: 0 of its 11"):
        lab.ask()
    assert len(pd.concat([lab.X, held]).merge(pool).drop_duplicates()) == 11
    assert lab.cancel(held[1:2]).ask().equals(held[1:2].reset_index(drop=True))


def test_a_large_pool_gives_its_own_space(rng):
    pool = pd.DataFrame(
        {"ligand": rng.choice(list(LIGANDS), 30_000), "heat": rng.integers(60, 121, 30_000)}
    )
    pool["a"] = rng.uniform(size=30_000)
    lab = run(Optimizer(candidates=pool, objectives={"yield": "max"}), yields, 7)
    assert len(lab.X.merge(pool)) == 28
    assert lab.best[1] > 89.8


@pytest.mark.parametrize(("time", "digits"), [((1, 9), 1), ((0, 30), 0)])
def test_rounded_settings_settle_their_runs(time, digits):
    lab = Optimizer({"heat": (20, 40), "time": time})
    for _ in range(4):
        runs = lab.ask(4).round({"heat": 0, "time": digits})[::-1]
        lab.tell(runs[["time", "heat"]], (runs.heat - 31) ** 2 + runs.time)
        assert lab.pending.empty
    assert (lab.X.heat % 1 == 0).all()


def test_outcomes_may_come_late_out_of_order_and_twice(tmp_path):
    lab = new_lab(constraints=[Constraint("impurity", high=0.1)])
    runs = lab.ask(4)
    lab.tell(runs[:3], {"yield": [10, 20, np.nan]})
    lab.tell(runs.iloc[0], {"yield": 12})
    assert len(lab.pending) == 1
    with pytest.raises(ValueError, match="No evaluation has succeeded"):
        _ = lab.best
    lab.save(tmp_path / "lab.sgo")
    lab = Optimizer.load(tmp_path / "lab.sgo")
    lab.tell(runs.iloc[[1, 0]].assign(impurity=[0.5, 0.05]))
    expected = [[10, 0.05], [20, 0.5], [np.nan, np.nan], [12, np.nan]]
    np.testing.assert_array_equal(lab.history[["yield", "impurity"]], expected)
    assert lab.best[1] == 10
    assert len(lab.ask(2)) == 2


def test_a_saved_campaign_goes_on_as_it_would_have(tmp_path):
    space = SPACE | {
        "ligand": Categorical(list(LIGANDS), [[1], [4], [2], [3]]),
        "n": Integer(2, 20, step=2),
    }
    lab = Optimizer(
        space, objectives={"yield": "max"}, constraints=[Constraint({"a": 10, "n": 1}, high=15)]
    )
    run(lab, yields, 3).ask()
    lab.save(tmp_path / "lab.sgo")
    assert Optimizer.load(tmp_path / "lab.sgo").ask(2).equals(lab.ask(2))


def test_an_old_run_outside_the_ranges_teaches_but_is_not_the_best():
    old = pd.DataFrame({"ligand": "blue", "heat": [130, 92], "a": 0.3, "yield": [99, 80]})
    with pytest.warns(UserWarning, match="130 for 'heat'"):
        assert new_lab().tell(old).best[1] == 80


def test_failures_teach_where_runs_fail():
    def results(runs):
        return ((runs.x - 0.45) ** 2 + (runs.y - 0.6) ** 2).where(runs.x < 0.5)

    lab = run(Optimizer({"x": (0, 1), "y": (0, 1)}), results, 30, 1)
    assert np.isnan(lab.y).any()
    assert np.isnan(lab.y[5:]).mean() < 0.15
    assert not lab.X.duplicated().any()
    assert lab.best[1] < 1e-4


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: new_lab(constraints=[Constraint({"a": 1}, low=2)]), "feasible set is empty.*'a'"),
        (lambda: new_lab(constraints=[Constraint("heat", 61, 64)]), "feasible set is empty"),
        (lambda: new_lab(constraints=[Constraint({"b": 1}, high=1)]), "has 'b', but"),
        (lambda: new_lab(constraints=[Constraint({"ligand": 1}, high=1)]), "category 'ligand'"),
        (lambda: new_lab(objectives={"yield": "up"}), '"min" or "max"'),
        (lambda: new_lab(candidates=pd.DataFrame({"heat": [60]})), "one column 'ligand'"),
        (lambda: Optimizer({"soil": ["clay", "sand"]}), "Categorical"),
        (lambda: Categorical(["a", "b"], pd.DataFrame({"mass": [1]}, ["a"])), "level 'b'"),
        (lambda: Constraint("impurity"), "needs a number"),
    ],
)
def test_a_bad_space_is_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize(
    ("change", "results", "message"),
    [
        ({"ligand": "pink"}, [1, 2], "'pink' for 'ligand'"),
        ({"time": 3}, [1, 2], "unknown name 'time'"),
        ({}, {"yeild": [1, 2]}, "unknown name 'yeild'"),
        ({}, [1], "2 point"),
        ({}, {"yield": [1, "high"]}, "must hold numbers"),
    ],
)
def test_a_bad_result_is_named_and_nothing_is_lost(change, results, message):
    lab = run(new_lab(), yields, 1)
    runs = lab.ask(2)
    with pytest.raises(ValueError, match=message):
        lab.tell(runs.assign(**change), results)
    with pytest.raises(ValueError, match="not pending"):
        lab.cancel(pd.concat([runs, runs]))
    assert (len(lab.history), len(lab.pending)) == (4, 2)


def test_a_small_space_is_listed_however_many_of_its_settings_have_one_value():
    lab = Optimizer({f"constant {place}": (1, 1) for place in range(70)} | {"n": Integer(1, 3)})
    assert sorted(lab.ask(3).n) == [1, 2, 3]
