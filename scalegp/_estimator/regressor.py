"""`GPRegressor`."""

import copy
import warnings
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.base import RegressorMixin

from scalegp._data import arrays
from scalegp._data.dask_arrays import is_dask
from scalegp._data.extent import Extent
from scalegp._data.rows import Batch, Rows, mean_noise_var
from scalegp._data.samples import merged_sample, seem_among
from scalegp._estimator import assessment
from scalegp._estimator.base import GPModel, own_settings
from scalegp._estimator.fit_warnings import fill_value_warnings, jitter_warning
from scalegp._estimator.lazy import predict_lazily
from scalegp._estimator.predictions import Predictor, SamplePaths
from scalegp._estimator.staleness import Watch
from scalegp._estimator.summary import short
from scalegp._estimator.tables import open_rows, target_name
from scalegp._evaluation.conformal import Calibration
from scalegp._evaluation.report import Report
from scalegp._numerics.linalg import covariance_root
from scalegp._runtime import arguments
from scalegp._runtime.files import PathLike
from scalegp._runtime.memory import require_matrix
from scalegp.backends._base import Backend, Posterior
from scalegp.likelihoods._training import Poisson, StudentT

_KEPT_ROWS = 100_000


class GPRegressor(RegressorMixin, GPModel):
    """Gaussian-process regression on raw data of any size. Every number is in the user's units.

    Args:
        kernel: From `scalegp.kernels`, or any GPyTorch kernel, which is copied and sees
            standardised X and y. `None` is a Matérn with one length scale per column, whose
            smoothness, and in 2-D and 3-D rotation, the fit chooses.
        backend: `"auto"`, a backend's name, or a settings object from `scalegp.backends`.
        noise: The noise variance, in squared units of y. `None` learns it.
        mean: `"constant"` or `"linear"`, whose coefficients are estimated and add their
            uncertainty to every variance; or a known mean, as a number or `"zero"`.
        likelihood: `"gaussian"`; `"student_t"` for outliers, where `noise` is the squared scale;
            or `"poisson"` for counts, where the latent function is the log rate.
        optimize: `False` holds the kernel's numbers and the inducing points.
        geographic: Whether the first two columns are longitude and latitude, in degrees. They
            then share one length scale, in km.
        warm_start: Whether a refit starts from the last fit's kernel and noise.
        checkpoint: A file that the fit writes at intervals, and from which the same call resumes.
        device: `"cpu"` or `"cuda"`.
        random_state: Seeds subsamples, random features, inducing points and minibatches.
        verbose: Whether to show progress on stderr. `"auto"` does for long work in a terminal
            or notebook.

    Attributes:
        kernel_: The fitted kernel.
        noise_: The noise variance, on top of any `noise_var`.
        df_: The degrees of freedom of a Student-t likelihood.
        trend_: The intercept, followed for a linear mean by one slope per column; on the globe,
            the position has three.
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
        likelihood: str = "gaussian",
        optimize: bool = True,
        geographic: bool = False,
        warm_start: bool = False,
        checkpoint: PathLike | None = None,
        device: str = "cpu",
        random_state: Any = 0,
        verbose: bool | str = "auto",
    ) -> None:
        self.kernel = kernel
        self.backend = backend
        self.noise = noise
        self.mean = mean
        self.likelihood = likelihood
        self.optimize = optimize
        self.geographic = geographic
        self.warm_start = warm_start
        self.checkpoint = checkpoint
        self.device = device
        self.random_state = random_state
        self.verbose = verbose

    def fit(self, X: Any, y: Any = None, noise_var: Any = None) -> Self:
        """Learn from inputs (n, d) and targets (n,). A failed fit leaves the model as it was.

        They may be arrays, DataFrames, memory-mapped arrays or Dask collections; or X alone is a
        `sources.Parquet`. `noise_var` is a known variance for each row, in squared units of y,
        added to `noise`.
        """
        for warning in self._fit_quietly(X, y, noise_var):
            warnings.warn(warning, stacklevel=2)
        return self

    def _fit_quietly(self, X: Any, y: Any = None, noise_var: Any = None) -> list[Warning]:
        """`fit`, with its warnings returned. Filtering them would silence other threads too."""
        return self._refit(lambda fitted, seed: fitted._fit(X, y, noise_var, seed))

    def _fit(self, X: Any, y: Any, noise_var: Any, seed: int) -> list[Warning]:
        noise = arguments.check_noise(self.noise)
        raw = open_rows(self, X, y, noise_var, reset=True, geographic=self.geographic, seed=seed)
        arguments.check_likelihood(self.likelihood, noise, raw.pool.noise_var is not None)
        heavy = StudentT() if self.likelihood == "student_t" else None
        likelihood = Poisson() if self.likelihood == "poisson" else heavy
        cautions = self._fit_rows(raw, seed, noise, likelihood)
        self._observe(self.likelihood, None if heavy is None else heavy.degrees, None)
        self._target_name = target_name(X, y)
        keeps = likelihood is None and self._posterior.training_rows is None
        self._sample = raw.mapped(self._scaling).sample(_KEPT_ROWS, seed) if keeps else None
        self._mean_noise_var = mean_noise_var(raw)
        self._start_watch()
        return cautions

    def _start_watch(self) -> None:
        """Hyperparameters that the user set are theirs to judge."""
        count = self._posterior.count
        self._watch = Watch(count, count) if self.optimize or self.noise is None else None

    def _adopt(self, posterior: Posterior) -> None:
        super()._adopt(posterior)
        model = posterior.prior
        self.noise_ = float(model.noise.in_user_units())
        self.trend_ = model.trend.in_user_units(posterior.coefficients, model.scaling)
        self.jitter_ = posterior.jitter * model.scaling.y_scale**2

    def _observe(self, likelihood: str, df: float | None, calibration: Calibration | None) -> None:
        self._predictor = Predictor(self._posterior, self.noise_, likelihood, df, calibration)
        self.__dict__.pop("df_", None)
        if df is not None:
            self.df_ = df

    def _rows(self, X: Any, y: Any, noise_var: Any) -> Rows:
        rows = open_rows(self, X, y, noise_var, reset=False, geographic=self._scaling.geographic)
        known = rows.pool.noise_var is not None
        arguments.check_likelihood(self._predictor.likelihood, None, known)
        return rows

    def partial_fit(self, X: Any, y: Any = None, noise_var: Any = None) -> Self:
        """Condition on more rows, with the hyperparameters held. The first call is `fit`."""
        if not self.__sklearn_is_fitted__():
            return self.fit(X, y, noise_var)
        raw = self._rows(X, y, noise_var)
        with own_settings():
            found = self._add_rows(raw)
        for text in found:
            warnings.warn(text, stacklevel=2)
        return self

    def _add_rows(self, raw: Rows) -> list[str]:
        before, scaling = self._posterior, self._scaling
        rows = raw.mapped(scaling)
        extent = Extent.of(raw, scaling.geographic)
        self._adopt(before.update(rows))
        self._extremes = self._extremes.maximum(extent.inputs)
        share = raw.count / self._posterior.count
        self._mean_noise_var += share * (mean_noise_var(raw) - self._mean_noise_var)
        if self._sample is not None:
            self._sample = merged_sample(self._sample, before.count, rows, _KEPT_ROWS)
        found = fill_value_warnings(raw, raw.sample(2000, 0), extent, scaling.names, robust=False)
        if self._predictor.calibration:
            found.append("partial_fit cleared the calibration. Calibrate again.")
        self._observe("gaussian", None, None)
        if self._posterior.jitter and not before.jitter:
            found.append(jitter_warning(self._posterior))
        if self._watch is not None:
            kept = self._posterior.training_rows or self._sample or rows.sample(2000, 0)
            kernel = self.kernel if self.optimize else None
            self._watch, stale = self._watch.after(rows, self._posterior, kept, kernel, self.noise)
            found += [stale] if stale else []
        return found

    def _known_noise(self, noise_var: Any, n_rows: int, latent: bool = False) -> np.ndarray | None:
        if noise_var is not None:
            arguments.check_likelihood(self._predictor.likelihood, None, True)
            if latent:
                raise ValueError("noise_var describes observations. Leave it out with latent=True.")
        return arrays.check_noise_var(noise_var, n_rows)

    def _bare(self) -> Self:
        """A copy that keeps this fit, whatever comes later, but not the sample of rows."""
        bare = copy.copy(self)
        bare._sample, bare.verbose = None, False
        return bare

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
        `latent=True` describes the function itself. A Dask collection gives lazy Dask arrays.
        """
        if return_std and return_cov:
            raise ValueError("Ask for at most one of return_std and return_cov.")
        if is_dask(X) and not return_cov:
            method = partial(type(self).predict, return_std=return_std, latent=latent)
            return predict_lazily(self._bare(), method, X, noise_var, 1 + return_std)
        X = self._inputs(X)
        predictor, known = self._predictor, self._known_noise(noise_var, len(X), latent)
        if return_cov:
            remedy = "Use return_std=True, which works in chunks, or pass fewer points."
            mean, covariance = predictor.joint(X, "The covariance", remedy)
            observed = predictor.observed(mean, covariance.diagonal().copy(), known)
            return (
                (mean, covariance) if latent else (observed.mean, observed.covariance(covariance))
            )
        if not return_std and (latent or predictor.likelihood != "poisson"):
            return predictor.latent_mean(X, self.verbose)
        mean, variance = predictor.latent(X, self.verbose)
        if latent:
            return mean, np.sqrt(variance)
        observed = predictor.observed(mean, variance, known)
        return (observed.mean, observed.std) if return_std else observed.mean

    def predict_interval(
        self, X: ArrayLike, level: float = 0.95, *, noise_var: ArrayLike | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """`(lower, upper)`, each (q,): a new observation falls between with probability `level`."""
        level = arguments.check_level(level)
        if is_dask(X):
            method = partial(type(self).predict_interval, level=level)
            return predict_lazily(self._bare(), method, X, noise_var, 2)
        X = self._inputs(X)
        known = self._known_noise(noise_var, len(X))
        observed = self._predictor.observed(*self._predictor.latent(X, self.verbose), known)
        return self._predictor.interval(X, observed, level)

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
        X, n_samples = self._inputs(X), arguments.check_count("n_samples", n_samples)
        known = self._known_noise(noise_var, len(X), latent)
        rng = np.random.default_rng(arguments.draw_seed(random_state))
        require_matrix(len(X), n_samples, copies=4, what="The draws", remedy="Ask for fewer.")
        remedy = "Pass fewer points, or use sample_paths, whose cost is linear in them."
        mean, covariance = self._predictor.joint(X, "A joint draw", remedy)
        root = covariance_root(torch.from_numpy(covariance)).numpy()
        draws = mean[:, None] + root @ rng.standard_normal((len(X), n_samples))
        observed = self._predictor.observed(mean, covariance.diagonal(), known)
        return draws if latent else observed.observe(draws, rng)

    def sample_paths(self, n_samples: int = 1, random_state: Any = 0) -> SamplePaths:
        """Draws of the latent function, as a callable from inputs (q, d) to (q, n_samples).

        They stay the same at every call, and their cost is linear in q. Given a torch tensor,
        the callable returns a differentiable one.
        """
        self._require_fitted()
        n_samples = arguments.check_count("n_samples", n_samples)
        rng = np.random.default_rng(arguments.draw_seed(random_state))
        with own_settings(), torch.no_grad():
            draw = self._posterior.paths(n_samples, rng)
        return SamplePaths(draw, self._posterior, self._bare()._inputs, n_samples)

    def evaluate(
        self, X: Any, y: Any = None, *, noise_var: Any = None, groups: Any = None
    ) -> Report:
        """Accuracy, and whether the error bars can be trusted, on rows the fit has not seen.

        It takes the same kinds of data as `fit`. `groups` says how to break down the coverage:
        by `"spread"`, by `"region"`, by both (the default), or by a label (n,) for each row.
        """
        rows = self._rows(X, y, noise_var)
        return assessment.evaluate(self._predictor, rows, groups, self.verbose)

    def _left_out(self, X: Any, y: Any, noise_var: Any) -> assessment.Predicted:
        self._require_fitted()
        if self._predictor.likelihood != "gaussian":
            raise ValueError('Leave-one-out needs likelihood="gaussian". Use held-out rows.')
        rows: Batch | None = self._sample
        if X is not None or y is not None:
            given = self._rows(X, y, noise_var).mapped(self._scaling)
            rows = given.load() if given.pool.count == given.count else given.sample(_KEPT_ROWS, 0)
        elif rows is None and self._posterior.training_rows is None:
            raise ValueError(
                f'A saved "{self.backend_.name}" model keeps no rows. Pass the training rows to '
                "loo(X, y), or held-out rows to calibrate(X, y)."
            )
        return assessment.leave_out(self._predictor, rows)

    def loo(
        self, X: Any = None, y: Any = None, *, noise_var: Any = None, groups: Any = None
    ) -> Report:
        """The report on training rows, each predicted from all the others, without refitting.

        By default these are the rows that the model keeps: all on the exact and Vecchia backends,
        and a sample of 100,000 on the others. X and y, if given, must be training rows.
        """
        if X is None and not (groups is None or isinstance(groups, str)):
            raise ValueError("To group by labels, pass their rows too: loo(X, y, groups=labels).")
        rows = self._left_out(X, y, noise_var)
        return assessment.report_on(self._predictor, rows, groups)

    def calibrate(self, X: Any = None, y: Any = None, *, noise_var: Any = None) -> Self:
        """Fit the intervals to the errors on held-out rows, or without them to leave-one-out ones.

        It changes `predict_interval` and a report's coverage, curve and interval score. The std,
        samples, `nll` and `crps` stay as they were. `fit` and `partial_fit` clear it.
        """
        if held_out := X is not None or y is not None:
            batch = (given := self._rows(X, y, noise_var)).transformed(given.pool.raw(slice(None)))
            kept = self._posterior.training_rows or self._sample
            if kept is not None and seem_among(self._scaling(batch), kept):
                warnings.warn(
                    "These seem to be training rows, whose errors are too small to calibrate on. "
                    "Pass held-out rows, or call calibrate() with none.",
                    stacklevel=2,
                )
            rows = assessment.predict_rows(self._predictor, batch, self.verbose)
        else:
            rows = self._left_out(None, None, None)
        calibration = assessment.calibration_from(self._predictor, rows, held_out=held_out)
        self._predictor = replace(self._predictor, calibration=calibration)
        return self

    def _facts(self) -> list[tuple[str, str]]:
        predictor, trend = self._predictor, self.trend_ if len(self.trend_) > 1 else self.trend_[0]
        noise = f"variance {self.noise_:.4g} (std {self.noise_**0.5:.4g})"
        if predictor.degrees is not None:
            noise = f"Student-t, scale {self.noise_**0.5:.4g}, {self.df_:.3g} degrees of freedom"
        noise = "Poisson counts" if predictor.likelihood == "poisson" else noise
        facts = [("Noise", noise), ("Mean", f"{self.mean}: {short(trend)}")]
        if predictor.calibration is not None:
            source = "held-out" if predictor.calibration.held_out else "leave-one-out"
            facts.append(("Intervals", f"calibrated on {source} errors"))
        return facts + ([("Jitter", f"{self.jitter_:.3g}")] if self.jitter_ else [])

    def _contents(self) -> dict[str, Any]:
        predictor = self._predictor
        return super()._contents() | {
            "target": self._target_name,
            "mean_noise_var": self._mean_noise_var,
            "likelihood": predictor.likelihood,
            "df": predictor.degrees,
            "calibration": predictor.calibration and predictor.calibration.state(),
        }

    def _restore(self, contents: dict[str, Any]) -> None:
        super()._restore(contents)
        calibration = contents["calibration"] and Calibration.restore(contents["calibration"])
        self._observe(contents["likelihood"], contents["df"], calibration)
        self._target_name, self._sample = contents["target"], None
        self._mean_noise_var = contents.get("mean_noise_var", 0.0)
        self._start_watch()


def require_regressor(model: object, what: str) -> None:
    """Raise unless `model` is a fitted `GPRegressor`."""
    if not isinstance(model, GPRegressor):
        raise TypeError(f"{what} needs a fitted GPRegressor, not a {type(model).__name__}.")
    model._require_fitted()
