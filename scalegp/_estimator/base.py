"""What the regressor and the classifier share: their arguments, a fit, and the model file."""

import copy
from abc import ABC, abstractmethod
from dataclasses import replace
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags

from scalegp._estimator.arguments import (
    check_categorical,
    check_kernel_argument,
    check_mean,
    check_restarts,
)
from scalegp._model.explaining import importances
from scalegp._model.fitted import FittedModel
from scalegp._model.preparation import Settings, encoded
from scalegp._model.state import state_of
from scalegp._model.summary import summarise
from scalegp._model.training import fit_model
from scalegp._outputs.model import SeveralOutputs
from scalegp._persistence.container import Kind, open_checkpoint, write_file
from scalegp._registry import resolve_backend
from scalegp._runtime.arguments import check_flag, draw_seed
from scalegp._runtime.devices import check_device, own_settings
from scalegp._runtime.files import PathLike
from scalegp._runtime.progress import Checkpoint
from scalegp._search.features import identifier_warnings
from scalegp._table.columns import Column
from scalegp._table.rows import Rows
from scalegp._table.schema import Schema
from scalegp.backends._base import Backend
from scalegp.kernels._inspection import restarted
from scalegp.kernels._precomputed import tables_in
from scalegp.likelihoods import Gaussian

# Why each of these calls means nothing for several outputs.
_NEEDS_ONE_OUTPUT = {
    "predict_terms": "related outputs share functions, which may be rotated among the terms",
    "log_evidence": "a kernel and a noise do not say how the outputs mix",
    "diagnose": "it compares refits of one kernel, which do not say how the outputs mix",
    "thompson": "a draw of several outputs has no lowest point",
    "fill": "a raster holds one",
    "export": "the file has one mean and one std",
}


class GPModel(BaseEstimator, ABC):
    """All that a fit finds is in one `FittedModel`, which the public attributes only show."""

    kernel: Any
    backend: str | Backend
    mean: str | float | list[int | str]
    optimize: bool
    n_restarts: int
    geographic: bool
    categorical: list[int | str] | None
    time: int | str | None
    warm_start: bool
    checkpoint: PathLike | None
    device: str
    random_state: Any
    verbose: bool | str

    _kind: ClassVar[Kind]
    # The clones of a search all have the same `checkpoint`.
    _is_clone = False

    def __sklearn_clone__(self) -> Self:
        clone = super().__sklearn_clone__()
        clone._is_clone = True
        return clone

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return "_model" in vars(self)

    def _record(self) -> FittedModel | SeveralOutputs:
        """The model, of either kind."""
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call fit first.")
        return self._model

    def _output_names(self) -> tuple[str | int, ...]:
        """Empty unless there are several."""
        return self._record().names

    def _fitted(self, what: str = "This") -> FittedModel:
        """The model of one target. `what` names the call that needs one."""
        model = self._record()
        if isinstance(model, SeveralOutputs):
            reason = f", as {_NEEDS_ONE_OUTPUT[what]}" if what in _NEEDS_ONE_OUTPUT else ""
            raise ValueError(
                f"{what} needs a model of one output{reason}. Fit a model to that output."
            )
        return model

    def _attributes(self, model: FittedModel | SeveralOutputs) -> dict[str, Any]:
        """The public attributes that show `model`."""
        return model.schema.attributes() | {
            "kernel_": model.kernel,
            "backend_": copy.deepcopy(model.backend),
            "log_evidence_": model.log_evidence,
            "converged_": model.record.converged,
            "history_": model.record.history.copy(),
        }

    def _hold(self, model: FittedModel | SeveralOutputs) -> None:
        """Replace any earlier fit by `model`."""
        attributes = self._attributes(model)
        if self.__sklearn_is_fitted__():
            for name in self._attributes(self._model):
                self.__dict__.pop(name, None)
        self.__dict__.update(attributes)
        self._model: FittedModel | SeveralOutputs = model

    def _hold_new_fit(self, model: FittedModel | SeveralOutputs) -> None:
        self._hold(model)
        # A warm start makes sense only while this argument stays as it was.
        self._fitted_with_kernel = copy.deepcopy(self.kernel)

    @staticmethod
    def _with_kernel(settings: Settings, kernel: Any) -> Settings:
        kernel = check_kernel_argument(kernel, settings.optimize)
        is_chosen = settings.optimize and (kernel is None or isinstance(kernel, str))
        return replace(settings, kernel=kernel, kernel_is_chosen=is_chosen)

    def _settings(self, kernel: Any) -> Settings:
        """The arguments that both estimators have, checked, with Gaussian noise to be learned."""
        backend = resolve_backend(self.backend)
        device = check_device(self.device)
        mean = check_mean(self.mean)
        for flag in ("optimize", "geographic", "warm_start"):
            check_flag(flag, getattr(self, flag))
        check_flag("verbose", self.verbose, "auto")
        if self.checkpoint is not None and not isinstance(self.random_state, Integral):
            raise ValueError("checkpoint= needs a whole number as random_state, to resume alike.")
        listed = (table.columns for table in tables_in(self.kernel) if table.columns is not None)
        labelled = [column for columns in listed for column in check_categorical(columns)]
        settings = Settings(
            kernel=None,
            kernel_is_chosen=False,
            backend=backend,
            likelihood=Gaussian(),
            noise=None,
            trend=mean.kind,
            known_mean=mean.value,
            trend_columns=mean.columns,
            categorical=(*check_categorical(self.categorical), *labelled),
            optimize=bool(self.optimize),
            n_restarts=check_restarts(self.n_restarts),
            warm_noise=None,
            device=device,
            seed=draw_seed(self.random_state),
            verbose=self.verbose,
        )
        return self._with_kernel(settings, kernel)

    def _warmed(self, settings: Settings, schema: Schema) -> Settings:
        """The settings that start from the last fit, if that is wanted and possible."""
        if not (self.warm_start and self.optimize and self.__sklearn_is_fitted__()):
            return settings
        last = self._model
        if isinstance(last, SeveralOutputs):
            return settings
        if last.schema.n_columns != schema.n_columns:
            raise ValueError(
                f"X has {schema.n_columns} columns, but warm_start=True would start from a fit "
                f"to {last.schema.n_columns}. Set warm_start=False."
            )
        # Other rows may have given other features.
        if last.schema.encoding != schema.encoding and last.schema.labels != schema.labels:
            return settings
        kernel = restarted(settings.kernel, self._fitted_with_kernel, last.kernel)
        if kernel is None:
            return settings
        if last.unasked and settings.transform is None and settings.likelihood._conjugate:
            # The kernel's numbers are in its units.
            settings = replace(settings, transform=last.unasked.name)
        return replace(settings, kernel=kernel, warm_noise=last.noise)

    def _open_checkpoint(self, settings: Settings, raw: Rows) -> Checkpoint:
        if self.checkpoint is None:
            return Checkpoint()
        start = {"kernel": settings.kernel, "warm_noise": settings.warm_noise}
        arguments = self._arguments() | start | {"verbose": None}
        return open_checkpoint(self.checkpoint, arguments, raw, shared=self._is_clone)

    @abstractmethod
    def _read(self, settings: Settings, *data: Any) -> tuple[Settings, Schema, Rows]:
        """Check the arguments of `fit`, and complete the settings."""

    def _completed(self, schema: Schema, raw: Rows) -> tuple[Schema, list[str]]:
        """With the time, and the levels that the kernel knows; and what to warn about."""
        schema = schema.with_time(self.time)
        for table in tables_in(self.kernel):
            schema = table._closing(schema)
        unknown = tuple(Column("category") if one.is_closed else one for one in schema.readers)
        return schema, identifier_warnings(replace(schema, columns=unknown), raw)

    def _fit_quietly(self, *data: Any) -> list[Warning]:
        """`fit`, with its warnings returned. Filtering them would silence other threads too."""
        with own_settings():
            settings, schema, raw = self._read(self._settings(self.kernel), *data)
            schema, texts = self._completed(schema, raw)
            found: list[Warning] = list(map(UserWarning, texts))
            schema, raw = encoded(schema, raw, settings)
            settings = self._warmed(settings, schema)
            model, more = fit_model(schema, raw, settings, self._open_checkpoint(settings, raw))
        self._hold_new_fit(model)
        return found + more

    @property
    def feature_importances_(self) -> np.ndarray:
        """Each column's share (d,) of the variance of the predictions, computed on first use.

        These are Shapley effects. They add up to 1, and correlated columns share their credit.
        Several outputs give (t, d).
        """
        return importances(self._record())

    def summary(self) -> str:
        """What the fit found, what it chose and why, as text."""
        model = self._record()
        return model.summary() if isinstance(model, SeveralOutputs) else summarise(model, self.mean)

    def _arguments(self) -> dict[str, Any]:
        """The constructor's arguments, as a file can hold them."""
        arguments = self.get_params(deep=False)
        if isinstance(self.random_state, np.random.RandomState | np.random.Generator):
            arguments["random_state"] = None
        # A path is private, and means nothing where the file is opened.
        return arguments | {"device": str(self.device), "checkpoint": None}

    def save(self, path: PathLike) -> None:
        """Write the model to one file, atomically.

        Exact and Vecchia files hold the rows, and so do those of co-kriged outputs.
        """
        model, arguments = self._record(), {"arguments": self._arguments()}
        if isinstance(model, SeveralOutputs):
            write_file(path, "outputs", {"model": model.state()} | arguments)
        else:
            write_file(path, self._kind, state_of(model) | arguments)
