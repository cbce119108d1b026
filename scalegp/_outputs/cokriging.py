"""A group of related outputs, each of which is predicted from them all."""

from dataclasses import InitVar, asdict, dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from scalegp._bases.basis import Basis
from scalegp._model.fitted import BACKGROUND_ROWS, FittedModel, require_finite
from scalegp._model.parts import normal_draws
from scalegp._model.preparation import problem_like
from scalegp._model.state import moved, scaling_from
from scalegp._numerics.grid import label_rows
from scalegp._numerics.linalg import covariance_root
from scalegp._numerics.parameters import as_tensor
from scalegp._outputs import stacking
from scalegp._outputs.mixing import Cells
from scalegp._outputs.model import (
    Group,
    GroupRows,
    as_correlation,
    identifying_axes,
    prior_without_trend,
    require_covariance,
)
from scalegp._runtime.devices import CPU
from scalegp._table.rows import Batch
from scalegp._table.scaling import Scaling
from scalegp._table.schema import Schema
from scalegp._validation.folds import Folds
from scalegp.backends import Vecchia
from scalegp.backends._base import Backend, Paths, Posterior
from scalegp.backends._exact import DensePosterior
from scalegp.backends._lowrank.backend import LowRank
from scalegp.backends._problem import Prior
from scalegp.backends._vecchia.posterior import require_neighbours
from scalegp.kernels._covariance import Covariance
from scalegp.likelihoods import Gaussian

# In standard deviations of each input. A point this near a training row is that row.
_SAME_ROW = 1e-9
_CORRELATION_ROWS = 300
# The prior of an output's trend is this many of its own model's standard errors wide.
_TREND_WIDENING = 3.0


@dataclass(frozen=True)
class Trends:
    """Each output's own trend, as a function of `[1, x]` for d internal inputs.

    Attributes:
        scales: (b,), the units of each z.
        means: (1 + d, b), in the outputs' transformed units.
        roots: (1 + d, b, p), which gives the `levels` of `Cells`.
    """

    scales: Tensor
    means: Tensor
    roots: Tensor

    @classmethod
    def of(cls, models: list[FittedModel], scaling: Scaling) -> "Trends":
        size = len(scaling.scale)
        corners = scaling.centre + scaling.scale * as_tensor(np.eye(size + 1, size, -1))
        n_columns = max(model.prior.trend.size for model in models)
        means, roots = [], []
        for model in models:
            own = model.scaling
            columns = model.prior.trend((corners - own.centre) / own.scale)
            means.append(model.target.inverse(columns @ model.posterior.coefficients.cpu()))
            root = columns
            if columns.shape[1]:
                root = columns @ covariance_root(model.posterior.coefficient_covariance().cpu())
            roots.append(torch.nn.functional.pad(root, (0, n_columns - root.shape[1])))

        def as_slopes(at_corners: Tensor) -> Tensor:
            return torch.cat([at_corners[:1], at_corners[1:] - at_corners[0]])

        # The rows are about to be used again, so the prior must be far wider than their verdict.
        wide_roots = _TREND_WIDENING * torch.stack(roots, 1)
        scales = as_tensor([model.target.scale for model in models])
        return cls(scales, as_slopes(torch.stack(means, 1)), as_slopes(wide_roots))

    def mean(self, X: Tensor) -> Tensor:
        """(..., b) at internal inputs (..., d)."""
        means = self.means.to(X)
        return means[0] + X @ means[1:]

    def levels(self, X: Tensor) -> Tensor:
        """(..., b, p)."""
        roots = self.roots.to(X)
        return roots[0] + torch.einsum("...d,dbp->...bp", X, roots[1:])

    def cells(self, X: Tensor, Y: np.ndarray, known: np.ndarray) -> Cells:
        """Of transformed targets (n, b) and their known noises, at internal inputs (n, d)."""
        scales = self.scales.to(X)
        Z = (as_tensor(Y).to(X) - self.mean(X)) / scales
        return Cells(X, Z, as_tensor(known).to(X) / scales**2, self.levels(X))


@dataclass(frozen=True)
class Coregionalisation:
    """The prior of `mixing.py`, in the units of z.

    Attributes:
        kernels: Of the functions g, in any units: one for all, or one for each.
        metrics: Each output's own kernel, by which its nearest rows are found.
    """

    kernels: list[Any]
    loadings: Tensor
    noise: Tensor
    metrics: list[Any]


class _Query(NamedTuple):
    """What to predict at q points: `weights' z + offsets`, with noise of a covariance (q, b, b)."""

    weights: Tensor
    offsets: Tensor
    noise: Tensor


@dataclass(eq=False, repr=False)
class CoKriging(Group):
    """At a training row, an output that was not measured is predicted for that very row.

    Its noise is correlated with that of the row's other outputs, which is then known in part. In
    geostatistics, that is the shared nugget.
    """

    kind = "cokriging"

    outputs: list[int]
    _schema: Schema
    scaling: Scaling
    _trends: Trends
    _prior: Coregionalisation
    _cells: Cells
    backend: Backend
    _seed: int
    saved_bases: InitVar[list[dict[str, Any]] | None] = None

    def __post_init__(self, saved_bases: list[dict[str, Any]] | None) -> None:
        prior, cells, outputs = self._prior, self._cells, self.outputs
        self.kernels = prior.kernels * (len(outputs) // len(prior.kernels))
        self.scales = self._trends.scales.numpy()
        self.noise_root = covariance_root(prior.noise).numpy().T * self.scales
        self._bases = self._make_bases(saved_bases)
        stack = self._stack(int(prior.noise.diagonal().argmax()), np.zeros(len(cells.X)))
        self._posterior = self._given(stack)
        self.width = self._posterior.width * len(outputs)

    def _alone(self, kernel: Any) -> Prior:
        return prior_without_trend(kernel, 1.0, self.scaling)

    def _make_bases(self, saved: list[dict[str, Any]] | None) -> list[Basis]:
        backend = self.backend
        if not isinstance(backend, LowRank):
            return []
        priors = [self._alone(kernel) for kernel in self.kernels]
        if saved is not None:
            return [backend._restore_basis(*pair) for pair in zip(priors, saved, strict=True)]
        X = self._cells.X
        rows = Batch(X, X[:, 0], 0 * X[:, 0])
        problem = problem_like(priors[0], rows, Gaussian(), seed=self._seed)
        return [backend._held(problem, prior).at(torch.float64).basis for prior in priors]

    def _stack(self, first: int, apart: np.ndarray) -> stacking.Stack:
        loadings, noise = (m.to(self._cells.X) for m in (self._prior.loadings, self._prior.noise))
        return stacking.Stack.of(self._cells, loadings, noise, first, apart)

    @torch.no_grad()
    def _given(self, stack: stacking.Stack) -> Posterior | stacking.NearestOfEach:
        n_trend = self._trends.roots.shape[-1]
        prior = stacking.stacked_prior(
            self._prior.kernels, self.scaling, self._schema.features, (len(self.outputs), n_trend)
        )
        if self._bases:
            return stacking.on_bases(prior, stack, self._bases)
        if not isinstance(self.backend, Vecchia):
            return DensePosterior.condition(prior, stack.data)
        k = int(self.backend.n_predict_neighbors or 0) * len(self.outputs)
        require_neighbours(len(stack.data.y), k, CPU)
        metrics = [self._alone(kernel).covariance for kernel in self._prior.metrics]
        return stacking.NearestOfEach(prior, stack, metrics, k, self._seed)

    @cached_property
    def _incomplete(self) -> tuple[KDTree, np.ndarray]:
        """The training rows that lack an output, and whose inputs no other row has."""
        X = self._cells.X.cpu().numpy()[:, identifying_axes(self._schema)]
        labels = label_rows(X + 0.0)
        lacks_any = self._cells.Z.isnan().any(1).cpu().numpy()
        rows = np.flatnonzero(lacks_any & (np.bincount(labels)[labels] == 1))
        return KDTree(X[rows]), rows

    def _plain_query(self, points: Tensor) -> _Query:
        ones = points.new_ones(*points.shape[:-1], len(self.outputs))
        noise = self._prior.noise.to(points).expand(*ones.shape, -1)
        return _Query(ones.diag_embed(), 0 * ones, noise)

    def _query(self, points: Tensor) -> _Query:
        """For points (q, d), of which some may be incomplete training rows."""
        weights, offsets, noise = (part.clone() for part in self._plain_query(points))
        tree, rows = self._incomplete
        keys = points.cpu().numpy()[:, identifying_axes(self._schema)]
        require_finite(keys)
        distances, found = tree.query(keys, distance_upper_bound=_SAME_ROW)
        same = np.flatnonzero(np.isfinite(distances))
        if len(same):
            cells = self._cells.take(rows[found[same]])
            is_measured = ~cells.Z.isnan()
            own_noise = stacking.among_measured(noise[same] + cells.known.diag_embed(), is_measured)
            shared = noise[same] * (~is_measured[:, :, None] & is_measured[:, None])
            # The regression of the missing noises on those that were measured.
            slopes = torch.linalg.solve(own_noise, shared.mT).mT
            weights[same] -= slopes
            offsets[same] = (slopes @ cells.Z.nan_to_num()[..., None])[..., 0]
            noise[same] -= slopes @ shared.mT + shared + shared.mT
        return _Query(weights, offsets, noise)

    def _stacked(self, points: Tensor, query: _Query) -> Tensor:
        """(..., q b, width)."""
        loadings, levels = self._prior.loadings.to(points), self._trends.levels(points)
        return stacking.stacked_inputs(points, query.weights, loadings, levels).flatten(-3, -2)

    def _in_own_units(self, points: Tensor, query: _Query, mean: Tensor) -> Tensor:
        z = mean.reshape(query.offsets.shape) + query.offsets
        return self._trends.mean(points) + self._trends.scales.to(z) * z

    def mean(self, points: Tensor) -> Tensor:
        query = self._plain_query(points)
        return self._in_own_units(points, query, self._posterior.mean(self._stacked(points, query)))

    def marginals(self, points: Tensor, query: _Query | None = None) -> tuple[Tensor, Tensor]:
        query = query or self._plain_query(points)
        mean, variance = self._posterior.marginals(self._stacked(points, query))
        variance = variance.reshape(query.offsets.shape) * self._trends.scales.to(points) ** 2
        return self._in_own_units(points, query, mean), variance

    def joint_at(self, points: Tensor, query: _Query | None = None) -> tuple[Tensor, Tensor]:
        query = query or self._plain_query(points)
        mean, covariance = self._posterior.joint(self._stacked(points, query))
        scales = self._trends.scales.to(points)
        covariance = covariance.reshape(*query.offsets.shape, *query.offsets.shape[-2:])
        return self._in_own_units(points, query, mean), covariance * scales[:, None, None] * scales

    def moments(self, points: Tensor, as_new: bool) -> Tensor:
        query = self._plain_query(points) if as_new else self._query(points)
        shares = query.noise.diagonal(dim1=1, dim2=2) / self._prior.noise.diagonal().to(points)
        return torch.stack([*self.marginals(points, query), shares], 1)

    @torch.no_grad()
    def _covariance(self, X: np.ndarray) -> np.ndarray:
        """(q, b, q, b)."""
        size = len(X) * len(self.outputs)
        require_covariance(len(X), size, max(size, self.width))
        points = self.scaling.encode(as_tensor(X))
        return self.joint_at(points, self._query(points))[1].cpu().numpy()

    def covariances(self, X: np.ndarray) -> np.ndarray:
        return np.einsum("ajbj->jab", self._covariance(X))

    def errors(self, X: np.ndarray, n_samples: int, rng: np.random.Generator) -> np.ndarray:
        # In common units, or the smallest output would be lost in the rounding of the largest.
        scales = np.tile(self.scales, len(X))
        covariance = self._covariance(X).reshape(len(scales), -1) / np.outer(scales, scales)
        errors = scales[:, None] * normal_draws((covariance + covariance.T) / 2, n_samples, rng)
        return errors.reshape(len(X), -1, n_samples)

    def noises(self, X: np.ndarray, n_samples: int, rng: np.random.Generator) -> np.ndarray:
        noise = self._query(self.scaling.encode(as_tensor(X))).noise.cpu().numpy()
        variances, axes = np.linalg.eigh(noise)
        normal = rng.standard_normal((len(X), len(self.outputs), n_samples))
        return self.scales[:, None] * (axes * np.sqrt(variances.clip(0))[:, None] @ normal)

    def paths(self, n_samples: int, rng: np.random.Generator) -> Paths:
        of_stacked = self._posterior.paths(n_samples, rng)

        def draw(points: Tensor) -> Tensor:
            query = self._plain_query(points)
            z = of_stacked(self._stacked(points, query)).unflatten(0, query.offsets.shape)
            return self.trend(points)[..., None] + self._trends.scales.to(z)[:, None] * z

        return draw

    def trend(self, points: Tensor) -> Tensor:
        return self._trends.mean(points)

    def terms(self) -> list[tuple[Covariance, np.ndarray]]:
        pairs = zip(self.kernels, self._prior.loadings.numpy().T * self.scales, strict=True)
        return [(self._alone(kernel).covariance, row[None]) for kernel, row in pairs]

    @torch.no_grad()
    def correlation(self) -> np.ndarray:
        """Of their variation among the rows, as a level that all rows share tells nothing."""
        X = self._cells.X[:: max(len(self._cells.X) // _CORRELATION_ROWS, 1)]
        among = np.zeros((len(self.outputs),) * 2)
        for covariance, loadings in self.terms():
            matrix = covariance.matrix(X, X)
            among += max(float(matrix.diagonal().mean() - matrix.mean()), 0) * loadings.T @ loadings
        return as_correlation(among)

    def rows(self) -> GroupRows:
        X, Z, known, _ = self._cells
        scales = self._trends.scales.to(X)
        parts = self.scaling.decode(X), self.trend(X) + scales * Z, known * scales**2
        return GroupRows(*(part.cpu().numpy() for part in parts))

    def background(self) -> np.ndarray:
        rows = np.random.default_rng(0).permutation(len(self._cells.X))[:BACKGROUND_ROWS]
        return self.scaling.exactly_decoded(self._cells.X[rows]).cpu().numpy()

    def held_out(self, folds: Folds, predicted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each output in turn comes first in the stack, so that its observations are its own."""
        mean, variance = np.full((2, len(predicted), len(self.outputs)), np.nan)
        for output in range(len(self.outputs)):
            stack = self._stack(output, apart=folds.number)
            places = stack.places[stack.labels[predicted], output]
            is_measured = places >= 0
            if not is_measured.any():
                continue
            wanted, order = np.unique(places[is_measured], return_inverse=True)
            _, first_rows = np.unique(stack.labels, return_index=True)
            row_of_cell = first_rows[np.nonzero(stack.places >= 0)[0]]
            found = self._given(stack).held_out(stack.data, folds.among(row_of_cell), wanted)
            mean[is_measured, output] = found[0].cpu().numpy()[order]
            variance[is_measured, output] = found[1].cpu().numpy()[order]
        trend = self.trend(self._cells.X[predicted]).cpu().numpy()
        return trend + self.scales * mean, self.scales**2 * variance

    def with_rows(self, rows: GroupRows) -> "CoKriging":
        new = self._trends.cells(self.scaling.encode(as_tensor(rows.X)), rows.Y, rows.known)
        cells = Cells(*map(torch.cat, zip(self._cells, new, strict=True)))
        return replace(self, _cells=cells, saved_bases=[basis.state() for basis in self._bases])

    def state(self) -> dict[str, Any]:
        return {
            "outputs": self.outputs,
            "inputs": {"centre": self.scaling.centre, "scale": self.scaling.scale},
            "trends": asdict(self._trends),
            "prior": vars(self._prior),
            "rows": {"X": self._cells.X, "Z": self._cells.Z, "known": self._cells.known},
            "backend": self.backend,
            "seed": self._seed,
            "bases": [basis.state() for basis in self._bases],
        }

    @classmethod
    def restore(cls, state: dict[str, Any], schema: Schema, device: torch.device) -> "CoKriging":
        trends = Trends(**state["trends"])
        rows = moved(state["rows"], device)
        return cls(
            state["outputs"],
            schema,
            scaling_from(state["inputs"], schema, device),
            trends,
            Coregionalisation(**state["prior"]),
            Cells(**rows, levels=trends.levels(rows["X"])),
            state["backend"],
            state["seed"],
            [moved(basis, device) for basis in state["bases"]],
        )
