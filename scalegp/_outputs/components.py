"""Many outputs that are all measured in every row, as independent principal components.

    z(x) = sum_c v_c s_c(x)

(Higdon and others, 2008). A GP is fitted to a few of the components s_c. Every other one takes the
GP that predicts it best, scaled to its own size, which costs one more column in a solve; or it is
noise, if none does better than that.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from scalegp._data.rows import ArrayRows, Batch
from scalegp._data.scaling import Scaling
from scalegp._data.schema import Schema
from scalegp._data.trend import Trend
from scalegp._model.chunks import in_chunks
from scalegp._model.fitted import FittedModel
from scalegp._model.state import model_from, state_of
from scalegp._numerics.linalg import covariance_root
from scalegp._numerics.parameters import as_tensor
from scalegp._outputs.cokriging import as_correlation
from scalegp._outputs.group import Group
from scalegp._runtime.memory import require_matrix
from scalegp._selection import thresholds

# Components below this share of the first one's spread are rounding error.
_NEGLIGIBLE = 1e-7


@dataclass(frozen=True)
class Band:
    """The c components that share one GP.

    Attributes:
        scores: (n, c), their values in the training rows, in the GP's internal units.
        loadings: (c, t), which takes those to the outputs.
    """

    model: FittedModel
    scores: np.ndarray
    loadings: np.ndarray

    def state(self) -> dict[str, Any]:
        return vars(self) | {"model": state_of(self.model)}


def _internal_rows(model: FittedModel, X: np.ndarray) -> Batch:
    return model.scaling(ArrayRows(X, np.zeros(len(X))).load())


class Components(Group):
    """All the outputs.

    Attributes:
        X: The training rows' features (n, D).
        trend, slopes: The outputs' mean is `trend(x) @ slopes`.
        leftover: (m, t), the loadings of the components that are noise.
    """

    def __init__(
        self,
        X: np.ndarray,
        bands: list[Band],
        trend: Trend,
        slopes: np.ndarray,
        leftover: np.ndarray,
        scales: np.ndarray,
        log_evidence: float,
    ) -> None:
        self.log_evidence = log_evidence
        first = bands[0].model
        self.outputs = list(range(len(scales)))
        self.scaling = first.scaling
        self.width = max(len(scales), *(band.model.posterior.width for band in bands))
        self.backend = first.backend
        self.kernels = [first.kernel] * len(scales)
        self.scales = scales
        self._X = X
        self._bands = bands
        self._trend = trend
        self._slopes = slopes
        self._leftover = leftover
        of_bands = [float(b.model.prior.noise()) ** 0.5 * b.loadings for b in bands]
        self._noise_root = np.vstack([*of_bands, leftover])
        self.noise = np.square(self._noise_root).sum(0)
        rows = _internal_rows(first, X)
        self._means = [
            band.model.pseudo.functions[0].means_for(rows, as_tensor(band.scores).to(rows.X))
            for band in bands
        ]

    def mean_at(self, points: Tensor) -> Tensor:
        mean = self._trend(points) @ as_tensor(self._slopes).to(points)
        for band, means in zip(self._bands, self._means, strict=True):
            mean = mean + means(points) @ as_tensor(band.loadings).to(points)
        return mean

    def marginals_at(self, points: Tensor) -> tuple[Tensor, Tensor]:
        variances = [band.model.posterior.marginals(points)[1] for band in self._bands]
        weights = as_tensor([np.square(band.loadings).sum(0) for band in self._bands])
        return self.mean_at(points), torch.stack(variances, 1) @ weights.to(points)

    def _joints(self, points: Tensor) -> Tensor:
        """(bands, ..., q, q)."""
        return torch.stack([band.model.posterior.joint(points)[1] for band in self._bands])

    def joint_at(self, points: Tensor) -> tuple[Tensor, Tensor]:
        mean = self.mean_at(points.reshape(-1, points.shape[-1])).unflatten(0, points.shape[:-1])
        among = as_tensor([band.loadings.T @ band.loadings for band in self._bands]).to(points)
        return mean, torch.einsum("g...ab,gij->...aibj", self._joints(points), among)

    @torch.no_grad()
    def _joints_at(self, X: np.ndarray) -> Tensor:
        what = f"The covariance of {len(X):,} points"
        width = max(len(X), self.width)
        require_matrix(len(X), width, copies=4 * len(self._bands), what=what, remedy="Pass fewer.")
        return self._joints(self.scaling.encode(as_tensor(X))).cpu()

    def covariances(self, X: np.ndarray) -> np.ndarray:
        weights = np.array([np.square(band.loadings).sum(0) for band in self._bands])
        return np.tensordot(self._joints_at(X).numpy(), weights, (0, 0))

    def errors(self, X: np.ndarray, n_samples: int, rng: np.random.Generator) -> np.ndarray:
        errors = np.zeros((len(X), len(self.outputs), n_samples))
        for band, joint in zip(self._bands, self._joints_at(X), strict=True):
            normal = rng.standard_normal((len(X), len(band.loadings), n_samples))
            root = covariance_root((joint + joint.T) / 2).numpy()
            errors += band.loadings.T @ np.tensordot(root, normal, 1)
        return errors

    def noises(self, X: np.ndarray, n_samples: int, rng: np.random.Generator) -> np.ndarray:
        return self._noise_root.T @ rng.standard_normal((len(X), len(self._noise_root), n_samples))

    def correlation(self) -> np.ndarray:
        covariance = np.zeros((len(self.outputs),) * 2)
        for band in self._bands:
            signal = (band.scores.var(0) - float(band.model.prior.noise())).clip(0)
            covariance += band.loadings.T * signal @ band.loadings
        return as_correlation(covariance)

    def in_words(self) -> str:
        n_modelled = sum(len(band.loadings) for band in self._bands)
        return (
            f"The outputs are modelled by {n_modelled:,} principal components, which share "
            f"{len(self._bands)} kernel(s); {len(self._leftover):,} more are noise."
        )

    def state(self) -> dict[str, Any]:
        return {
            "X": self._X,
            "bands": [band.state() for band in self._bands],
            "trend": vars(self._trend),
            "slopes": self._slopes,
            "leftover": self._leftover,
            "scales": self.scales,
            "log_evidence": self.log_evidence,
        }

    @classmethod
    def restore(cls, state: dict[str, Any], schema: Schema, device: torch.device) -> "Components":
        bands = [
            Band(**band | {"model": model_from(band["model"], device)}) for band in state["bands"]
        ]
        parts: dict[str, Any] = {"bands": bands, "trend": Trend(**state["trend"])}
        return cls(**state | parts)


@torch.no_grad()
def _left_out(model: FittedModel, X: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, ...]:
    """If each column of `scores` (n, c) followed this GP: its scale, and its log score a row."""
    posterior, (function,) = model.posterior, model.pseudo.functions
    rows = _internal_rows(model, X)
    means = function.means_for(rows, as_tensor(scores).to(rows.X))
    kept = model.pseudo.kept_rows
    assert kept is not None
    chosen = np.arange(0, len(X), max(len(X) // thresholds.HELD_OUT_ROWS, 1))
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
    X: np.ndarray,
    Y: np.ndarray,
    trend_at: tuple[Trend, Scaling],
    centre: float | None,
    fit: Callable[[int, np.ndarray], FittedModel],
) -> Components:
    """For complete features (n, D) and transformed targets (n, t).

    `centre` is their mean if that is known, and `fit` gives a zero-mean GP of a numbered component.
    """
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
    merits = [np.full(rank, thresholds.CLEAR_WIN / len(X))]
    for component in thresholds.FITTED_COMPONENTS:
        if component >= rank:
            break
        models.append(fit(component, scores[:, component]))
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
            bands.append(Band(model, scores[:, own] / size, size[:, None] * loadings[own]))
    # The components' leave-one-out scores stand in for their evidences.
    scored = np.choose(best, [np.zeros(rank), *merits[1:]]) - (1 + np.log(2 * np.pi)) / 2
    log_units = np.log(spreads[:rank].clip(1e-300) / np.sqrt(len(X))).sum() + np.log(scales).sum()
    log_evidence = float(len(X) * (scored.sum() - log_units))
    return Components(X, bands, trend, slopes, loadings[best == 0], scales, log_evidence)
