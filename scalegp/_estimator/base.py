"""What the regressor and the classifier share: the course of a fit, and the model file."""

import copy
import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from numbers import Integral
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning, NotFittedError

from scalegp._data import arrays
from scalegp._data.extent import Extent
from scalegp._data.rows import Rows
from scalegp._data.scaling import Scaling
from scalegp._data.trend import Trend
from scalegp._estimator import fit_warnings
from scalegp._estimator.summary import describe_fit
from scalegp._numerics.parameters import as_tensor
from scalegp._persistence.checkpoint_file import open_checkpoint
from scalegp._persistence.container import write_model
from scalegp._runtime import arguments
from scalegp._runtime.devices import check_device
from scalegp._runtime.files import PathLike
from scalegp._runtime.progress import Progress
from scalegp._runtime.threads import serial_blas
from scalegp._selection.auto import check_backend, fit_problem
from scalegp.backends._base import Backend, Posterior
from scalegp.backends._problem import SAMPLE_ROWS, Prior, Problem
from scalegp.kernels._kernel import check_kernel
from scalegp.kernels._restart import restarted
from scalegp.likelihoods._training import Likelihood


@contextmanager
def own_settings() -> Iterator[None]:
    """Gradients on, full precision and thread pools apart, whatever the caller has set."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda", enabled=False),
        serial_blas(),
    ):
        yield


class GPModel(BaseEstimator):
    """Subclasses check their own data, and hand it to `_fit_rows`."""

    kernel: Any
    backend: str | Backend
    mean: str | float
    optimize: bool
    geographic: bool
    warm_start: bool
    checkpoint: PathLike | None
    device: str
    random_state: Any
    verbose: bool | str

    # The clones of a search all have the same `checkpoint`.
    _is_clone = False

    def __sklearn_clone__(self) -> Self:
        clone = super().__sklearn_clone__()
        clone._is_clone = True
        return clone

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_posterior")

    def _require_fitted(self) -> None:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call fit first.")

    def _refit(self, work: Callable[[Self, int], list[Warning]]) -> list[Warning]:
        """Run `work`, given a seed, on a copy; so a failed fit leaves the model as it was.

        Returns what to warn about.
        """
        check_backend(self.backend)
        check_device(self.device)
        arguments.check_mean(self.mean)
        for flag in ("optimize", "geographic", "warm_start"):
            arguments.check_flag(flag, getattr(self, flag))
        arguments.check_flag("verbose", self.verbose, "auto")
        if self.checkpoint is not None and not isinstance(self.random_state, Integral):
            raise ValueError("checkpoint= needs a whole number as random_state, to resume alike.")
        fitted = copy.copy(self)
        with own_settings():
            found = work(fitted, arguments.draw_seed(self.random_state))
        self.__dict__ = fitted.__dict__
        return found

    def _start(self, scaling: Scaling) -> tuple[Any, float | None]:
        """The kernel to start from, and the earlier fit's noise if the start is warm."""
        kernel = None if self.kernel is None else check_kernel(self.kernel)
        if not (self.warm_start and self.optimize and self.__sklearn_is_fitted__()):
            return kernel, None
        before = self._posterior.prior
        if (columns := before.scaling.n_columns) != scaling.n_columns:
            raise ValueError(
                f"X has {scaling.n_columns} columns, but warm_start=True would start from a fit "
                f"to {columns}. Set warm_start=False."
            )
        if (start := restarted(kernel, self._started_from, before.kernel)) is None:
            return kernel, None
        return start, float(before.noise.in_user_units())

    def _fit_rows(
        self, raw: Rows, seed: int, noise: float | None, likelihood: Likelihood | None
    ) -> list[Warning]:
        """Fit to rows in the user's units, and return what to warn about."""
        trend_kind, known_mean = arguments.check_mean(self.mean)
        names = tuple(getattr(self, "feature_names_in_", ())) or None
        scaling = Scaling.of(raw, known_mean, bool(self.geographic), names)
        if likelihood is not None:
            sample = raw.sample(SAMPLE_ROWS, seed)
            scaling = likelihood.prepare(scaling, raw, sample, known_mean is not None)
        elif trend_kind == "linear":
            scaling = scaling.about_linear_trend(raw.sample(SAMPLE_ROWS, seed))
        scaling = replace(scaling, device=check_device(self.device))
        rows, (kernel, warm_noise) = raw.mapped(scaling), self._start(scaling)
        settings = self._arguments() if self.checkpoint is not None else {}
        settings |= {"kernel": kernel, "warm": warm_noise, "verbose": None, "checkpoint": None}
        checkpoint = open_checkpoint(self.checkpoint, settings, raw, shared=self._is_clone)
        problem = Problem(
            rows,
            scaling,
            Trend.of(trend_kind, rows),
            kernel,
            noise,
            bool(self.optimize),
            seed,
            Progress(self.verbose),
            likelihood,
            warm_noise,
            checkpoint,
        )
        fit = fit_problem(problem, check_backend(self.backend))
        checkpoint.flush()

        extent = Extent.of(raw, scaling.geographic)
        self.backend_ = fit.backend
        self._choices = fit.choices + [fit_warnings.describe_bound(bound) for bound in fit.bounds]
        self.converged_ = fit.trace.converged
        self._extremes = extent.inputs
        self._started_from = copy.deepcopy(self.kernel)
        self._adopt(fit.posterior)
        history = np.array(fit.trace.history) - rows.count * math.log(scaling.y_scale)
        self.history_ = history if len(history) else np.array([self.log_evidence_])
        robust = likelihood is not None and not likelihood.log_concave
        raw_sample = raw.sample(SAMPLE_ROWS, seed)
        texts = fit_warnings.fill_value_warnings(raw, raw_sample, extent, names, robust=robust)
        texts += fit.cautions + fit_warnings.bound_warnings(fit.bounds)
        if fit.posterior.jitter:
            texts.append(fit_warnings.jitter_warning(fit.posterior))
        sample = problem.sample if likelihood is None else likelihood.as_gaussian(problem.sample)
        texts += fit_warnings.flat_fit_warnings(fit.posterior, sample)
        found: list[Warning] = [UserWarning(text) for text in texts]
        if not fit.trace.converged:
            found.append(ConvergenceWarning(fit_warnings.unfinished_warning(fit)))
        return found

    def _adopt(self, posterior: Posterior) -> None:
        self._posterior: Posterior = posterior
        self.backend_ = self.backend_._changed(**posterior.settings())
        self.kernel_ = copy.deepcopy(posterior.prior.kernel)
        y_scale = posterior.prior.scaling.y_scale
        self.log_evidence_ = posterior.log_evidence - posterior.count * math.log(y_scale)

    @property
    def _scaling(self) -> Scaling:
        self._require_fitted()
        return self._posterior.prior.scaling

    def _inputs(self, X: ArrayLike) -> np.ndarray:
        return arrays.check_inputs(self, X, reset=False, geographic=self._scaling.geographic)

    def _trend_at(self, X: np.ndarray) -> np.ndarray:
        model, scaling = self._posterior.prior, self._scaling
        trend = model.trend(scaling.encode(as_tensor(X))) @ self._posterior.coefficients
        return trend.cpu().numpy() * scaling.y_scale + scaling.y_centre

    def _facts(self) -> list[tuple[str, str]]:
        """The subclass's own lines of the summary."""
        return []

    def summary(self) -> str:
        """What the fit found, what it chose and why, as text."""
        self._require_fitted()
        return describe_fit(self, self._posterior.count, self._facts(), self._choices)

    def _arguments(self) -> dict[str, Any]:
        """The constructor's arguments, as a file can hold them."""
        arguments = self.get_params(deep=False)
        if isinstance(self.random_state, np.random.RandomState | np.random.Generator):
            arguments["random_state"] = None
        path = None if self.checkpoint is None else os.fspath(self.checkpoint)
        return arguments | {"checkpoint": path, "device": str(self.device)}

    def _contents(self) -> dict[str, Any]:
        model, scaling = self._posterior.prior, self._scaling
        return {
            "arguments": self._arguments(),
            "kernel": model.kernel,
            "noise": float(model.noise.in_user_units()),
            "scaling": {name: value for name, value in vars(scaling).items() if name != "device"},
            "trend": model.trend.mixing,
            "backend": self.backend_,
            "posterior": self._posterior.state(),
            "converged": self.converged_,
            "history": self.history_,
            "choices": self._choices,
            "extremes": self._extremes,
        }

    def _restore(self, contents: dict[str, Any]) -> None:
        device = check_device(self.device)
        scaling = Scaling(**contents["scaling"], device=device)
        model = Prior.held(contents["kernel"], contents["noise"], Trend(contents["trend"]), scaling)
        self.backend_, self._choices = contents["backend"], contents["choices"]
        self.converged_, self.history_ = contents["converged"], contents["history"]
        self._extremes, self._started_from = contents["extremes"], copy.deepcopy(self.kernel)
        self.n_features_in_ = scaling.n_columns
        if scaling.names:
            self.feature_names_in_ = np.array(scaling.names, dtype=object)
        state = {name: tensor.to(device) for name, tensor in contents["posterior"].items()}
        self._adopt(self.backend_._restore(model, state))

    def save(self, path: PathLike) -> None:
        """Write the model to one file, atomically. Exact and Vecchia files hold the rows."""
        self._require_fitted()
        write_model(path, self._contents())
