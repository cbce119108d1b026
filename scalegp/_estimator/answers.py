"""What the regressor's methods return, from a fitted model and the user's unchecked arguments."""

import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from sklearn.metrics import r2_score

from scalegp._estimator.arguments import check_noise
from scalegp._estimator.distribution import Distribution, Distributions
from scalegp._model import assessment, cross_validation, sampling
from scalegp._model.fitted import FittedModel
from scalegp._model.gradient import mean_gradient
from scalegp._model.sampling import SamplePaths
from scalegp._model.training import add_rows
from scalegp._runtime.devices import on_host
from scalegp._runtime.memory import require_matrix
from scalegp._table.arrays import check_extras
from scalegp._table.dask_rows import PERSIST, as_dask_array, unordered_steps
from scalegp._table.opening import dask_cells
from scalegp._table.rows import Extras
from scalegp._table.schema import Encoded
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


class Answers(ABC):
    """For a model of one output or of several. `GPRegressor` documents the methods.

    Attributes:
        shape: Of the mean at one point: () or (t,).
    """

    model: Any
    shape: tuple[int, ...]

    @abstractmethod
    def distribution(
        self, X: Any, extras: Extras, latent: bool
    ) -> Distribution | Distributions: ...

    def mean(self, X: Any, extras: Extras, latent: bool) -> np.ndarray:
        return self.distribution(X, extras, latent).mean()

    def mean_and_std(self, X: Any, extras: Extras, latent: bool) -> _Pair:
        distribution = self.distribution(X, extras, latent)
        return distribution.mean(), distribution.std()

    def interval(self, X: Any, extras: Extras, level: float) -> _Pair:
        return self.distribution(X, extras, latent=False).interval(level)

    @abstractmethod
    def mean_and_covariance(self, X: Any, extras: Extras, latent: bool) -> _Pair: ...

    @abstractmethod
    def gradient(self, X: Any, extras: Extras, latent: bool) -> np.ndarray: ...

    @abstractmethod
    def draws(
        self, X: Any, extras: Extras, latent: bool, n_samples: int, rng: np.random.Generator
    ) -> np.ndarray: ...

    @abstractmethod
    def paths(self, n_samples: int, rng: np.random.Generator) -> Callable[[Any], Any]: ...

    @abstractmethod
    def prior_draws(self, X: Any, n_samples: int, rng: np.random.Generator) -> np.ndarray: ...

    @abstractmethod
    def r2(self, mean: Any, y: Any, extras: Extras, weights: Any) -> float: ...

    @abstractmethod
    def evaluate(self, X: Any, y: Any, extras: Extras, groups: Any) -> Any: ...

    @abstractmethod
    def loo(self, X: Any, y: Any, extras: Extras, groups: Any, hold_out: Any) -> Any: ...

    @abstractmethod
    def calibrated(self, X: Any, y: Any, extras: Extras, hold_out: Any) -> Any:
        """The model with a new calibration."""

    @abstractmethod
    def with_rows(
        self, X: Any, y: Any, extras: Extras, kernel: Any, noise: Any
    ) -> tuple[Any, list[str]]:
        """The model given more rows, and warnings. `kernel` and `noise` are the estimator's."""


@dataclass
class OneOutput(Answers):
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
        return super().mean(X, extras, latent)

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
        return add_rows(self.model, self.model.rows(X, y, extras), kernel, check_noise(noise))


# Takes inputs (q, d) and their extras, and gives one array (q, ...) or several.
Answer = Callable[[Answers, Any, Extras], Any]


def _answer_block(
    X: np.ndarray, answers: Answers, answer: Answer, extras: Extras, n_arrays: int
) -> np.ndarray:
    """The results side by side, with a row for each of X."""
    if not len(X):
        return np.empty((0, n_arrays * math.prod(answers.shape)))
    schema = answers.model.schema
    cells = np.ma.filled(X.astype(float, copy=False), np.nan)
    schema.check_part(cells)
    found = answer(answers, Encoded(schema, schema.encode(cells)), extras)
    return np.column_stack([found] if n_arrays == 1 else found)


def answer_lazily(answers: Answers, answer: Answer, X: Any, extras: Extras, n_arrays: int) -> Any:
    """What `answer` would give for the whole of X, block by block."""
    import dask

    X = dask_cells(answers.model.schema, X)
    if any(map(np.ndim, extras.values())):
        raise ValueError(
            "With a Dask collection, noise_var must be one number for all the rows, and so must "
            "exposure."
        )
    array = as_dask_array(X)
    if unordered_steps(array):
        warnings.warn(
            "A merge, shuffle or sort puts these rows in another order each time that they are "
            f"computed, so the predictions will not line up with the frame. {PERSIST}",
            stacklevel=4,
        )
    width = math.prod(answers.shape)
    results = array.map_blocks(
        _answer_block,
        dask.delayed(answers, traverse=False),
        answer,
        dict(extras),
        n_arrays,
        chunks=(array.chunks[0], (n_arrays * width,)),
        meta=np.empty((0, n_arrays * width)),
    )
    starts = range(0, n_arrays * width, width)
    arrays = tuple(results[:, slice(at, at + width) if answers.shape else at] for at in starts)
    return arrays[0] if n_arrays == 1 else arrays
