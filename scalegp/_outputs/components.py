"""Many outputs that are nearly all measured in every row, as independent principal components.

    z(x) = sum_c v_c s_c(x)

(Higdon and others, 2008). A GP is fitted to a few of the components s_c. Every other one takes the
GP that predicts it best, scaled to its own size, which costs one more column in a solve; or it is
noise, if none does better than that. A missing value is filled in from the rest of its row, and
then counts as measured.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from scalegp._model.fitted import FittedModel, in_chunks
from scalegp._model.parts import mixed_draws
from scalegp._model.state import model_from, state_of
from scalegp._numerics.parameters import as_tensor
from scalegp._outputs.model import Group, GroupRows, as_correlation, require_covariance
from scalegp._table.rows import ArrayRows, Batch
from scalegp._table.scaling import Scaling
from scalegp._table.schema import Schema
from scalegp._table.trend import Trend
from scalegp._validation.folds import Blocks, Folds
from scalegp.backends._base import Means, Paths
from scalegp.backends._lowrank.backend import LowRank
from scalegp.backends._lowrank.posterior import WeightPosterior
from scalegp.backends._pseudo_observations import PseudoObservations
from scalegp.kernels._covariance import Covariance

# Components below this share of the first one's spread are rounding error.
_NEGLIGIBLE = 1e-7
# Each round of filling lets in the components down to this share of the last one's variance.
_ANNEALING = 0.6
_LAST_ROUNDS = 5
# The singular values of pure noise stay below about this multiple of their median.
_NOISE_EDGE = 2.5
_ARRAYS = "X", "Y", "slopes", "leftover", "scales"
# These principal components get a GP, until one of them is noise. Five fits keep the
# whole within ten times the cost of one.
_FITTED_COMPONENTS = (0, 1, 3, 9, 27)
_CHECKED_ROWS = 4000
_CLEAR_WIN = 2.0  # nats


@dataclass(frozen=True)
class Band:
    """The c components that share one GP.

    Attributes:
        scores: (n, c), their values in the rows that the group holds, in the GP's internal units.
        loadings: (c, t), which takes those to the outputs.
        variances: (c,), of the scores in the fit.
        pulls: With a fixed basis, `WeightPosterior.pulls` of all the scores.
    """

    model: FittedModel
    scores: np.ndarray
    loadings: np.ndarray
    variances: np.ndarray
    pulls: Tensor | None

    def means(self, X: np.ndarray) -> Means:
        """A function that gives the components' means. X are the features of the group's rows."""
        posterior = self.model.posterior
        if self.pulls is not None and isinstance(posterior, WeightPosterior):
            return posterior.means_of(self.pulls.to(self.model.scaling.device))
        rows = _internal_rows(self.model, X, self.scores[:, 0])
        return self.model.pseudo.functions[0].means_for(rows, as_tensor(self.scores).to(rows.X))

    def given(self, X: np.ndarray, y: np.ndarray) -> PseudoObservations:
        """Its GP, given one component's values (n,) at features (n, D)."""
        rows = _internal_rows(self.model, X, y)
        pseudo = PseudoObservations.of(self.model.pseudo.functions[0].given(rows))
        return pseudo if pseudo.keeps_rows else replace(pseudo, rows=rows)

    def with_rows(self, X: np.ndarray, scores: np.ndarray, is_new: np.ndarray) -> "Band":
        """For all the rows that the group is to hold, of which a mask marks the new ones."""
        if self.pulls is None:
            pseudo, pulls = self.given(X, scores[:, 0]), None
        else:
            new = ArrayRows.of(_internal_rows(self.model, X[is_new], scores[is_new, 0]))
            pseudo = PseudoObservations.of(self.model.pseudo.functions[0].update(new))
            pulls = self.pulls + _pulls(self.model, X[is_new], scores[is_new])
        return replace(self, model=replace(self.model, pseudo=pseudo), scores=scores, pulls=pulls)


def _internal_rows(model: FittedModel, X: np.ndarray, y: np.ndarray) -> Batch:
    """From features, and a y that is internal already."""
    return model.scaling.of_inputs(ArrayRows(X, y).load())


@torch.no_grad()
def _pulls(model: FittedModel, X: np.ndarray, scores: np.ndarray) -> Any:
    # More rows change the basis of KISS, and so the sums.
    if not (isinstance(model.posterior, WeightPosterior) and isinstance(model.backend, LowRank)):
        return None
    rows = _internal_rows(model, X, scores[:, 0])
    return model.posterior.pulls(rows, as_tensor(scores).to(rows.X)).cpu()


@dataclass(eq=False)
class Components(Group):
    """All the outputs.

    Attributes:
        X, Y: The training rows' features (n, D) and transformed targets (n, t). If no band
            needs them, they are never saved.
        columns, slopes: The outputs' mean is `columns(x) @ slopes`.
        leftover: (m, t), the loadings of the components that are noise.
    """

    kind = "components"

    X: np.ndarray
    Y: np.ndarray
    bands: list[Band]
    columns: Trend
    slopes: np.ndarray
    leftover: np.ndarray
    scales: np.ndarray

    def __post_init__(self) -> None:
        first = self.bands[0].model
        self.outputs = list(range(len(self.scales)))
        self.scaling = first.scaling
        self.width = max(len(self.scales), *(band.model.posterior.width for band in self.bands))
        self.backend = first.backend
        self.kernels = [first.kernel] * len(self.scales)
        of_bands = [float(b.model.prior.noise()) ** 0.5 * b.loadings for b in self.bands]
        self.noise_root = np.vstack([*of_bands, self.leftover])
        # What one unit of each band's variance adds to each output's, (bands, t).
        self._weights = np.array([np.square(band.loadings).sum(0) for band in self.bands])

    def _to_save(self) -> "Components":
        if any(band.pulls is None for band in self.bands):
            return replace(self)
        bands = [replace(band, scores=band.scores[:0].copy()) for band in self.bands]
        return replace(self, X=self.X[:0].copy(), Y=self.Y[:0].copy(), bands=bands)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self._to_save())

    @cached_property
    @torch.no_grad()
    def _means(self) -> list[Means]:
        return [band.means(self.X) for band in self.bands]

    def trend(self, points: Tensor) -> Tensor:
        return self.columns(points) @ as_tensor(self.slopes).to(points)

    def terms(self) -> list[tuple[Covariance, np.ndarray]]:
        return [(band.model.prior.covariance, band.loadings) for band in self.bands]

    def mean(self, points: Tensor) -> Tensor:
        mean = self.trend(points)
        for band, means in zip(self.bands, self._means, strict=True):
            mean = mean + means(points) @ as_tensor(band.loadings).to(points)
        return mean

    def _variances(self, points: Tensor) -> Tensor:
        """(q, bands)."""
        variances = [band.model.posterior.marginals(points)[1] for band in self.bands]
        return torch.stack(variances, 1).clamp_min(0)

    def marginals(self, points: Tensor) -> tuple[Tensor, Tensor]:
        return self.mean(points), self._variances(points) @ as_tensor(self._weights).to(points)

    def _joints(self, points: Tensor) -> Tensor:
        """(bands, ..., q, q)."""
        return torch.stack([band.model.posterior.joint(points)[1] for band in self.bands])

    def joint_at(self, points: Tensor) -> tuple[Tensor, Tensor]:
        mean = self.mean(points.reshape(-1, points.shape[-1])).unflatten(0, points.shape[:-1])
        among = as_tensor([band.loadings.T @ band.loadings for band in self.bands]).to(points)
        return mean, torch.einsum("g...ab,gij->...aibj", self._joints(points), among)

    @torch.no_grad()
    def _joints_at(self, X: np.ndarray) -> np.ndarray:
        require_covariance(len(X), len(X) * len(self.bands), max(len(X), self.width))
        return self._joints(self.scaling.encode(as_tensor(X))).cpu().numpy()

    def covariances(self, X: np.ndarray) -> np.ndarray:
        return np.tensordot(self._weights, self._joints_at(X), (0, 0))

    def errors(self, X: np.ndarray, n_samples: int, rng: np.random.Generator) -> np.ndarray:
        loadings = [band.loadings for band in self.bands]
        return mixed_draws(list(zip(self._joints_at(X), loadings, strict=True)), n_samples, rng)

    def noises(self, X: np.ndarray, n_samples: int, rng: np.random.Generator) -> np.ndarray:
        return self.noise_root.T @ rng.standard_normal((len(X), len(self.noise_root), n_samples))

    def paths(self, n_samples: int, rng: np.random.Generator) -> Paths:
        """A GP's errors do not depend on its y, so a band's own serve for all its components."""
        each = [b.model.posterior.paths(len(b.loadings) * n_samples, rng) for b in self.bands]

        def draw(points: Tensor) -> Tensor:
            total = self.mean(points)[..., None]
            for band, paths in zip(self.bands, each, strict=True):
                errors = paths(points) - band.model.posterior.mean(points)[:, None]
                loadings = as_tensor(band.loadings).to(points)
                total = total + loadings.T @ errors.unflatten(1, (-1, n_samples))
            return total

        return draw

    def correlation(self) -> np.ndarray:
        covariance = np.zeros((len(self.outputs),) * 2)
        for band in self.bands:
            signal = (band.variances - float(band.model.prior.noise())).clip(0)
            covariance += band.loadings.T * signal @ band.loadings
        return as_correlation(covariance)

    def rows(self) -> GroupRows:
        return GroupRows(self.X, self.Y, np.broadcast_to(0.0, self.Y.shape))

    def background(self) -> np.ndarray | None:
        return self.bands[0].model.background

    @torch.no_grad()
    def with_all_rows(self, given: GroupRows | None) -> "Components":
        count = self.bands[0].model.count
        if np.sum(~np.isnan(self.Y).all(axis=1)) == count:
            return self
        if given is None or len(given.X) != count:
            raise ValueError(
                f"This saved or pickled model keeps no rows. Pass all {count:,} training rows to "
                "loo(X, y), or held-out rows to calibrate(X, y)."
            )
        pairs = zip(self.bands, self._scores(given.X, given.Y), strict=True)
        bands = [replace(band, scores=scores) for band, scores in pairs]
        return replace(self, X=given.X, Y=given.Y, bands=bands)

    def held_out(self, folds: Folds, predicted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        mean = self.at(self.trend, self.X[predicted])
        variance = np.zeros_like(mean)
        are_single_rows = isinstance(folds, Blocks) and folds.number.max() + 1 == len(self.X)
        for band in self.bands:
            for scores, loadings in zip(band.scores.T, band.loadings, strict=True):
                pseudo = band.given(self.X, scores)
                assert pseudo.kept_rows is not None
                if are_single_rows:
                    own = pseudo.leave_one_out(None).take(predicted)
                else:
                    own = pseudo.held_out(pseudo.kept_rows, folds, predicted)
                mean += own.mean * loadings
                variance += own.variance * loadings**2
        return mean, variance

    def _scores(self, X: np.ndarray, Y: np.ndarray) -> list[np.ndarray]:
        """Each band's (n, c) in new rows. A missing value is its mean given the rest of its row."""
        loadings = np.vstack([band.loadings for band in self.bands]) / self.scales
        sizes = [len(band.loadings) for band in self.bands]
        noises = [float(band.model.prior.noise()) for band in self.bands]
        spreads = np.sqrt(self.at(self._variances, X) + noises)
        # The components that are noise are too many to be known, so count as independent noises.
        own_std = np.sqrt(np.square(self.leftover / self.scales).sum(0) + _NEGLIGIBLE**2)
        mean = self.at(self.mean, X)
        errors = (Y - mean) / self.scales
        for row in np.flatnonzero(np.isnan(Y).any(axis=1)):
            seen = ~np.isnan(Y[row])
            root = loadings.T * spreads[row].repeat(sizes)
            design = np.vstack([root[seen] / own_std[seen, None], np.eye(len(loadings))])
            values = np.r_[errors[row, seen] / own_std[seen], np.zeros(len(loadings))]
            errors[row, ~seen] = root[~seen] @ np.linalg.lstsq(design, values)[0]
        trend = self.at(self.trend, X)
        # In these units the loadings are orthogonal.
        scores = ((mean - trend) / self.scales + errors) @ loadings.T / np.square(loadings).sum(1)
        return np.split(scores, np.cumsum(sizes)[:-1], axis=1)

    @torch.no_grad()
    def with_rows(self, rows: GroupRows, order: np.ndarray | slice = slice(None)) -> "Components":
        """`order` sorts the earlier rows and the new ones together."""
        if rows.known.any():
            raise ValueError(
                "These outputs are modelled by principal components, each of which mixes them all, "
                "so a value cannot have a noise_var of its own. Call fit on all the rows."
            )
        X, Y = np.vstack([self.X, rows.X])[order], np.vstack([self.Y, rows.Y])[order]
        is_new = (np.arange(len(X)) >= len(self.X))[order]
        pairs = zip(self.bands, self._scores(rows.X, rows.Y), strict=True)
        bands = [b.with_rows(X, np.vstack([b.scores, new])[order], is_new) for b, new in pairs]
        return replace(self, X=X, Y=Y, bands=bands)

    def in_words(self) -> str:
        n_modelled = sum(len(band.loadings) for band in self.bands)
        return (
            f"The outputs are modelled by {n_modelled:,} principal components, which share "
            f"{len(self.bands)} kernel(s); {len(self.leftover):,} more are noise."
        )

    def state(self) -> dict[str, Any]:
        saved = self._to_save()
        bands = [vars(band) | {"model": state_of(band.model)} for band in saved.bands]
        arrays = {name: getattr(saved, name) for name in _ARRAYS}
        return arrays | {"bands": bands, "trend": vars(self.columns)}

    @classmethod
    def restore(cls, state: dict[str, Any], schema: Schema, device: torch.device) -> "Components":
        bands = [
            Band(**band | {"model": model_from(band["model"], device)}) for band in state["bands"]
        ]
        arrays = {name: state[name] for name in _ARRAYS}
        return cls(bands=bands, columns=Trend(**state["trend"]), **arrays)


def _completed(Y: np.ndarray) -> np.ndarray:
    """Y (n, t), with each NaN filled from the components that stand out from the noise.

    That is regularised iterative PCA (Josse and Husson, 2012). The largest components are let in
    first, or the errors of the first fill would become components themselves.
    """
    is_missing = np.isnan(Y)
    if not is_missing.any():
        return Y
    centres, scales = np.nanmean(Y, 0), np.nanstd(Y, 0) + 1e-300
    Z = np.nan_to_num((Y - centres) / scales)
    is_wide = Z.shape[1] > len(Z)
    least, n_last = float(Z.size), 0
    while n_last < _LAST_ROUNDS:
        means = Z.mean(0)
        # On the shorter side, this is many times quicker than a singular value decomposition.
        tall = (Z - means).T if is_wide else Z - means
        squares, axes = np.linalg.eigh(tall.T @ tall)
        floor = max(_NOISE_EDGE**2 * np.median(squares), _NEGLIGIBLE**2 * Z.size)
        least = max(_ANNEALING * least, floor)
        n_last += least == floor
        axes, squares = axes[:, squares > least], squares[squares > least]
        smooth = tall @ axes * (1 - least / squares) @ axes.T
        Z[is_missing] = (means + (smooth.T if is_wide else smooth))[is_missing]
    return np.where(is_missing, centres + scales * Z, Y)


@torch.no_grad()
def _left_out(model: FittedModel, X: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, ...]:
    """If each column of `scores` (n, c) followed this GP: its scale, and its log score a row."""
    posterior, (function,) = model.posterior, model.pseudo.functions
    rows = _internal_rows(model, X, scores[:, 0])
    means = function.means_for(rows, as_tensor(scores).to(rows.X))
    kept = model.pseudo.kept_rows
    assert kept is not None
    chosen = np.arange(0, len(X), max(len(X) // _CHECKED_ROWS, 1))
    residuals = scores[chosen] - in_chunks(means, X[chosen], model.scaling, posterior.width)
    noise = max(float(posterior.prior.noise()) + posterior.jitter, 1e-12)
    if len(kept.y) == len(X):
        variance = function.leave_one_out(model.pseudo.sample)[1].cpu().numpy()[chosen]
    else:
        # Among so many rows, a basis hardly feels one.
        variance = np.full(len(chosen), noise)
    # A row's residual is its leave-one-out error times `noise / variance`.
    squares = np.mean(residuals**2 * variance[:, None], axis=0) / noise**2 + 1e-300
    return np.sqrt(squares), -(np.log(squares) + np.log(variance).mean()) / 2


def fit_components(
    rows: GroupRows,
    trend_at: tuple[Trend, Scaling],
    centre: float | None,
    fit: Callable[[int, np.ndarray, np.ndarray], FittedModel],
) -> tuple[Components, float]:
    """The group, and about its log evidence.

    `centre` is the targets' mean if that is known, and `fit` gives a zero-mean GP of a numbered
    component from its features and values.
    """
    # A row that lacks most outputs is filled in too roughly to learn from, and so is added last.
    is_sparse = np.isnan(rows.Y).mean(1) > 0.5
    X, measured = rows.X[~is_sparse], rows.Y[~is_sparse]
    Y = _completed(measured)
    trend, scaling = trend_at
    columns = trend(replace(scaling, device=torch.device("cpu")).encode(as_tensor(X))).numpy()
    slopes = np.linalg.lstsq(columns, Y)[0] if centre is None else np.full_like(Y[:1], centre)
    residuals = Y - columns @ slopes
    scales = np.sqrt(np.square(residuals).mean(0))
    scales[scales <= 1e-14 * np.abs(Y).max(0)] = 1.0
    left, spreads, right = np.linalg.svd(residuals / scales, full_matrices=False)
    rank = max(int(np.sum(spreads > _NEGLIGIBLE * spreads[0])), 1)
    scores = left[:, :rank] * np.sqrt(len(X))
    loadings = spreads[:rank, None] * right[:rank] * scales / np.sqrt(len(X))

    models = []
    # Noise of unit variance has the score 0, and a GP must beat that clearly.
    sizes = [np.ones(rank)]
    merits = [np.full(rank, _CLEAR_WIN / len(X))]
    for component in _FITTED_COMPONENTS:
        if component >= rank:
            break
        models.append(fit(component, X, scores[:, component]))
        size, merit = _left_out(models[-1], X, scores)
        sizes.append(size)
        merits.append(merit)
        if merit[component] < merits[0][component]:
            break
    best = np.argmax(merits, axis=0)
    best[0] = max(best[0], 1)
    bands = []
    for number, model in enumerate(models, start=1):
        own, size = best == number, sizes[number][best == number]
        if own.any():
            values, mix = scores[:, own] / size, size[:, None] * loadings[own]
            bands.append(Band(model, values, mix, values.var(0), _pulls(model, X, values)))
    # The components' leave-one-out scores stand in for their evidences.
    scored = np.choose(best, [np.zeros(rank), *merits[1:]]) - (1 + np.log(2 * np.pi)) / 2
    log_units = np.log(spreads[:rank].clip(1e-300) / np.sqrt(len(X))).sum() + np.log(scales).sum()
    log_evidence = float(len(X) * (scored.sum() - log_units))
    # The values that were filled in have no noise.
    leftover = loadings[best == 0] / np.sqrt(np.mean(~np.isnan(measured), axis=0))
    group = Components(X, measured, bands, trend, slopes, leftover, scales)
    if is_sparse.any():
        order = is_sparse.argsort(kind="stable").argsort()
        group = group.with_rows(GroupRows(*(part[is_sparse] for part in rows)), order)
    return group, log_evidence
