"""The course of a fit to several outputs: each alone, then those that are related together."""

from dataclasses import dataclass, field, replace

import numpy as np
import torch
from scipy import stats
from sklearn.exceptions import ConvergenceWarning

from scalegp._data.extent import Extent
from scalegp._data.fill_values import is_code
from scalegp._data.gaps import Gaps
from scalegp._data.rows import ArrayRows
from scalegp._data.scaling import Scaling
from scalegp._data.schema import Schema
from scalegp._data.target import TargetTransform
from scalegp._data.warp import Warp
from scalegp._model.fitted import FitRecord, FittedModel
from scalegp._model.settings import Settings, pose_problem, with_features
from scalegp._model.tables import encoded, with_ranges
from scalegp._model.training import fit_model
from scalegp._model.transforms import choose_warp
from scalegp._numerics.parameters import as_tensor
from scalegp._outputs.cokriging import CoKriging, Coregionalisation, Trends, as_correlation
from scalegp._outputs.components import fit_components
from scalegp._outputs.group import Alone, Group
from scalegp._outputs.mixing import learn_mixing
from scalegp._outputs.model import SeveralOutputs
from scalegp._outputs.relations import related_outputs, values_at
from scalegp._outputs.table import OutputTable, transformed_outputs
from scalegp._runtime.checkpoint import Checkpoint
from scalegp._runtime.memory import require_matrix
from scalegp._selection import thresholds
from scalegp._selection.codes import several_scores
from scalegp.backends import Exact, Vecchia
from scalegp.backends._base import Backend
from scalegp.backends._problem import SAMPLE_ROWS
from scalegp.kernels._covariance import Context, Covariance
from scalegp.kernels._inspection import restarted
from scalegp.kernels._kernel import bind


def encoded_table(
    schema: Schema, table: OutputTable, settings: Settings
) -> tuple[Schema, OutputTable]:
    """From a table of cells to one of features, which all the outputs share."""
    has_gaps = bool(np.isnan(table.X).any())
    extremes = np.array([np.nanmin(table.Y, 0), np.nanmax(table.Y, 0)])
    for output in np.flatnonzero(is_code(extremes).any(0)).tolist():
        with_ranges(schema, replace(table.rows_of(output), has_gaps=has_gaps), settings)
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
    choices: list[str] = field(default_factory=list)
    warnings: list[Warning] = field(default_factory=list)
    log_evidence: float = 0.0
    converged: bool = True

    def __post_init__(self) -> None:
        self.seed = self.settings[0].seed
        sample = ArrayRows(self.table.X, self.table.X[:, 0]).sample(
            thresholds.TABLE_SAMPLE, self.seed
        )
        self.gaps = Gaps.of(sample.X.numpy(), self.schema.features)
        self.X = self.gaps.filled(self.table.X)

    def _fit(self, label: str, rows: ArrayRows, settings: Settings) -> FittedModel:
        checkpoint = self.checkpoint.within(label)
        try:
            model, found = fit_model(self.schema, rows, settings, checkpoint, self.gaps)
        except ValueError as error:
            raise type(error)(f"{label}: {error}") from error
        self.warnings += [type(warning)(f"{label}: {warning}") for warning in found]
        self.converged &= model.record.converged
        return model

    def _joint_backend(self, models: list[FittedModel], n_cells: int) -> Backend:
        backend = self.settings[0].backend
        if backend is None and n_cells <= thresholds.EXACT_CELLS:
            return Exact()
        if backend is None:
            keeps_rows = any(model.backend._keeps_rows for model in models)
            backend = Vecchia() if keeps_rows else type(models[0].backend)()
        if isinstance(backend, Vecchia) and backend.n_predict_neighbors is None:
            return backend._changed(n_predict_neighbors=thresholds.NEIGHBOURS_AN_OUTPUT)
        return backend

    def _start_correlation(
        self, models: list[FittedModel], X: np.ndarray, Y: np.ndarray
    ) -> np.ndarray:
        """Of each pair, in the rows of the later one, where the earlier one is known better."""
        size = len(models)
        correlation = np.eye(size)
        for later in range(1, size):
            rows = np.flatnonzero(~np.isnan(Y[:, later]))
            rows = rows[:: max(len(rows) // SAMPLE_ROWS, 1)]
            values = values_at(models, X[rows], Y[rows])
            centred = values - values.mean(0)
            correlation[later, :later] = as_correlation(centred.T @ centred)[later, :later]
        variances, axes = np.linalg.eigh(correlation)
        return as_correlation(axes * variances.clip(thresholds.LEAST_OWN_SHARE) @ axes.T)

    def _together(self, outputs: list[int], alone: list[FittedModel], Y: np.ndarray) -> CoKriging:
        outputs = sorted(outputs, key=lambda output: -alone[output].count)
        models = [alone[output] for output in outputs]
        settings = self.settings[outputs[0]]
        rows = np.flatnonzero(~np.isnan(Y[:, outputs]).all(axis=1))
        X, Y = self.X[rows], Y[rows][:, outputs]
        of_gaps = [np.isnan(self.table.X[rows]) @ model.gap_law.noise for model in models]
        known = self.table.known[rows][:, outputs] + np.column_stack(of_gaps)

        schema = self.schema
        scaling = Scaling.of(ArrayRows(X, np.zeros(len(X))), None, schema.geographic, schema.names)
        scaling = replace(
            with_features(scaling, schema), target=TargetTransform(), device=settings.device
        )
        trends = Trends.of(models, scaling)
        cells = trends.cells(scaling.encode(as_tensor(X)), Y, known)
        sample = cells.take(np.random.default_rng(self.seed).permutation(len(X))[:SAMPLE_ROWS])
        # Each of very many length scales is left as its own output found it.
        learns = settings.optimize and len(schema.features) < thresholds.TUNING.wide_from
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
            np.array([model.noise / model.target.variance_unit for model in models]),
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

    def by_groups(self) -> tuple[list[Group], list[Warp | None]]:
        table = self.table
        backend = self.settings[0].backend
        if backend is not None and not backend._joins_outputs:
            raise ValueError(
                f'The {backend.name} backend cannot model outputs together. Use backend="auto", or '
                "fit a model to each output."
            )
        alone = [
            self._fit(f"Output {name!r}", table.rows_of(output), self.settings[output])
            for output, name in enumerate(table.names)
        ]
        self.log_evidence = sum(model.log_evidence for model in alone)
        warps = [model.warp for model in alone]
        Y = transformed_outputs(table.Y, warps)
        groups: list[Group] = []
        for outputs in related_outputs(alone, self.X, Y, self.seed):
            if len(outputs) > 1:
                groups.append(self._together(outputs, alone, Y))
            else:
                groups.append(Alone(outputs[0], alone[outputs[0]]))
                self.choices.append(f"The output {table.names[outputs[0]]} is modelled alone.")
        return groups, warps

    def _shared_warps(self) -> list[Warp | None]:
        """A pilot for each of very many outputs would cost more than the fit."""
        Y = self.table.Y
        wanted = [settings.transform for settings in self.settings]
        chosen = None
        if "auto" in wanted and Y.min() > 0:
            varies = np.flatnonzero(np.ptp(Y, axis=0) > 1e-9 * Y.max(0))
            skews = stats.skew(Y[:, varies])
            typical = varies[skews.argsort()[len(varies) // 2]] if len(varies) else 0
            settings = replace(self.settings[0], transform="auto")
            chosen, _ = choose_warp(self.schema, ArrayRows(self.X, Y[:, typical]), settings)
            chosen = chosen if chosen and Y.max() < chosen.highest else None
        return [chosen if kind == "auto" else Warp(kind) if kind else None for kind in wanted]

    def by_components(self) -> tuple[list[Group], list[Warp | None]]:
        require_matrix(*self.table.Y.shape, copies=8, what="The outputs", remedy="Use fewer rows.")
        warps = self._shared_warps()
        Y = transformed_outputs(self.table.Y, warps)
        given = self.settings[0]
        about_zero = replace(
            given, trend="known", known_mean=0.0, transform=None, trend_columns=None
        )
        linear = replace(given, trend="constant" if given.trend == "known" else given.trend)
        problem = pose_problem(self.schema, ArrayRows(self.X, Y[:, 0]), linear, Checkpoint())

        def fit(component: int, scores: np.ndarray) -> FittedModel:
            n_warnings = len(self.warnings)
            converged = self.converged
            model = self._fit(f"Component {component + 1}", ArrayRows(self.X, scores), about_zero)
            if component:
                # A later component may well be noise, and is then not used.
                del self.warnings[n_warnings:]
                self.converged = converged
            return model

        group = fit_components(self.X, Y, (problem.trend, problem.scaling), given.known_mean, fit)
        self.log_evidence = group.log_evidence + _log_jacobian(self.table.Y, warps)
        self.choices.append(group.in_words())
        return [group], warps


def _log_jacobian(Y: np.ndarray, warps: list[Warp | None]) -> float:
    pairs = zip(Y.T, warps, strict=True)
    return float(sum(warp.log_slope(y[y > 0]).sum() for y, warp in pairs if warp is not None))


def _suits_components(table: OutputTable, settings: list[Settings]) -> bool:
    """They are in units of their own, in which no number of the user's can be held."""
    is_learned = all(one.optimize and one.noise is None for one in settings)
    has_one_kernel = all(one.kernel is settings[0].kernel for one in settings)
    is_complete = table.is_measured.all() and not table.known.any()
    are_many = len(table.names) > thresholds.MOST_OUTPUTS_APART
    return bool(are_many and is_complete and is_learned and has_one_kernel)


def fit_outputs(
    schema: Schema, table: OutputTable, settings: list[Settings], checkpoint: Checkpoint
) -> tuple[SeveralOutputs, list[Warning]]:
    """The model of a table of features, and what to warn about."""
    course = _Course(schema, table, settings, checkpoint)
    with torch.enable_grad():
        fit = course.by_components if _suits_components(table, settings) else course.by_groups
        groups, warps = fit()
    checkpoint.flush()
    counts = table.is_measured.sum(0)
    model = SeveralOutputs(
        schema=schema,
        names=table.names,
        groups=groups,
        warps=warps,
        gaps=course.gaps,
        extent=Extent.of(ArrayRows(course.X, np.zeros(len(course.X))), schema.geographic),
        counts=counts,
        mean_noise_var=(table.known * table.is_measured).sum(0) / counts,
        log_evidence=course.log_evidence,
        record=FitRecord(course.converged, np.array([course.log_evidence]), course.choices),
    )
    return model, course.warnings
