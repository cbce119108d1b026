"""`SeveralOutputs`: a `FittedModel` for each output, and the groups in which some are joined.

An output that stands alone is the model that it would be by itself. The model of a joined output
has no posterior of its own. Its `Group` supplies the latent moments, and from there on it is like
any other: it adds the noise, the transform and the calibration, and its rows are scored alike.
"""

from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass, fields, replace
from functools import cached_property, partial
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from scipy import special
from torch import Tensor

from scalegp._model.fitted import FitRecord, FittedModel, in_chunks, require_finite
from scalegp._model.parts import Joint, Latent, Outputs, Part, Term
from scalegp._model.state import state_of
from scalegp._model.summary import describe_backend, describe_columns, laid_out
from scalegp._numerics.parameters import as_tensor
from scalegp._outputs.table import OutputTable, transformed_noises, transformed_outputs
from scalegp._runtime.devices import serial_blas
from scalegp._runtime.memory import require_matrix
from scalegp._search.local_scale import Shape
from scalegp._table.encoding import Gaps
from scalegp._table.rows import Extras
from scalegp._table.scaling import Extent, Scaling, TargetTransform, Warp
from scalegp._table.schema import Schema
from scalegp._table.trend import Trend
from scalegp._validation.calibration import Calibration
from scalegp._validation.folds import Folds
from scalegp.backends._base import Backend, Paths
from scalegp.backends._problem import Prior
from scalegp.backends._pseudo_observations import PseudoObservations
from scalegp.kernels._covariance import Covariance
from scalegp.kernels._inspection import in_one_line

FEWER_POINTS = "Use return_std=True, which works in chunks, or pass fewer points."
_MOST_LISTED = 16


class GroupRows(NamedTuple):
    """Complete features (n, D); transformed targets (n, b), NaN if missing; their known noises."""

    X: np.ndarray
    Y: np.ndarray
    known: np.ndarray


def require_covariance(n_points: int, n_rows: int, n_columns: int) -> None:
    what = f"The covariance of {n_points:,} points"
    require_matrix(n_rows, n_columns, copies=5, what=what, remedy=FEWER_POINTS)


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


def prior_without_trend(kernel: Any, noise: float, scaling: Scaling) -> Prior:
    return Prior.held(kernel, noise, Trend(as_tensor(np.ones((1, 0)))), scaling)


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
    def terms(self) -> list[tuple[Covariance, np.ndarray]]:
        """The covariance and the loadings of each `Term` of the prior."""

    @abstractmethod
    def correlation(self) -> np.ndarray:
        """Of the latent functions, (b, b)."""

    @abstractmethod
    def mean(self, points: Tensor) -> Tensor:
        """The latent mean (q, b)."""

    @abstractmethod
    def marginals(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """The same with the latent variance."""

    @abstractmethod
    def joint_at(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """The mean (..., q, b) and the covariance (..., q, b, q, b) at (..., q, d)."""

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
    def background(self) -> np.ndarray | None:
        """As for `FittedModel`."""

    @abstractmethod
    def held_out(self, folds: Folds, predicted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The latent moments (q, b) of what was measured in some rows, each without its fold."""

    @abstractmethod
    def with_rows(self, rows: GroupRows) -> "Group":
        """Given more rows, with all that was learned held."""

    @abstractmethod
    def state(self) -> dict[str, Any]:
        """What its class's `restore` rebuilds it from."""

    def moments(self, points: Tensor, as_new: bool) -> Tensor:
        """(q, 3, b): the `marginals`, and the share of the noise that is unknown."""
        mean, variance = self.marginals(points)
        return torch.stack([mean, variance, torch.ones_like(mean)], 1)

    def with_all_rows(self, given: GroupRows | None) -> "Group":
        """Ready for `held_out`. If its file held no rows, those `given` must be all of them."""
        return self

    def at(self, function: Any, X: np.ndarray) -> np.ndarray:
        """A function of points, in chunks."""
        return in_chunks(function, X, self.scaling, self.width)


@dataclass(frozen=True, eq=False)
class Joined(Part):
    """The outputs of a `group`."""

    group: Group

    @property
    def posterior(self) -> Group:
        return self.group

    @property
    def target(self) -> TargetTransform:
        return TargetTransform()

    @property
    def background(self) -> np.ndarray | None:
        return self.group.background()

    def latent_means(self, X: np.ndarray) -> np.ndarray:
        return self.group.at(self.group.mean, self.first.filled(X))

    def latents(
        self, X: np.ndarray, verbose: bool | str = False, *, as_new: bool = False
    ) -> list[Latent]:
        moments = self.group.at(lambda at: self.group.moments(at, as_new), self.first.filled(X))
        means, variances, shares = moments.transpose(1, 2, 0)
        variances = variances.clip(0) + self.imputation_variance(X).T
        uniform = Shape.uniform(len(X))
        shapes = [uniform._replace(noise_ratio=ratio) for ratio in np.sqrt(shares.clip(0))]
        return list(map(Latent, means, variances, shapes))

    def joints(
        self, X: np.ndarray, extras: list[Extras], new_levels: np.ndarray, what: str, remedy: str
    ) -> list[Joint]:
        with serial_blas():
            covariances = self.group.covariances(self.first.filled(X))
        require_finite(covariances)
        covariances, latents = (covariances + covariances.swapaxes(1, 2)) / 2, self.latents(X)
        for covariance, latent in zip(covariances, latents, strict=True):
            np.fill_diagonal(covariance, latent.variance)
        return list(map(FittedModel.observed_jointly, self.models, latents, covariances, extras))

    def draws(
        self,
        X: np.ndarray,
        extras: list[Extras] | None,
        new_levels: np.ndarray,
        n_samples: int,
        rng: np.random.Generator,
    ) -> list[np.ndarray]:
        with serial_blas():
            errors = self.group.errors(self.first.filled(X), n_samples, rng)
        of_gaps = np.sqrt(self.imputation_variance(X))[..., None]
        errors += of_gaps * rng.standard_normal(errors.shape)
        each = self.models, self.latents(X)
        if extras is None:
            return list(map(_function, *each, errors.swapaxes(0, 1)))
        errors += self.group.noises(self.first.filled(X), n_samples, rng)
        return list(map(partial(_observed, rng=rng), *each, errors.swapaxes(0, 1), extras))

    def trends(self, X: np.ndarray) -> np.ndarray:
        return self.group.at(self.group.trend, self.first.filled(X))

    @torch.no_grad()
    def prior_terms(self, X: np.ndarray) -> list[Term]:
        points = self.group.scaling.encode(as_tensor(X))
        return [(k.matrix(points, points).cpu().numpy(), mix) for k, mix in self.group.terms()]

    def noise_covariance(self) -> np.ndarray:
        return self.group.noise_root.T @ self.group.noise_root

    def rows_in(self, table: OutputTable) -> tuple[GroupRows, np.ndarray]:
        """The table's rows that have any of its outputs, and a mask of them."""
        has_any = np.count_nonzero(table.is_measured[:, self.outputs], axis=1) > 0
        own, warps = np.ix_(has_any, np.array(self.outputs)), [one.warp for one in self.models]
        known = transformed_noises(table.Y[own], table.known[own], warps)
        Y = transformed_outputs(table.Y[own], warps)
        return GroupRows(self.first.filled(table.X[has_any]), Y, known), has_any


def _function(model: FittedModel, latent: Latent, errors: np.ndarray) -> np.ndarray:
    """Draws (q, s) of a joined output's function, from its stationary errors."""
    mean, variance, shape = latent
    values = mean[:, None] + model.final_shape(variance, shape).latent_ratio[:, None] * errors
    return model.in_y_units(values, model.observed(mean, variance, {}, shape))


def _observed(
    model: FittedModel, latent: Latent, errors: np.ndarray, extras: Extras, rng: np.random.Generator
) -> np.ndarray:
    """Its observations (q, s), from errors that include all the noise but the known one.

    With a calibration, each moves to the same quantile of the calibrated distribution.
    """
    mean, variance, shape = latent
    known = np.reshape(extras.get("noise_var", model.mean_noise_var), (-1, 1))
    added = np.sqrt(known) * rng.standard_normal(errors.shape)
    if model.unasked is not None and known.any():
        return _observed(model, latent, errors, {"noise_var": 0 * mean}, rng) + added
    errors = errors + added
    if model.calibration is None:
        return model.from_latent_scale(mean[:, None] + errors)
    std = np.sqrt(variance + model.with_shape(mean, variance, extras, shape).noise)
    predictive = model.observed(mean, variance, extras, shape)
    return np.column_stack([predictive.quantile(special.ndtr(one / std)) for one in errors.T])


@dataclass(frozen=True, eq=False, kw_only=True)
class SeveralOutputs(Outputs):
    """It never changes.

    Attributes:
        alone: The models of the outputs that are in none of the `groups`, by position.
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

    def _joined(self, group: Group) -> Joined:
        origin = as_tensor(np.zeros((1, len(group.scaling.centre))))
        centres, noises = group.trend(origin.to(group.scaling.device))[0], group.noise_root**2
        Y = group.rows().Y
        ranges = np.column_stack([end.reduce(Y, initial=np.nan) for end in (np.fmin, np.fmax)])

        def model_of(place: int, output: int) -> FittedModel:
            target = TargetTransform(float(centres[place]), float(group.scales[place]))
            scaling, warp = replace(group.scaling, target=target), self.warps[output]
            prior = prior_without_trend(group.kernels[place], noises[:, place].sum(), scaling)
            y_range = warp.inverse(ranges[place]) if warp else ranges[place]
            return FittedModel(
                schema=self.schema.for_target(y_range),
                pseudo=PseudoObservations(prior, functions=[], log_evidence=0.0),
                backend=group.backend,
                extent=self.extent,
                record=self.record,
                mean_noise_var=float(self.mean_noise_var[output]),
                calibration=self.calibrations[output],
                warp=warp,
                gaps=self.gaps,
            )

        return Joined(group.outputs, [model_of(*one) for one in enumerate(group.outputs)], group)

    @cached_property
    def joined(self) -> list[Joined]:
        return list(map(self._joined, self.groups))

    @property
    def parts(self) -> list[Part]:
        return [*(Part([output], [model]) for output, model in self.alone.items()), *self.joined]

    @cached_property
    def models(self) -> list[FittedModel]:
        return super().models

    @property
    def count(self) -> int:
        """Of the training rows of the output that has most."""
        return int(self.counts.max())

    @property
    def kernel(self) -> list[Any]:
        return [model.kernel for model in self.models]

    @property
    def backend(self) -> Backend:
        """That of the largest group."""
        return max(self.groups, key=lambda one: len(one.outputs), default=self.models[0]).backend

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

    def summary(self) -> str:
        listed, names = self.models[:_MOST_LISTED], self.names
        others = self.correlation() - np.eye(len(names))
        lines = [("Data", f"{self.schema.n_columns} inputs and {len(names):,} outputs")]
        lines += [("Column", line) for line in describe_columns(self.schema, None)]
        for output, one in enumerate(listed):
            words = [f"{self.counts[output]:,} rows"]
            words += [f"noise std {one.noise**0.5:.4g}"] if one.likelihood._has_noise else []
            words += [] if one.warp is None else [f"transform {one.warp.kind}"]
            words += [] if one.local is None else ["local error bars"]
            words += [] if one.calibration is None else ["calibrated"]
            if others[output].any():
                closest = abs(others[output]).argmax()
                words.append(f"correlation {others[output, closest]:.2f} with {names[closest]}")
            lines.append(("Output", f"{names[output]}: {', '.join(words)}"))
        if n_more := len(names) - len(listed):
            lines.append(("Output", f"and {n_more:,} more"))
        lines += dict.fromkeys(("Backend", describe_backend(one.backend)) for one in listed)
        lines += dict.fromkeys(("Kernel", in_one_line(one.kernel)) for one in listed)
        return laid_out(lines, self.log_evidence, self.record)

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
