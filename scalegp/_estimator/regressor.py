"""`GPRegressor`."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from sklearn.base import RegressorMixin, clone
from sklearn.utils import Tags

from scalegp._estimator import several
from scalegp._estimator.answers import OneOutput
from scalegp._estimator.arguments import (
    HiddenArgument,
    check_error_bars,
    check_kernel_argument,
    check_mean,
    check_noise,
    check_transform,
    params_with_hidden,
)
from scalegp._estimator.base import GPModel
from scalegp._estimator.distribution import Distribution
from scalegp._model import assessment, explaining, sampling
from scalegp._model.export import export
from scalegp._model.fitted import FittedModel
from scalegp._model.preparation import Settings
from scalegp._outputs.training import encoded_table, fit_outputs
from scalegp._registry import resolve_likelihood
from scalegp._runtime.arguments import check_count, check_level, draw_seed
from scalegp._runtime.devices import on_host, own_settings
from scalegp._runtime.files import PathLike
from scalegp._table.arrays import given_extras, require_same_order
from scalegp._table.dask_rows import PERSIST, as_dask_array, is_dask, unordered_steps
from scalegp._table.opening import are_several, dask_cells, name_of, training_rows
from scalegp._table.rows import Extras, Rows
from scalegp._table.schema import Schema
from scalegp._table.weights import WHOLE_WEIGHTS, weighted
from scalegp.backends._base import Backend
from scalegp.likelihoods._base import Likelihood
from scalegp.sources import Parquet

Answers = OneOutput | several.ManyOutputs
# Takes inputs (q, d) and their extras, and gives one array (q, ...) or several.
Answer = Callable[[Answers, Any, Extras], Any]


def _mean_and_std(latent: bool, answers: Answers, X: Any, extras: Extras) -> Any:
    distribution = answers.distribution(X, extras, latent)
    return distribution.mean(), distribution.std()


def _interval(level: float, answers: Answers, X: Any, extras: Extras) -> Any:
    return answers.distribution(X, extras, latent=False).interval(level)


def _answer_block(
    X: np.ndarray, answers: Answers, answer: Answer, extras: Extras, n_arrays: int
) -> np.ndarray:
    """The results side by side, with a row for each of X."""
    if not len(X):
        return np.empty((0, n_arrays * math.prod(answers.shape)))
    schema = answers.model.schema
    cells = np.ma.filled(X.astype(float, copy=False), np.nan)
    found = answer(answers, schema.encoded_part(cells), extras)
    return np.column_stack([found] if n_arrays == 1 else found)


def _answer_lazily(answers: Answers, answer: Answer, X: Any, extras: Extras, n_arrays: int) -> Any:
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


class GPRegressor(RegressorMixin, GPModel):
    """Gaussian-process regression on raw data of any size. Every number is in the user's units.

    Args:
        kernel: From `scalegp.kernels`, or any GPyTorch kernel, which is copied and sees
            standardised X and y. `None` searches for one that suits the rows, and `"auto"` does so
            with a larger budget. `"matern"` chooses only a Matérn's smoothness and rotation.
        backend: `"auto"`, a backend's name, or a settings object from `scalegp.backends`.
        noise: The noise variance, in squared units of y. `None` learns it.
        mean: `"constant"` or `"linear"`, whose coefficients are estimated and add their
            uncertainty to every variance; a list of columns, for slopes in just those, which a
            chosen kernel then leaves out; or a known mean, as a number or `"zero"`.
        likelihood: `"gaussian"`; `"student_t"` for outliers, where `noise` is the squared scale;
            `"poisson"`, `"negative_binomial"` or `"binomial"` for counts; `"gamma"` or `"tweedie"`
            for amounts; or an object from `scalegp.likelihoods`.
        transform: `"log"`, `"sqrt"`, `"logit"` or a power, for a y that is skewed or bounded; or
            `"auto"`, which chooses one or none. Predictions are in y's units, while the kernel, the
            noise, the mean and the latent function are in the transformed ones. `None` lets a
            fit that chooses the kernel choose a transform too, in whose units only `kernel_` and
            `noise_` are. `"none"` rules that out.
        error_bars: `"local"` lets the spread and the tails follow the place, and `"uniform"` is the
            textbook GP. `"auto"` is local if the fit chose the kernel and held-out rows gain.
        optimize: `False` holds the kernel's hyperparameters and the inducing points.
        n_restarts: How many random starts to try, on top of the fit's own.
        geographic: Whether the first two columns are longitude and latitude, in degrees. They
            then share one length scale, in km.
        categorical: The columns whose numbers are labels, by name or position. Text and
            category types need not be listed.
        time: The column that holds the time, by name or position. A row's place is then given by
            the first two other columns of numbers. By default it is the only column of dates.
        warm_start: Whether a refit starts from the last fit's kernel and noise.
        checkpoint: A file that the fit writes at intervals, and from which the same call resumes.
        device: `"cpu"` or `"cuda"`.
        random_state: Seeds subsamples, random features, inducing points and minibatches.
        verbose: Whether to show progress on stderr. `"auto"` does for long work in a terminal
            or notebook.

    Attributes:
        kernel_: The fitted kernel.
        noise_: The noise variance, on top of any `noise_var`.
        likelihood_: The fitted likelihood.
        transform_: The transform that ran, or `None`.
        df_: The degrees of freedom of a Student-t likelihood.
        trend_: The intercept, followed for a linear mean by one slope per column; on the globe,
            the position has three.
        trend_names_: Their names.
        trend_std_: Their standard errors.
        term_names_: The names of the columns of `predict_terms`.
        backend_: The settings that ran, with their `name`.
        log_evidence_: The total log evidence of y, or the backend's bound on it.
        jitter_: Variance added to the noise of the training rows to factorise them; usually 0.
        converged_: Whether the objective levelled off.
        history_: The objective over the course of the fit, on the scale of `log_evidence_`.
        output_names_: With several outputs, their names or positions. `kernel_`, `noise_` and
            `transform_` then have an entry for each, as those three arguments may; and so has
            `likelihood_`.
        output_correlation_: (t, t), that of their latent functions.
    """

    _kind = "regressor"
    transform = HiddenArgument()

    def __init__(
        self,
        kernel: Any = None,
        *,
        backend: str | Backend = "auto",
        noise: float | Sequence[float] | None = None,
        mean: str | float | list[int | str] = "constant",
        likelihood: str | Likelihood = "gaussian",
        transform: str | float | Sequence[str | float | None] | None = None,
        error_bars: str = "auto",
        optimize: bool = True,
        n_restarts: int = 0,
        geographic: bool = False,
        categorical: list[int | str] | None = None,
        time: int | str | None = None,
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
        self.transform = transform
        self.error_bars = error_bars
        self.optimize = optimize
        self.n_restarts = n_restarts
        self.geographic = geographic
        self.categorical = categorical
        self.time = time
        self.warm_start = warm_start
        self.checkpoint = checkpoint
        self.device = device
        self.random_state = random_state
        self.verbose = verbose

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The constructor's arguments. `transform` can be read only here."""
        return params_with_hidden(self, deep)

    def fit(
        self,
        X: Any,
        y: Any = None,
        *,
        noise_var: Any = None,
        exposure: Any = None,
        censored: Any = None,
        sample_weight: Any = None,
    ) -> Self:
        """Learn from inputs (n, d) and targets (n,). A failed fit leaves the model as it was.

        They may be arrays, tables, memory-mapped arrays or Dask collections; or X alone is a
        `sources.Parquet`. A table may hold text, categories and dates, and any input may have gaps.
        A y of shape (n, t) holds several outputs, with NaN where one was not measured. Each of
        the other arguments may then be (n, t) too.

        Args:
            noise_var: A known variance for each row, in squared units of y, added to `noise`.
            exposure: For each row, what multiplies its rate, or a binomial's number of trials.
            censored: For each row, -1 if its true value is at most y, 0 if it is y, and 1 if it is
                at least y.
            sample_weight: For each row (n,), how many times it counts; 0 leaves it out. Whole
                weights repeat rows. If any is not whole, they divide the rows' noise instead.
        """
        fit = self._fit_outputs if are_several(y) else self._fit_quietly
        extras = given_extras(noise_var=noise_var, exposure=exposure, censored=censored)
        for warning in fit(*weighted(X, y, extras, sample_weight)):
            warnings.warn(warning, stacklevel=2)
        return self

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _answers(self, quietly: bool = False) -> Answers:
        model = self._record()
        if isinstance(model, FittedModel):
            return OneOutput(model, False if quietly else self.verbose)
        return several.ManyOutputs(model)

    def _with_likelihood(self, settings: Settings, noise: Any, transform: Any) -> Settings:
        """With the regressor's own arguments, checked."""
        likelihood, noise = resolve_likelihood(self.likelihood), check_noise(noise)
        likelihood._check_noise(noise, False)
        return replace(
            settings,
            likelihood=likelihood,
            noise=noise,
            error_bars=check_error_bars(self.error_bars, settings.backend, likelihood),
            transform=check_transform(transform, likelihood),
        )

    def _settings_of_outputs(self, shared: Settings, n_outputs: int) -> list[Settings]:
        """`kernel`, `noise` and `transform` may be lists."""
        given = self.get_params(deep=False)
        names = "kernel", "noise", "transform"
        lists = [several.for_each(name, given[name], n_outputs) for name in names]
        each = []
        for kernel, noise, transform in zip(*lists, strict=True):
            is_chosen = shared.optimize and (kernel is None or isinstance(kernel, str))
            kernel = check_kernel_argument(kernel, shared.optimize)
            own = replace(shared, kernel=kernel, kernel_is_chosen=is_chosen)
            each.append(self._with_likelihood(own, noise, transform))
        if len({settings.noise is None for settings in each}) > 1:
            raise ValueError("noise must be given for every output, or for none.")
        return each

    def _fit_outputs(self, *data: Any) -> list[Warning]:
        """`_fit_quietly`, for a y of several columns."""
        X, y, extras = data
        if "noise_share" in extras:
            raise ValueError(WHOLE_WEIGHTS)
        resolve_likelihood(self.likelihood)._check_extras(extras)
        with own_settings():
            shared = self._settings(None)
            schema, table = several.read_table(X, y, extras, shared, bool(self.geographic))
            schema = replace(schema, exposure_name=name_of(extras.get("exposure")))
            schema, found = self._completed(schema, table.rows_of(0))
            each = self._settings_of_outputs(shared, len(table.names))
            schema, table = encoded_table(schema, table, each[0])
            checkpoint = self._open_checkpoint(each[0], table.as_rows())
            model, more = fit_outputs(schema, table, each, checkpoint)
        self._hold(model)
        return [*map(UserWarning, found), *more]

    def _read(self, settings: Settings, *data: Any) -> tuple[Settings, Schema, Rows]:
        X, y, extras = data
        transform = self.get_params(deep=False)["transform"]
        settings = self._with_likelihood(settings, self.noise, transform)
        settings.likelihood._check_extras(extras)
        schema, raw = training_rows(
            "GPRegressor",
            X,
            y,
            extras,
            geographic=bool(self.geographic),
            categorical=settings.categorical,
            seed=settings.seed,
        )
        settings.likelihood._check_extras(raw.reservoir.extras)
        exposure_name = X.exposure if isinstance(X, Parquet) else name_of(extras.get("exposure"))
        return settings, replace(schema, exposure_name=exposure_name), raw

    def _attributes(self, model: FittedModel) -> dict[str, Any]:
        tangent = model.tangent
        own = {
            "noise_": model.noise,
            "trend_": np.r_[tangent.inverse(model.trend[0]), tangent.scale * model.trend[1:]],
            "trend_names_": model.trend_names,
            "trend_std_": tangent.scale * model.trend_std,
            "term_names_": model.term_names,
            "transform_": model.warp and model.warp.name,
            "jitter_": model.jitter,
            "likelihood_": clone(model.likelihood),
        }
        return super()._attributes(model) | own | model.likelihood._attributes()

    def partial_fit(
        self,
        X: Any,
        y: Any = None,
        *,
        noise_var: Any = None,
        exposure: Any = None,
        censored: Any = None,
    ) -> Self:
        """Condition on more rows, with the hyperparameters held. The first call is `fit`."""
        extras = given_extras(noise_var=noise_var, exposure=exposure, censored=censored)
        if not self.__sklearn_is_fitted__():
            return self.fit(X, y, **extras)
        kernel = self.kernel if self.optimize and not isinstance(self.kernel, str) else None
        with own_settings():
            model, found = self._answers().with_rows(X, y, extras, kernel, self.noise)
        self._hold(model)
        for text in found:
            warnings.warn(text, stacklevel=2)
        return self

    def _answer(self, answer: Answer, X: Any, extras: Extras, n_arrays: int) -> Any:
        """For inputs in memory, or lazily for a Dask collection."""
        if is_dask(X):
            return _answer_lazily(self._answers(quietly=True), answer, X, extras, n_arrays)
        return answer(self._answers(), X, extras)

    def predict(
        self,
        X: ArrayLike,
        return_std: bool = False,
        return_cov: bool = False,
        *,
        latent: bool = False,
        noise_var: ArrayLike | None = None,
        exposure: ArrayLike | None = None,
    ) -> Any:
        """The mean (q,) at inputs (q, d); with it, if asked, the std (q,) or covariance (q, q).

        The spread is that of a new observation. Its `noise_var` is by default the training rows'
        mean, and its `exposure` 1. `latent=True` describes the function itself. A Dask collection
        gives lazy Dask arrays.
        """
        if return_std and return_cov:
            raise ValueError("Ask for at most one of return_std and return_cov.")
        extras = given_extras(noise_var=noise_var, exposure=exposure)
        if return_cov:
            return self._answers().mean_and_covariance(X, extras, latent)
        if return_std:
            return self._answer(partial(_mean_and_std, latent), X, extras, 2)
        return self._answer(lambda model, *at: model.mean(*at, latent), X, extras, 1)

    def predict_distribution(
        self,
        X: ArrayLike,
        *,
        latent: bool = False,
        noise_var: ArrayLike | None = None,
        exposure: ArrayLike | None = None,
    ) -> Distribution:
        """The distribution of a new observation at each input (q, d), or with `latent` of f.

        It has SciPy's `mean()`, `std()`, `ppf(q)`, `cdf(y)`, `sf(y)`, `logpdf(y)` and
        `interval(level)`.
        """
        extras = given_extras(noise_var=noise_var, exposure=exposure)
        return self._answers().distribution(X, extras, latent)

    def predict_terms(self, X: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """The latent function at inputs (q, d), taken apart: `(mean, std)`, each (q, n_terms).

        The columns are the trend and then each term of the kernel's sum, as in `term_names_`. The
        means add up to `predict(X, latent=True)`. The terms are correlated, so their stds do not.
        """
        model = self._fitted("predict_terms")
        mean, variance = model.latent_terms(model.schema.inputs(X), self.verbose)
        return mean, np.sqrt(variance)

    def predict_gradient(
        self, X: ArrayLike, *, latent: bool = False, exposure: ArrayLike | None = None
    ) -> np.ndarray:
        """The gradient (q, d) of `predict` at inputs (q, d), in units of y for one of each input.

        It is per day for a date, and NaN for a category and in a gap. Several outputs give
        (q, t, d).
        """
        return self._answers().gradient(X, given_extras(exposure=exposure), latent)

    def effects(self, column: int | str) -> pd.DataFrame:
        """The mean prediction as one column, given by name or position, runs over its values.

        The result is indexed by those. `mean` is the average over training rows that are all given
        that value, and `std` is the uncertainty of that average. Both are in y's units.
        """
        return explaining.effects(self._fitted("effects"), column)

    def plot_effects(self, columns: Sequence[int | str] | None = None) -> Any:
        """A figure of the `effects` of these columns; by default, of the nine that matter most."""
        from scalegp._plots import plot_effects

        schema, shares = self._fitted("effects").schema, self.feature_importances_
        listed = np.argsort(-shares, kind="stable")[:9] if columns is None else columns
        listed = [listed] if isinstance(listed, int | str) else listed
        places = [schema.position(column, "columns") for column in listed]
        return plot_effects([*map(self.effects, places)], shares[places], schema.target_name or "y")

    def export(self, path: PathLike) -> None:
        """Write an ONNX file that gives `predict(X, return_std=True)`. It needs the extra `onnx`.

        Its input is `X` (q, d) in float64, and its outputs are `mean` and `std` (q,). A category
        goes in as its level's position and a date as days since 1970, as its metadata says. The
        backend must be the exact one, one with inducing points, or RFF.
        """
        export(self._fitted("export"), path)

    def score(self, X: Any, y: Any, sample_weight: Any = None, *, exposure: Any = None) -> float:
        """The coefficient of determination, R^2, of the mean; averaged over several outputs.

        After a fit with `exposure`, these rows need theirs too.
        """
        require_same_order(X, y, "y")
        mean = self.predict(X, exposure=exposure)
        return self._answers().r2(mean, y, given_extras(exposure=exposure), on_host(sample_weight))

    def predict_interval(
        self,
        X: ArrayLike,
        level: float = 0.95,
        *,
        noise_var: ArrayLike | None = None,
        exposure: ArrayLike | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """`(lower, upper)`, each (q,): a new observation falls between with probability `level`."""
        level, extras = check_level(level), given_extras(noise_var=noise_var, exposure=exposure)
        return self._answer(partial(_interval, level), X, extras, 2)

    def sample_y(
        self,
        X: ArrayLike,
        n_samples: int = 1,
        random_state: Any = 0,
        *,
        latent: bool = False,
        noise_var: ArrayLike | None = None,
        exposure: ArrayLike | None = None,
    ) -> np.ndarray:
        """Joint draws (q, n_samples) of new observations, or with `latent` of the function.

        Several outputs give (q, t, n_samples), and are drawn jointly too.
        """
        n_samples = check_count("n_samples", n_samples)
        rng = np.random.default_rng(draw_seed(random_state))
        extras = given_extras(noise_var=noise_var, exposure=exposure)
        return self._answers().draws(X, extras, latent, n_samples, rng)

    def sample_paths(self, n_samples: int = 1, random_state: Any = 0) -> Callable[[Any], Any]:
        """Draws of the latent function, as a callable from inputs (q, d) to (q, n_samples).

        They stay the same at every call, and their cost is linear in q. Given a torch tensor,
        the callable returns a differentiable one. Several outputs give (q, t, n_samples).
        """
        n_samples = check_count("n_samples", n_samples)
        rng = np.random.default_rng(draw_seed(random_state))
        with own_settings(), torch.no_grad():
            return self._answers().paths(n_samples, rng)

    def sample_prior(self, X: ArrayLike, n_samples: int = 1, random_state: Any = 0) -> np.ndarray:
        """Joint draws (q, n_samples) of the latent function at inputs (q, d), given no rows.

        After a fit they follow `kernel_` and the trend. Before one, `kernel` must have its numbers,
        though a missing variance is 1, and the mean is 0 unless `mean` is a number.
        """
        n_samples = check_count("n_samples", n_samples)
        rng = np.random.default_rng(draw_seed(random_state))
        if self.__sklearn_is_fitted__():
            return self._answers().prior_draws(X, n_samples, rng)
        sampling.require_hyperparameters(self.kernel, "sample_prior")
        schema, inputs = Schema.of_numbers("GPRegressor", X, bool(self.geographic))
        sampling.require_draws(len(inputs))
        covariance = sampling.unfitted_covariance(
            self.kernel, inputs, schema.geographic, schema.names
        )
        return (check_mean(self.mean).value or 0.0) + sampling.draws(covariance, n_samples, rng)

    def log_evidence(self, kernel: Any = None, noise: float | None = None) -> float:
        """What `log_evidence_` would be at another kernel or noise. `None` is the fitted one.

        The model stays as it is. It needs a backend that keeps the rows, as the exact one does.
        """
        if kernel is None and noise is None:
            return self._record().log_evidence
        model = self._fitted("log_evidence")
        kernel = model.kernel if kernel is None else kernel
        sampling.require_hyperparameters(kernel, "log_evidence")
        model.likelihood._check_noise(noise, False)
        given = check_noise(noise)
        with own_settings():
            seed = draw_seed(self.random_state)
            return sampling.evidence_under(
                model, kernel, model.noise if given is None else given, seed
            )

    def evaluate(
        self,
        X: Any,
        y: Any = None,
        *,
        noise_var: Any = None,
        exposure: Any = None,
        censored: Any = None,
        groups: Any = None,
    ) -> Any:
        """Accuracy, and whether the error bars can be trusted, on rows the fit has not seen.

        It takes the same kinds of data as `fit`. `groups` says how to break down the coverage:
        by `"spread"`, by `"region"`, by both (the default), or by a label (n,) for each row.
        The result is a `Report`; or for several outputs, a dict from each one's name or position.
        """
        extras = given_extras(noise_var=noise_var, exposure=exposure, censored=censored)
        return self._answers().evaluate(X, y, extras, groups)

    def loo(
        self,
        X: Any = None,
        y: Any = None,
        *,
        noise_var: Any = None,
        exposure: Any = None,
        censored: Any = None,
        groups: Any = None,
        hold_out: Any = None,
    ) -> Any:
        """The report on training rows, each predicted from all the others, without refitting.

        By default these are the rows that the model keeps: all on the exact and Vecchia backends,
        and a sample of 100,000 on the others. X and y, if given, must be training rows.

        `hold_out` says what else is left out with each row:

        - `"sites"`: all rows at its place, which is given by the first two columns but the time.
        - A distance: all rows that near its place, in their units, or in km if `geographic`.
        - `"future"`: all rows from its time on. The earliest rows are not scored.
        - Labels (n,), for the rows in the order of fitting or for X: all rows with its label.

        Several outputs give a dict, as `evaluate` does. A row is left out with all its outputs.
        """
        if X is None and y is None and assessment.are_labels(groups):
            raise ValueError("To group by labels, pass their rows too: loo(X, y, groups=labels).")
        extras = given_extras(noise_var=noise_var, exposure=exposure, censored=censored)
        return self._answers().loo(X, y, extras, groups, hold_out)

    def calibrate(
        self,
        X: Any = None,
        y: Any = None,
        *,
        noise_var: Any = None,
        exposure: Any = None,
        censored: Any = None,
        hold_out: Any = None,
    ) -> Self:
        """Fit the error bars to the errors on held-out rows, or without them to leave-one-out ones.

        With `hold_out`, the errors are those of `loo` with the same arguments, so any X and y are
        training rows. Choose it to imitate the predictions to come, as `"sites"` does new sites.

        It changes the whole predictive distribution but its mean, so stds, intervals, samples,
        maps and scores agree. `fit` and `partial_fit` clear it.
        """
        extras = given_extras(noise_var=noise_var, exposure=exposure, censored=censored)
        self._hold(self._answers().calibrated(X, y, extras, hold_out))
        return self


def fitted_model(gp: object, what: str) -> FittedModel:
    """The model that a fitted `GPRegressor` holds. `what` names the function that needs it."""
    if not isinstance(gp, GPRegressor):
        raise TypeError(f"{what} needs a fitted GPRegressor, not a {type(gp).__name__}.")
    return gp._fitted(what)
