"""All that a fitted regressor says at given inputs, for one output or several."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from scalegp._estimator.arguments import check_mean
from scalegp._estimator.base import GPModel
from scalegp._estimator.distribution import Distribution
from scalegp._model import explaining, sampling
from scalegp._model.fitted import FittedModel
from scalegp._model.gradient import mean_gradient
from scalegp._model.parts import Outputs, Part
from scalegp._outputs.model import FEWER_POINTS
from scalegp._outputs.table import extras_of_outputs, of_output
from scalegp._outputs.training import require_in_memory
from scalegp._runtime.arguments import check_count, check_level, draw_seed
from scalegp._runtime.devices import own_settings
from scalegp._runtime.memory import require_matrix
from scalegp._table.arrays import check_extras, given_extras
from scalegp._table.dask_rows import PERSIST, as_dask_array, is_dask, unordered_steps
from scalegp._table.opening import dask_cells
from scalegp._table.rows import Extras
from scalegp._table.schema import Schema

# Takes a model, inputs (q, d), their extras and `verbose`, and gives arrays (q,) or (q, t).
Answer = Callable[[Outputs, Any, Extras, bool | str], tuple[np.ndarray, ...]]


def _each_extras(model: Outputs, X: Any, extras: Extras, n_rows: int) -> list[Extras]:
    """For each output, an array (q,) for each of the user's extras."""
    model.models[0].likelihood._check_extras(extras)
    if not model.names:
        return [check_extras(X, extras, n_rows)]
    everywhere = np.broadcast_to(True, (n_rows, len(model.names)))
    extras = extras_of_outputs(X, extras, model.names, everywhere)
    return [of_output(extras, output) for output in range(len(model.names))]


def _checked(model: Outputs, X: Any, extras: Extras, latent: bool) -> tuple[Any, list[Extras]]:
    """The features (q, D), and each output's extras."""
    if model.names:
        require_in_memory(X)
    features = model.schema.inputs(X)
    each = _each_extras(model, X, extras, len(features))
    if latent and extras:
        name = next(iter(extras))
        raise ValueError(f"{name} describes observations. Leave it out with latent=True.")
    return features, each


def _distribution(
    latent: bool, model: Outputs, X: Any, extras: Extras, verbose: bool | str
) -> Distribution:
    found = model.predictives(*_checked(model, X, extras, latent), verbose)
    return Distribution(*(map(FittedModel.function, model.models, found) if latent else found))


def _mean(latent: bool, model: Outputs, X: Any, extras: Extras, verbose: bool | str) -> Any:
    if isinstance(model, FittedModel) and model.mean_is_latent(latent):
        return (model.latent_mean(_checked(model, X, extras, latent)[0], verbose),)
    return (_distribution(latent, model, X, extras, verbose).mean(),)


def _mean_and_std(latent: bool, *question: Any) -> Any:
    distribution = _distribution(latent, *question)
    return distribution.mean(), distribution.std()


def _interval(level: float, *question: Any) -> Any:
    return _distribution(False, *question).interval(level)


def _mean_and_covariance(latent: bool, model: Outputs, X: Any, extras: Extras) -> Any:
    features, each = _checked(model, X, extras, latent)
    new_levels = model.schema.new_levels(X, features)
    joints = model.joints(features, each, new_levels, "The covariance", FEWER_POINTS)
    moments = []
    for one, (predictive, covariance) in zip(model.models, joints, strict=True):
        predictive = one.function(predictive) if latent else predictive
        moments.append((predictive.mean, predictive.covariance(covariance)))
    return tuple(map(model.stacked, zip(*moments, strict=True)))


def _answer_block(
    X: np.ndarray, model: Outputs, answer: Answer, extras: Extras, width: int
) -> np.ndarray:
    """The results side by side, (q, width)."""
    if not len(X):
        return np.empty((0, width))
    cells = np.ma.filled(X.astype(float, copy=False), np.nan)
    return np.column_stack(answer(model, model.schema.encoded_part(cells), extras, False))


def _answer_lazily(model: Outputs, answer: Answer, X: Any, extras: Extras, n_arrays: int) -> Any:
    """What `answer` would give for the whole of a Dask collection, block by block."""
    import dask

    X = dask_cells(model.schema, X)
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
    size = len(model.models)
    width = n_arrays * size
    arguments = dask.delayed(model, traverse=False), answer, dict(extras), width
    results = array.map_blocks(
        _answer_block, *arguments, chunks=(array.chunks[0], (width,)), meta=np.empty((0, width))
    )
    starts = range(0, width, size)
    return tuple(results[:, slice(at, at + size) if model.names else at] for at in starts)


def _sampling(n_samples: Any, random_state: Any) -> tuple[int, np.random.Generator]:
    return check_count("n_samples", n_samples), np.random.default_rng(draw_seed(random_state))


class Predictions(GPModel):
    """These methods of `GPRegressor` leave it as it is, and need no y."""

    def _answer(self, answer: Answer, X: Any, extras: Extras, n_arrays: int) -> Any:
        if is_dask(X):
            return _answer_lazily(self._record(), answer, X, extras, n_arrays)
        return answer(self._record(), X, extras, self.verbose)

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
            return _mean_and_covariance(latent, self._record(), X, extras)
        if return_std:
            return self._answer(partial(_mean_and_std, latent), X, extras, 2)
        return self._answer(partial(_mean, latent), X, extras, 1)[0]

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
        return _distribution(latent, self._record(), X, extras, self.verbose)

    def predict_terms(self, X: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """The latent function at inputs (q, d), taken apart: `(mean, std)`, each (q, n_terms).

        The columns are the trend and then each term of the kernel's sum, as in `term_names_`. The
        means add up to `predict(X, latent=True)`. The terms are correlated, so their stds do not.
        """
        model = self._fitted("predict_terms")
        mean, variance = explaining.terms(model, model.schema.inputs(X), self.verbose)
        return mean, np.sqrt(variance)

    def predict_gradient(
        self, X: ArrayLike, *, latent: bool = False, exposure: ArrayLike | None = None
    ) -> np.ndarray:
        """The gradient (q, d) of `predict` at inputs (q, d), in units of y for one of each input.

        It is per day for a date, and NaN for a category and in a gap. Several outputs give
        (q, t, d).
        """
        model = self._record()
        cells = model.schema.cells(X)
        extras = _each_extras(model, X, given_extras(exposure=exposure), len(cells))
        return mean_gradient(model, cells, extras, latent)

    def effects(self, column: int | str) -> Any:
        """The mean prediction as one column, given by name or position, runs over its values.

        The result is a DataFrame, indexed by those. `mean` is the average over training rows that
        are all given that value, and `std` is the uncertainty of that average. Both are in y's
        units. Several outputs give a dict, from each one's name or position.
        """
        model = self._record()
        found = explaining.effects(model, column)
        return dict(zip(model.names, found, strict=True)) if model.names else found[0]

    def plot_effects(
        self, columns: Sequence[int | str] | None = None, *, output: int | str | None = None
    ) -> Any:
        """A figure of the `effects` of these columns; by default, of the nine that matter most.

        Of several outputs, it shows the one `output`, which is among `output_names_`.
        """
        from scalegp._plots import plot_effects

        model = self._record()
        schema, names = model.schema, model.names or (None,)
        if output not in names:
            raise ValueError(f"output must be one of {list(names)}, not {output!r}.")
        own = names.index(output)
        shares = np.atleast_2d(self.feature_importances_)[own]
        listed = np.argsort(-shares, kind="stable")[:9] if columns is None else columns
        listed = [listed] if isinstance(listed, int | str) else listed
        places = [schema.position(column, "columns") for column in listed]
        effects = [explaining.effects(model, place)[own] for place in places]
        return plot_effects(effects, shares[places], str(output or schema.target_name or "y"))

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
        model, (n_samples, rng) = self._record(), _sampling(n_samples, random_state)
        extras = given_extras(noise_var=noise_var, exposure=exposure)
        features, each = _checked(model, X, extras, latent)
        size, remedy = len(each) * n_samples, sampling.FEWER_DRAWS
        require_matrix(len(features), size, copies=5, what="The draws", remedy=remedy)
        new_levels = model.schema.new_levels(X, features)

        def draws(part: Part) -> list[np.ndarray]:
            own = None if latent else part.own(each)
            return part.draws(features, own, new_levels, n_samples, rng)

        return model.stacked(model.each(draws), 1)

    def sample_paths(self, n_samples: int = 1, random_state: Any = 0) -> Callable[[Any], Any]:
        """Draws of the latent function, as a callable from inputs (q, d) to (q, n_samples).

        They stay the same at every call, and their cost is linear in q. Given a torch tensor,
        the callable returns a differentiable one. Several outputs give (q, t, n_samples).
        """
        with own_settings(), torch.no_grad():
            return sampling.SamplePaths(self._record(), *_sampling(n_samples, random_state))

    def sample_prior(self, X: ArrayLike, n_samples: int = 1, random_state: Any = 0) -> np.ndarray:
        """Joint draws (q, n_samples) of the latent function at inputs (q, d), given no rows.

        After a fit they follow `kernel_` and the trend. Before one, `kernel` must have its numbers,
        though a missing variance is 1, and the mean is 0 unless `mean` is a number.
        """
        n_samples, rng = _sampling(n_samples, random_state)
        if self.__sklearn_is_fitted__():
            return sampling.prior_draws(self._model, self._model.schema.inputs(X), n_samples, rng)
        sampling.require_hyperparameters(self.kernel, "sample_prior")
        schema, inputs = Schema.of_numbers("GPRegressor", X, bool(self.geographic))
        draws = sampling.unfitted_draws(self.kernel, schema, inputs, n_samples, rng)
        return (check_mean(self.mean).value or 0.0) + draws
