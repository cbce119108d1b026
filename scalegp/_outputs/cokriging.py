"""A group of related outputs, each of which is predicted from them all."""

from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from scalegp._bases.basis import Basis
from scalegp._data.rows import ArrayRows, Batch
from scalegp._data.scaling import Scaling
from scalegp._data.schema import Schema
from scalegp._data.trend import Trend
from scalegp._model.chunks import require_finite
from scalegp._model.fitted import FittedModel
from scalegp._model.settings import with_features
from scalegp._model.state import moved
from scalegp._numerics.grid import label_rows
from scalegp._numerics.linalg import covariance_root
from scalegp._numerics.parameters import as_tensor
from scalegp._outputs import stacking
from scalegp._outputs.group import Group, Moments
from scalegp._outputs.mixing import Cells
from scalegp._runtime.devices import CPU
from scalegp._runtime.memory import chunk_rows, spans
from scalegp._runtime.threads import serial_blas
from scalegp._selection import thresholds
from scalegp.backends import Vecchia
from scalegp.backends._base import Backend
from scalegp.backends._exact.posterior import DensePosterior
from scalegp.backends._lowrank.backend import LowRank
from scalegp.backends._prior import Prior
from scalegp.backends._problem import Problem
from scalegp.backends._vecchia.posterior import require_neighbours
from scalegp.likelihoods import Gaussian
from scalegp.likelihoods._base import ObservationModel

# In standard deviations of each input. A point this near a training row is that row.
_SAME_ROW = 1e-9
_CORRELATION_ROWS = 300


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
        wide_roots = thresholds.TREND_WIDENING * torch.stack(roots, 1)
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


class CoKriging(Group):
    """At a training row, an output that was not measured is predicted for that very row.

    Its noise is correlated with that of the row's other outputs, which is then known in part. In
    geostatistics, that is the shared nugget.
    """

    def __init__(
        self,
        outputs: list[int],
        schema: Schema,
        scaling: Scaling,
        trends: Trends,
        prior: Coregionalisation,
        cells: Cells,
        backend: Backend,
        seed: int,
        saved_bases: list[dict[str, Any]] | None = None,
    ) -> None:
        self.outputs = outputs
        self.scaling = scaling
        self.backend = backend
        self.kernels = prior.kernels * (len(outputs) // len(prior.kernels))
        self.scales = trends.scales.numpy()
        self.noise = prior.noise.diagonal().numpy() * self.scales**2
        self._schema = schema
        self._trends = trends
        self._prior = prior
        self._cells = cells
        self._seed = seed
        self._bases = self._make_bases(saved_bases)
        with torch.no_grad():
            self._posterior = self._condition()
        self.width = self._posterior.width * len(outputs)

    def _alone(self, kernel: Any) -> Prior:
        return Prior.held(kernel, 1.0, Trend(as_tensor(np.ones((1, 0)))), self.scaling)

    def _make_bases(self, saved: list[dict[str, Any]] | None) -> list[Basis]:
        backend = self.backend
        if not isinstance(backend, LowRank):
            return []
        priors = [self._alone(kernel) for kernel in self.kernels]
        if saved is not None:
            return [backend._restore_basis(*pair) for pair in zip(priors, saved, strict=True)]
        X = self._cells.X
        problem = Problem(
            rows=ArrayRows.of(Batch(X, X[:, 0], 0 * X[:, 0])),
            scaling=self.scaling,
            trend=priors[0].trend,
            observations=ObservationModel(Gaussian(), self.scaling.target),
            tuning=thresholds.TUNING,
            seed=self._seed,
        )
        return [backend._held(problem, prior).at(torch.float64).basis for prior in priors]

    def _condition(self) -> stacking.Stacked:
        X = self._cells.X
        stack = stacking.Stack.of(self._cells, self._prior.loadings.to(X), self._prior.noise.to(X))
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
    def _identifying_axes(self) -> list[int]:
        """A training row's codes are not those of its levels at prediction."""
        features = enumerate(self._schema.features)
        return list(self._schema.axes([place for place, one in features if not one.is_learned]))

    @cached_property
    def _incomplete(self) -> tuple[KDTree, np.ndarray]:
        """The training rows that lack an output, and whose inputs no other row has."""
        X = self._cells.X.cpu().numpy()[:, self._identifying_axes]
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
        keys = points.cpu().numpy()[:, self._identifying_axes]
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

    def _marginals(self, points: Tensor, query: _Query) -> tuple[Tensor, Tensor]:
        mean, variance = self._posterior.marginals(self._stacked(points, query))
        variance = variance.reshape(query.offsets.shape) * self._trends.scales.to(points) ** 2
        return self._in_own_units(points, query, mean), variance

    def _joint(self, points: Tensor, query: _Query) -> tuple[Tensor, Tensor]:
        mean, covariance = self._posterior.joint(self._stacked(points, query))
        scales = self._trends.scales.to(points)
        covariance = covariance.reshape(*query.offsets.shape, *query.offsets.shape[-2:])
        return self._in_own_units(points, query, mean), covariance * scales[:, None, None] * scales

    def mean_at(self, points: Tensor) -> Tensor:
        query = self._plain_query(points)
        return self._in_own_units(points, query, self._posterior.mean(self._stacked(points, query)))

    def marginals_at(self, points: Tensor) -> tuple[Tensor, Tensor]:
        return self._marginals(points, self._plain_query(points))

    def joint_at(self, points: Tensor) -> tuple[Tensor, Tensor]:
        return self._joint(points, self._plain_query(points))

    @torch.no_grad()
    def moments(self, X: np.ndarray) -> Moments:
        results = np.empty((3, len(X), len(self.outputs)))
        with serial_blas():
            for part in spans(len(X), chunk_rows(self.width, self.scaling.device)):
                points = self.scaling.encode(as_tensor(X[part]))
                query = self._query(points)
                noise = query.noise.diagonal(dim1=1, dim2=2) * self._trends.scales.to(points) ** 2
                results[:, part] = torch.stack([*self._marginals(points, query), noise]).cpu()
        require_finite(results)
        return Moments(results[0], *results[1:].clip(0))

    @torch.no_grad()
    def _covariance(self, X: np.ndarray) -> np.ndarray:
        self._require_joint(len(X))
        points = self.scaling.encode(as_tensor(X))
        return self._joint(points, self._query(points))[1].cpu().numpy()

    def noises(self, X: np.ndarray, n_samples: int, rng: np.random.Generator) -> np.ndarray:
        noise = self._query(self.scaling.encode(as_tensor(X))).noise.cpu().numpy()
        variances, axes = np.linalg.eigh(noise)
        normal = rng.standard_normal((len(X), len(self.outputs), n_samples))
        return self.scales[:, None] * (axes * np.sqrt(variances.clip(0))[:, None] @ normal)

    @torch.no_grad()
    def correlation(self) -> np.ndarray:
        """Of their variation among the rows, as a level that all rows share tells nothing."""
        X = self._cells.X[:: max(len(self._cells.X) // _CORRELATION_ROWS, 1)]
        matrices = [self._alone(kernel).covariance.matrix(X, X) for kernel in self.kernels]
        variations = [float(matrix.diagonal().mean() - matrix.mean()) for matrix in matrices]
        loadings = self._prior.loadings.numpy()
        return as_correlation(loadings * np.maximum(variations, 0) @ loadings.T)

    def trend_at(self, X: np.ndarray) -> np.ndarray:
        return self._trends.mean(self.scaling.encode(as_tensor(X))).cpu().numpy()

    @torch.no_grad()
    def semivariances(self, pairs: np.ndarray) -> np.ndarray:
        points = self.scaling.encode(as_tensor(pairs))
        ends = [self._alone(one).covariance.matrix(points, points).mean(0) for one in self.kernels]
        of_functions = [float(matrix.trace() / 2 - matrix[0, 1]) for matrix in ends]
        loadings = self._prior.loadings.numpy()
        of_z = loadings * of_functions @ loadings.T + self._prior.noise.numpy()
        return of_z * np.outer(self.scales, self.scales)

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
        scaling = Scaling(**state["inputs"], geographic=schema.geographic, names=schema.names)
        trends = Trends(**state["trends"])
        rows = moved(state["rows"], device)
        return cls(
            state["outputs"],
            schema,
            replace(with_features(scaling, schema), device=device),
            trends,
            Coregionalisation(**state["prior"]),
            Cells(**rows, levels=trends.levels(rows["X"])),
            state["backend"],
            state["seed"],
            [moved(basis, device) for basis in state["bases"]],
        )


def as_correlation(covariance: np.ndarray) -> np.ndarray:
    """An output that does not vary is correlated only with itself."""
    stds = np.sqrt(covariance.diagonal().clip(1e-300))
    correlation = (covariance / stds[:, None] / stds).clip(-1, 1)
    np.fill_diagonal(correlation, 1.0)
    return correlation
