"""`SeveralOutputs`: the record of a fit to several outputs, and its predictions."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from scalegp._data.extent import Extent
from scalegp._data.gaps import Gaps
from scalegp._data.schema import Schema
from scalegp._data.warp import Warp
from scalegp._model.chunks import require_finite
from scalegp._model.doubt import doubt
from scalegp._model.fitted import FitRecord
from scalegp._outputs.cokriging import CoKriging
from scalegp._outputs.components import Components
from scalegp._outputs.group import FEWER_POINTS, Alone, Group, Moments
from scalegp._runtime.memory import require_matrix
from scalegp._runtime.threads import serial_blas
from scalegp.likelihoods._predictive import GaussianPredictive, Predictive, WarpedPredictive

# By the names that model files use.
_GROUPS: dict[str, type[Group]] = {"alone": Alone, "cokriging": CoKriging, "components": Components}


@dataclass(frozen=True, eq=False, kw_only=True)
class SeveralOutputs:
    """It never changes. Its methods take features (q, D), with NaN in gaps, as `FittedModel`'s do.

    Attributes:
        names: Of the t outputs, or their positions.
        groups: Independent of each other. Each output is in one.
        warps: Each output's transform, if it has one.
        counts: (t,), in how many rows each was measured.
        mean_noise_var: (t,), each one's mean known noise.
        log_evidence: That of each output alone, plus what modelling them together is seen to gain.
    """

    schema: Schema
    names: tuple[str | int, ...]
    groups: list[Group]
    warps: list[Warp | None]
    gaps: Gaps
    extent: Extent
    counts: np.ndarray
    mean_noise_var: np.ndarray
    log_evidence: float
    record: FitRecord

    @property
    def _order(self) -> np.ndarray:
        """Where each output stands when the groups' are side by side."""
        return np.argsort([output for group in self.groups for output in group.outputs])

    def joined(self, parts: list[Any], axis: int = 0) -> np.ndarray:
        """Results for each group, as one for the outputs in their order along `axis`."""
        return np.concatenate(parts, axis).take(self._order, axis)

    @property
    def noise(self) -> np.ndarray:
        return self.joined([group.noise for group in self.groups])

    @property
    def scales(self) -> np.ndarray:
        return self.joined([group.scales for group in self.groups])

    @property
    def kernels(self) -> list[Any]:
        kernels = [kernel for group in self.groups for kernel in group.kernels]
        return [kernels[place] for place in self._order]

    def correlation(self) -> np.ndarray:
        correlation = np.eye(len(self.names))
        for group in self.groups:
            correlation[np.ix_(group.outputs, group.outputs)] = group.correlation()
        return correlation

    def trend_at(self, X: np.ndarray) -> np.ndarray:
        """(q, t), in the transformed units."""
        return self.joined([group.trend_at(self.filled(X)) for group in self.groups], 1)

    def semivariances(self, pairs: np.ndarray) -> np.ndarray:
        """As for `Group`, (t, t)."""
        found = np.zeros((len(self.names),) * 2)
        for group in self.groups:
            found[np.ix_(group.outputs, group.outputs)] = group.semivariances(pairs)
        return found

    def filled(self, X: np.ndarray) -> np.ndarray:
        return self.gaps.filled(X) if np.isnan(X).any() else X

    def _latent_mean(self, X: np.ndarray) -> np.ndarray:
        return self.joined([group.mean(X) for group in self.groups], 1)

    def _doubt(self, X: np.ndarray) -> np.ndarray:
        """(q, t)."""
        variance = np.zeros((len(X), len(self.names)))
        rows = np.flatnonzero(np.isnan(X).any(axis=1))
        if len(rows):
            mean = self._latent_mean(self.filled(X[rows]))
            variance[rows] = doubt(self.gaps, X[rows], mean, self._latent_mean)
        return variance

    def moments(self, X: np.ndarray) -> Moments:
        require_matrix(len(X), len(self.names), copies=8, what="The means", remedy="Pass fewer.")
        filled = self.filled(X)
        parts = zip(*(group.moments(filled) for group in self.groups), strict=True)
        mean, variance, noise = (self.joined(list(part), 1) for part in parts)
        return Moments(mean, variance + self._doubt(X), noise)

    def laws(self, moments: Moments, known: np.ndarray, latent: bool) -> list[Predictive]:
        """Of each output's new observations, with `known` noises (q, t); or of its function."""
        laws = []
        for output in range(len(self.names)):
            mean, variance, noise = (part[:, output] for part in moments)
            law_at = self.law_of(output, noise + known[:, output])
            laws.append(
                GaussianPredictive(mean, variance, 0.0) if latent else law_at(mean, variance)
            )
        return laws

    def law_of(self, output: int, noise: np.ndarray | float) -> Callable[..., Predictive]:
        """That of an output's observations, as a function of their latent mean and variance."""
        warp = self.warps[output]

        def law_at(mean: np.ndarray, variance: np.ndarray) -> Predictive:
            law = GaussianPredictive(mean, variance, noise)
            return law if warp is None else WarpedPredictive.of(law, warp)

        return law_at

    def covariances(self, X: np.ndarray) -> np.ndarray:
        """Each output's own latent covariance, (q, q, t)."""
        what = f"The covariance of {len(X):,} points"
        require_matrix(len(X) * len(self.names), len(X), copies=4, what=what, remedy=FEWER_POINTS)
        with serial_blas():
            parts = [group.covariances(self.filled(X)) for group in self.groups]
        covariances = self.joined(parts, 2)
        covariances = (covariances + covariances.transpose(1, 0, 2)) / 2
        diagonal = np.diag_indices(len(X))
        covariances[diagonal] = covariances[diagonal].clip(0) + self._doubt(X)
        require_finite(covariances)
        return covariances

    def draws(
        self, X: np.ndarray, known: np.ndarray, latent: bool, size: int, rng: np.random.Generator
    ) -> np.ndarray:
        """(q, t, size), jointly over the points and the outputs."""
        shape = len(X), len(self.names), size
        require_matrix(len(X), shape[1] * size, copies=5, what="The draws", remedy="Ask for fewer.")
        filled = self.filled(X)
        with serial_blas():
            values = self.joined([group.errors(filled, size, rng) for group in self.groups], 1)
        values += self.moments(filled).mean[..., None]
        values += np.sqrt(self._doubt(X) + known)[..., None] * rng.standard_normal(shape)
        if latent:
            return values
        values += self.joined([group.noises(filled, size, rng) for group in self.groups], 1)
        for output, warp in enumerate(self.warps):
            if warp is not None:
                values[:, output] = warp.inverse(values[:, output])
        return values

    def joint(self, X: Tensor) -> tuple[Tensor, Tensor]:
        """The latent mean (..., q, t) and covariance (..., q, t, q, t) at complete features."""
        mean = X.new_zeros(*X.shape[:-1], len(self.names))
        covariance = X.new_zeros(*mean.shape, *mean.shape[-2:])
        for group in self.groups:
            own_mean, own_covariance = group.joint_at(group.scaling.encode(X))
            spread = as_selection(group.outputs, len(self.names)).to(X)
            mean = mean + own_mean.to(X) @ spread
            covariance = covariance + torch.einsum(
                "...aibj,ik,jl->...akbl", own_covariance.to(X), spread, spread
            )
        return mean, covariance

    def state(self) -> dict[str, Any]:
        kinds = {kind: name for name, kind in _GROUPS.items()}
        return vars(self) | {
            "schema": asdict(self.schema),
            "groups": [{"kind": kinds[type(one)], "state": one.state()} for one in self.groups],
            "warps": [warp and warp.kind for warp in self.warps],
            "gaps": asdict(self.gaps),
            "extent": asdict(self.extent),
            "record": asdict(self.record),
        }

    @classmethod
    def restore(cls, state: dict[str, Any], device: torch.device) -> "SeveralOutputs":
        schema = Schema.restore(state["schema"])
        parts: dict[str, Any] = {
            "schema": schema,
            "groups": [
                _GROUPS[group["kind"]].restore(group["state"], schema, device)
                for group in state["groups"]
            ],
            "warps": [kind and Warp(kind) for kind in state["warps"]],
            "gaps": Gaps(**state["gaps"]),
            "extent": Extent(**state["extent"]),
            "record": FitRecord(**state["record"]),
        }
        return cls(**state | parts)


def as_selection(chosen: list[int], n_outputs: int) -> Tensor:
    """The rows (len(chosen), t) of the identity."""
    return torch.from_numpy(np.eye(n_outputs)[chosen])
