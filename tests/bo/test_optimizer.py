import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from scipy.spatial.distance import pdist

from scalegp.bo import Integer, Optimizer, Real

SQUARE = [(0, 1), (0, 1)]


def bowl(X):
    return ((X - [0.3, 0.6]) ** 2).sum(1)


def search(optimizer, function, rounds, n=1, until=-np.inf):
    """For so many rounds, or `until` a value lies below that."""
    for _ in range(rounds):
        X = optimizer.ask(n)
        if (optimizer.tell(X, function(X)).y < until).any():
            break
    return optimizer


def test_finds_a_minimum_over_mixed_ranges_and_changes_no_global_state():
    def function(X):
        return (X[:, 0] - 2) ** 2 + np.log10(X[:, 1] / 1e-3) ** 2 + (X[:, 2] - 7) ** 2 / 4

    state = torch.get_rng_state()
    bounds = [(-5, 5), Real(1e-6, 1, log=True), Integer(1, 12)]
    optimizer = search(Optimizer(bounds), function, 30, until=0.02)
    assert optimizer.best[1] < 0.02
    assert (optimizer.X[:, 2] % 1 == 0).all()
    assert torch.equal(state, torch.get_rng_state())
    assert optimizer.plot().axes[0].lines[0].get_ydata()[-1] == optimizer.best[1]
    plt.close("all")


@pytest.mark.parametrize("sizes", [(3,), (1, 1, 1), (40,)])
def test_points_in_flight_are_kept_apart(sizes):
    optimizer = search(Optimizer(SQUARE), lambda X: np.sin(9 * X).sum(1), 1, 8)
    X = np.concatenate([optimizer.ask(n) for n in sizes])
    assert pdist(X).min() > (0.02 if len(X) == 3 else 0)
    assert (optimizer.tell(X[:-1].round(5), bowl(X[:-1])).pending == X[-1:]).all()


def test_one_row_constant_values_and_repeats_all_work():
    optimizer = Optimizer(SQUARE, n_initial=1).tell([0.5, 0.5], 7.0)
    assert (optimizer.recommend() == 0.5).all()
    search(optimizer, lambda X: np.full(len(X), 7.0), 3)
    optimizer.tell([[0.5, 0.5]] * 3, [7, 8, 6])
    assert pdist(np.r_[optimizer.X[:4], optimizer.ask(2)]).min() > 1e-6


def test_a_small_integer_range_is_exhausted_before_it_repeats():
    optimizer = Optimizer([Integer(0, 5)], n_initial=2)
    search(optimizer, lambda X: np.where(X[:, 0] == 4, np.nan, X[:, 0]), 9)
    assert sorted(optimizer.X[:6, 0]) == list(range(6))
    assert np.isnan(optimizer.y).sum() == 1


@pytest.mark.parametrize("count", [800, 2000])
def test_a_long_noisy_history(count, rng):
    X = rng.uniform(size=(count, 2))
    optimizer = Optimizer(SQUARE).tell(X, bowl(X) + 0.2 * rng.standard_normal(count))
    assert bowl(np.r_[optimizer.ask(), [optimizer.recommend()]]).max() < 0.02


def test_a_batch_after_a_long_history_is_not_spent_on_exploring(rng):
    X = rng.uniform(size=(3000, 2))
    optimizer = Optimizer(SQUARE, random_state=0).tell(X, bowl(X) + rng.normal(0, 0.02, 3000))
    assert bowl(optimizer.ask(8)).max() < 0.02


def test_a_saved_optimizer_goes_on_as_it_would_have(tmp_path):
    optimizer = search(Optimizer([(0, 1), Integer(1, 9, log=True)], random_state=5), bowl, 8)
    optimizer.tell([0.9, 3], np.nan).ask()
    optimizer.save(tmp_path / "search.sgp")
    assert (Optimizer.load(tmp_path / "search.sgp").ask(2) == optimizer.ask(2)).all()


def test_bad_input_is_named_and_changes_nothing():
    for bounds, message in (
        ([(1, 0)], "reversed"),
        ((0, 1), "one .low, high."),
        ([(0, np.inf)], "finite"),
    ):
        with pytest.raises(ValueError, match=message):
            Optimizer(bounds)
    optimizer = Optimizer(SQUARE)
    X = optimizer.ask(2)
    for points, message in ((np.ones((2, 3)), "2 column"), ([X[0], [0, 2]], "row 1, column 1")):
        with pytest.raises(ValueError, match=message):
            optimizer.tell(points, [1, 2])
    assert (len(optimizer.y), len(optimizer.pending)) == (0, 2)


def test_asking_is_refused_when_every_point_has_failed():
    optimizer = Optimizer([Integer(0, 1)]).tell([0, 1], [np.nan, np.nan])
    with pytest.raises(ValueError, match="Every point within the bounds has failed"):
        optimizer.ask()
    assert len(optimizer.pending) == 0


def test_a_fraction_for_an_integer_and_a_dict_are_explained():
    optimizer = Optimizer([Integer(1, 8), (0, 1)])
    with pytest.raises(ValueError, match="takes whole numbers"):
        optimizer.tell([2.5, 1], 0)
    with pytest.raises(TypeError, match="in the order of the bounds"):
        optimizer.tell({"depth": 2, "rate": 1}, 0)


@pytest.mark.parametrize("table", [pd.DataFrame, pa.table, lambda data: pd.DataFrame(data).iloc[0]])
def test_columns_are_matched_to_the_first_table_by_name(table):
    optimizer = Optimizer([(0, 1), (0, 10)]).tell(table({"a": [0.1], "b": [2.0]}), 1)
    optimizer.tell([0.3, 4], 2).tell(table({"b": [6.0], "a": [0.5]}), 3)
    optimizer.tell(table({"p": [0.7], "q": [8.0]}), 4)  # unrelated names say nothing of the order
    with pytest.raises(ValueError, match=r"an earlier tell had \['a', 'b'\]"):
        optimizer.tell(table({"b": [0.5], "c": [0.5]}), 5)
    assert optimizer.X.tolist() == [[0.1, 2], [0.3, 4], [0.5, 6], [0.7, 8]]


@pytest.mark.parametrize("index", [[0, 1, 2], ["p", "p", "q"]])
def test_rows_whose_labels_are_in_another_order_are_refused(index):
    X = pd.DataFrame({"a": [0.1, 0.2, 0.3]}, index)
    y = pd.Series([1.0, 2.0, 3.0], index)
    optimizer = Optimizer([(0, 1)])
    for points, values in ((X, y[::-1]), (X["a"], y[::-1]), (X[::-1], y.to_frame())):
        with pytest.raises(ValueError, match=r"y.loc\[X.index\]"):
            optimizer.tell(points, values)
    optimizer.tell(X, y).tell(X[1:], pd.Series([2.0, 3.0]))
    assert optimizer.y.tolist() == [1, 2, 3, 2, 3]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", [1e9, 100.0, "decades"])
def test_penalties_and_heavy_tails_do_not_blind_the_search(kind, seed):
    def distance(X):
        return ((X - [0.3, 0.6, 0.5]) ** 2).sum(1)

    def loss(X):
        if kind == "decades":
            return 10 ** (12 * distance(X))
        return np.where(X[:, 0] > 0.75, kind, distance(X))

    goal = 10 ** (12 * 0.003) if kind == "decades" else 0.003
    optimizer = search(Optimizer([(0, 1)] * 3, random_state=seed), loss, 30, until=goal)
    assert distance(optimizer.best[0][None]) < 0.003


def test_a_search_that_has_converged_on_a_bound_looks_elsewhere():
    def dip(X):
        return X[:, 0] - 1.5 * np.exp(-(((X[:, 0] - 0.62) / 0.03) ** 2))

    searches = [search(Optimizer([(0, 1)], random_state=s), dip, 30, until=-0.8) for s in range(7)]
    assert max(np.count_nonzero(one.X < 0.01) for one in searches) <= 10
    assert max(one.best[1] for one in searches) < -0.8
