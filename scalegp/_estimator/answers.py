"""What the regressor's methods return, from a fitted model and the user's unchecked inputs."""

from typing import Any

import numpy as np
import torch

from scalegp._data.arrays import check_extras
from scalegp._data.rows import Extras
from scalegp._model.fitted import FittedModel
from scalegp._numerics.linalg import covariance_root
from scalegp._runtime.memory import require_matrix
from scalegp.likelihoods._predictive import GaussianPredictive, Predictive


def checked(model: FittedModel, X: Any, extras: Extras, latent: bool) -> tuple[np.ndarray, Extras]:
    """The features (q, D), and an array (q,) for each of the extras."""
    model.likelihood._check_extras(extras)
    if latent and extras:
        name = next(iter(extras))
        raise ValueError(f"{name} describes observations. Leave it out with latent=True.")
    features = model.schema.inputs(X)
    return features, check_extras(X, extras, len(features))


def _joint(
    model: FittedModel, X: Any, extras: Extras, latent: bool, what: str, remedy: str
) -> tuple[Predictive, np.ndarray]:
    features, extras = checked(model, X, extras, latent)
    return model.joint(features, extras, model.schema.new_levels(X, features), what, remedy)


def mean(
    model: FittedModel, X: Any, extras: Extras, *, latent: bool, verbose: bool | str = False
) -> np.ndarray:
    X, extras = checked(model, X, extras, latent)
    if latent or model.mean_is_latent:
        return model.latent_mean(X, verbose)
    return model.predictive(X, extras, verbose).mean


def law(
    model: FittedModel, X: Any, extras: Extras, *, latent: bool, verbose: bool | str = False
) -> Predictive:
    X, extras = checked(model, X, extras, latent)
    if latent:
        return GaussianPredictive(*model.latent(X, verbose), noise=0.0)
    return model.predictive(X, extras, verbose)


def mean_and_std(
    model: FittedModel, X: Any, extras: Extras, *, latent: bool, verbose: bool | str = False
) -> tuple[np.ndarray, np.ndarray]:
    predictive = law(model, X, extras, latent=latent, verbose=verbose)
    return predictive.mean, predictive.std


def mean_and_covariance(
    model: FittedModel, X: Any, extras: Extras, *, latent: bool
) -> tuple[np.ndarray, np.ndarray]:
    remedy = "Use return_std=True, which works in chunks, or pass fewer points."
    predictive, covariance = _joint(model, X, extras, latent, "The covariance", remedy)
    if latent:
        return predictive.latent_mean, covariance
    return predictive.mean, predictive.covariance(covariance)


def interval(
    model: FittedModel, X: Any, extras: Extras, *, level: float, verbose: bool | str = False
) -> tuple[np.ndarray, np.ndarray]:
    X, extras = checked(model, X, extras, latent=False)
    return model.predictive(X, extras, verbose).interval(level)


def draws(
    model: FittedModel,
    X: Any,
    extras: Extras,
    *,
    latent: bool,
    n_samples: int,
    rng: np.random.Generator,
) -> np.ndarray:
    remedy = "Pass fewer points, or use sample_paths, whose cost is linear in them."
    predictive, covariance = _joint(model, X, extras, latent, "A joint draw", remedy)
    require_matrix(len(covariance), n_samples, copies=4, what="The draws", remedy="Ask for fewer.")
    root = covariance_root(torch.from_numpy(covariance)).numpy()
    values = predictive.latent_mean[:, None] + root @ rng.standard_normal((len(root), n_samples))
    return values if latent else predictive.observe(values, rng)
