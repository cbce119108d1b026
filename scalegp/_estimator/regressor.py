"""`GPRegressor`."""

import copy
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy.special import ndtri
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted

from scalegp._calibration.report import Report, score_gaussian
from scalegp._data.extent import extremes_of
from scalegp._data.scaling import Scaling
from scalegp._data.trend import Trend
from scalegp._estimator import predictions, validation
from scalegp._estimator.cautions import flat_fit_cautions, jitter_caution
from scalegp._estimator.model_file import read_model, write_model
from scalegp._estimator.predictions import SamplePaths
from scalegp._estimator.summary import describe_fit
from scalegp._files import PathLike
from scalegp._numerics.linalg import covariance_root
from scalegp._numerics.memory import require_matrix
from scalegp._numerics.parameters import as_tensor
from scalegp._numerics.progress import Progress
from scalegp._numerics.threads import serial_blas
from scalegp.backends._auto import check_backend, fit_automatically
from scalegp.backends._backend import Backend, Posterior
from scalegp.backends._problem import SAMPLE_ROWS, Model, Problem
from scalegp.kernels._kernel import check_kernel


@contextmanager
def _own_settings() -> Iterator[None]:
    """Gradients on and thread pools apart, whatever the caller has set."""
    with torch.inference_mode(False), torch.enable_grad(), serial_blas():
        yield


class GPRegressor(RegressorMixin, BaseEstimator):
    """Gaussian-process regression on raw data of any size. Every number is in the user's units.

    Args:
        kernel: From `scalegp.kernels`, or any GPyTorch kernel, which is copied and sees
            standardised X and y. `None` is a Matérn with one length scale per column, whose
            smoothness, and in 2-D and 3-D rotation, the fit chooses.
        backend: `"auto"`, a backend's name, or a settings object from `scalegp.backends`.
        noise: The noise variance, in squared units of y. `None` learns it.
        mean: `"constant"` or `"linear"`, whose coefficients are estimated and add their
            uncertainty to every variance; or a known mean, as a number or `"zero"`.
        optimize: `False` holds the kernel's numbers and the inducing points.
        geographic: Whether the first two columns are longitude and latitude, in degrees. They
            then share one length scale, in km.
        random_state: Seeds subsamples, random features, inducing points and minibatches.
        verbose: Whether to show progress on stderr. `"auto"` does for long work in a terminal
            or notebook.

    Attributes:
        kernel_: The fitted kernel.
        noise_: The noise variance, on top of any `noise_var`.
        trend_: The intercept, followed for a linear mean by one slope per column.
        backend_: The settings that ran, with their `name`.
        log_evidence_: The total log evidence of y, or the backend's bound on it.
        jitter_: Variance added to the noise of the training rows to factorise them; usually 0.
        converged_: Whether the objective levelled off.
        history_: The objective over the course of the fit, on the scale of `log_evidence_`.
    """

    def __init__(
        self,
        kernel: Any = None,
        *,
        backend: str | Backend = "auto",
        noise: float | None = None,
        mean: str | float = "constant",
        optimize: bool = True,
        geographic: bool = False,
        random_state: int | np.random.RandomState | np.random.Generator | None = 0,
        verbose: bool | str = "auto",
    ) -> None:
        self.kernel = kernel
        self.backend = backend
        self.noise = noise
        self.mean = mean
        self.optimize = optimize
        self.geographic = geographic
        self.random_state = random_state
        self.verbose = verbose

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_posterior")

    def fit(self, X: ArrayLike, y: ArrayLike, noise_var: ArrayLike | None = None) -> Self:
        """Learn from inputs (n, d) and targets (n,). A failed fit leaves the model as it was.

        `noise_var` is a known variance for each row, in squared units of y, added to `noise`.
        """
        fitted = type(self)(**self.get_params(deep=False))
        with _own_settings():
            cautions = fitted._fit(X, y, noise_var)
        self.__dict__.pop("feature_names_in_", None)
        self.__dict__.update(vars(fitted))
        if not self.converged_:
            warnings.warn(
                f'The "{self.backend_.name}" fit reached max_iter while it was still improving. '
                f"Pass backend={type(self.backend_).__name__}(max_iter=...) with a larger number; "
                "history_ shows the progress.",
                ConvergenceWarning,
                stacklevel=2,
            )
        for caution in cautions:
            warnings.warn(caution, stacklevel=2)
        return self

    def _fit(self, X: ArrayLike, y: ArrayLike, noise_var: ArrayLike | None) -> list[str]:
        backend, noise = check_backend(self.backend), validation.check_noise(self.noise)
        kernel = None if self.kernel is None else check_kernel(self.kernel)
        trend_kind, known_mean = validation.check_mean(self.mean)
        validation.check_flag("optimize", self.optimize)
        validation.check_flag("geographic", self.geographic)
        validation.check_flag("verbose", self.verbose, "auto")
        seed = validation.draw_seed(self.random_state)
        raw = validation.check_rows(self, X, y, noise_var, reset=True, geographic=self.geographic)

        names = tuple(getattr(self, "feature_names_in_", ())) or None
        scaling = Scaling.of(raw, known_mean, bool(self.geographic), names)
        if trend_kind == "linear":
            scaling = scaling.about_linear_trend(raw.sample(SAMPLE_ROWS, seed))
        rows = raw.mapped(scaling)
        trend, progress = Trend.of(trend_kind, rows), Progress(self.verbose)
        problem = Problem(rows, scaling, trend, kernel, noise, bool(self.optimize), seed, progress)
        fit = fit_automatically(problem) if backend is None else backend._fit(problem)

        self.backend_, self._choices = fit.backend, fit.choices
        self.converged_, self._extremes = fit.trace.converged, extremes_of(raw, scaling.geographic)
        self._target_name = name if isinstance(name := getattr(y, "name", None), str) else None
        self._adopt(fit.posterior)
        history = np.array(fit.trace.history) - rows.count * math.log(scaling.y_scale)
        self.history_ = history if len(history) else np.array([self.log_evidence_])
        jitter = [jitter_caution(fit.posterior)] if fit.posterior.jitter else []
        return fit.cautions + jitter + flat_fit_cautions(fit.posterior, problem.sample)

    def _adopt(self, posterior: Posterior) -> None:
        model, y_scale = posterior.model, posterior.model.scaling.y_scale
        self._posterior = posterior
        self.backend_ = self.backend_._changed(**posterior.settings())
        self.kernel_ = copy.deepcopy(model.kernel)
        self.noise_ = float(model.noise.in_user_units())
        self.trend_ = model.trend.in_user_units(posterior.coefficients, model.scaling)
        self.log_evidence_ = posterior.log_evidence - posterior.count * math.log(y_scale)
        self.jitter_ = posterior.jitter * y_scale**2

    def partial_fit(self, X: ArrayLike, y: ArrayLike, noise_var: ArrayLike | None = None) -> Self:
        """Condition on more rows, with the hyperparameters held. The first call is `fit`."""
        if not self.__sklearn_is_fitted__():
            return self.fit(X, y, noise_var)
        before, scaling = self._posterior, self._posterior.model.scaling
        rows = validation.check_rows(
            self, X, y, noise_var, reset=False, geographic=scaling.geographic
        )
        with _own_settings():
            self._adopt(before.update(rows.mapped(scaling)))
        self._extremes = self._extremes.maximum(extremes_of(rows, scaling.geographic))
        if self._posterior.jitter and not before.jitter:
            warnings.warn(jitter_caution(self._posterior), stacklevel=2)
        return self

    def _inputs(self, X: ArrayLike) -> np.ndarray:
        check_is_fitted(self)
        geographic = self._posterior.model.scaling.geographic
        return validation.check_inputs(self, X, reset=False, geographic=geographic)

    def _trend_at(self, X: np.ndarray) -> np.ndarray:
        model, scaling = self._posterior.model, self._posterior.model.scaling
        trend = model.trend(scaling.encode(as_tensor(X))) @ self._posterior.coefficients
        return trend.numpy() * scaling.y_scale + scaling.y_centre

    def _added_noise(self, n_rows: int, latent: bool, noise_var: Any) -> np.ndarray | float:
        known = validation.check_noise_var(noise_var, n_rows)
        if latent and known is not None:
            raise ValueError("noise_var describes observations. Leave it out with latent=True.")
        return 0.0 if latent else self.noise_ + (0.0 if known is None else known.astype(float))

    def _mean_and_std(
        self, X: np.ndarray, latent: bool, noise_var: Any
    ) -> tuple[np.ndarray, np.ndarray]:
        noise = self._added_noise(len(X), latent, noise_var)
        mean, variance = predictions.marginals(
            self._posterior, X, Progress(self.verbose), with_variance=True
        )
        return mean, np.sqrt(variance + noise)

    def _mean_and_covariance(
        self, X: np.ndarray, latent: bool, noise_var: Any, what: str, remedy: str
    ) -> tuple[np.ndarray, np.ndarray]:
        noise = self._added_noise(len(X), latent, noise_var)
        mean, covariance = predictions.joint(self._posterior, X, what, remedy)
        covariance[np.diag_indices(len(X))] += noise
        return mean, covariance

    def predict(
        self,
        X: ArrayLike,
        return_std: bool = False,
        return_cov: bool = False,
        *,
        latent: bool = False,
        noise_var: ArrayLike | None = None,
    ) -> Any:
        """The mean (q,) at inputs (q, d); with it, if asked, the std (q,) or covariance (q, q).

        The spread is that of a new observation, with `noise_var` as its known noise, if any.
        `latent=True` gives the spread of the function itself.
        """
        if return_std and return_cov:
            raise ValueError("Ask for at most one of return_std and return_cov.")
        X = self._inputs(X)
        if return_cov:
            remedy = "Use return_std=True, which works in chunks, or pass fewer points."
            return self._mean_and_covariance(X, latent, noise_var, "The covariance", remedy)
        if return_std:
            return self._mean_and_std(X, latent, noise_var)
        validation.check_noise_var(noise_var, len(X))
        progress = Progress(self.verbose)
        return predictions.marginals(self._posterior, X, progress, with_variance=False)[0]

    def predict_interval(
        self, X: ArrayLike, level: float = 0.95, *, noise_var: ArrayLike | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """`(lower, upper)`, each (q,): a new observation falls between with probability `level`."""
        width = ndtri(0.5 + validation.check_level(level) / 2)
        mean, std = self._mean_and_std(self._inputs(X), False, noise_var)
        return mean - width * std, mean + width * std

    def sample_y(
        self,
        X: ArrayLike,
        n_samples: int = 1,
        random_state: Any = 0,
        *,
        latent: bool = False,
        noise_var: ArrayLike | None = None,
    ) -> np.ndarray:
        """Joint draws (q, n_samples) of new observations, or with `latent` of the function."""
        X, n_samples = self._inputs(X), validation.check_count("n_samples", n_samples)
        rng = np.random.default_rng(validation.draw_seed(random_state))
        require_matrix(len(X), n_samples, copies=3, what="The draws", remedy="Ask for fewer.")
        remedy = "Pass fewer points, or use predict with return_std=True for each point alone."
        mean, covariance = self._mean_and_covariance(X, latent, noise_var, "A joint draw", remedy)
        root = covariance_root(torch.from_numpy(covariance)).numpy()
        return mean[:, None] + root @ rng.standard_normal((len(X), n_samples))

    def sample_paths(self, n_samples: int = 1, random_state: Any = 0) -> SamplePaths:
        """Draws of the latent function, as a callable from inputs (q, d) to (q, n_samples).

        They stay the same at every call, and their cost is linear in q.
        """
        check_is_fitted(self)
        n_samples = validation.check_count("n_samples", n_samples)
        rng = np.random.default_rng(validation.draw_seed(random_state))
        with _own_settings(), torch.no_grad():
            draw = self._posterior.paths(n_samples, rng)
        # A shallow copy keeps this fit, whatever the model is fitted to later.
        return SamplePaths(draw, self._posterior, copy.copy(self)._inputs, n_samples)

    def evaluate(self, X: ArrayLike, y: ArrayLike, *, noise_var: ArrayLike | None = None) -> Report:
        """Accuracy, and whether the error bars can be trusted, on rows the fit has not seen."""
        X = self._inputs(X)
        y = validation.check_target(y, len(X))
        return score_gaussian(y, *self._mean_and_std(X, False, noise_var))

    def summary(self) -> str:
        """What the fit found, what it chose and why, as text."""
        check_is_fitted(self)
        return describe_fit(self, self._posterior.count, self._choices)

    def save(self, path: PathLike) -> None:
        """Write the model to one file, atomically. Exact and Vecchia files hold the rows."""
        check_is_fitted(self)
        arguments, model = self.get_params(deep=False), self._posterior.model
        if isinstance(self.random_state, np.random.RandomState | np.random.Generator):
            arguments["random_state"] = None
        contents = {
            "arguments": arguments,
            "kernel": model.kernel,
            "noise": self.noise_,
            "scaling": vars(model.scaling),
            "trend": model.trend.mixing,
            "backend": self.backend_,
            "posterior": self._posterior.state(),
            "converged": self.converged_,
            "history": self.history_,
            "choices": self._choices,
            "extremes": self._extremes,
            "target": self._target_name,
        }
        write_model(path, contents)


def load(path: PathLike, *, kernel: Any = None) -> GPRegressor:
    """Open a model written by `save`. No code from the file is run.

    If the model has a GPyTorch kernel, pass as `kernel` one that is built in the same way; the
    file supplies its weights.
    """
    with _own_settings():
        contents = read_model(path, kernel)
        gp = GPRegressor(**contents["arguments"])
        scaling = Scaling(**contents["scaling"])
        model = Model.held(contents["kernel"], contents["noise"], Trend(contents["trend"]), scaling)
        gp.backend_, gp._choices = contents["backend"], contents["choices"]
        gp.converged_, gp.history_ = contents["converged"], contents["history"]
        gp._extremes, gp._target_name = contents["extremes"], contents["target"]
        gp.n_features_in_ = scaling.n_columns
        if scaling.names:
            gp.feature_names_in_ = np.array(scaling.names, dtype=object)
        gp._adopt(gp.backend_._restore(model, contents["posterior"]))
    return gp
