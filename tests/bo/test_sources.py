"""Held settings, cheap fidelities, past campaigns, and what the model expects."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import qmc

from scalegp.bo import Categorical, Constraint, Fidelity, Integer, Optimizer
from scalegp.bo._surrogate import Surrogate

BOX = {"a": (0, 1), "b": (0, 1)}
MESH = {"mesh": Fidelity({"coarse": 1, "fine": 10})}


def wavy(runs):
    """Its least value is 0, at (0.3, 0.7)."""
    distance = np.hypot(runs.a - 0.3, runs.b - 0.7)
    return 4 * distance**2 + 0.3 * (1 - np.cos(14 * distance))


def spread(count, seed=0):
    return pd.DataFrame(qmc.Sobol(2, seed=seed).random(count), columns=list(BOX))


def search(lab, function, n_runs, **settings):
    for _ in range(n_runs):
        run = lab.ask(**settings)
        lab.tell(run, function(run))
    return lab


def test_held_settings_get_the_best_run_that_has_them():
    def loss(runs):
        return (runs.a - runs.b) ** 2 + (runs.b - 0.2) ** 2 + (runs.lot == "new")

    lab = search(Optimizer(BOX | {"lot": Categorical(["old", "new"])}), loss, 14)
    today = search(lab, loss, 5, fixed={"b": 0.8, "lot": "new"}).history[14:]
    assert (today.b == 0.8).all()
    assert (today.lot == "new").all()
    assert (today.a - 0.8).abs().min() < 0.02


def test_held_settings_obey_constraints_and_candidates():
    mixture = Optimizer(BOX, constraints=[Constraint({"a": 1, "b": 1}, high=1)])
    assert mixture.ask(5, fixed={"a": 0.75}).b.max() <= 0.25 + 1e-9
    table = pd.MultiIndex.from_product([range(4), range(4)]).to_frame(False, ["p", "q"])
    runs = Optimizer(candidates=table).ask(4, fixed={"p": 2})
    assert runs.sort_values("q").to_numpy().tolist() == [[2, q] for q in range(4)]


def test_sources_have_the_covariance_of_the_dense_formula():
    rng = np.random.default_rng(0)
    U = np.column_stack([rng.random((30, 2)), rng.integers(0, 2, 30)])
    space = Optimizer(BOX | MESH)._problem.space
    y, sources = np.sin(5 * U[:, 0]) + U[:, 1] * U[:, 2], space.sources(U)
    y = (y - y.mean()) / y.std()
    model = Surrogate.fit(space, U, -y, sources)
    new = np.array([[0.5, 0.5, 0.0]])
    inputs = np.vstack([np.c_[U, sources], np.c_[new, 0], np.c_[new, 1]])
    # A huge constant stands for the flat prior on the mean.
    K = model.posterior.prior.covariance.matrix(inputs, inputs) + 1e5
    weights = np.linalg.solve(K[:30, :30] + model.noise * np.eye(30), K[:30, 30:])
    left = K[30:, 30:] - K[30:, :30] @ weights
    mean, moved = model.revisions(new)
    assert mean == pytest.approx(y @ weights[:, 0], abs=1e-3)
    assert moved == pytest.approx(abs(left[0, 1]) / np.sqrt(left[1, 1] + model.noise), abs=1e-3)


def test_cheap_runs_lead_to_the_optimum_and_are_never_the_best():
    def loss(runs):
        return wavy(runs) - 5 * (runs.mesh == "coarse")

    lab = search(search(Optimizer(BOX | MESH), loss, 28), loss, 1, fixed={"mesh": "fine"})
    assert (lab.history.mesh == "coarse").mean() > 0.5
    assert lab.best[0]["mesh"] == lab.recommend()["mesh"] == "fine"
    assert 0 <= lab.best[1] < 0.02


@pytest.mark.parametrize("units", [lambda y: y - 3, lambda y: 1000 * y + 5e4])
def test_a_related_past_leads_to_the_optimum_and_is_never_the_best(units):
    lab = Optimizer(BOX).tell(spread(64), units(wavy(spread(64))), campaign="2025")
    while len(lab.y) < 7 and not (lab.y < 0.02).any():
        search(lab, wavy, 1)
    assert len(lab.history) == len(lab.y) <= 7
    assert 0 <= lab.best[1] < 0.02


def test_an_unrelated_past_hardly_moves_the_predictions(rng):
    alone = Optimizer(BOX).tell(spread(32), wavy(spread(32)))
    both = Optimizer(BOX).tell(spread(32), wavy(spread(32)))
    both.tell(spread(64, 1), np.sin(9 * spread(64, 1).a), campaign="other")
    points = spread(128, 2)
    errors = [(lab.predict(points).mean_value - wavy(points)).std() for lab in (alone, both)]
    assert errors[1] < 1.2 * errors[0]


def test_predictions_are_in_each_outcomes_units_and_cover_the_truth():
    def results(runs):
        return pd.DataFrame({"gain": 100 + 50 * runs.a * runs.b, "waste": np.sin(3 * runs.a) / 100})

    lab = Optimizer(BOX, objectives={"gain": "max"}, constraints=[Constraint("waste", high=1)])
    points = spread(64, 1).set_axis(range(100, 164))
    found, truth = lab.tell(spread(16), results(spread(16))).predict(points), results(points)
    assert list(found) == ["mean_gain", "std_gain", "mean_waste", "std_waste"]
    for name in truth:
        errors = (found[f"mean_{name}"] - truth[name]).abs()
        assert errors.mean() < 0.03 * truth[name].std()
        assert (errors < 3 * found[f"std_{name}"]).mean() > 0.9


def test_a_saved_search_keeps_its_costs_and_its_past(tmp_path):
    lab = Optimizer(BOX | {"cells": Fidelity({16: 1, 64: 8})})
    lab.tell(spread(16).assign(cells=64), wavy(spread(16)), campaign="2025")
    search(lab, wavy, 4).save(tmp_path / "lab.sgo")
    pd.testing.assert_frame_equal(Optimizer.load(tmp_path / "lab.sgo").ask(2), lab.ask(2))


def test_an_optimum_beside_failures_is_not_pursued_for_ever():
    def loss(runs):
        total = runs.a + runs.b
        return (2 * (runs.a - runs.b) ** 2 - total).where(total < 1.4)

    labs = [search(Optimizer(BOX, random_state=seed), loss, 40) for seed in range(2)]
    assert np.mean([np.isnan(lab.y[5:]) for lab in labs]) < 0.45
    assert np.mean([lab.best[1] + 1.4 for lab in labs]) < 0.03


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Fidelity({"coarse": 0, "fine": 1}), "positive"),
        (lambda: Fidelity({"coarse": -1, "fine": 1}), "positive"),
        (lambda: Optimizer(BOX | MESH | {"steps": MESH["mesh"]}), "one Fidelity"),
        (lambda: Optimizer(BOX).ask(fixed={"c": 1}), "'c'"),
        (lambda: Optimizer(BOX).ask(fixed={"a": 2}), "not within"),
        (lambda: Optimizer(BOX | {"n": Integer(1, 5)}).ask(fixed={"n": 2.5}), "whole numbers"),
        (lambda: Optimizer(BOX).predict(spread(2)), "tell first"),
        (lambda: Optimizer(BOX | MESH).tell(spread(1).assign(mesh="coarse"), [1]).best, "real"),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
