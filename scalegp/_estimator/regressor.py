"""`GPRegressor`: its arguments, and all that it does with observed rows."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn.base import RegressorMixin, clone
from sklearn.metrics import r2_score
from sklearn.utils import Tags

from scalegp._estimator import arguments
from scalegp._estimator.predictions import Predictions
from scalegp._model import assessment, calibrating, cross_validation, sampling
from scalegp._model.export import export
from scalegp._model.fitted import FittedModel
from scalegp._model.preparation import Settings
from scalegp._model.training import add_rows
from scalegp._outputs import observations
from scalegp._outputs.model import SeveralOutputs
from scalegp._outputs.table import are_several
from scalegp._outputs.training import encoded_table, fit_outputs, read_table
from scalegp._registry import resolve_likelihood
from scalegp._runtime.arguments import draw_seed
from scalegp._runtime.devices import on_host, own_settings
from scalegp._runtime.files import PathLike
from scalegp._table.arrays import given_extras, require_same_order
from scalegp._table.opening import name_of, training_rows
from scalegp._table.rows import Rows
from scalegp._table.schema import Schema
from scalegp._table.weights import WHOLE_WEIGHTS, weighted
from scalegp.backends._base import Backend
from scalegp.likelihoods._base import Likelihood
from scalegp.sources import Parquet


class GPRegressor(RegressorMixin, Predictions):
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
    transform = arguments.HiddenArgument()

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
        return arguments.params_with_hidden(self, deep)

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

    def _with_likelihood(self, settings: Settings, noise: Any, transform: Any) -> Settings:
        """With the regressor's own arguments, checked."""
        likelihood, noise = resolve_likelihood(self.likelihood), arguments.check_noise(noise)
        likelihood._check_noise(noise, False)
        return replace(
            settings,
            likelihood=likelihood,
            noise=noise,
            error_bars=arguments.check_error_bars(self.error_bars, settings.backend, likelihood),
            transform=arguments.check_transform(transform, likelihood),
        )

    def _for_each(self, n_outputs: int, *names: str) -> list[tuple[Any, ...]]:
        """For each output, its values of some arguments that may be lists."""
        lists = [arguments.for_each(name, vars(self)[name], n_outputs) for name in names]
        return list(zip(*lists, strict=True))

    def _fit_outputs(self, *data: Any) -> list[Warning]:
        """`_fit_quietly`, for a y of several columns."""
        X, y, extras = data
        if "noise_share" in extras:
            raise ValueError(WHOLE_WEIGHTS)
        resolve_likelihood(self.likelihood)._check_extras(extras)
        with own_settings():
            shared = self._settings(None)
            schema, table = read_table(X, y, extras, shared, bool(self.geographic))
            schema = replace(schema, exposure_name=name_of(extras.get("exposure")))
            schema, found = self._completed(schema, table.rows_of(0))
            given = self._for_each(len(table.names), "kernel", "noise", "transform")
            each = [self._with_likelihood(self._with_kernel(shared, k), *own) for k, *own in given]
            if len({settings.noise is None for settings in each}) > 1:
                raise ValueError("noise must be given for every output, or for none.")
            schema, table = encoded_table(schema, table, each[0])
            checkpoint = self._open_checkpoint(each[0], table.as_rows())
            model, more = fit_outputs(schema, table, each, checkpoint)
        self._hold(model)
        return [*map(UserWarning, found), *more]

    def _read(self, settings: Settings, *data: Any) -> tuple[Settings, Schema, Rows]:
        X, y, extras = data
        settings = self._with_likelihood(settings, self.noise, vars(self)["transform"])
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

    def _attributes(self, model: FittedModel | SeveralOutputs) -> dict[str, Any]:
        if isinstance(model, SeveralOutputs):
            return super()._attributes(model) | {
                "noise_": np.array([one.noise for one in model.models]),
                "likelihood_": [clone(one.likelihood) for one in model.models],
                "transform_": [warp and warp.name for warp in model.warps],
                "output_names_": list(model.names),
                "output_correlation_": model.correlation(),
            }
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
        model = self._record()
        # What a fresh fit would be given, to tell whether the hyperparameters still suit.
        given = [
            (k if self.optimize and not isinstance(k, str) else None, arguments.check_noise(noise))
            for k, noise in self._for_each(len(model.models), "kernel", "noise")
        ]
        with own_settings():
            if isinstance(model, SeveralOutputs):
                model, found = observations.with_rows(model, X, y, extras, given)
            else:
                model, found = add_rows(model, model.rows(X, y, extras), *given[0])
        self._hold(model)
        for text in found:
            warnings.warn(text, stacklevel=2)
        return self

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
        model, mean = self._record(), self.predict(X, exposure=exposure)
        model.models[0].require_exposure(given_extras(exposure=exposure))
        if model.names:
            return observations.mean_r2(model.names, np.asarray(mean), y, on_host(sample_weight))
        return float(r2_score(on_host(y), mean, sample_weight=on_host(sample_weight)))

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
        given = arguments.check_noise(noise)
        noise = model.noise if given is None else given
        with own_settings():
            return sampling.evidence_under(model, kernel, noise, draw_seed(self.random_state))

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
        if isinstance(model := self._record(), SeveralOutputs):
            return observations.evaluate(model, X, y, extras, groups)
        return assessment.evaluate(model, model.rows(X, y, extras), groups, self.verbose)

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
        if isinstance(model := self._record(), SeveralOutputs):
            return observations.loo(model, X, y, extras, groups, hold_out)
        left_out = cross_validation.leave_out(model, X, y, extras, hold_out)
        return cross_validation.report_on(model, left_out, groups)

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
        if isinstance(model := self._record(), SeveralOutputs):
            self._hold(observations.calibrated(model, X, y, extras, hold_out))
        else:
            self._hold(calibrating.calibrated(model, X, y, extras, hold_out, self.verbose))
        return self


def _regressor(gp: object, what: str) -> GPRegressor:
    if not isinstance(gp, GPRegressor):
        raise TypeError(f"{what} needs a fitted GPRegressor, not a {type(gp).__name__}.")
    return gp


def fitted_outputs(gp: object, what: str) -> FittedModel | SeveralOutputs:
    """The model that a fitted `GPRegressor` holds. `what` names the function that needs it."""
    return _regressor(gp, what)._record()


def fitted_model(gp: object, what: str) -> FittedModel:
    """The same, if it has one output."""
    return _regressor(gp, what)._fitted(what)
