"""What the regressor's methods return, from a fitted model and the user's unchecked arguments."""

import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from sklearn.metrics import r2_score

from scalegp._estimator.arguments import check_noise
from scalegp._estimator.distribution import Distribution
from scalegp._model import assessment, cross_validation, sampling
from scalegp._model.fitted import FittedModel
from scalegp._model.gradient import mean_gradient
from scalegp._model.sampling import SamplePaths
from scalegp._model.training import add_rows
from scalegp._runtime.devices import on_host
from scalegp._runtime.memory import require_matrix
from scalegp._table.arrays import check_extras
from scalegp._table.rows import Extras
from scalegp._validation.report import Report
from scalegp.likelihoods._predictive import Predictive

FEWER_POINTS = "Use return_std=True, which works in chunks, or pass fewer points."
SEEM_FITTED = (
    "These seem to be training rows, whose errors are too small to calibrate on. Pass held-out "
    "rows, or call calibrate() with none."
)
_Pair = tuple[np.ndarray, np.ndarray]


def check_question(model: FittedModel, extras: Extras, latent: bool) -> None:
    model.likelihood._check_extras(extras)
    if latent and extras:
        name = next(iter(extras))
        raise ValueError(f"{name} describes observations. Leave it out with latent=True.")


def moments_of(model: FittedModel, joint: tuple[Predictive, np.ndarray], latent: bool) -> _Pair:
    """The mean and the covariance, from the results of `FittedModel.joint`."""
    predictive, covariance = joint
    predictive = model.function(predictive) if latent else predictive
    return predictive.mean, predictive.covariance(covariance)


@dataclass
class OneOutput:
    """`GPRegressor` documents the methods. `shape` is that of the mean at one point."""

    model: FittedModel
    verbose: bool | str = False
    shape: tuple[int, ...] = ()

    def _checked(self, X: Any, extras: Extras, latent: bool) -> tuple[np.ndarray, Extras]:
        """The features (q, D), and an array (q,) for each of the extras."""
        check_question(self.model, extras, latent)
        features = self.model.schema.inputs(X)
        return features, check_extras(X, extras, len(features))

    def _joint(
        self, X: Any, extras: Extras, latent: bool, what: str, remedy: str
    ) -> tuple[Predictive, np.ndarray]:
        features, extras = self._checked(X, extras, latent)
        new_levels = self.model.schema.new_levels(X, features)
        return self.model.joint(features, extras, new_levels, what, remedy)

    def distribution(self, X: Any, extras: Extras, latent: bool) -> Distribution:
        X, extras = self._checked(X, extras, latent)
        predictive = self.model.predictive(X, extras, self.verbose)
        return Distribution(self.model.function(predictive) if latent else predictive)

    def mean(self, X: Any, extras: Extras, latent: bool) -> np.ndarray:
        if self.model.mean_is_latent(latent):
            return self.model.latent_mean(self._checked(X, extras, latent)[0], self.verbose)
        return self.distribution(X, extras, latent).mean()

    def mean_and_covariance(self, X: Any, extras: Extras, latent: bool) -> _Pair:
        joint = self._joint(X, extras, latent, "The covariance", FEWER_POINTS)
        return moments_of(self.model, joint, latent)

    def gradient(self, X: Any, extras: Extras, latent: bool) -> np.ndarray:
        cells = self.model.schema.cells(X)
        self.model.likelihood._check_extras(extras)
        return mean_gradient(self.model, cells, check_extras(X, extras, len(cells)), latent=latent)

    def draws(
        self, X: Any, extras: Extras, latent: bool, n_samples: int, rng: np.random.Generator
    ) -> np.ndarray:
        remedy = "Pass fewer points, or use sample_paths, whose cost is linear in them."
        predictive, covariance = self._joint(X, extras, latent, "A joint draw", remedy)
        n_points = len(covariance)
        require_matrix(n_points, n_samples, copies=4, what="The draws", remedy="Ask for fewer.")
        values = predictive.latent_mean[:, None] + sampling.draws(covariance, n_samples, rng)
        if latent:
            return self.model.in_y_units(values, predictive)
        return predictive.observe(values, rng)

    def paths(self, n_samples: int, rng: np.random.Generator) -> SamplePaths:
        draw = self.model.posterior.paths(n_samples, rng)
        return SamplePaths(self.model, draw, rng.standard_normal(n_samples))

    def prior_draws(self, X: Any, n_samples: int, rng: np.random.Generator) -> np.ndarray:
        inputs = self.model.filled(self.model.schema.inputs(X))
        sampling.require_draws(len(inputs))
        mean, covariance = self.model.trend_at(inputs), self.model.prior_covariance(inputs)
        values = mean[:, None] + sampling.draws(covariance, n_samples, rng)
        return self.model.in_y_units(values, self.model.noise_distribution())

    def r2(self, mean: Any, y: Any, extras: Extras, weights: Any) -> float:
        self.model.require_exposure(extras)
        return float(r2_score(on_host(y), mean, sample_weight=weights))

    def evaluate(self, X: Any, y: Any, extras: Extras, groups: Any) -> Report:
        return assessment.evaluate(self.model, self.model.rows(X, y, extras), groups, self.verbose)

    def loo(self, X: Any, y: Any, extras: Extras, groups: Any, hold_out: Any) -> Report:
        left_out = cross_validation.leave_out(self.model, X, y, extras, hold_out)
        return cross_validation.report_on(self.model, left_out, groups)

    def calibrated(self, X: Any, y: Any, extras: Extras, hold_out: Any) -> FittedModel:
        model = self.model.uncalibrated()
        if hold_out is not None or (X is None and y is None):
            return cross_validation.calibrated(model, X, y, extras, hold_out)
        given = model.rows(X, y, extras)
        raw = given.transformed(given.reservoir.raw(slice(None)))
        model = replace(model, warp=model.warp and model.warp.widened(given))
        if assessment.seem_fitted(model, raw):
            warnings.warn(SEEM_FITTED, stacklevel=3)
        return assessment.calibrated_on_unseen(model, raw, self.verbose)

    def with_rows(
        self, X: Any, y: Any, extras: Extras, kernel: Any, noise: Any
    ) -> tuple[FittedModel, list[str]]:
        """The model given more rows, and warnings. `kernel` and `noise` are the estimator's."""
        return add_rows(self.model, self.model.rows(X, y, extras), kernel, check_noise(noise))
