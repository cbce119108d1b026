"""The layers that each kind of model puts on a map."""

import copy
from functools import partial
from typing import Any

import numpy as np

from scalegp._estimator.classifier import GPClassifier
from scalegp._estimator.regressor import GPRegressor
from scalegp._estimator.statistics import Statistics
from scalegp.spatial._grid import Product
from scalegp.spatial._layers import Layer


def _layers(gp: GPRegressor, titles: dict[str, str]) -> list[Layer]:
    """Each title has a `{}` for the target's name."""
    if outputs := gp._several():
        names = {"output": np.array(outputs.names)}
        return [Layer(name, title.format("each output"), names) for name, title in titles.items()]
    target = gp._fitted().schema.target_name or "y"
    return [Layer(name, title.format(target)) for name, title in titles.items()]


def predictions(
    gp: GPRegressor, latent: bool, exceed: Any, level: float | None, exposure: float | None
) -> Product:
    statistics = Statistics(gp, level=level, exceed=exceed, latent=latent)
    titles = {"mean": "Predicted {}", "std": "Std of {}"}
    if statistics.level is not None:
        titles["lower"] = f"Lower {100 * statistics.level:g}% bound of {{}}"
        titles["upper"] = f"Upper {100 * statistics.level:g}% bound of {{}}"
    if statistics.limit is not None:
        limit = "its limit" if statistics.limit.ndim else f"{statistics.limit:g}"
        titles["exceedance"] = f"Chance that {{}} exceeds {limit}"
    return Product(_layers(gp, titles), partial(statistics.at, exposure=exposure))


def probabilities(gp: GPClassifier) -> Product:
    # The map has a progress bar of its own.
    quiet = copy.copy(gp).set_params(verbose=False)
    layer = Layer("probability", "Probability", {"class": gp.classes_})
    return Product([layer], lambda X: [quiet.predict_proba(X)])


def simulations(gp: GPRegressor, n_samples: int, latent: bool, rng: np.random.Generator) -> Product:
    def values(X: Any) -> list[np.ndarray]:
        if gp._several():
            return [gp.sample_y(X, n_samples, rng, latent=latent).swapaxes(1, 2)]
        draws = gp.sample_paths(n_samples, rng)(X)
        return [draws if latent else gp._fitted().observe(X.X, draws, rng)]

    (layer,) = _layers(gp, {"simulation": "Simulated {}"})
    return Product([layer.over("sample", n_samples)], values)
