"""The checks that scalegp's own kernels and likelihoods pass, for use on yours.

Each raises an `AssertionError` that names the fault, and needs no test framework.
"""

import pickle
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import clone

from scalegp._estimator.loading import load
from scalegp._estimator.regressor import GPRegressor
from scalegp._numerics.parameters import as_tensor
from scalegp._registry import SAVED_NAMES
from scalegp._runtime.devices import own_settings
from scalegp.backends import VFE, Vecchia
from scalegp.kernels import RBF
from scalegp.kernels._covariance import Context
from scalegp.kernels._kernel import bind, bind_alone
from scalegp.likelihoods._base import Likelihood, Outcomes
from scalegp.likelihoods._quadrature import normal_rule

__all__ = ["check_kernel", "check_likelihood"]

_STEP = 1e-6
_DRAWS = 4000


def _require(holds: Any, subject: Any, fault: str) -> None:
    if not holds:
        raise AssertionError(f"{type(subject).__name__} {fault}.")


def _agree(first: Any, second: Any, share: float) -> bool:
    return bool(np.abs(np.subtract(first, second)).max() <= share * np.abs(second).max() + 1e-12)


def _is_importable(kind: type) -> bool:
    """Whether pickle can find the class by its name."""
    try:
        pickle.dumps(kind)
    except (pickle.PicklingError, AttributeError):
        return False
    return True


def _check_copies(gp: GPRegressor, subject: Any, X: np.ndarray) -> None:
    """Through a pickle, and through a model file if the class has a name there."""
    expected = gp.predict(X, return_std=True)
    kind = type(subject)
    if _is_importable(kind):
        copy = pickle.loads(pickle.dumps(gp))
        _require(_agree(copy.predict(X, True), expected, 1e-9), subject, "changes in a pickle")
    if kind in SAVED_NAMES:
        with TemporaryDirectory() as folder:
            gp.save(Path(folder, "model.sgp"))
            loaded: Any = load(Path(folder, "model.sgp"))
        _require(_agree(loaded.predict(X, True), expected, 1e-9), subject, "changes in a file")


def _check_gradients(kernel: Any, X: np.ndarray, weights: np.ndarray) -> None:
    """Of a weighted sum of its matrix, by each parameter that is learned."""
    _, scaling = bind_alone(kernel, as_tensor(X), None)
    points = scaling.encode(as_tensor(X))
    covariance = bind(kernel, Context(scaling, (points, points[:, 0]), learn=True))

    def total() -> Any:
        return (covariance.matrix(points, points) * as_tensor(weights)).sum()

    free = [parameter.value for parameter in covariance.parameters() if parameter.free]
    if free:
        total().backward()
    for value in free:
        slope = 0.0 if value.grad is None else float(value.grad.sum())
        ends = []
        for step in (_STEP, -2 * _STEP, _STEP):
            value.data += step
            ends.append(float(total().detach()))
        expected = (ends[0] - ends[1]) / (2 * _STEP)
        is_right = abs(slope - expected) < 1e-4 * (abs(expected) + abs(ends[2]))
        _require(is_right, kernel, "has a wrong gradient. Write its formula in torch alone")


def check_kernel(kernel: Any, X: ArrayLike | None = None) -> None:
    """Check that a kernel is a valid covariance, has the right gradients, fits and can be kept.

    Args:
        kernel: An instance.
        X: A few dozen inputs (n, d) from its domain. By default, two columns between 0.1 and 2.
    """
    rng = np.random.default_rng(0)
    inputs = rng.uniform(0.1, 2, (40, 2)) if X is None else np.array(X, float)
    K = kernel(inputs)
    _require(np.isfinite(K).all(), kernel, "is not finite")
    _require(_agree(K.T, K, 1e-10), kernel, "is not symmetric")
    eigenvalues = np.linalg.eigvalsh(K)
    _require(eigenvalues[0] > -1e-8 * eigenvalues[-1], kernel, "is not positive semi-definite")
    is_pairwise = _agree(kernel(inputs[:3], inputs[2:]), K[:3, 2:], 1e-7)
    _require(is_pairwise, kernel, "depends on the other points asked for")
    _require(_agree(clone(kernel)(inputs), K, 1e-12), kernel, "changes when it is cloned")
    with own_settings():
        _check_gradients(kernel, inputs, rng.standard_normal(K.shape))

    noise = 0.05 * K.diagonal().mean()
    y = rng.multivariate_normal(np.zeros(len(K)), K + noise * np.eye(len(K)), method="cholesky")
    with warnings.catch_warnings(action="ignore"):
        gp = GPRegressor(kernel, backend="exact", mean="zero").fit(inputs, y)
        K = gp.kernel_(inputs)
        gain = np.linalg.solve(K + gp.noise_ * np.eye(len(K)), K).T
        expected = gain @ y, np.sqrt((K - gain @ K).diagonal().clip(0) + gp.noise_)
        whole = Vecchia(n_neighbors=len(y), n_predict_neighbors=len(y))
        for backend in ("exact", whole, VFE(inducing=inputs)):
            held = GPRegressor(gp.kernel_, backend=backend, noise=gp.noise_, mean="zero")
            found = held.set_params(optimize=False).fit(inputs, y).predict(inputs, True)
            fault = f"misses the dense formula on the {held.backend_.name} backend"
            _require(_agree(found, expected, 1e-3), kernel, fault)
    _check_copies(gp, kernel, inputs)


def _check_distribution(likelihood: Likelihood, latent: float, rng: np.random.Generator) -> None:
    """Its density against its own distribution function and draws, about one latent value."""
    std, noise = 0.3, 0.2 if likelihood._has_noise else 0.0
    many = likelihood._predictive(np.full(_DRAWS, latent), np.full(_DRAWS, std**2), noise, 1.0)
    draws = many.observe(latent + std * rng.standard_normal((_DRAWS, 1)), rng)[:, 0]
    levels = np.array([0.2, 0.5, 0.8])
    few = many.take(slice(len(levels)))
    y = few.quantile(levels)
    chances = few.cdf(y)
    fault = f"has draws that do not follow its distribution at f = {latent:g}"
    _require(np.abs((draws[:, None] <= y).mean(0) - chances).max() < 0.04, likelihood, fault)

    # The cdf is always scaled to reach 1, so this finds a density that lacks a constant.
    rise = chances - few.chance_below(y)
    slope = (few.quantile(levels + 0.02) - few.quantile(levels - 0.02)) / 0.04
    expected = np.where(rise > 1e-9, rise, 1 / slope.clip(1e-300))
    fault = f"has a density that does not integrate to 1 at f = {latent:g}"
    _require(_agree(np.exp(few.log_density(y)), expected, 0.05), likelihood, fault)

    nodes, weights = normal_rule(60)
    size = likelihood._size(Outcomes.plain(y[1:2]), noise)
    given_f = likelihood._log_density(y[1:2], latent + std * nodes, size)
    averaged = np.exp(given_f) @ weights
    fault = f"has several peaks, or is too sharp to integrate, at f = {latent:g}"
    _require(_agree(np.exp(few.log_density(y)[1]), averaged, 0.1), likelihood, fault)


def check_likelihood(likelihood: Likelihood, latent: ArrayLike = (-1.0, 0.0, 1.5)) -> None:
    """Check that a likelihood is a proper distribution, recovers a function, and can be kept.

    Args:
        likelihood: An instance. Any parameters that it leaves as `None` take their starting values.
        latent: Some typical values of f.
    """
    rng = np.random.default_rng(0)
    values = np.array(latent, float)
    starts = {name: n.start for name, n in likelihood._parameters.items()}
    complete = clone(likelihood).set_params(
        **{name: start for name, start in starts.items() if getattr(likelihood, name) is None}
    )
    for value in values:
        _check_distribution(complete, value, rng)

    X = np.linspace(0, 1, 200)[:, None]
    f = values.min() + np.ptp(values) * np.sin(3 * X[:, 0]) ** 2
    given_f = complete._predictive(f, 0 * f, 0.2 * complete._has_noise, 1.0)
    y = given_f.observe(f[:, None], rng)[:, 0]
    with warnings.catch_warnings(action="ignore"):
        gp = GPRegressor(RBF(), likelihood=likelihood).fit(X, y)
    mean, std = gp.predict(X, return_std=True, latent=True)
    _require((np.abs(mean - f) < 5 * std).all(), likelihood, "does not recover a function")
    _check_copies(gp, likelihood, X[::20])
