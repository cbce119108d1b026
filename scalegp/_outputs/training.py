"""Where a `SeveralOutputs` comes from: a fit, or a file.

A fit takes each output alone, and then joins those that are related.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from scipy import stats
from sklearn.exceptions import ConvergenceWarning

from scalegp._model.choosing import choose_warp
from scalegp._model.fitted import FitRecord, FittedModel
from scalegp._model.preparation import Settings, encoded, pose_problem, with_ranges
from scalegp._model.state import model_from, scaling_from
from scalegp._model.training import fit_up_to_error_bars
from scalegp._numerics.parameters import as_tensor
from scalegp._outputs.cokriging import CoKriging, Coregionalisation, Trends
from scalegp._outputs.components import Components, fit_components
from scalegp._outputs.mixing import learn_mixing, noise_for_exact_gp, related_outputs
from scalegp._outputs.model import Group, GroupRows, SeveralOutputs, as_correlation
from scalegp._outputs.table import OutputTable, transformed_noises, transformed_outputs
from scalegp._runtime.memory import require_matrix
from scalegp._runtime.progress import Checkpoint
from scalegp._search.error_bars import ErrorBars
from scalegp._search.features import TABLE_SAMPLE, several_scores
from scalegp._search.starts import PILOT_ROWS
from scalegp._table.arrays import require_same_order
from scalegp._table.dask_rows import is_dask
from scalegp._table.encoding import Gaps
from scalegp._table.fill_values import is_code
from scalegp._table.opening import training_cells
from scalegp._table.rows import ArrayRows, Extras
from scalegp._table.scaling import Extent, Scaling, Warp
from scalegp._table.schema import Schema
from scalegp._validation.calibration import Calibration
from scalegp.backends import Exact, Vecchia
from scalegp.backends._base import Backend
from scalegp.backends._problem import SAMPLE_ROWS
from scalegp.kernels._covariance import Context, Covariance
from scalegp.kernels._inspection import restarted
from scalegp.kernels._kernel import bind

_LastStep = Callable[[ErrorBars], tuple[FittedModel, list[Warning]]]
_FEWEST_VALUES = 2
# Beyond this many, complete outputs are not fitted one by one.
_MOST_OUTPUTS_APART = 16
# They count as complete while no more than this share of their values is missing.
_MOST_MISSING_SHARE = 0.1
# At the start, at least this share of an output's variance is its own.
_LEAST_OWN_SHARE = 0.02
# The exact GP conditions on this many cells in a second or two.
_EXACT_CELLS = 6000
_NEIGHBOURS_AN_OUTPUT = 40
_MOST_RELEARNED = 20  # columns


@contextmanager
def naming(label: str) -> Iterator[None]:
    """Says in an error which output it is about."""
    try:
        yield
    except ValueError as error:
        raise type(error)(f"{label}: {error}") from error


def require_in_memory(X: Any) -> None:
    if is_dask(X):
        raise ValueError("Several outputs need rows in memory. Call compute() on X and y.")


def read_table(
    X: Any, y: Any, extras: Extras, settings: Settings, geographic: bool
) -> tuple[Schema, OutputTable]:
    """The schema, which has no encoding yet, and the table of cells."""
    require_in_memory(X)
    require_same_order(X, y, "y")
    listed = settings.categorical
    schema, cells = training_cells("GPRegressor", X, geographic=geographic, categorical=listed)
    table = OutputTable.of(cells, y, extras)
    for name, count in zip(table.names, table.is_measured.sum(0), strict=True):
        if count < min(_FEWEST_VALUES, len(cells)):
            raise ValueError(
                f"The output {name!r} has {count} measured value(s), and needs at least "
                f"{_FEWEST_VALUES}. Leave it out."
            )
    return schema, table


def encoded_table(
    schema: Schema, table: OutputTable, settings: Settings
) -> tuple[Schema, OutputTable]:
    """From a table of cells to one of features, which all the outputs share."""
    has_gaps = bool(np.isnan(table.X).any())
    extremes = np.array([np.nanmin(table.Y, 0), np.nanmax(table.Y, 0)])
    for output in np.flatnonzero(is_code(extremes).any(0)).tolist():
        with_ranges(schema, table.rows_of(output), settings)
    # Each row's number stands in for its y, and leads to its scores.
    raw = ArrayRows(table.X, np.arange(len(table.X)), has_gaps=has_gaps)
    schema, rows = encoded(schema, raw, settings, lambda: several_scores(table.Y))
    return schema, replace(table, X=rows.reservoir.X)


@dataclass
class _Course:
    """One fit. `settings` has one entry for each output."""

    schema: Schema
    table: OutputTable
    settings: list[Settings]
    checkpoint: Checkpoint
    alone: dict[int, FittedModel] = field(default_factory=dict)
    groups: list[Group] = field(default_factory=list)
    choices: list[str] = field(default_factory=list)
    warnings: list[Warning] = field(default_factory=list)
    log_evidence: float = 0.0
    converged: bool = True

    def __post_init__(self) -> None:
        self.seed = self.settings[0].seed
        sample = ArrayRows(self.table.X, self.table.X[:, 0]).sample(TABLE_SAMPLE, self.seed)
        self.gaps = Gaps.of(sample.X.numpy(), self.schema.features)
        self.X = self.gaps.filled(self.table.X)

    def _learn(self, label: str, rows: ArrayRows, settings: Settings) -> _LastStep:
        with naming(label):
            ranges = with_ranges(self.schema, rows, settings).ranges
            schema = self.schema if ranges is None else self.schema.for_target(ranges[-1])
            gaps = None if schema.encoding is None else self.gaps
            return fit_up_to_error_bars(schema, rows, settings, self.checkpoint.within(label), gaps)

    def _note(self, label: str, model: FittedModel, found: list[Warning]) -> None:
        self.warnings += [type(warning)(f"{label}: {warning}") for warning in found]
        self.converged &= model.record.converged

    def _joint_backend(self, models: list[FittedModel], n_cells: int) -> Backend:
        backend = self.settings[0].backend
        if backend is None and n_cells <= _EXACT_CELLS:
            return Exact()
        if backend is None:
            keeps_rows = any(model.backend._keeps_rows for model in models)
            backend = Vecchia() if keeps_rows else type(models[0].backend)()
        if isinstance(backend, Vecchia) and backend.n_predict_neighbors is None:
            return backend._changed(n_predict_neighbors=_NEIGHBOURS_AN_OUTPUT)
        return backend

    def _start_noise(self, model: FittedModel, X: np.ndarray, y: np.ndarray) -> float:
        """In the output's internal units."""
        rows = np.flatnonzero(~np.isnan(y))
        rows = rows[:: max(len(rows) // PILOT_ROWS, 1)]
        is_given = self.settings[0].noise is not None
        noise = model.noise if is_given else noise_for_exact_gp(model, X[rows], y[rows])
        return noise / model.target.variance_unit

    def _start_correlation(
        self, models: list[FittedModel], X: np.ndarray, Y: np.ndarray
    ) -> np.ndarray:
        """Of each pair, in the rows of the later one, where the earlier one is known better."""
        size = len(models)
        correlation = np.eye(size)
        for later in range(1, size):
            rows = np.flatnonzero(~np.isnan(Y[:, later]))
            rows = rows[:: max(len(rows) // SAMPLE_ROWS, 1)]
            values = Y[rows]
            for model, column in zip(models, values.T, strict=True):
                if (missing := np.isnan(column)).any():
                    column[missing] = model.latent_mean(X[rows[missing]])
            centred = values - values.mean(0)
            correlation[later, :later] = as_correlation(centred.T @ centred)[later, :later]
        variances, axes = np.linalg.eigh(correlation)
        return as_correlation(axes * variances.clip(_LEAST_OWN_SHARE) @ axes.T)

    def _together(self, outputs: list[int], alone: list[FittedModel], Y: np.ndarray) -> CoKriging:
        outputs = sorted(outputs, key=lambda output: -alone[output].count)
        models = [alone[output] for output in outputs]
        settings = self.settings[outputs[0]]
        rows = np.flatnonzero(~np.isnan(Y[:, outputs]).all(axis=1))
        X, Y = self.X[rows], Y[rows][:, outputs]
        of_gaps = [np.isnan(self.table.X[rows]) @ model.imputer.noise for model in models]
        known = transformed_noises(self.table.Y, self.table.known, [one.warp for one in alone])
        known = known[rows][:, outputs] + np.column_stack(of_gaps)

        schema = self.schema
        inputs = Scaling.of(ArrayRows(X, np.zeros(len(X))), None, schema.geographic, schema.names)
        scaling = scaling_from(vars(inputs), schema, settings.device)
        trends = Trends.of(models, scaling)
        cells = trends.cells(scaling.encode(as_tensor(X)), Y, known)
        sample = cells.take(np.random.default_rng(self.seed).permutation(len(X))[:SAMPLE_ROWS])
        # Each of very many length scales is left as its own output found it.
        learns = settings.optimize and len(schema.features) < _MOST_RELEARNED
        given = [self.settings[output].kernel for output in outputs]

        def bound() -> list[Covariance]:
            covariances = []
            for kernel, model, z in zip(given, models, sample.Z.T, strict=True):
                own = sample.X.cpu(), z.nan_to_num().cpu()
                context = Context(scaling, own, learn=learns, unit=model.target.variance_unit)
                covariances.append(bind(restarted(kernel, kernel, model.kernel), context))
            return covariances

        mixing, gain = learn_mixing(
            cells,
            bound,
            np.array([self._start_noise(one, X, y) for one, y in zip(models, Y.T, strict=True)]),
            self._start_correlation(models, X, Y),
            learns_noise=settings.noise is None,
            may_share=all(kernel is given[0] for kernel in given),
            seed=self.seed,
            checkpoint=self.checkpoint.within(f"outputs {outputs}"),
        )

        names = ", ".join(str(self.table.names[output]) for output in sorted(outputs))
        self.choices.append(
            f"The outputs {names} are modelled together with {len(mixing.kernels)} kernel(s), "
            f"which raises the log evidence by about {gain:,.0f}."
        )
        self.log_evidence += gain
        if not mixing.converged:
            self.converged = False
            self.warnings.append(
                ConvergenceWarning(f"How the outputs {names} mix was still improving at the end.")
            )
        # Each kernel is in the units of its own output.
        loadings = as_tensor(mixing.loadings) / trends.scales[: len(mixing.kernels)]
        metrics = [model.kernel for model in models]
        prior = Coregionalisation(mixing.kernels, loadings, as_tensor(mixing.noise), metrics)
        backend = self._joint_backend(models, int(np.count_nonzero(~np.isnan(Y))))
        return CoKriging(outputs, schema, scaling, trends, prior, cells, backend, self.seed)

    def _related(self, models: list[FittedModel], Y: np.ndarray) -> list[list[int]]:
        """The groups of two or more. Only Gaussian rows with uniform error bars can be stacked."""
        settings = self.settings[0]
        can_join = [output for output, model in enumerate(models) if model.pseudo.is_gaussian]
        has_solver = settings.backend is None or settings.backend._joins_outputs
        if len(can_join) < 2 or settings.error_bars == "local" or not has_solver:
            return []
        found = related_outputs([models[i] for i in can_join], self.X, Y[:, can_join], self.seed)
        return [[can_join[place] for place in group] for group in found if len(group) > 1]

    def by_groups(self) -> list[Warp | None]:
        labels = [f"Output {name!r}" for name in self.table.names]
        last_steps = [
            self._learn(label, self.table.rows_of(output), self.settings[output])
            for output, label in enumerate(labels)
        ]
        uniform = [finish("uniform") for finish in last_steps]
        models = [model for model, _ in uniform]
        warps = [model.warp for model in models]
        Y = transformed_outputs(self.table.Y, warps)
        self.groups = [self._together(outputs, models, Y) for outputs in self._related(models, Y)]
        joined = {output for group in self.groups for output in group.outputs}
        for output, (model, found) in enumerate(uniform):
            if output not in joined:
                model, found = last_steps[output](self.settings[output].error_bars)
                self.alone[output] = model
                self.choices.append(f"The output {self.table.names[output]} is modelled alone.")
            self._note(labels[output], model, found)
            self.log_evidence += model.log_evidence
        return warps

    def _shared_warps(self) -> list[Warp | None]:
        """A pilot for each of very many outputs would cost more than the fit."""
        Y = np.where(self.table.is_measured, self.table.Y, np.nanmedian(self.table.Y, axis=0))
        wanted = [settings.transform for settings in self.settings]
        chosen = None
        if "auto" in wanted and Y.min() > 0:
            varies = np.flatnonzero(np.ptp(Y, axis=0) > 1e-9 * Y.max(0))
            skews = stats.skew(Y[:, varies])
            typical = varies[skews.argsort()[len(varies) // 2]] if len(varies) else 0
            settings = replace(self.settings[0], transform="auto")
            chosen = choose_warp(self.schema, ArrayRows(self.X, Y[:, typical]), settings).warp
            chosen = chosen if chosen and Y.max() < chosen.highest else None
        return [chosen if kind == "auto" else Warp.named(kind) for kind in wanted]

    def by_components(self) -> list[Warp | None]:
        require_matrix(*self.table.Y.shape, copies=8, what="The outputs", remedy="Use fewer rows.")
        warps = self._shared_warps()
        has_any = self.table.is_measured.any(axis=1)
        X, Y = self.X[has_any], transformed_outputs(self.table.Y[has_any], warps)
        given = self.settings[0]
        about_zero = replace(
            given, trend="known", known_mean=0.0, transform="none", trend_columns=None
        )
        linear = replace(given, trend="constant" if given.trend == "known" else given.trend)
        problem = pose_problem(self.schema, ArrayRows(X, np.nansum(Y, 1)), linear, Checkpoint())

        def fit(component: int, X: np.ndarray, scores: np.ndarray) -> FittedModel:
            label = f"Component {component + 1}"
            model, found = self._learn(label, ArrayRows(X, scores), about_zero)("uniform")
            # A later component may well be noise, and is then not used.
            if component == 0:
                self._note(label, model, found)
            return model

        rows, trend_at = GroupRows(X, Y, np.zeros(Y.shape)), (problem.trend, problem.scaling)
        group, log_evidence = fit_components(rows, trend_at, given.known_mean, fit)
        self.groups = [group]
        self.log_evidence = log_evidence + _log_jacobian(self.table.Y, warps)
        self.choices.append(group.in_words())
        return warps


def _log_jacobian(Y: np.ndarray, warps: list[Warp | None]) -> float:
    pairs = zip(Y.T, warps, strict=True)
    return float(sum(warp.log_slope(y[y > 0]).sum() for y, warp in pairs if warp is not None))


def _suits_components(table: OutputTable, settings: list[Settings]) -> bool:
    """They are in units of their own, in which no number of the user's can be held."""
    is_learned = all(one.optimize and one.noise is None for one in settings)
    has_one_kernel = all(one.kernel is settings[0].kernel for one in settings)
    is_gaussian = settings[0].likelihood._conjugate and settings[0].error_bars != "local"
    is_plain = is_gaussian and not any(values.any() for values in table.extras.values())
    is_missing = ~table.is_measured[table.is_measured.any(axis=1)]
    lacks_few = is_missing.mean() <= _MOST_MISSING_SHARE
    is_complete = lacks_few and is_missing.mean(axis=0).max() <= 0.5
    are_many = len(table.names) > _MOST_OUTPUTS_APART
    return bool(are_many and is_complete and is_plain and is_learned and has_one_kernel)


def fit_outputs(
    schema: Schema, table: OutputTable, settings: list[Settings], checkpoint: Checkpoint
) -> tuple[SeveralOutputs, list[Warning]]:
    """The model of a table of features, and what to warn about."""
    course = _Course(schema, table, settings, checkpoint)
    with torch.enable_grad():
        fit = course.by_components if _suits_components(table, settings) else course.by_groups
        warps = fit()
    checkpoint.flush()
    counts = table.is_measured.sum(0)
    model = SeveralOutputs(
        schema=schema,
        names=table.names,
        alone=course.alone,
        groups=course.groups,
        warps=warps,
        calibrations=[None] * len(warps),
        measured=table.is_measured.astype(np.uint8),
        gaps=course.gaps,
        extent=Extent.of(ArrayRows(course.X, np.zeros(len(course.X))), schema.geographic),
        counts=counts,
        mean_noise_var=(table.known * table.is_measured).sum(0) / counts,
        log_evidence=course.log_evidence,
        record=FitRecord(course.converged, np.array([course.log_evidence]), course.choices),
    )
    return model, course.warnings


def outputs_from(contents: dict[str, Any], device: torch.device) -> SeveralOutputs:
    """From a file, whose model is `SeveralOutputs.state`."""
    state = contents["model"]
    schema = Schema.restore(state["schema"])
    alone, groups = {}, []
    for saved in state["groups"]:
        kind, own = saved["kind"], saved["state"]
        if kind == "alone":
            alone[own["output"]] = model_from(own["model"], device)
        else:
            restore = CoKriging.restore if kind == CoKriging.kind else Components.restore
            groups.append(restore(own, schema, device))
    parts: dict[str, Any] = {
        "schema": schema,
        "alone": alone,
        "groups": groups,
        "warps": [Warp.named(name) for name in state["warps"]],
        "calibrations": [one and Calibration(**one) for one in state["calibrations"]],
        "gaps": Gaps(**state["gaps"]),
        "extent": Extent(**state["extent"]),
        "record": FitRecord.restore(state["record"]),
    }
    return SeveralOutputs(**state | parts)
