"""`FittedModel`: the one record of a fit, and its predictions in the user's units."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from scalegp._model.parts import Joint, Latent, Outputs, Part
from scalegp._model.staleness import Watch
from scalegp._numerics.parameters import as_tensor
from scalegp._runtime.devices import serial_blas
from scalegp._runtime.memory import chunk_rows, require_matrix, spans
from scalegp._runtime.progress import Progress
from scalegp._search.local_scale import LocalScale, Shape, Usable
from scalegp._table.copula import Copula
from scalegp._table.encoding import N_STAND_INS, Gaps
from scalegp._table.opening import new_rows, rows_as_fitted
from scalegp._table.rows import Batch, Extras, Rows
from scalegp._table.scaling import Extent, Scaling, TargetTransform, UnaskedWarp, Warp
from scalegp._table.schema import Schema
from scalegp._validation.calibration import CalibratedPredictive, Calibration
from scalegp.backends._base import Backend, Posterior
from scalegp.backends._problem import LEAST_LEARNED_NOISE, Prior
from scalegp.backends._pseudo_observations import PseudoObservations
from scalegp.kernels._inspection import term_names
from scalegp.likelihoods._base import Likelihood
from scalegp.likelihoods._predictive import (
    GaussianPredictive,
    LocalPredictive,
    Predictive,
    WarpedPredictive,
)
from scalegp.likelihoods._unasked import FunctionPredictive, with_known_noise

# Up to this many points, torch's overhead would be most of a prediction's time.
_FEW_POINTS = 4
BACKGROUND_ROWS = 2000
_MADE_UP_ROWS = 400


def require_finite(*results: np.ndarray) -> None:
    if not all(np.isfinite(result).all() for result in results):
        raise ValueError(
            "The prediction overflowed, because some inputs lie extremely far from the training "
            "rows. Check their units."
        )


def in_chunks(
    function: Callable[[Tensor], Tensor],
    X: np.ndarray,
    scaling: Scaling,
    width: int,
    verbose: bool | str = False,
) -> np.ndarray:
    """The results (n, ...) at X (n, d), whose every row needs `width` numbers of working space."""
    parts = spans(len(X), chunk_rows(width, scaling.device))
    progress = Progress(verbose if len(parts) > 1 else False)
    results = None
    with torch.no_grad(), serial_blas(), progress.stage("Predicting", len(X), "row") as tick:
        for part in parts:
            values = function(scaling.encode(as_tensor(X[part]))).cpu().numpy()
            if results is None:
                results = np.empty((len(X), *values.shape[1:]))
            results[part] = values
            tick(len(values))
    assert results is not None
    require_finite(results)
    return results


def _with_noise_var(noise_var: float, rows: Batch) -> Batch:
    return rows._replace(noise_var=torch.full_like(rows.y, noise_var))


@dataclass(frozen=True, eq=False)
class FitRecord:
    """How a fit went.

    Attributes:
        history: The objective after each iteration, on the scale of the log evidence of y.
        choices: What it chose and why, in sentences.
        advice: A transform or a likelihood that would suit y better.
        background: That of a saved model that holds no rows.
        search: The lines of a table of what the search tried.
    """

    converged: bool
    history: np.ndarray
    choices: list[str]
    advice: str | None = None
    background: np.ndarray | None = None
    search: tuple[str, ...] = ()

    @classmethod
    def restore(cls, state: dict[str, Any]) -> "FitRecord":
        """From `asdict`. Earlier files also hold importances of another kind."""
        return cls(**{name: value for name, value in state.items() if name != "importance"})


@dataclass(frozen=True, eq=False, kw_only=True)
class FittedModel(Outputs):
    """It never changes. Its methods take features (n, D) in the user's units, with NaN in gaps.

    Attributes:
        pseudo: The rows and the posteriors. Its prior holds the kernel, the noise and the scaling.
        backend: The settings that reproduce the posterior.
        mean_noise_var: The mean known noise of the training rows, in squared units of y. A new
            row without one has this.
        has_exposure: Whether the training rows had one.
        watch: Looks after hyperparameters that were learned, as more rows are added.
        local: Makes the error bars follow the place. Without it they are uniform.
        warp: The transform of y. The posterior, the latent function and the noise lie beyond it.
            If it is `unasked`, `function` and `in_y_units` bring the user's answers back.
        log_jacobian: What the transform adds to the log evidence.
        gaps: The distribution of the features, if the table was encoded.
    """

    schema: Schema
    pseudo: PseudoObservations
    backend: Backend
    extent: Extent
    record: FitRecord
    mean_noise_var: float = 0.0
    has_exposure: bool = False
    calibration: Calibration | None = None
    watch: Watch | None = None
    local: LocalScale | None = None
    warp: Warp | None = None
    log_jacobian: float = 0.0
    gaps: Gaps | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Like a model file, a pickle holds rows only if the backend needs them."""
        pseudo = self.pseudo if self.pseudo.keeps_rows else replace(self.pseudo, rows=None)
        watch = self.watch and replace(self.watch, recent=None)
        return vars(self) | {"pseudo": pseudo, "watch": watch, "record": self.saved_record}

    @property
    def parts(self) -> list[Part]:
        return [Part([0], [self])]

    @property
    def posterior(self) -> Posterior:
        return self.pseudo.posterior

    @property
    def prior(self) -> Prior:
        return self.pseudo.prior

    @property
    def likelihood(self) -> Likelihood:
        return self.pseudo.likelihood

    @property
    def count(self) -> int:
        """Of the training rows."""
        return self.pseudo.count

    @property
    def scaling(self) -> Scaling:
        return self.prior.scaling

    @property
    def target(self) -> TargetTransform:
        return self.scaling.target

    @property
    def kernel(self) -> Any:
        """A copy of the fitted kernel."""
        return copy.deepcopy(self.prior.kernel)

    @property
    def noise(self) -> float:
        """In squared units of y."""
        return float(self.prior.noise.in_user_units())

    @property
    def jitter(self) -> float:
        """In squared units of y."""
        return self.posterior.jitter * self.target.variance_unit

    @property
    def trend(self) -> np.ndarray:
        """The intercept and any slopes."""
        return self.prior.trend.in_user_units(self.posterior.coefficients, self.scaling)

    @property
    def trend_std(self) -> np.ndarray:
        """Their standard errors."""
        covariance = self.posterior.coefficient_covariance()
        return self.prior.trend.standard_errors(covariance, self.scaling)

    @property
    def tangent(self) -> TargetTransform:
        """Its inverse takes the trend to y's units: it touches an unasked transform at mid-data.

        The transform itself would make a vast number of an intercept that is poorly known.
        """
        if self.unasked is None:
            return TargetTransform()
        middle = self.unasked.inverse(np.array(self.target.centre))
        slope = float(np.exp(-self.unasked.log_slope(middle)))
        return TargetTransform(float(middle) - slope * self.target.centre, slope)

    @property
    def trend_names(self) -> list[str]:
        labels = self.schema.labels
        if self.schema.geographic:
            labels[:2] = ["globe x", "globe y", "globe z"]
        return ["intercept", *(labels[axis] for axis in self.prior.trend.axes)]

    @property
    def log_evidence(self) -> float:
        of_scaling = self.target.log_jacobian(self.count)
        return self.pseudo.log_evidence + of_scaling + self.log_jacobian

    @property
    def unasked(self) -> UnaskedWarp | None:
        """The transform, if the fit chose it."""
        return self.warp if isinstance(self.warp, UnaskedWarp) else None

    def mean_is_latent(self, latent: bool) -> bool:
        """Whether the mean of y, or with `latent` of the user's function, is the posterior's."""
        if latent:
            return self.unasked is None
        return self.likelihood._identity_link and self.warp is None

    @property
    def latent_noise_var(self) -> float:
        """`mean_noise_var`, if that is on the latent scale."""
        return 0.0 if self.unasked else self.mean_noise_var

    @cached_property
    def imputer(self) -> Gaps:
        """Without one of its own, the columns are taken to be independent."""
        if self.gaps is not None:
            return self.gaps
        # On the globe, the position's three axes stand for two columns that have no gaps.
        width = self.scaling.n_columns
        centre, scale = self.scaling.centre[-width:], self.scaling.scale[-width:]
        return Gaps.independent(centre.numpy(), scale.numpy(), self.extent.ranges(width)[:-1].T)

    def training_inputs(self, count: int) -> np.ndarray | None:
        """The features (n, D) of about `count` training rows from all over, if any are kept."""
        rows = self.pseudo.some_rows(count)
        return None if rows is None else self.scaling.decode(rows.X).cpu().numpy()

    @property
    def background(self) -> np.ndarray | None:
        """Features (n, D) to explain it by: training rows, or made-up ones if it saves none."""
        rows, rng = self.pseudo.kept_rows, np.random.default_rng(0)
        if rows is None:
            return self.record.background
        chosen = rng.choice(len(rows.y), min(len(rows.y), BACKGROUND_ROWS), replace=False)
        X = self.scaling.exactly_decoded(rows.X[chosen]).cpu().numpy()
        if self.pseudo.keeps_rows:
            return X
        schema = self.schema
        amounts = [i for i in range(schema.n_columns) if schema.column(i).kind != "category"]
        return Copula(X, schema.owners, rng).draws(_MADE_UP_ROWS, amounts, rng)

    @property
    def saved_record(self) -> FitRecord:
        return replace(self.record, background=None if self.pseudo.keeps_rows else self.background)

    def has_gaps(self, X: np.ndarray) -> bool:
        return self.schema.takes_gaps and bool(np.isnan(X).any())

    def filled(self, X: np.ndarray) -> np.ndarray:
        return self.imputer.filled(X) if self.has_gaps(X) else X

    def completed(self, raw: Batch) -> Batch:
        """Rows to condition on, with their gaps filled and counted as noise."""
        return self.imputer(raw) if self.schema.takes_gaps else raw

    def in_chunks(
        self, function: Callable[[Tensor], Tensor], X: np.ndarray, verbose: bool | str = False
    ) -> np.ndarray:
        """A function of the posterior and of internal inputs, at X with its gaps filled."""
        return in_chunks(function, self.filled(X), self.scaling, self.posterior.width, verbose)

    def imputation_variance(
        self, X: np.ndarray, mean: np.ndarray, mean_at: Callable[[Any], Any] | None = None
    ) -> np.ndarray | float:
        """How far, squared, the mean moves when the gaps of X take values that they might have.

        `mean` (n, ...) is that with the gaps filled, and `mean_at` gives it for complete rows. By
        default it is the latent mean.
        """
        if not self.has_gaps(X):
            return 0.0
        variance = np.zeros(mean.shape)
        incomplete = np.flatnonzero(np.isnan(X).any(axis=1))
        for part in spans(len(incomplete), chunk_rows(N_STAND_INS * X.shape[1])):
            rows = incomplete[part]
            points = self.imputer.sigma_points(X[rows]).reshape(-1, X.shape[1])
            means = (mean_at or self.latent_mean)(points).reshape(N_STAND_INS, *mean[rows].shape)
            variance[rows] = self.imputer.variance(X[rows], means, mean[rows])
        return variance

    def _imputation_covariance(
        self, X: np.ndarray, mean: np.ndarray, new_levels: np.ndarray
    ) -> np.ndarray:
        """(n, n), with that variance on its diagonal. A new level moves all its rows together."""
        variance = np.asarray(self.imputation_variance(X, mean))
        covariance = np.zeros((len(X), len(X)))
        rows = np.flatnonzero(new_levels >= 0)
        if len(rows):
            points = self.imputer.sigma_points(X[rows]).reshape(-1, X.shape[1])
            moves = self.latent_mean(points).reshape(N_STAND_INS, -1) - mean[rows]
            moves *= np.sqrt(variance[rows]) / (np.linalg.norm(moves, axis=0) + 1e-300)
            is_same_level = new_levels[rows, None] == new_levels[rows]
            covariance[np.ix_(rows, rows)] = moves.T @ moves * is_same_level
        np.fill_diagonal(covariance, variance)
        return covariance

    def to_internal(self, raw: Batch) -> Batch:
        """Rows in the form that `pseudo` takes."""
        return self.pseudo.scaled(self.completed(raw if self.warp is None else self.warp(raw)))

    def from_latent_scale(self, y: np.ndarray) -> np.ndarray:
        """Transformed targets, in the user's units again."""
        return y if self.warp is None else self.warp.inverse(y)

    def check_targets(self, raw: Batch) -> None:
        self.likelihood._check_targets(raw)
        if self.warp is not None:
            self.warp.check(raw.y.numpy())

    def uncalibrated(self) -> "FittedModel":
        local = None if self.local is None or self.local.is_calibrations else self.local
        return replace(self, calibration=None, local=local)

    def rows(self, X: Any, y: Any, extras: Extras, *, as_fitted: bool = False) -> Rows:
        """Observations of any kind that `fit` takes, checked and in the user's units.

        `as_fitted` says that they are training rows.
        """
        self.likelihood._check_extras(extras)
        rows = (rows_as_fitted if as_fitted else new_rows)(self.schema, X, y, extras)
        found = rows.reservoir.extras
        self.likelihood._check_extras(found)
        self.require_exposure(found)
        if as_fitted or "noise_var" in found or not self.mean_noise_var:
            return rows
        return rows.mapped(partial(_with_noise_var, self.mean_noise_var))

    def require_exposure(self, extras: Extras) -> None:
        """Counts can be compared with predictions only at their own exposure."""
        if self.has_exposure and "exposure" not in extras:
            raise ValueError(
                "The model was fitted with exposure=, so these rows need theirs too. Pass "
                "exposure=, or exposure=1 if each had one unit."
            )

    def _quick_marginals(self, X: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        scaling = self.scaling
        if len(X) > _FEW_POINTS or scaling.geographic:
            return None
        with np.errstate(all="ignore"):
            standardised = (X - scaling.centre.numpy()) / scaling.scale.numpy()
            return self.posterior.quick_marginals(standardised)

    def uniform_latent(
        self, X: np.ndarray, verbose: bool | str = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """The latent function's mean and variance (n,), by the stationary GP."""

        def marginals(points: Tensor) -> Tensor:
            return torch.stack(self.posterior.marginals(points), 1)

        filled = self.filled(X)
        moments = self._quick_marginals(filled)
        if moments is None:
            moments = tuple(self.in_chunks(marginals, filled, verbose).T)
        mean, variance = moments
        require_finite(mean, variance)
        mean = self.target.inverse(mean)
        of_gaps = self.imputation_variance(X, mean)
        return mean, variance.clip(0) * self.target.variance_unit + of_gaps

    def uniform_std(self, variance: np.ndarray) -> np.ndarray:
        """Of a usual observation, on the latent scale, where the latent variance is this (n,)."""
        return np.sqrt(variance + self.noise + self.latent_noise_var)

    @property
    def is_uniform(self) -> bool:
        """Whether the error bars are the textbook GP's."""
        return self.local is None and self.calibration is None

    def shape(
        self, X: np.ndarray, mean: np.ndarray, variance: np.ndarray, usable: Usable = "all"
    ) -> Shape | None:
        """Of the error bars, given `uniform_latent`; or None if they are the textbook GP's."""
        if self.local is None:
            return None
        std = self.uniform_std(variance) / self.target.scale
        shape = self.local.at(self.coordinates(X), self.target.forward(mean), std, usable)
        is_jitter = 0 < self.noise < 2 * LEAST_LEARNED_NOISE * self.target.variance_unit
        return shape.without_noise(variance, self.noise) if is_jitter else shape

    def final_shape(self, variance: np.ndarray, shape: Shape | None) -> Shape:
        """`shape`, with any calibration's stretch."""
        shape = shape or Shape.uniform(len(variance))
        if self.calibration is None:
            return shape
        return shape.times(self.calibration.stretch_at(self.uniform_std(variance)))

    def latent_mean(self, X: np.ndarray, verbose: bool | str = False) -> np.ndarray:
        """The posterior's mean (n,) alone, which is quicker."""
        return self.target.inverse(self.in_chunks(self.posterior.mean, X, verbose))

    def latent(self, X: np.ndarray, verbose: bool | str = False) -> Latent:
        mean, variance = self.uniform_latent(X, verbose)
        return Latent(mean, variance, self.shape(X, mean, variance))

    def joint(
        self, X: np.ndarray, extras: Extras, new_levels: np.ndarray, what: str, remedy: str
    ) -> Joint:
        """`new_levels` is as `Schema.new_levels` gives it. `what` and `remedy` word a refusal."""
        mean, covariance = self._uniform_joint(self.filled(X), what, remedy)
        if self.has_gaps(X):
            covariance += self._imputation_covariance(X, mean, new_levels)
        variance = covariance.diagonal().copy()
        latent = Latent(mean, variance, self.shape(X, mean, variance))
        return self.observed_jointly(latent, covariance, extras)

    def observed_jointly(self, latent: Latent, covariance: np.ndarray, extras: Extras) -> Joint:
        """`observed`, and the stationary `covariance` (n, n), stretched in place to suit it."""
        if not self.is_uniform:
            ratio = self.final_shape(latent.variance, latent.shape).latent_ratio
            covariance *= np.outer(ratio, ratio)
        return self.observed(*latent[:2], extras, latent.shape), covariance

    def _uniform_joint(
        self, X: np.ndarray, what: str, remedy: str
    ) -> tuple[np.ndarray, np.ndarray]:
        what = f"{what} of {len(X):,} points"
        device = self.scaling.device
        for width in (len(X), self.posterior.width):
            require_matrix(len(X), width, copies=5, what=what, remedy=remedy, device=device)
        with torch.no_grad(), serial_blas():
            mean, covariance = self.posterior.joint(self.scaling.encode(as_tensor(X)))
            covariance = (covariance + covariance.T).mul_(self.target.variance_unit / 2)
            covariance.diagonal().clamp_(min=0)
        results = self.target.inverse(mean.cpu().numpy()), covariance.cpu().numpy()
        require_finite(*results)
        return results

    @property
    def term_names(self) -> list[str]:
        """Of the columns of `predict_terms`."""
        labels = self.schema.labels[: self.schema.n_columns]
        return ["trend", *term_names(self.prior.kernel, labels)]

    @torch.no_grad()
    def prior_covariance(self, X: np.ndarray) -> np.ndarray:
        """The kernel (..., q, q) within sets of points (..., q, d), in squared units of y."""
        points = self.scaling.encode(as_tensor(X))
        covariance = self.prior.covariance.matrix(points, points)
        return covariance.cpu().numpy() * self.target.variance_unit

    def coordinates(self, X: np.ndarray) -> np.ndarray:
        """Points (n, k) whose distances are counted in length scales."""
        return in_chunks(self.prior.covariance.coordinates, self.filled(X), self.scaling, 64)

    def with_shape(
        self, mean: np.ndarray, variance: np.ndarray, extras: Extras, shape: Shape | None
    ) -> Predictive:
        """The distribution of observations whose error bars have exactly this shape."""
        noise: Any = self.noise
        if shape is not None:
            variance, noise = shape.latent_ratio**2 * variance, shape.noise_ratio**2 * noise
        known = np.asarray(extras.get("noise_var", self.mean_noise_var), float)
        noise = noise if self.unasked else noise + known
        if shape is not None and self.local is not None:
            found: Predictive = LocalPredictive(mean, variance, noise, shape.df)
        else:
            found = self.likelihood._predictive(mean, variance, noise, extras.get("exposure", 1.0))
        return self.unwarped(found, known)

    def unwarped(self, found: Predictive, known: np.ndarray) -> Predictive:
        """Of y, from that of its transform. Only an unasked one has yet to add the known noise."""
        if self.unasked is not None:
            return with_known_noise(found, self.unasked, known)
        return found if self.warp is None else WarpedPredictive.of(found, self.warp)

    def observed(
        self, mean: np.ndarray, variance: np.ndarray, extras: Extras, shape: Shape | None
    ) -> Predictive:
        """The one predictive distribution, from `uniform_latent`, checked extras and `shape`."""
        if self.calibration is None:
            return self.with_shape(mean, variance, extras, shape)
        is_calibrations = self.local is not None and self.local.is_calibrations
        fitted = None if is_calibrations else shape
        before = self.with_shape(mean, variance, extras, fitted)
        stretched = self.with_shape(mean, variance, extras, self.final_shape(variance, shape))
        return CalibratedPredictive.of(stretched, before, self.calibration)

    def noise_distribution(self) -> Predictive:
        """The stationary distribution of one observation whose latent value is known to be 0."""
        return self.with_shape(np.zeros(1), np.zeros(1), {}, None)

    def predictive(self, X: np.ndarray, extras: Extras, verbose: bool | str = False) -> Predictive:
        """The distribution of a new observation at each point."""
        mean, variance, shape = self.latent(X, verbose)
        return self.observed(mean, variance, extras, shape)

    def function(self, observed: Predictive) -> Predictive:
        """The distribution of what the user knows as the latent function, from that of y."""
        if self.unasked is None:
            return GaussianPredictive(observed.latent_mean, observed.latent_variance, 0.0)
        return FunctionPredictive.behind(observed, self.unasked)

    def in_y_units(self, latent: Any, observed: Predictive) -> Any:
        """That function, for draws (n, s) of the GP's own, which may be a tensor."""
        if self.unasked is None:
            return latent
        return FunctionPredictive.behind(observed, self.unasked).inverse(latent)

    def observe(self, X: np.ndarray, latent: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Observations (n, s) of draws (n, s) of the latent function."""
        if not self.is_uniform:
            return self.predictive(X, {}).observe(latent, rng)
        # The noise is then the same everywhere, and nothing need be predicted.
        draws = self.noise_distribution().observe(latent.T.reshape(1, -1), rng)
        return draws.reshape(latent.T.shape).T
