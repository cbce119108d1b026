"""`GPClassifier`."""

from __future__ import annotations

import warnings
from collections.abc import Sized
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, column_or_1d

from scalegp._estimator.base import GPModel
from scalegp._model import calibrating, cross_validation
from scalegp._model.preparation import Settings
from scalegp._model.probabilities import averaged, calibrated, uncalibrated
from scalegp._model.training import add_rows
from scalegp._runtime.devices import on_host, own_settings
from scalegp._runtime.files import PathLike
from scalegp._runtime.memory import require_matrix
from scalegp._table import arrays
from scalegp._table.opening import name_of, training_cells
from scalegp._table.rows import ArrayRows, Rows
from scalegp._table.schema import Schema
from scalegp._table.weights import weighted
from scalegp._validation.calibration import Calibration
from scalegp._validation.hold_out import Scope
from scalegp._validation.report import ClassReport, score_classes
from scalegp._validation.temperature import best_temperature
from scalegp.backends._base import Backend
from scalegp.likelihoods._classes import Classes

_FEW_CLASSES = 20


def _check_labels(y: Any, n_rows: int) -> np.ndarray:
    arrays.require_target(y)
    if np.asarray(pd.isna(on_host(y))).any():
        raise ValueError("y has missing labels, such as NaN. Drop or fill those rows.")
    as_array = check_array(on_host(y), ensure_2d=False, dtype=None, input_name="y")
    labels = column_or_1d(as_array, warn=True)
    arrays.require_length(labels, n_rows)
    return labels


def _require_repeated(labels: np.ndarray) -> None:
    """Labels that hardly repeat are names or measurements, and each would cost a GP of its own."""
    n_classes = len(set(labels.tolist()))
    if n_classes > max(len(labels) / 2, _FEW_CLASSES):
        raise ValueError(
            f"y has {n_classes:,} distinct labels in {len(labels):,} rows, so most classes have "
            "nothing to be learned from. If y is continuous, use GPRegressor; otherwise merge the "
            "rare classes."
        )


def _require_room(n_classes: int, n_rows: int, backend: Backend | None) -> None:
    """Each class has matrices of its own, among the inducing points and with a batch."""
    size = min(getattr(backend, "n_inducing", 512), n_rows)
    require_matrix(
        n_classes * size,
        8 * size + 4096,
        copies=2,
        what=f"{n_classes} classes",
        remedy="Use fewer classes or inducing points.",
    )


def _codes(labels: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Each label's place (n,) among the classes."""
    places = {label: place for place, label in enumerate(classes.tolist())}
    if unknown := set(labels.tolist()) - set(places):
        raise ValueError(f"y has {unknown.pop()!r}, but the classes are {list(places)}.")
    return np.array([places[label] for label in labels.tolist()])


class GPClassifier(ClassifierMixin, GPModel):
    """Gaussian-process classification into two or more classes.

    Two classes have one latent function and a probit link. More have one function each, with a
    shared kernel and a softmax. The arguments are those of `GPRegressor`, and `mean` and the
    kernel's variance describe the latent functions.

    Attributes:
        classes_: The labels, sorted.
        kernel_: The fitted kernel.
        backend_: The settings that ran.
        log_evidence_: The log probability of the labels, approximated; on SVGP, a lower bound.
        converged_: Whether the fit levelled off.
        history_: That value over the course of the fit.
    """

    _kind = "classifier"
    classes_: np.ndarray

    def __init__(
        self,
        kernel: Any = None,
        *,
        backend: str | Backend = "auto",
        mean: str | list[int | str] = "constant",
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
        self.mean = mean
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

    def fit(self, X: ArrayLike, y: ArrayLike, *, sample_weight: ArrayLike | None = None) -> Self:
        """Learn from inputs (n, d) and labels (n,). A failed fit leaves the model as it was.

        `sample_weight` (n,) says how many times each row counts, in whole numbers; 0 leaves it out.
        """
        X, y, extras = weighted(X, y, {}, sample_weight)
        if extras:
            raise ValueError("A classifier's sample_weight repeats rows. Give whole numbers.")
        for warning in self._fit_quietly(X, y, None):
            warnings.warn(warning, stacklevel=2)
        return self

    def partial_fit(self, X: ArrayLike, y: ArrayLike, classes: ArrayLike | None = None) -> Self:
        """Condition on more rows, with the hyperparameters held.

        The first call is `fit`, where `classes` may name some that only later rows will have.
        """
        if not self.__sklearn_is_fitted__():
            found = self._fit_quietly(X, y, classes)
        else:
            if classes is not None and not np.array_equal(np.unique(classes), self.classes_):
                raise ValueError(
                    f"The classes must stay {self.classes_.tolist()}. To add one, call fit on all "
                    "the rows."
                )
            fitted = self._fitted()
            with own_settings():
                model, texts = add_rows(fitted, fitted.rows(X, self._truth(X, y), {}), None, None)
            self._hold(model)
            found = list(map(UserWarning, texts))
        for warning in found:
            warnings.warn(warning, stacklevel=2)
        return self

    def _truth(self, X: Any, y: Any) -> np.ndarray:
        """The numbers (n,) of the classes of the rows X."""
        arrays.require_same_order(X, y, "y")
        if X is None:
            raise ValueError("Pass X with y, or neither.")
        n_rows = len(X) if isinstance(X, Sized) else len(self._fitted().schema.inputs(X))
        return _codes(_check_labels(y, n_rows), self.classes_)

    def _read(self, settings: Settings, *data: Any) -> tuple[Settings, Schema, Rows]:
        X, y, named = data
        if settings.known_mean:
            raise ValueError('A classifier\'s mean must be "constant", "linear" or "zero".')
        arrays.require_same_order(X, y, "y")
        schema, X = training_cells(
            "GPClassifier", X, geographic=bool(self.geographic), categorical=settings.categorical
        )
        labels = _check_labels(y, len(X))
        _require_repeated(labels)
        check_classification_targets(labels)
        classes = np.unique(labels if named is None else named)
        codes = _codes(labels, classes)
        if len(classes) < 2:
            raise ValueError(f"y has only one class, '{labels[0]}', but at least two are needed.")
        _require_room(len(classes), len(X), settings.backend)
        settings = replace(settings, likelihood=Classes(len(classes)))
        return (
            settings,
            replace(schema, classes=classes, target_name=name_of(y)),
            ArrayRows(X, codes, has_gaps=bool(arrays.columns_with_gaps(X).any())),
        )

    def _attributes(self, model: Any) -> dict[str, Any]:
        return super()._attributes(model) | {"classes_": np.array(model.schema.classes)}

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """The probabilities (q, classes) at inputs (q, d), in the order of `classes_`."""
        model = self._fitted()
        return calibrated(model, uncalibrated(model, model.schema.inputs(X), self.verbose))

    def predict(self, X: ArrayLike) -> np.ndarray:
        """The most probable labels (q,)."""
        best = self.predict_proba(X).argmax(1)
        return self.classes_[best]

    def _left_out(self, X: Any, y: Any, hold_out: Any) -> tuple[np.ndarray, np.ndarray, Scope]:
        """The true classes and uncalibrated probabilities of training rows, and their scope."""
        model = self._fitted()
        truth = None if X is None and y is None else self._truth(X, y)
        left_out = cross_validation.leave_out(model, X, truth, {}, hold_out)
        rows = left_out.rows
        probabilities = averaged(rows.mean, rows.variance, model.backend.stretch)
        return rows.y.astype(int), probabilities, left_out.scope

    def loo(self, X: Any = None, y: Any = None, *, hold_out: Any = None) -> ClassReport:
        """The report on training rows, each predicted from all the others, without a refit.

        The arguments are those of `GPRegressor.loo`.
        """
        truth, probabilities, scope = self._left_out(X, y, hold_out)
        return score_classes(truth, calibrated(self._fitted(), probabilities), scope)

    def evaluate(self, X: ArrayLike, y: ArrayLike) -> ClassReport:
        """Accuracy, and whether the probabilities can be trusted, on rows the fit has not seen."""
        probabilities = self.predict_proba(X)
        return score_classes(self._truth(X, y), probabilities)

    def calibrate(self, X: Any = None, y: Any = None, *, hold_out: Any = None) -> Self:
        """Sharpen or soften the probabilities to suit held-out rows, or else leave-one-out ones.

        The predicted classes stay. The arguments are those of `GPRegressor.calibrate`.
        """
        model = self._fitted()
        are_unseen, excluded = calibrating.are_unseen(X, y, hold_out), None
        if are_unseen:
            probabilities = uncalibrated(model, model.schema.inputs(X), self.verbose)
            truth = self._truth(X, y)
            if calibrating.seem_fitted(model, model.rows(X, truth, {}).load()):
                warnings.warn(calibrating.SEEM_FITTED, stacklevel=2)
        else:
            truth, probabilities, scope = self._left_out(X, y, hold_out)
            excluded = scope.held_out
        temperature, n_rows = best_temperature(truth, probabilities), len(truth)
        calibration = Calibration(temperature, np.empty(0), n_rows, n_rows, are_unseen, excluded)
        self._hold(replace(model, calibration=calibration))
        return self
