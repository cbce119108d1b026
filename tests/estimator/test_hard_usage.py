"""Bad arguments, huge requests, threads and the host's settings."""

import random
import resource
from concurrent.futures import ThreadPoolExecutor

import gpytorch
import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.exceptions import ConvergenceWarning, DataConversionWarning
from threadpoolctl import threadpool_info

from scalegp import GPRegressor
from scalegp.backends import RFF, SVGP, VFE, Exact
from scalegp.kernels import RBF, Matern
from tests.helpers import assert_agree, held, in_own_process, run_python, small, wavy

X, y = wavy(50)


def growth_of_the_peak(requests):
    """As a share of the process's memory, for each backend and its number of predictions."""
    rng = np.random.default_rng(0)
    X, grid = rng.uniform(size=(300, 2)), rng.uniform(size=(500_000, 2))
    fits = {name: held(RBF(0.3), 0.01, small(name)).fit(X, X[:, 0]) for name in requests}

    def peak():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    before, growths = peak(), {}
    for name, count in requests.items():
        assert np.isfinite(fits[name].predict(grid[:count], return_std=True)).sum() == 2 * count
        growths[name] = (peak() - before) / before
    return growths


# Unchunked, each request would add half to the memory. FITC and VFE predict as SVGP does.
@pytest.mark.parametrize(
    "requests",
    [{"svgp": 500_000, "rff": 150_000, "exact": 100_000}, {"vecchia": 200_000}],
    ids=["torch", "compiled"],
)
def test_many_predictions_take_little_memory(requests):
    growths = in_own_process(growth_of_the_peak, requests)
    assert max(growths.values()) < 0.35, growths


def test_a_covariance_too_big_is_refused(name):
    gp, grid = held(RBF(0.3), 0.01, small(name)).fit(X, y), np.zeros((10**6, 2))
    with pytest.raises(MemoryError, match=r"8 TB.*return_std"):
        gp.predict(grid, return_cov=True)


def test_a_point_does_not_depend_on_its_company(name, rng):
    gp = held(Matern(1.5, 0.3), 0.01, small(name), "constant").fit(*wavy(2000))
    points, order = rng.uniform(size=(500, 2)), rng.permutation(500)
    together = np.array(gp.predict(points, True))
    assert_agree(np.hstack([gp.predict([p], True) for p in points[:40]]), together[:, :40], 1e-8)
    assert_agree(gp.predict(points[order], True), together[:, order], 1e-8)
    assert_agree(np.array(gp.predict(np.r_[points, [[1e6, 1e6]]], True))[:, :-1], together, 1e-8)
    assert_agree(np.diag(gp.predict(points, return_cov=True)[1]), together[1] ** 2, 1e-8)


def test_shapes_of_y(name):
    gp = held(RBF(0.4), 0.01, small(name))
    expected = gp.fit(X, y).predict(X[:1], True)
    assert np.shape(expected) == (2, 1)
    with pytest.warns(DataConversionWarning):
        assert_agree(gp.fit(X, y[:, None]).predict(X[:1], True), expected, 0)
    with pytest.raises(ValueError, match=r"\(50, 2\).*one target"):
        gp.evaluate(X, np.c_[y, y])


def test_columns_are_never_matched_by_position():
    frame = pd.DataFrame(wavy(50, d=3)[0], columns=["east", "north", "depth"])
    gp = held(RBF(0.4), 0.01).fit(frame, frame["east"])
    with pytest.raises(ValueError, match=r"Expected \['east', 'north', 'depth'\], received \['d"):
        gp.predict(frame[["depth", "east", "north"]])
    with pytest.raises(ValueError, match="north"):
        gp.predict(frame[["east", "depth"]])


def spoiled(array, index, value):
    array = array.copy()
    array[index] = value
    return array


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((X, spoiled(y, [3, 17], np.nan)), "y has NaN.* 2 rows; the first is row 3"),
        ((spoiled(X, (5, 1), np.inf), y), "X has infinite.* 1 row; the first is row 5, column 1"),
        ((X, np.where(y > 0, "high", "low")), "y is not all numbers.*GPClassifier"),
        ((X[:0], y[:0]), "no rows"),
        ((X, y[:-1]), "50 rows but y has 49"),
        ((X, y, np.ones(49)), "noise_var has shape"),
        ((X, y, spoiled(np.ones(50), 7, -1)), "noise_var is negative.*row 7"),
        ((X * 1e200, y), "too large"),
        ((X, np.ma.masked_greater(y, y.max() - 1e-9)), "y has .*masked"),
    ],
)
def test_bad_rows_are_named_and_the_old_fit_survives(arguments, message):
    gp = held(RBF(0.4), 0.01).fit(X, y)
    before = gp.predict(X)
    with pytest.raises(ValueError, match=message):
        gp.fit(*arguments[:2], noise_var=arguments[2] if len(arguments) > 2 else None)
    assert (gp.predict(X) == before).all()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"backend": "sparse"}, "backend must be one of"),
        ({"backend": SVGP(batch_size=0)}, "batch_size must be a whole number"),
        ({"backend": SVGP(natural_rate=2)}, "natural_rate must be above 0"),
        ({"backend": VFE(inducing=np.zeros((4, 3)))}, "2 columns of X"),
        ({"backend": VFE(inducing="best")}, "inducing must be"),
        ({"backend": RFF(n_features=10**7)}, "smaller"),
        ({"noise": -1}, "noise must be"),
        ({"noise": np.ones(50)}, "noise_var"),
        ({"mean": "quadratic"}, "mean must be"),
        ({"random_state": -1}, "random_state must be"),
        ({"optimize": "no"}, "optimize must be"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        GPRegressor(**settings).fit(X, y)


@pytest.mark.parametrize("backend", [Exact(max_iter=1), SVGP(n_inducing=5, max_iter=3)])
def test_an_unfinished_fit_warns(backend):
    with pytest.warns(ConvergenceWarning, match="max_iter"):
        assert not GPRegressor(backend=backend).fit(X, y).converged_


def test_a_flat_fit_warns(name):
    with pytest.warns(UserWarning, match="flat"):
        held(RBF(1e9, 1.0), 0.1, name, "constant").fit(X, y)


def test_progress_goes_to_stderr_only_on_request(capsys):
    GPRegressor(backend=small("svgp")).fit(X, y)
    assert capsys.readouterr() == ("", "")
    GPRegressor(backend=small("svgp"), verbose=True).fit(X, y)
    out, err = capsys.readouterr()
    assert not out
    assert "Learning hyperparameters" in err


def global_state():
    legacy = np.random.get_state()[1].tobytes()  # noqa: NPY002
    generators = random.getstate(), legacy, torch.get_rng_state().numpy().tobytes()
    threads = torch.get_num_threads(), [pool["num_threads"] for pool in threadpool_info()]
    return generators, threads, torch.get_default_dtype(), torch.is_grad_enabled()


def test_the_seed_alone_decides_and_nothing_global_changes(name):
    # The search is the same on every backend, and is checked once.
    kernel = None if name == "exact" else Matern()
    X, y = wavy(700 if name == "exact" else 1500)
    results = []
    for seed, dtype, mode in (
        (1, torch.float64, torch.no_grad),
        (2, torch.float32, torch.inference_mode),
        (3, torch.float32, torch.enable_grad),
    ):
        np.random.seed(seed)  # noqa: NPY002
        torch.manual_seed(seed)
        torch.set_default_dtype(dtype)
        with mode():
            before = global_state()
            gp = GPRegressor(kernel, backend=small(name))
            results.append(gp.fit(X, y).predict(X[:20], True))
            assert global_state() == before
    assert_agree(results[1:], [results[0]] * 2, 0)


def test_threads_share_a_model(name):
    gp = held(Matern(1.5, 0.3), 0.01, small(name)).fit(*wavy(1000))
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda i: gp.predict(X, True, latent=i % 2 == 0), range(8)))
    assert_agree(results, [gp.predict(X, True, latent=i % 2 == 0) for i in range(8)], 1e-10)


def test_gpytorchs_settings_do_not_reach_our_results():
    X, y = wavy(900)
    kernel = gpytorch.kernels.MaternKernel(2.5).double()
    kernel.lengthscale = torch.tensor(1.5).double()
    with gpytorch.settings.max_cholesky_size(10):
        bridged = held(kernel, 0.01, mean="constant").fit(X, y)
    own = held(Matern(2.5, 1.5 * X.std(0), y.var()), 0.01, mean="constant").fit(X, y)
    assert bridged.log_evidence_ == pytest.approx(own.log_evidence_, abs=1e-6)


def test_importing_loads_nothing_heavy():
    code = "import sys, scalegp; print({'torch', 'numpy', 'sklearn'} & set(sys.modules))"
    assert run_python(code).strip() == "set()"
