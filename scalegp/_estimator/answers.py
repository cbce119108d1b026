"""What the regressor's methods return, from a fitted model and the user's unchecked inputs."""

from typing import Any

import numpy as np
import torch

from scalegp._model.fitted import FittedModel
from scalegp._numerics.linalg import covariance_root
from scalegp._runtime.memory import require_matrix
from scalegp.likelihoods._predictive import GaussianPredictive, Predictive


def _checked(
    model: FittedModel, X: Any, noise_var: Any, latent: bool
) -> tuple[np.ndarray, np.ndarray | None]:
    """The inputs (q, d), and any known noise (q,)."""
    X = model.schema.inputs(X)
    known_noise = model.known_noise(noise_var, len(X))
    if latent and known_noise is not None:
        name = "exposure" if model.likelihood._takes_exposure else "noise_var"
        raise ValueError(f"{name} describes observations. Leave it out with latent=True.")
    return X, known_noise


def mean(
    model: FittedModel, X: Any, noise_var: Any, *, latent: bool, verbose: bool | str = False
) -> np.ndarray:
    X, known_noise = _checked(model, X, noise_var, latent)
    if latent or model.mean_is_latent:
        return model.latent_mean(X, verbose)
    return model.predictive(X, known_noise, verbose).mean


def law(
    model: FittedModel, X: Any, noise_var: Any, *, latent: bool, verbose: bool | str = False
) -> Predictive:
    X, known_noise = _checked(model, X, noise_var, latent)
    if latent:
        return GaussianPredictive(*model.latent(X, verbose), noise=0.0)
    return model.predictive(X, known_noise, verbose)


def mean_and_std(
    model: FittedModel, X: Any, noise_var: Any, *, latent: bool, verbose: bool | str = False
) -> tuple[np.ndarray, np.ndarray]:
    predictive = law(model, X, noise_var, latent=latent, verbose=verbose)
    return predictive.mean, predictive.std


def mean_and_covariance(
    model: FittedModel, X: Any, noise_var: Any, *, latent: bool
) -> tuple[np.ndarray, np.ndarray]:
    X, known_noise = _checked(model, X, noise_var, latent)
    remedy = "Use return_std=True, which works in chunks, or pass fewer points."
    predictive, covariance = model.joint(X, known_noise, "The covariance", remedy)
    if latent:
        return predictive.latent_mean, covariance
    return predictive.mean, predictive.covariance(covariance)


def interval(
    model: FittedModel, X: Any, noise_var: Any, *, level: float, verbose: bool | str = False
) -> tuple[np.ndarray, np.ndarray]:
    X, known_noise = _checked(model, X, noise_var, latent=False)
    return model.predictive(X, known_noise, verbose).interval(level)


def draws(
    model: FittedModel,
    X: Any,
    noise_var: Any,
    *,
    latent: bool,
    n_samples: int,
    rng: np.random.Generator,
) -> np.ndarray:
    X, known_noise = _checked(model, X, noise_var, latent)
    require_matrix(len(X), n_samples, copies=4, what="The draws", remedy="Ask for fewer.")
    remedy = "Pass fewer points, or use sample_paths, whose cost is linear in them."
    predictive, covariance = model.joint(X, known_noise, "A joint draw", remedy)
    root = covariance_root(torch.from_numpy(covariance)).numpy()
    values = predictive.latent_mean[:, None] + root @ rng.standard_normal((len(X), n_samples))
    return values if latent else predictive.observe(values, rng)
