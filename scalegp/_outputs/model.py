"""`SeveralOutputs`: a `FittedModel` for each output, and the groups in which some are joined.

An output that stands alone is the model that it would be by itself. The model of a joined output
has no posterior of its own. Its `Group` supplies the latent moments, and from there on it is like
any other: it adds the noise, the transform and the calibration, and its rows are scored alike.
"""

from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass, fields, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from scipy import special
from torch import Tensor

from scalegp._model import sampling
from scalegp._model.assessment import Predicted
from scalegp._model.cross_validation import LeftOut
from scalegp._model.fitted import (
    FitRecord,
    FittedModel,
    imputation_variance,
    in_chunks,
    require_finite,
)
from scalegp._model.state import state_of
from scalegp._numerics.parameters import as_tensor
from scalegp._runtime.devices import serial_blas
from scalegp._runtime.memory import require_matrix
from scalegp._search.local_scale import Shape
from scalegp._table.encoding import Gaps
from scalegp._table.opening import OutputTable, transformed_noises, transformed_outputs
from scalegp._table.rows import Batch, Extras, distinct_places_of, seem_among
from scalegp._table.scaling import Extent, Scaling, TargetTransform, Warp
from scalegp._table.schema import Schema
from scalegp._table.trend import Trend
from scalegp._validation.calibration import Calibration
from scalegp._validation.folds import Blocks, Folds
from scalegp._validation.hold_out import check_hold_out, scope_of_single_rows
from scalegp.backends._base import Backend, Paths
from scalegp.backends._problem import Prior
from scalegp.backends._pseudo_observations import PseudoObservations
from scalegp.kernels._covariance import Covariance
from scalegp.likelihoods._predictive import Predictive


class Latent(NamedTuple):
    """One output's stationary latent moments (q,), and the shape of its error bars."""

    mean: np.ndarray
    variance: np.ndarray
    shape: Shape | None


class GroupRows(NamedTuple):
    """Complete features (n, D); transformed targets (n, b), NaN if missing; their known noises."""

    X: np.ndarray
    Y: np.ndarray
    known: np.ndarray


class Term(NamedTuple):
    """c independent functions with one covariance, and the `loadings` (c, b) that mix them."""

    covariance: Covariance
    loadings: np.ndarray


def require_covariance(n_points: int, n_rows: int, n_columns: int) -> None:
    remedy = "Use return_std=True, which works in chunks, or pass fewer points."
    what = f"The covariance of {n_points:,} points"
    require_matrix(n_rows, n_columns, copies=5, what=what, remedy=remedy)


def as_correlation(covariance: np.ndarray) -> np.ndarray:
    """An output that does not vary is correlated only with itself."""
    stds = np.sqrt(covariance.diagonal().clip(1e-300))
    correlation = (covariance / stds[:, None] / stds).clip(-1, 1)
    np.fill_diagonal(correlation, 1.0)
    return correlation


def identifying_axes(schema: Schema) -> list[int]:
    """The internal inputs but the codes of levels, which in a training row were not as they are."""
    features = enumerate(schema.features)
    return list(schema.axes([place for place, one in features if not one.is_learned]))


def mixed_draws(
    terms: list[tuple[np.ndarray, np.ndarray]], n_samples: int, rng: np.random.Generator
) -> np.ndarray:
    """(q, b, n_samples) about 0, from each term's covariance (q, q) and loadings (c, b)."""
    total = np.zeros((len(terms[0][0]), terms[0][1].shape[1], n_samples))
    for covariance, loadings in terms:
        own = sampling.draws((covariance + covariance.T) / 2, len(loadings) * n_samples, rng)
        total += loadings.T @ own.reshape(len(own), -1, n_samples)
    return total


class Group(ABC):
    """The joint posterior of b outputs, in their transformed units.

    `points` are internal inputs, in which the results are differentiable. X are complete features.

    Attributes:
        kind: Its name in a model file.
        outputs: Their positions among all.
        width: As for `Posterior`.
        kernels: One for each output.
        noise_root: (m, b). The covariance of a row's noises is `noise_root' noise_root`.
        scales: (b,), their typical spreads.
    """

    kind: ClassVar[str]
    outputs: list[int]
    scaling: Scaling
    width: int
    backend: Backend
    kernels: list[Any]
    noise_root: np.ndarray
    scales: np.ndarray

    @abstractmethod
    def trend(self, points: Tensor) -> Tensor:
        """The estimated trends (q, b) alone."""

    @abstractmethod
    def terms(self) -> list[Term]:
        """Those whose sum is the prior."""

    @abstractmethod
    def correlation(self) -> np.ndarray:
        """Of the latent functions, (b, b)."""

    @abstractmethod
    def mean_at(self, points: Tensor) -> Tensor:
        """The latent mean (q, b)."""

    @abstractmethod
    def marginals_at(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """The same with the latent variance."""

    @abstractmethod
    def joint_at(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """The mean (..., q, b) and the covariance (..., q, b, q, b) at (..., q, d)."""

    @abstractmethod
    def moments(self, X: np.ndarray) -> tuple[np.ndarray, ...]:
        """The latent mean and variance, and the noise's unknown share, each (q, b)."""

    @abstractmethod
    def covariances(self, X: np.ndarray) -> np.ndarray:
        """Each output's own latent covariance, (b, q, q)."""

    @abstractmethod
    def errors(self, X: np.ndarray, n_samples: int, rng: np.random.Generator) -> np.ndarray:
        """Joint draws (q, b, n_samples) of the latent functions, less their means."""

    @abstractmethod
    def noises(self, X: np.ndarray, n_samples: int, rng: np.random.Generator) -> np.ndarray:
        """Draws of the noise, in the same shape."""

    @abstractmethod
    def paths(self, n_samples: int, rng: np.random.Generator) -> Paths:
        """Fixed draws of the latent functions, from points to (q, b, n_samples)."""

    @abstractmethod
    def rows(self) -> GroupRows:
        """The training rows in which any of its outputs was measured, in their order."""

    @abstractmethod
    def held_out(self, folds: Folds, predicted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The latent moments (q, b) of what was measured in some rows, each without its fold."""

    @abstractmethod
    def with_rows(self, rows: GroupRows) -> "Group":
        """Given more rows, with all that was learned held."""

    @abstractmethod
    def state(self) -> dict[str, Any]:
        """What its class's `restore` rebuilds it from."""

    def with_all_rows(self, given: GroupRows | None) -> "Group":
        """Ready for `held_out`. If its file held no rows, those `given` must be all of them."""
        return self

    def mean(self, X: np.ndarray) -> np.ndarray:
        return in_chunks(self.mean_at, X, self.scaling, self.width)

    @torch.no_grad()
    def prior_terms(self, X: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each term's covariance (..., q, q) at X (..., q, D), and its loadings."""
        points = self.scaling.encode(as_tensor(X))
        return [(k.matrix(points, points).cpu().numpy(), mix) for k, mix in self.terms()]

    def keys(self, rows: GroupRows) -> Batch:
        """Internal rows by which training rows are recognised, with one number for the targets."""
        points = self.scaling.encode(as_tensor(rows.X))
        total = np.nansum((rows.Y - self.trend(points).cpu().numpy()) / self.scales, axis=1)
        return Batch(points, as_tensor(total).to(points), 0 * points[:, 0])


@dataclass(frozen=True, eq=False, kw_only=True)
class SeveralOutputs:
    """It never changes. Its methods take features (q, D), with NaN in gaps, as `FittedModel`'s do.

    Attributes:
        names: Of the t outputs, or their positions.
        alone: The models of those that are in none of the `groups`, by position.
        warps, mean_noise_var, calibrations: An entry for each output, which counts if it is joined.
        measured: (n, t), 1 where a training row had an output.
        counts: (t,), in how many rows each was measured.
        log_evidence: That of each output alone, plus what modelling them together is seen to gain.
    """

    schema: Schema
    names: tuple[str | int, ...]
    alone: dict[int, FittedModel]
    groups: list[Group]
    warps: list[Warp | None]
    mean_noise_var: np.ndarray
    calibrations: list[Calibration | None]
    gaps: Gaps
    extent: Extent
    measured: np.ndarray
    counts: np.ndarray
    log_evidence: float
    record: FitRecord

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def __deepcopy__(self, memo: dict[int, Any]) -> "SeveralOutputs":
        return self

    def _joined_models(self, group: Group) -> dict[int, FittedModel]:
        origin = as_tensor(np.zeros((1, len(group.scaling.centre))))
        centres, noises = group.trend(origin.to(group.scaling.device))[0], group.noise_root**2
        no_trend = Trend(as_tensor(np.ones((1, 0))))
        Y = group.rows().Y
        ranges = np.column_stack([end.reduce(Y, initial=np.nan) for end in (np.fmin, np.fmax)])
        models = {}
        for place, output in enumerate(group.outputs):
            target = TargetTransform(float(centres[place]), float(group.scales[place]))
            scaling, warp = replace(group.scaling, target=target), self.warps[output]
            prior = Prior.held(group.kernels[place], noises[:, place].sum(), no_trend, scaling)
            models[output] = FittedModel(
                schema=self.schema.for_target(
                    warp.inverse(ranges[place]) if warp else ranges[place]
                ),
                pseudo=PseudoObservations(prior, functions=[], log_evidence=0.0),
                backend=group.backend,
                extent=self.extent,
                record=self.record,
                mean_noise_var=float(self.mean_noise_var[output]),
                calibration=self.calibrations[output],
                warp=warp,
                gaps=self.gaps,
            )
        return models

    @cached_property
    def models(self) -> list[FittedModel]:
        """One for each output."""
        models = dict(self.alone)
        for group in self.groups:
            models |= self._joined_models(group)
        return self.in_order(models)

    def in_order(self, by_output: dict[int, Any]) -> list[Any]:
        return [by_output[output] for output in range(len(self.names))]

    def with_models(self, models: list[FittedModel]) -> "SeveralOutputs":
        return replace(
            self,
            alone={output: models[output] for output in self.alone},
            warps=[model.warp for model in models],
            calibrations=[model.calibration for model in models],
        )

    def uncalibrated_for(self, table: OutputTable | None) -> "SeveralOutputs":
        """Ready to learn from any such rows."""
        models = [model.uncalibrated() for model in self.models]
        for output, model in enumerate(models):
            if table and model.warp and table.is_measured[:, output].any():
                models[output] = replace(model, warp=model.warp.widened(table.rows_of(output)))
        return self.with_models(models)

    def filled(self, X: np.ndarray) -> np.ndarray:
        return self.gaps.filled(X) if np.isnan(X).any() else X

    def training_inputs(self, count: int) -> np.ndarray | None:
        """The features (n, D) of about `count` training rows of each part that keeps any."""
        parts = [model.training_inputs(count) for model in self.alone.values()]
        parts += [group.rows().X for group in self.groups]
        kept = [part[:: max(len(part) // count, 1)] for part in parts if part is not None]
        return np.vstack(kept) if any(map(len, kept)) else None

    def correlation(self) -> np.ndarray:
        correlation = np.eye(len(self.names))
        for group in self.groups:
            correlation[np.ix_(group.outputs, group.outputs)] = group.correlation()
        return correlation

    def trend_at(self, X: np.ndarray) -> np.ndarray:
        """(q, t), in the transformed units."""
        trend = np.empty((len(X), len(self.names)))
        for output, model in self.alone.items():
            trend[:, output] = model.trend_at(X)
        for group in self.groups:
            trend[:, group.outputs] = in_chunks(group.trend, self.filled(X), group.scaling, 64)
        return trend

    def semivariances(self, pairs: np.ndarray) -> np.ndarray:
        """The prior's mean cross-semivariances (t, t), with the noise, at pairs (m, 2, D)."""
        found = np.zeros((len(self.names),) * 2)
        for output, model in self.alone.items():
            found[output, output] = model.semivariances(pairs)[0, 0]
        for group in self.groups:
            among = group.noise_root.T @ group.noise_root
            for covariances, loadings in group.prior_terms(pairs):
                ends = covariances.mean(0)
                among += (ends.trace() / 2 - ends[0, 1]) * loadings.T @ loadings
            found[np.ix_(group.outputs, group.outputs)] = among
        return found

    def imputation_variance(self, group: Group, X: np.ndarray) -> np.ndarray:
        """What gaps in X add to the variances (q, b) of a group's outputs."""
        variance = np.zeros((len(X), len(group.outputs)))
        rows = np.flatnonzero(np.isnan(X).any(axis=1))
        if len(rows):
            variance[rows] = imputation_variance(
                self.gaps, X[rows], group.mean(self.filled(X[rows])), group.mean
            )
        return variance

    def joined_latents(self, group: Group, X: np.ndarray) -> dict[int, Latent]:
        mean, variance, noise_share = group.moments(self.filled(X))
        variance = variance + self.imputation_variance(group, X)
        uniform = Shape.uniform(len(X))
        shapes = [uniform._replace(noise_ratio=np.sqrt(share)) for share in noise_share.T]
        return dict(zip(group.outputs, map(Latent, mean.T, variance.T, shapes), strict=True))

    def latents(self, X: np.ndarray) -> list[Latent]:
        require_matrix(len(X), len(self.names), copies=8, what="The means", remedy="Pass fewer.")
        found = {}
        for output, model in self.alone.items():
            mean, variance = model.uniform_latent(X)
            found[output] = Latent(mean, variance, model.shape(X, mean, variance))
        for group in self.groups:
            found |= self.joined_latents(group, X)
        return self.in_order(found)

    def predictives(self, X: np.ndarray, extras: list[Extras]) -> list[Predictive]:
        """`FittedModel.predictive`, for each output with its own extras."""
        each = zip(self.models, self.latents(X), extras, strict=True)
        return [model.observed(*latent[:2], own, latent.shape) for model, latent, own in each]

    def joints(
        self, X: np.ndarray, extras: list[Extras], new_levels: np.ndarray, what: str, remedy: str
    ) -> list[tuple[Predictive, np.ndarray]]:
        """`FittedModel.joint`, likewise."""
        require_covariance(len(X), len(X) * len(self.names), len(X))
        found = {
            output: model.joint(X, extras[output], new_levels, what, remedy)
            for output, model in self.alone.items()
        }
        for group in self.groups:
            with serial_blas():
                covariances = group.covariances(self.filled(X))
            require_finite(covariances)
            latents = self.joined_latents(group, X).items()
            for (output, (mean, variance, shape)), own in zip(latents, covariances, strict=True):
                model, covariance = self.models[output], (own + own.T) / 2
                np.fill_diagonal(covariance, variance)
                ratio = model.final_shape(variance, shape).latent_ratio
                predictive = model.observed(mean, variance, extras[output], shape)
                found[output] = predictive, covariance * np.outer(ratio, ratio)
        return self.in_order(found)

    def joined_draws(
        self,
        group: Group,
        X: np.ndarray,
        extras: list[Extras] | None,
        n_samples: int,
        rng: np.random.Generator,
    ) -> dict[int, np.ndarray]:
        """Draws (q, n_samples) of a group's observations, or without `extras` of its functions."""
        with serial_blas():
            errors = group.errors(self.filled(X), n_samples, rng)
        of_gaps = np.sqrt(self.imputation_variance(group, X))[..., None]
        errors += of_gaps * rng.standard_normal(errors.shape)
        if extras is not None:
            errors += group.noises(self.filled(X), n_samples, rng)
        found = {}
        for place, (output, latent) in enumerate(self.joined_latents(group, X).items()):
            model, error = self.models[output], errors[:, place]
            if extras is None:
                ratio = model.final_shape(latent.variance, latent.shape).latent_ratio
                values = latent.mean[:, None] + ratio[:, None] * error
                found[output] = in_y_units(model, latent, values)
            else:
                found[output] = _observed(model, latent, extras[output], error, rng)
        return found

    def rows_of(self, group: Group, table: OutputTable) -> tuple[GroupRows, np.ndarray]:
        """The table's rows that have any of a group's outputs, and a mask of them."""
        has_any = np.count_nonzero(table.is_measured[:, group.outputs], axis=1) > 0
        own = np.ix_(has_any, np.array(group.outputs))
        warps = [self.warps[output] for output in group.outputs]
        known = transformed_noises(table.Y[own], table.known[own], warps)
        Y = transformed_outputs(table.Y[own], warps)
        return GroupRows(self.filled(table.X[has_any]), Y, known), has_any

    def seem_fitted(self, group: Group, table: OutputTable) -> bool:
        """Whether the table's rows seem to be a group's training rows."""
        rows, _ = self.rows_of(group, table)
        given, own = (group.keys(one) for one in (rows, group.rows()))
        given, own = (one._replace(y=one.y.float()) for one in (given, own))
        return len(rows.X) > 0 and seem_among(given, own, identifying_axes(self.schema))

    @torch.no_grad()
    def left_out(self, group: Group, given: GroupRows | None, hold_out: Any) -> dict[int, LeftOut]:
        """`cross_validation.leave_out` for a group's outputs. A row leaves with all of them."""
        group = group.with_all_rows(given)
        X, Y, known = rows = group.rows()
        wanted = np.arange(len(X))
        if given is not None:
            wanted = distinct_places_of(group.keys(given), group.keys(rows))
        folds: Folds = Blocks(np.arange(len(X)))
        scope = scope_of_single_rows(self.schema, X)
        is_scored = np.ones(len(wanted), bool)
        if hold_out is not None:
            checked = check_hold_out(hold_out, self.schema)
            folds, is_scored, scope = checked.plan(X, wanted, np.ones((len(X), 1)))
        predicted = np.unique(wanted[is_scored])
        with serial_blas():
            mean, variance = group.held_out(folds, predicted)
        found = {}
        for place, output in enumerate(group.outputs):
            is_own = is_scored & ~np.isnan(Y[wanted, place])
            own = wanted[is_own]
            y = self.models[output].from_latent_scale(Y[own, place])
            at = predicted.searchsorted(own)
            outcomes = y, known[own, place], np.ones_like(y), np.zeros_like(y)
            scored = Predicted(X[own], *outcomes, mean[at, place], variance[at, place].clip(0))
            scored = scored.of_training(self.models[output])
            found[output] = LeftOut(scored, is_own, is_in_order=True, scope=scope)
        return found

    def state(self) -> dict[str, Any]:
        groups = [{"kind": group.kind, "state": group.state()} for group in self.groups]
        for output, model in self.alone.items():
            groups.append({"kind": "alone", "state": {"output": output, "model": state_of(model)}})
        state = self.__getstate__()
        del state["alone"]
        return state | {
            **{name: asdict(state[name]) for name in ("schema", "gaps", "extent", "record")},
            "groups": groups,
            "warps": [warp and warp.name for warp in self.warps],
            "calibrations": [one and asdict(one) for one in self.calibrations],
        }


def in_y_units(model: FittedModel, latent: Latent, values: Any) -> Any:
    """`FittedModel.in_y_units` for a joined output."""
    return model.in_y_units(values, model.observed(latent.mean, latent.variance, {}, latent.shape))


def _observed(
    model: FittedModel, latent: Latent, extras: Extras, errors: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Observations (q, s) of a joined output, from its stationary errors without the known noise.

    With a calibration, each moves to the same quantile of the calibrated distribution.
    """
    mean, variance, shape = latent
    known = np.reshape(extras.get("noise_var", model.mean_noise_var), (-1, 1))
    added = np.sqrt(known) * rng.standard_normal(errors.shape)
    if model.unasked is not None and known.any():
        return _observed(model, latent, {"noise_var": 0 * mean}, errors, rng) + added
    errors = errors + added
    if model.calibration is None:
        return model.from_latent_scale(mean[:, None] + errors)
    std = np.sqrt(variance + model.with_shape(mean, variance, extras, shape).noise)
    predictive = model.observed(mean, variance, extras, shape)
    return np.column_stack([predictive.quantile(special.ndtr(one / std)) for one in errors.T])
