"""What the regressor takes and returns when y has several columns."""

import copy
import warnings
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from sklearn.base import clone
from sklearn.metrics import r2_score
from torch import Tensor

from scalegp._estimator import answers
from scalegp._estimator.arguments import check_noise
from scalegp._estimator.distribution import Distributions
from scalegp._model import assessment, cross_validation, sampling
from scalegp._model.assessment import Predicted
from scalegp._model.cross_validation import LeftOut
from scalegp._model.fitted import in_chunks
from scalegp._model.gradient import (
    as_slopes,
    differentiable,
    mean_gradient,
    tensor_features,
    through_the_distribution,
)
from scalegp._model.preparation import Settings
from scalegp._model.summary import describe_backend, describe_columns, laid_out
from scalegp._numerics.parameters import as_tensor
from scalegp._outputs.model import Group, SeveralOutputs, in_y_units, mixed_draws
from scalegp._outputs.training import add_output_rows, naming
from scalegp._runtime.devices import on_host, own_settings
from scalegp._runtime.memory import chunk_rows, require_matrix, spans
from scalegp._table.arrays import require_same_order, require_target
from scalegp._table.dask_rows import is_dask
from scalegp._table.opening import (
    OutputTable,
    extras_of_outputs,
    of_output,
    rows_as_fitted,
    training_cells,
)
from scalegp._table.rows import Extras
from scalegp._table.schema import Encoded, Schema
from scalegp._validation.calibration import rows_needed
from scalegp._validation.hold_out import ANY_ROWS, UNSEEN_ROWS, require_label_for_each
from scalegp._validation.report import LEVEL, Report
from scalegp.backends._base import Paths
from scalegp.kernels._inspection import in_one_line
from scalegp.likelihoods._base import Outcomes

_FEWEST_VALUES = 2
_MOST_LISTED = 16
# Why each of these calls means nothing for several outputs.
_REASONS = {
    "predict_terms": "related outputs share functions, which may be rotated among the terms",
    "log_evidence": "a kernel and a noise do not say how the outputs mix",
    "diagnose": "it compares refits of one kernel, which do not say how the outputs mix",
    "thompson": "a draw of several outputs has no lowest point",
    "fill": "a raster holds one",
    "feature_importances_": "each has shares of its own",
    "effects": "each has effects of its own",
    "export": "the file has one mean and one std",
}


def refusal(what: str) -> ValueError:
    return ValueError(
        f"{what} needs a model of one output, as {_REASONS[what]}. Fit a model to that output."
    )


def _require_in_memory(X: Any) -> None:
    if is_dask(X):
        raise ValueError("Several outputs need rows in memory. Call compute() on X and y.")


def read_table(
    X: Any, y: Any, extras: Extras, settings: Settings, geographic: bool
) -> tuple[Schema, OutputTable]:
    """The schema, which has no encoding yet, and the table of cells."""
    _require_in_memory(X)
    require_same_order(X, y, "y")
    schema, cells = training_cells(
        "GPRegressor", X, geographic=geographic, categorical=settings.categorical
    )
    table = OutputTable.of(cells, y, extras)
    for name, count in zip(table.names, table.is_measured.sum(0), strict=True):
        if count < min(_FEWEST_VALUES, len(cells)):
            raise ValueError(
                f"The output {name!r} has {count} measured value(s), and needs at least "
                f"{_FEWEST_VALUES}. Leave it out."
            )
    return schema, table


def for_each(name: str, given: Any, n_outputs: int) -> list[Any]:
    """From an argument that is one for all the outputs, or a list."""
    if not isinstance(given, list | tuple | np.ndarray) or np.ndim(given) == 0:
        return [given] * n_outputs
    if len(given) != n_outputs:
        raise ValueError(
            f"{name} has {len(given)} entries, but y has {n_outputs} columns. Give one for all the "
            "outputs, or one for each."
        )
    return list(given)


def attributes(model: SeveralOutputs) -> dict[str, Any]:
    """The public attributes that show `model`."""
    largest = max(model.groups, key=lambda group: len(group.outputs), default=model.models[0])
    return model.schema.attributes() | {
        "kernel_": [one.kernel for one in model.models],
        "backend_": copy.deepcopy(largest.backend),
        "noise_": np.array([one.noise for one in model.models]),
        "likelihood_": [clone(one.likelihood) for one in model.models],
        "transform_": [warp and warp.name for warp in model.warps],
        "output_names_": list(model.names),
        "output_correlation_": model.correlation(),
        "log_evidence_": model.log_evidence,
        "converged_": model.record.converged,
        "history_": model.record.history.copy(),
    }


def summarise_outputs(model: SeveralOutputs) -> str:
    listed = model.models[:_MOST_LISTED]
    others = model.correlation() - np.eye(len(model.names))
    lines = []
    for output, one in enumerate(listed):
        words = [f"{model.counts[output]:,} rows"]
        words += [f"noise std {one.noise**0.5:.4g}"] if one.likelihood._has_noise else []
        words += [] if one.warp is None else [f"transform {one.warp.kind}"]
        words += [] if one.local is None else ["local error bars"]
        words += [] if one.calibration is None else ["calibrated"]
        if others[output].any():
            closest = abs(others[output]).argmax()
            words.append(f"correlation {others[output, closest]:.2f} with {model.names[closest]}")
        lines.append(f"{model.names[output]}: {', '.join(words)}")
    if n_more := len(model.names) - len(lines):
        lines.append(f"and {n_more:,} more")
    kernels = dict.fromkeys(in_one_line(one.kernel) for one in listed)
    backends = dict.fromkeys(describe_backend(one.backend) for one in listed)
    return laid_out(
        [
            ("Data", f"{model.schema.n_columns} inputs and {len(model.names):,} outputs"),
            *(("Column", line) for line in describe_columns(model.schema, None)),
            *(("Output", line) for line in lines),
            *(("Backend", backend) for backend in backends),
            *(("Kernel", kernel) for kernel in kernels),
            ("Log evidence", f"{model.log_evidence:,.2f}"),
            ("Converged", "yes" if model.record.converged else "no"),
            *(("Chosen", choice) for choice in model.record.choices),
        ]
    )


def _group_paths(model: SeveralOutputs, group: Group, draw: Paths, in_gaps: Any, X: Any) -> Any:
    """(q, b, n_samples) at the user's X, as `SamplePaths` gives them for one output."""
    if isinstance(X, Tensor):
        features = tensor_features(model.schema, model.filled, X.reshape(-1, X.shape[-1]).double())
        points, inputs = group.scaling.encode(features), features.detach().cpu().numpy()
        mean, values = group.mean_at(points)[..., None], draw(points)
    else:
        inputs = model.schema.inputs(X)
        filled, width = model.filled(inputs), max(group.width, in_gaps.size)
        mean = as_tensor(group.mean(filled))[..., None]
        of_gaps = np.sqrt(model.imputation_variance(group, inputs))[..., None] * in_gaps
        values = as_tensor(in_chunks(draw, filled, group.scaling, width) + of_gaps)
    if any(model.calibrations):
        latents = model.joined_latents(group, inputs).items()
        ratios = [model.models[j].final_shape(*one[1:]).latent_ratio for j, one in latents]
        values = mean + as_tensor(np.column_stack(ratios)).to(values)[..., None] * (values - mean)
    if any(model.models[output].unasked for output in group.outputs):
        each = zip(model.joined_latents(group, inputs).items(), values.unbind(1), strict=True)
        values = torch.stack([in_y_units(model.models[j], one, f) for (j, one), f in each], 1)
    if isinstance(X, Tensor):
        return values.unflatten(0, X.shape[:-1]).to(X.device, torch.result_type(X, 1.0))
    return values.numpy()


@dataclass
class ManyOutputs:
    """An output that stands alone is asked as `OneOutput` asks. The outputs are the second axis."""

    model: SeveralOutputs

    def __post_init__(self) -> None:
        self.shape = (len(self.model.names),)

    def _checked(self, X: Any, extras: Extras, latent: bool) -> tuple[np.ndarray, list[Extras]]:
        """The features (q, D), and each output's extras (q,)."""
        _require_in_memory(X)
        answers.check_question(self.model.models[0], extras, latent)
        features = self.model.schema.inputs(X)
        everywhere = np.broadcast_to(True, (len(features), *self.shape))
        extras = extras_of_outputs(X, extras, self.model.names, everywhere)
        return features, [of_output(extras, output) for output in range(*self.shape)]

    def distribution(self, X: Any, extras: Extras, latent: bool) -> Distributions:
        features, each = self._checked(X, extras, latent)
        pairs = zip(self.model.models, self.model.predictives(features, each), strict=True)
        return Distributions([model.function(one) if latent else one for model, one in pairs])

    def mean(self, X: Any, extras: Extras, latent: bool) -> np.ndarray:
        return self.distribution(X, extras, latent).mean()

    def mean_and_covariance(
        self, X: Any, extras: Extras, latent: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        features, each = self._checked(X, extras, latent)
        new_levels = self.model.schema.new_levels(X, features)
        joints = self.model.joints(
            features, each, new_levels, "The covariance", answers.FEWER_POINTS
        )
        moments = map(partial(answers.moments_of, latent=latent), self.model.models, joints)
        means, covariances = zip(*moments, strict=True)
        return np.stack(means, -1), np.stack(covariances, -1)

    def gradient(self, X: Any, extras: Extras, latent: bool) -> np.ndarray:
        model, cells = self.model, self.model.schema.cells(X)
        features, each = self._checked(
            Encoded(model.schema, model.schema.encode(cells)), extras, False
        )
        size = len(model.names) * cells.shape[1]
        require_matrix(
            len(cells), size, copies=3, what="The gradients", remedy="Pass fewer points."
        )
        found = np.zeros((len(cells), len(model.names), cells.shape[1]))
        with own_settings(), torch.enable_grad():
            for group in model.groups:
                for part in spans(len(cells), chunk_rows(8 * group.width)):
                    own = cells[part], model.filled(features[part])
                    found[part, group.outputs] = self._group_gradient(group, *own, latent)
        found = as_slopes(model.schema, cells[:, None], found)
        for output, alone in model.alone.items():
            found[:, output] = mean_gradient(alone, cells, each[output], latent=latent)
        return found

    def _group_gradient(
        self, group: Group, cells: np.ndarray, features: np.ndarray, latent: bool
    ) -> np.ndarray:
        inputs = as_tensor(cells).requires_grad_()
        points = group.scaling.encode(differentiable(self.model.schema, inputs, features))
        means, variances = (values.cpu() for values in group.marginals_at(points))
        found: list[Tensor] = []
        for output, mean, variance in zip(group.outputs, means.T, variances.T, strict=True):
            model, total = self.model.models[output], mean.sum()
            if not model.mean_is_latent(latent):
                moments = mean.detach().numpy(), variance.detach().numpy().clip(0)
                distribution_at = partial(model.observed, extras={}, shape=None)
                by_mean, by_variance = through_the_distribution(
                    distribution_at, *moments, model.target.scale
                )
                total = mean @ as_tensor(by_mean) + variance @ as_tensor(by_variance)
            total = total + 0 * inputs.nan_to_num().sum()
            found += torch.autograd.grad(total, inputs, retain_graph=True)
        return np.stack(found, 1)

    def draws(
        self, X: Any, extras: Extras, latent: bool, n_samples: int, rng: np.random.Generator
    ) -> np.ndarray:
        model = self.model
        features, each = self._checked(X, extras, latent)
        size = len(model.names) * n_samples
        require_matrix(len(features), size, copies=5, what="The draws", remedy="Ask for fewer.")
        found = {
            output: answers.OneOutput(alone).draws(X, each[output], latent, n_samples, rng)
            for output, alone in model.alone.items()
        }
        for group in model.groups:
            found |= model.joined_draws(group, features, None if latent else each, n_samples, rng)
        return np.stack(model.in_order(found), 1)

    def paths(self, n_samples: int, rng: np.random.Generator) -> Any:
        model = self.model
        alone = {j: answers.OneOutput(one).paths(n_samples, rng) for j, one in model.alone.items()}
        joined = [
            (
                group,
                group.paths(n_samples, rng),
                rng.standard_normal((len(group.outputs), n_samples)),
            )
            for group in model.groups
        ]

        def values(X: Any) -> Any:
            found = {output: paths(X) for output, paths in alone.items()}
            for group, draw, in_gaps in joined:
                own = _group_paths(model, group, draw, in_gaps, X)
                found |= {output: own[..., place, :] for place, output in enumerate(group.outputs)}
            return (torch if isinstance(X, Tensor) else np).stack(model.in_order(found), -2)

        return values

    def prior_draws(self, X: Any, n_samples: int, rng: np.random.Generator) -> np.ndarray:
        model = self.model
        inputs = model.filled(model.schema.inputs(X))
        sampling.require_draws(len(inputs))
        draws = model.trend_at(inputs)[..., None].repeat(n_samples, -1)
        for output, alone in model.alone.items():
            draws[:, output] += sampling.draws(alone.prior_covariance(inputs), n_samples, rng)
        for group in model.groups:
            draws[:, group.outputs] += mixed_draws(group.prior_terms(inputs), n_samples, rng)
        for output, one in enumerate(model.models):
            draws[:, output] = one.in_y_units(draws[:, output], one.noise_distribution())
        return draws

    def r2(self, mean: Any, y: Any, extras: Extras, weights: Any) -> float:
        """The mean over the outputs, each in the rows in which it was measured."""
        self.model.models[0].require_exposure(extras)
        predicted = np.asarray(mean)
        table = OutputTable.of(predicted, y, {}).in_order_of(self.model.names)
        weights = np.ones(len(predicted)) if weights is None else np.asarray(weights)
        columns = zip(table.Y.T, predicted.T, table.is_measured.T, strict=True)
        scores = [
            r2_score(values[rows], means[rows], sample_weight=weights[rows])
            for values, means, rows in columns
            if rows.any()
        ]
        return float(np.mean(scores))

    def _table(self, X: Any, y: Any, extras: Extras, as_fitted: bool = False) -> OutputTable:
        """Rows of features with the model's outputs. `as_fitted` says they are training rows."""
        schema, models = self.model.schema, self.model.models
        _require_in_memory(X)
        require_target(y)
        require_same_order(X, y, "y")
        models[0].likelihood._check_extras(extras)
        if as_fitted:
            features = rows_as_fitted(schema, X, np.zeros(len(y)), {}).load().X.numpy()
        else:
            features = schema.inputs(X)
        table = OutputTable.of(features, y, extras).in_order_of(self.model.names)
        for output, model in enumerate(models):
            values = table.Y[table.is_measured[:, output], output]
            with naming(f"Output {table.names[output]!r}"):
                model.schema.refuse_fill_values(features[:0, : schema.n_columns], values)
        return table

    def _own(self, table: OutputTable | None, output: int) -> tuple[Any, Any, Extras]:
        """X, y and the extras of the rows in which one output was measured."""
        if table is None:
            return None, None, {}
        rows = table.rows_of(output)
        return Encoded(self.model.schema, rows.X), rows.y, rows.extras

    def _unseen(self, table: OutputTable) -> dict[int, LeftOut]:
        """The predictions of each output that the table has."""
        found, filled = {}, self.model.filled(table.X)
        for output, (mean, variance, shape) in enumerate(self.model.latents(table.X)):
            model, rows = self.model.models[output], table.is_measured[:, output]
            if rows.any():
                raw = model.rows(*self._own(table, output)).load()
                model.check_targets(raw)
                moments = mean[rows], variance[rows], shape and shape.take(rows)
                scope = UNSEEN_ROWS if model.likelihood._conjugate else ANY_ROWS
                predicted = Predicted(filled[rows], *Outcomes.of(raw), *moments)
                found[output] = LeftOut(predicted, rows, is_in_order=True, scope=scope)
        return found

    def _rows_having(
        self, table: OutputTable | None, outputs: list[int], hold_out: Any
    ) -> tuple[np.ndarray, Any]:
        """A mask of the rows that have any of these outputs, and `hold_out` for those rows."""
        measured = self.model.measured if table is None else table.is_measured
        rows = np.count_nonzero(measured[:, outputs], axis=1) > 0
        if np.ndim(hold_out) != 1:
            return rows, hold_out
        require_label_for_each(hold_out, len(rows))
        return rows, np.asarray(on_host(hold_out))[rows]

    def _left_out(
        self, table: OutputTable | None, hold_out: Any, parts: list[Group | int]
    ) -> dict[int, LeftOut]:
        """For the outputs of some groups, and some that stand alone."""
        model = self.model
        found: dict[int, LeftOut] = {}
        for part in parts:
            outputs = part.outputs if isinstance(part, Group) else [part]
            rows, held = self._rows_having(table, outputs, hold_out)
            if table is not None and not rows.any():
                continue
            if isinstance(part, Group):
                given = None if table is None else model.rows_of(part, table)[0]
                own = model.left_out(part, given, held)
            else:
                with naming(f"Output {model.names[part]!r}"):
                    arguments = *self._own(table, part), held
                    own = {part: cross_validation.leave_out(model.alone[part], *arguments)}
            found |= {j: one.among(rows) for j, one in own.items() if len(one.rows.y)}
        return found

    def _reports(self, scored: dict[int, LeftOut], groups: Any) -> dict[str | int, Report]:
        names, models = self.model.names, self.model.models
        report_on = cross_validation.report_on
        return {names[j]: report_on(models[j], scored[j], groups) for j in sorted(scored)}

    def evaluate(self, X: Any, y: Any, extras: Extras, groups: Any) -> dict[str | int, Report]:
        return self._reports(self._unseen(self._table(X, y, extras)), groups)

    def loo(
        self, X: Any, y: Any, extras: Extras, groups: Any, hold_out: Any
    ) -> dict[str | int, Report]:
        table = None if X is None and y is None else self._table(X, y, extras, as_fitted=True)
        parts: list[Group | int] = [*self.model.groups, *self.model.alone]
        return self._reports(self._left_out(table, hold_out, parts), groups)

    def calibrated(self, X: Any, y: Any, extras: Extras, hold_out: Any) -> SeveralOutputs:
        """An output with too few rows keeps the error bars of its fit, unless all have too few."""
        has_rows = X is not None or y is not None
        is_unseen = has_rows and hold_out is None
        table = self._table(X, y, extras, as_fitted=not is_unseen) if has_rows else None
        model = self.model.uncalibrated_for(table)
        plain, models = ManyOutputs(model), list(model.models)
        if table is not None and is_unseen:
            if any(model.seem_fitted(group, table) for group in model.groups):
                warnings.warn(answers.SEEM_FITTED, stacklevel=3)
            scored = plain._unseen(table) if model.groups else {}
        else:
            scored = plain._left_out(table, hold_out, [*model.groups])

        counts = (model.counts if table is None else table.is_measured.sum(0)).copy()
        counts[list(scored)] = [len(one.rows.y) for one in scored.values()]
        has_enough = counts >= rows_needed(LEVEL)
        too_few = f"Calibrating 95% intervals takes at least {rows_needed(LEVEL)} rows"
        if not has_enough.any():
            raise ValueError(f"{too_few}, and no output has more than {counts.max()}.")
        for output in np.flatnonzero(has_enough).tolist():
            if output in model.alone:
                _, held = plain._rows_having(table, [output], hold_out)
                one = answers.OneOutput(models[output])
                with naming(f"Output {model.names[output]!r}"):
                    models[output] = one.calibrated(*plain._own(table, output), held)
            else:
                rows, excluded = scored[output].rows, scored[output].scope.held_out
                models[output] = assessment.calibrated(
                    models[output], rows, n_rows=len(rows.y), held_out=is_unseen, excluded=excluded
                )
        if skipped := [model.names[output] for output in np.flatnonzero(~has_enough)]:
            warnings.warn(f"{too_few}, so the outputs {skipped} are not calibrated.", stacklevel=3)
        return model.with_models(models)

    def with_rows(
        self, X: Any, y: Any, extras: Extras, kernel: Any, noise: Any
    ) -> tuple[SeveralOutputs, list[str]]:
        kernels = for_each("kernel", kernel, *self.shape)
        kernels = [None if isinstance(one, str) else one for one in kernels]
        noises = list(map(check_noise, for_each("noise", noise, *self.shape)))
        return add_output_rows(self.model, self._table(X, y, extras), kernels, noises)
