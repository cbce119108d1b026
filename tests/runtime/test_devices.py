"""A device must give the CPU's answers. Without a GPU, a mock checks where tensors lie."""

import numpy as np
import pytest
import torch

from scalegp import GPClassifier, GPRegressor, load
from scalegp.backends import SVGP
from scalegp.kernels import RBF, Linear, Matern, Periodic
from tests.helpers import NAMES, assert_agree, held, in_own_process, small, wavy


def answers(gp, X, y):
    results = [*gp.predict(X, True), gp.predict(X, return_cov=True)[1], gp.sample_paths(2)(X)]
    results += [gp.evaluate(X, y).crps, *gp.predict_terms(X)]
    report = gp.loo()
    if report.n_rows < 100:  # the mock device is slow over many folds
        results.append(gp.loo(hold_out=0.05).nll)
    results += [report.nll, *gp.calibrate().predict_interval(X)]
    return np.concatenate([np.ravel(result) for result in results])


def assert_matches_the_cpu(device, name, path):
    (X, y), (points, values) = wavy(600), wavy(20, seed=1)
    mixed = Periodic(2.0, columns=0) * RBF() + (RBF() if name == "rff" else Linear())
    # The other backends choose their kernel by the same code.
    plain = None if name == "vecchia" else Matern()
    for kernel, rows, mean in ((plain, 600, "constant"), (mixed, 60, "linear")):
        backend = small(name).set_params(max_iter=4)
        gp = GPRegressor(kernel, backend=backend, mean=mean, device=device)
        assert gp.fit(X[:rows], y[:rows]).score(points, values) > 0.9
        assert gp._model.posterior.coefficients.device.type == device
        twin = held(gp.kernel_, gp.noise_, gp.backend_, mean).fit(X[:rows], y[:rows])
        for model in (gp, twin):
            model.partial_fit(points[:5] / 2, values[:5])
        assert_agree(answers(gp, points, values), answers(twin, points, values), 1e-5)
        gp.save(path)
        for home in ("cpu", device):
            assert_agree(
                load(path, device=home).predict(points, True), gp.predict(points, True), 1e-7
            )
    if name == "vfe":  # from here on it runs the code that FITC runs
        return
    rough = y[:80] + 0.5 * X[:80, 0] ** 2 * np.sin(999 * X[:80, 1])
    for targets, settings in (
        (np.exp(y[:80]).round(), {"likelihood": "negative_binomial", "noise": None}),
        (rough, {"error_bars": "local", "noise": 0.05}),
    ):
        model = held(Matern(1.5, 0.5, 1.0), backend=small(name), **settings)
        on_cpu = answers(model.fit(X[:80], targets), points, targets[:20])
        model.set_params(device=device).fit(X[:80], targets)
        assert_agree(answers(model, points, targets[:20]), on_cpu, 1e-3)
    if name == "svgp":
        backend, labels = (
            SVGP(n_inducing=10, batch_size=200, max_iter=20),
            np.digitize(y, [-0.5, 0.5]),
        )
        assert GPClassifier(backend=backend, device=device).fit(X, labels).score(X, labels) > 0.85
        robust = GPRegressor(
            Matern(), backend=backend, likelihood="student_t", geographic=True, device=device
        )
        assert robust.fit(X, y).score(X, y) > 0.9


def assert_kiss_loads(device, path):
    X, y = wavy(60)
    gp = held(Matern(1.5, 0.5, 1.0), 0.05, small("kiss")).fit(X, y)
    gp.save(path)
    assert_agree(load(path, device=device).predict(X, True), gp.predict(X, True), 1e-9)


def readings_of_a_step(tensors):
    """How often a step of SVGP reads from the mock device, whose `tensors` keep count."""
    counts = []
    for steps in (2, 6):
        before = tensors.readings
        backend = SVGP(n_inducing=10, batch_size=200, max_iter=steps)
        GPRegressor(Matern(), backend=backend, device="mock").fit(*wavy(600))
        counts.append(tensors.readings - before)
    return (counts[1] - counts[0]) / 4


@pytest.mark.filterwarnings("ignore:.*reached max_iter")
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_a_gpu_matches_the_cpu(name, tmp_path):
    assert_matches_the_cpu("cuda", name, tmp_path / "model.sgp")


def check_the_mock_device(path):
    from tests.mock_device import Remote

    for name in NAMES:
        assert_matches_the_cpu("mock", name, path)
    assert_kiss_loads("mock", path)
    return readings_of_a_step(Remote)


def test_a_mock_device_matches_the_cpu(tmp_path):
    readings = in_own_process(check_the_mock_device, tmp_path / "model.sgp")
    # Two tests of a factorisation, and the gradient of each use of a number that is on the host.
    assert readings <= 10


def test_a_device_that_is_absent_is_named():
    with pytest.raises(ValueError, match=r'"cuda:99" was asked for.*Use device="cpu"'):
        GPRegressor(device="cuda:99").fit(*wavy(9))
    with pytest.raises(ValueError, match="device must be"):
        GPRegressor(device="gpu").fit(*wavy(9))
