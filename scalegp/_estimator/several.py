"""What the regressor's methods take and return when y has several columns."""

import copy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from sklearn.metrics import r2_score

from scalegp._data.arrays import require_same_order
from scalegp._data.dask_rows import is_dask
from scalegp._data.opening import training_cells
from scalegp._data.schema import Schema
from scalegp._estimator.arguments import check_kernel_argument, check_noise, check_transform
from scalegp._estimator.distribution import Distributions
from scalegp._evaluation.groups import ByLabel, BySpread, Grouping
from scalegp._evaluation.report import Report
from scalegp._evaluation.scope import Scope
from scalegp._evaluation.tally import Scored, report_of, tally
from scalegp._model.assessment import are_labels
from scalegp._model.gradient import as_slopes, differentiable, through_the_law
from scalegp._model.settings import Settings
from scalegp._numerics.parameters import as_tensor
from scalegp._outputs.model import SeveralOutputs
from scalegp._outputs.table import OutputTable, known_noises
from scalegp._runtime.memory import chunk_rows, require_matrix, spans
from scalegp._runtime.settings import own_settings
from scalegp.likelihoods._predictive import Predictive

ONE_AT_A_TIME = "For that, fit a model to each output, as scikit-learn's MultiOutputRegressor does."
_FEWEST_VALUES = 2
_SCOPE = Scope(remedy="Try a transform, or fit that output alone and call calibrate().")


def refuse(what: str) -> ValueError:
    return ValueError(f"Several outputs at once do not take {what}. {ONE_AT_A_TIME}")


def read_table(
    X: Any, y: Any, noise_var: Any, settings: Settings, geographic: bool
) -> tuple[Schema, OutputTable]:
    """The schema, which has no encoding yet, and the table of cells."""
    if is_dask(X):
        raise ValueError("Several outputs need rows in memory. Call compute() on X and y.")
    require_same_order(X, y, "y")
    schema, cells = training_cells(
        "GPRegressor", X, geographic=geographic, categorical=settings.categorical
    )
    table = OutputTable.of(cells, y, noise_var)
    for name, count in zip(table.names, table.is_measured.sum(0), strict=True):
        if count < min(_FEWEST_VALUES, len(cells)):
            raise ValueError(
                f"The output {name!r} has {count} measured value(s), and needs at least "
                f"{_FEWEST_VALUES}. Leave it out."
            )
    return schema, table


def _for_each(name: str, given: Any, n_outputs: int) -> list[Any]:
    if not isinstance(given, list | tuple | np.ndarray) or np.ndim(given) == 0:
        return [given] * n_outputs
    if len(given) != n_outputs:
        raise ValueError(
            f"{name} has {len(given)} entries, but y has {n_outputs} columns. Give one for all the "
            "outputs, or one for each."
        )
    return list(given)


def settings_for_each(
    shared: Settings, arguments: dict[str, Any], n_outputs: int
) -> list[Settings]:
    """The `kernel`, `noise` and `transform` among the estimator's `arguments` may be lists."""
    lists = [
        _for_each(name, arguments[name], n_outputs) for name in ("kernel", "noise", "transform")
    ]
    found = [
        replace(
            shared,
            kernel=check_kernel_argument(kernel, shared.optimize),
            noise=check_noise(noise),
            transform=check_transform(transform, shared.likelihood),
        )
        for kernel, noise, transform in zip(*lists, strict=True)
    ]
    if len({settings.noise is None for settings in found}) > 1:
        raise ValueError("noise must be given for every output, or for none.")
    return found


def attributes(model: SeveralOutputs) -> dict[str, Any]:
    """The public attributes that show `model`."""
    largest = max(model.groups, key=lambda group: len(group.outputs))
    return model.schema.attributes() | {
        "kernel_": copy.deepcopy(model.kernels),
        "backend_": copy.deepcopy(largest.backend),
        "noise_": model.noise,
        "transform_": [warp and warp.kind for warp in model.warps],
        "output_names_": list(model.names),
        "output_correlation_": model.correlation(),
        "log_evidence_": model.log_evidence,
        "converged_": model.record.converged,
        "history_": model.record.history.copy(),
    }


def _in_order(model: SeveralOutputs, table: OutputTable) -> OutputTable:
    """With the model's outputs, matched by name if both have names."""
    is_named = isinstance(table.names[0], str) and isinstance(model.names[0], str)
    if len(table.names) != len(model.names) or (is_named and {*table.names} != {*model.names}):
        raise ValueError(f"y has the outputs {table.names}, but the model has {model.names}.")
    if not is_named:
        return table
    return replace(table, Y=table.Y[:, list(map(table.names.index, model.names))])


@dataclass(frozen=True)
class Question:
    """Checked features (q, D) and known noises (q, t), and whether the functions are meant."""

    model: SeveralOutputs
    X: np.ndarray
    known: np.ndarray
    latent: bool

    @classmethod
    def of(
        cls, model: SeveralOutputs, X: Any, noise_var: Any, exposure: Any, latent: bool = False
    ) -> "Question":
        if exposure is not None:
            raise refuse("exposure=")
        if is_dask(X):
            raise ValueError("Several outputs are predicted in memory. Call compute() on X.")
        if latent and noise_var is not None:
            raise ValueError("noise_var describes observations. Leave it out with latent=True.")
        X = model.schema.inputs(X)
        known = known_noises(noise_var, (len(X), len(model.names)))
        if noise_var is None and not latent:
            known = np.broadcast_to(model.mean_noise_var, known.shape)
        return cls(model, X, known, latent)

    def _laws(self) -> list[Predictive]:
        return self.model.laws(self.model.moments(self.X), self.known, self.latent)

    def distributions(self) -> Distributions:
        return Distributions(self._laws())

    def mean_and_covariance(self) -> tuple[np.ndarray, np.ndarray]:
        """(q, t) and (q, q, t)."""
        covariances = self.model.covariances(self.X)
        laws = self._laws()
        for output, law in enumerate(laws):
            covariances[..., output] = law.covariance(covariances[..., output].copy())
        return np.column_stack([law.mean for law in laws]), covariances

    def draws(self, n_samples: int, rng: np.random.Generator) -> np.ndarray:
        return self.model.draws(self.X, self.known, self.latent, n_samples, rng)

    def _groupings(self, groups: Any, is_measured: np.ndarray, scored: Scored) -> list[Grouping]:
        if are_labels(groups) or groups not in (None, "spread", "region"):
            ByLabel.of(groups, len(is_measured))  # checks their number
            return [ByLabel.of(np.asarray(groups)[is_measured], len(scored.width))]
        if groups == "region":
            raise refuse('groups="region"')
        return [BySpread.of(scored.width)]

    def reports(self, y: Any, groups: Any) -> dict[str | int, Report]:
        """For each output, on the rows in which it was measured, if there are any."""
        model = self.model
        table = _in_order(model, OutputTable.of(self.X, y, None))
        moments = model.moments(self.X)
        laws = model.laws(moments, self.known, latent=False)
        reports = {}
        for output, (name, law) in enumerate(zip(model.names, laws, strict=True)):
            values = table.Y[:, output]
            is_measured = ~np.isnan(values)
            if not is_measured.any():
                continue
            measured, own = values[is_measured], law.take(is_measured)
            if (warp := model.warps[output]) is not None:
                warp.check(measured)
            scored = Scored.of(measured, own)
            groupings = self._groupings(groups, is_measured, scored)
            sums = tally(scored, self.X[is_measured], groupings, measured[0])
            reports[name] = report_of(sums, groupings, False, _SCOPE, values - law.mean)
        return reports


def mean_r2(model: SeveralOutputs, predicted: np.ndarray, y: Any, weights: Any) -> float:
    """Over the outputs, each in the rows in which it was measured."""
    table = _in_order(model, OutputTable.of(predicted, y, None))
    weights = np.ones(len(predicted)) if weights is None else np.asarray(weights)
    columns = zip(table.Y.T, predicted.T, table.is_measured.T, strict=True)
    scores = [
        r2_score(values[rows], means[rows], sample_weight=weights[rows])
        for values, means, rows in columns
        if rows.any()
    ]
    return float(np.mean(scores))


def gradient(model: SeveralOutputs, X: Any, latent: bool) -> np.ndarray:
    """(q, t, d), of each output's mean."""
    cells = model.schema.cells(X)
    features = model.filled(model.schema.encode(cells))
    size = len(model.names) * cells.shape[1]
    require_matrix(len(cells), size, copies=3, what="The gradients", remedy="Pass fewer points.")
    found = np.empty((len(cells), len(model.names), cells.shape[1]))
    noises = model.noise + model.mean_noise_var
    with own_settings(), torch.enable_grad():
        for group in model.groups:
            for part in spans(len(cells), chunk_rows(8 * group.width)):
                inputs = as_tensor(cells[part]).requires_grad_()
                points = group.scaling.encode(differentiable(model.schema, inputs, features[part]))
                means, variances = (values.cpu() for values in group.marginals_at(points))
                for place, output in enumerate(group.outputs):
                    mean, variance = means[:, place], variances[:, place].clamp_min(0)
                    total = mean.sum()
                    if not latent and model.warps[output] is not None:
                        law_at = model.law_of(output, float(noises[output]))
                        moments = mean.detach().numpy(), variance.detach().numpy()
                        slopes = through_the_law(law_at, *moments, float(group.scales[place]))
                        total = mean @ as_tensor(slopes[0]) + variance @ as_tensor(slopes[1])
                    total = total + 0 * inputs.nan_to_num().sum()
                    (found[part, output],) = torch.autograd.grad(total, inputs, retain_graph=True)
    return as_slopes(model.schema, cells[:, None], found)
