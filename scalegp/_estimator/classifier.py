"""`GPClassifier`."""

import warnings
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.base import ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, column_or_1d

from scalegp._data import arrays
from scalegp._data.column_types import warn_of_reordered_index
from scalegp._data.rows import ArrayRows
from scalegp._estimator.base import GPModel
from scalegp._estimator.predictions import in_chunks
from scalegp._evaluation.class_report import ClassReport, score_classes
from scalegp._runtime import arguments
from scalegp._runtime.devices import on_host
from scalegp._runtime.files import PathLike
from scalegp._runtime.memory import require_matrix
from scalegp.backends._base import Backend
from scalegp.backends._lowrank.sites import SitePosterior
from scalegp.likelihoods._training import Classes, class_probabilities


def _check_labels(y: Any, n_rows: int) -> np.ndarray:
    arrays.require_target(y)
    labels = column_or_1d(
        check_array(on_host(y), ensure_2d=False, dtype=None, input_name="y"), warn=True
    )
    arrays.require_length(labels, n_rows)
    if labels.dtype == object and any(label is None for label in labels):
        raise ValueError("y has missing labels. Drop or fill those rows.")
    return labels


class GPClassifier(ClassifierMixin, GPModel):
    """Gaussian-process classification into two or more classes, on the SVGP backend.

    Two classes have one latent function and a probit link. More have one function each, with a
    shared kernel and a softmax. The arguments are those of `GPRegressor`, and `mean` and the
    kernel's variance describe the latent functions.

    Attributes:
        classes_: The labels, sorted.
        kernel_: The fitted kernel.
        backend_: The settings that ran.
        log_evidence_: A lower bound on the log probability of the labels.
        converged_: Whether that bound levelled off.
        history_: The bound over the course of the fit.
    """

    def __init__(
        self,
        kernel: Any = None,
        *,
        backend: str | Backend = "auto",
        mean: str = "constant",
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
        self.mean = mean
        self.optimize = optimize
        self.geographic = geographic
        self.warm_start = warm_start
        self.checkpoint = checkpoint
        self.device = device
        self.random_state = random_state
        self.verbose = verbose

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Learn from inputs (n, d) and labels (n,). A failed fit leaves the model as it was."""
        for warning in self._refit(lambda fitted, seed: fitted._fit(X, y, seed)):
            warnings.warn(warning, stacklevel=2)
        return self

    def _fit(self, X: ArrayLike, y: ArrayLike, seed: int) -> list[Warning]:
        if arguments.check_mean(self.mean)[1]:
            raise ValueError('A classifier\'s mean must be "constant", "linear" or "zero".')
        warn_of_reordered_index(X, y, "y")
        X = arrays.check_inputs(self, X, reset=True, geographic=self.geographic)
        check_classification_targets(labels := _check_labels(y, len(X)))
        self.classes_, codes = np.unique(labels, return_inverse=True)
        if (count := len(self.classes_)) < 2:
            raise ValueError(f"y has only one class, '{labels[0]}', but at least two are needed.")
        size = min(getattr(self.backend, "n_inducing", 512), len(X))
        remedy = "Use fewer classes or inducing points."
        require_matrix(
            count * size, 8 * size + 4096, copies=2, what=f"{count} classes", remedy=remedy
        )
        return self._fit_rows(ArrayRows(X, codes), seed, None, Classes(count))

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """The probabilities (q, classes) at inputs (q, d), in the order of `classes_`."""
        X, posterior = self._inputs(X), self._posterior
        assert isinstance(posterior, SitePosterior)

        def probabilities(points: torch.Tensor) -> torch.Tensor:
            return class_probabilities(*posterior.latent_moments(points))

        return in_chunks(probabilities, X, self._scaling, posterior.width, self.verbose)

    def predict(self, X: ArrayLike) -> np.ndarray:
        """The most probable labels (q,)."""
        best = self.predict_proba(X).argmax(1)
        return self.classes_[best]

    def evaluate(self, X: ArrayLike, y: ArrayLike) -> ClassReport:
        """Accuracy, and whether the probabilities can be trusted, on rows the fit has not seen."""
        warn_of_reordered_index(X, y, "y")
        probabilities = self.predict_proba(X)
        labels = _check_labels(y, len(probabilities)).tolist()
        places = {label: place for place, label in enumerate(self.classes_.tolist())}
        if unknown := set(labels) - set(places):
            raise ValueError(f"y has {unknown.pop()!r}, but the classes are {list(places)}.")
        return score_classes(np.array([places[label] for label in labels]), probabilities)

    def _facts(self) -> list[tuple[str, str]]:
        return [("Classes", ", ".join(map(str, self.classes_)))]

    def _contents(self) -> dict[str, Any]:
        return super()._contents() | {"classes": self.classes_}

    def _restore(self, contents: dict[str, Any]) -> None:
        self.classes_ = np.asarray(contents["classes"])
        super()._restore(contents)
