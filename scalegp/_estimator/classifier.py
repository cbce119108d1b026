"""`GPClassifier`."""

import warnings
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.base import ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, column_or_1d
from torch import Tensor

from scalegp._data import arrays
from scalegp._data.opening import name_of, training_cells
from scalegp._data.rows import ArrayRows, Rows
from scalegp._data.schema import Schema
from scalegp._estimator.base import GPModel
from scalegp._evaluation.class_report import ClassReport, score_classes
from scalegp._model import cross_validation
from scalegp._model.doubt import doubt
from scalegp._model.fitted import FittedModel
from scalegp._model.settings import Settings
from scalegp._numerics.parameters import as_tensor
from scalegp._runtime.devices import on_host
from scalegp._runtime.files import PathLike
from scalegp._runtime.memory import chunk_rows, require_matrix, spans
from scalegp.backends._base import Backend
from scalegp.backends._stand_ins import StandInPosterior
from scalegp.likelihoods._classes import Classes, class_probabilities

_FEW_CLASSES = 20


def _check_labels(y: Any, n_rows: int) -> np.ndarray:
    arrays.require_target(y)
    as_array = check_array(on_host(y), ensure_2d=False, dtype=None, input_name="y")
    labels = column_or_1d(as_array, warn=True)
    arrays.require_length(labels, n_rows)
    if labels.dtype == object and any(label is None for label in labels):
        raise ValueError("y has missing labels. Drop or fill those rows.")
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


def _probabilities_in_doubt(model: FittedModel, X: np.ndarray) -> np.ndarray:
    """At features (q, D), some of which are missing."""

    def moments(X: np.ndarray) -> np.ndarray:
        return model.in_chunks(lambda A: torch.stack(model.posterior.latent_marginals(A), 1), X)

    mean, variance = moments(X).transpose(1, 0, 2)
    variance = variance + doubt(model.gap_law, X, mean, lambda filled: moments(filled)[:, 0])
    parts = spans(len(X), chunk_rows(model.posterior.width))
    chunks = [class_probabilities(as_tensor(mean[p]), as_tensor(variance[p])) for p in parts]
    return torch.cat(chunks).numpy()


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

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Learn from inputs (n, d) and labels (n,). A failed fit leaves the model as it was."""
        for warning in self._fit_quietly(X, y):
            warnings.warn(warning, stacklevel=2)
        return self

    def _read(self, settings: Settings, *data: Any) -> tuple[Settings, Schema, Rows]:
        X, y = data
        if settings.known_mean:
            raise ValueError('A classifier\'s mean must be "constant", "linear" or "zero".')
        arrays.require_same_order(X, y, "y")
        schema, X = training_cells(
            "GPClassifier", X, geographic=bool(self.geographic), categorical=settings.categorical
        )
        labels = _check_labels(y, len(X))
        _require_repeated(labels)
        check_classification_targets(labels)
        classes, codes = np.unique(labels, return_inverse=True)
        if len(classes) < 2:
            raise ValueError(f"y has only one class, '{labels[0]}', but at least two are needed.")
        _require_room(len(classes), len(X), settings.backend)
        settings = replace(settings, likelihood=Classes(len(classes)))
        return (
            settings,
            replace(schema, classes=classes, target_name=name_of(y)),
            ArrayRows(X, codes, has_gaps=bool(arrays.columns_with_gaps(X).any())),
        )

    def _attributes(self, model: FittedModel) -> dict[str, Any]:
        return super()._attributes(model) | {"classes_": np.array(model.schema.classes)}

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """The probabilities (q, classes) at inputs (q, d), in the order of `classes_`."""
        model = self._fitted()
        X = model.schema.inputs(X)

        def probabilities(points: Tensor) -> Tensor:
            return class_probabilities(*model.posterior.latent_marginals(points))

        if model.has_gaps(X):
            return _probabilities_in_doubt(model, X)
        return model.in_chunks(probabilities, X, self.verbose)

    def predict(self, X: ArrayLike) -> np.ndarray:
        """The most probable labels (q,)."""
        best = self.predict_proba(X).argmax(1)
        return self.classes_[best]

    def loo(self) -> ClassReport:
        """The report on the training rows, each predicted from all the others, without a refit."""
        model = self._fitted()
        cross_validation.require_leave_one_out(model)
        posterior = model.posterior
        assert isinstance(posterior, StandInPosterior)
        cavities = posterior.sites.cavities(posterior.posteriors)
        probabilities = class_probabilities(*map(as_tensor, cavities)).numpy()
        return score_classes(posterior.outcomes.y.astype(int), probabilities)

    def evaluate(self, X: ArrayLike, y: ArrayLike) -> ClassReport:
        """Accuracy, and whether the probabilities can be trusted, on rows the fit has not seen."""
        arrays.require_same_order(X, y, "y")
        probabilities = self.predict_proba(X)
        labels = _check_labels(y, len(probabilities)).tolist()
        places = {label: place for place, label in enumerate(self.classes_.tolist())}
        unknown = set(labels) - set(places)
        if unknown:
            raise ValueError(f"y has {unknown.pop()!r}, but the classes are {list(places)}.")
        return score_classes(np.array([places[label] for label in labels]), probabilities)
