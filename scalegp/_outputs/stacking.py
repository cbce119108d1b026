"""Several outputs as one: each observation is a weighted sum `w'z` of the outputs in one row.

Such a sum is a GP in the inputs `[x, u, h]`, with `u = A'w` and h the weighted trend columns:

    k = sum_q u_q u'_q k_q(x, x') + h'h

The sums of a training row are chosen to have independent noises, by the LDL decomposition of its
own. So every backend's algebra applies as it stands.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import reduce
from operator import add
from typing import Any

import numpy as np
import torch
from torch import Tensor

from scalegp._bases.basis import Basis, Share
from scalegp._bases.fourier import PriorPaths
from scalegp._numerics.grid import label_rows
from scalegp._numerics.linalg import solve_lower
from scalegp._outputs.mixing import Cells
from scalegp._runtime.memory import chunk_rows, spans
from scalegp._table.encoding import Feature
from scalegp._table.rows import ArrayRows, Batch
from scalegp._table.scaling import Scaling
from scalegp._table.trend import Trend
from scalegp._validation.folds import Folds, FoldSearch, Queries
from scalegp.backends._base import Paths
from scalegp.backends._lowrank.posterior import WeightPosterior
from scalegp.backends._lowrank.weights import LinearModel
from scalegp.backends._problem import Prior
from scalegp.backends._vecchia.kriging import Kriging, joint_moments, weighted_sums
from scalegp.backends._vecchia.likelihood import Evidence
from scalegp.backends._vecchia.neighbours import Neighbourhood, first_distinct
from scalegp.kernels import Linear, Product
from scalegp.kernels._covariance import Covariance


def stacked_inputs(X: Tensor, weights: Tensor, loadings: Tensor, levels: Tensor) -> Tensor:
    """(..., n, s, d + b + b p), for s sums with `weights` (..., n, s, b) at each X (..., n, d)."""
    places = X[..., None, :].expand(*weights.shape[:-1], -1)
    trend = (weights[..., None] * levels[..., None, :, :]).flatten(-2)
    return torch.cat([places, weights @ loadings, trend], -1)


def stacked_prior(
    kernels: list[Any], scaling: Scaling, own: tuple[Feature, ...], shape: tuple[int, int]
) -> Prior:
    """For inputs that have this `scaling` and these features, and a `shape` (b, p) of levels."""
    n_outputs, n_trend = shape
    of_terms = [f"loading({term})" for term in range(n_outputs)]
    of_trend = [f"trend({place})" for place in range(n_outputs * n_trend)]
    features = own + tuple(Feature(name, 0, "dummy") for name in of_terms + of_trend)
    n_more = len(features) - len(own)
    scaling = replace(
        scaling,
        centre=torch.nn.functional.pad(scaling.centre, (0, n_more)),
        scale=torch.nn.functional.pad(scaling.scale, (0, n_more), value=1.0),
        names=tuple(feature.name for feature in features),
        features=features,
    )
    loadings = [of_terms] if len(kernels) == 1 else [[name] for name in of_terms]
    pairs = zip(kernels, loadings, strict=True)
    terms: list[Any] = [Product(kernel, Linear(1.0, columns=names)) for kernel, names in pairs]
    terms += [Linear(1.0, columns=of_trend)] if n_trend else []
    return Prior.held(reduce(add, terms), 0.0, Trend(scaling.scale.new_ones(1, 0)), scaling)


def among_measured(noise: Tensor, is_measured: Tensor) -> Tensor:
    """The matrices (n, b, b) with the identity in place of what `is_measured` (n, b) is not."""
    both = is_measured[:, :, None] & is_measured[:, None]
    return noise * both + (~is_measured).to(noise).diag_embed()


@dataclass(frozen=True)
class Stack:
    """The training rows as one column of observations. Rows that are alike stand as their mean.

    Attributes:
        rows: The distinct ones.
        labels: For each of the rows that were given, its position among those.
        places: (n, b), where each of their cells stands in `data`, or -1.
    """

    data: Batch
    rows: Cells
    labels: np.ndarray
    places: np.ndarray

    @classmethod
    def of(
        cls, cells: Cells, loadings: Tensor, noise: Tensor, first: int, apart: np.ndarray
    ) -> "Stack":
        """The output `first` is a sum by itself. Rows are pooled only if `apart` (n,) is equal."""
        keys = torch.cat([cells.X, cells.known, cells.Z.isnan()], 1).cpu().numpy()
        labels = label_rows(np.column_stack([keys + 0.0, apart]))
        _, first_rows, sizes = np.unique(labels, return_index=True, return_counts=True)
        totals = np.column_stack([np.bincount(labels, z) for z in cells.Z.cpu().numpy().T])
        rows = cells.take(first_rows)._replace(Z=cells.Z.new_tensor(totals / sizes[:, None]))

        is_measured = ~rows.Z.isnan()
        noises = (noise + rows.known.diag_embed()) / noise.new_tensor(sizes)[:, None, None]
        # With the noisier outputs first, no weight is much above 1.
        order = noise.diagonal().argsort(descending=True, stable=True)
        order = torch.cat([order[order == first], order[order != first]])
        factors = torch.linalg.cholesky(among_measured(noises, is_measured)[:, order][:, :, order])
        stds = factors.diagonal(dim1=1, dim2=2)
        weights = solve_lower(factors / stds[:, None], torch.ones_like(stds).diag_embed())
        back = order.argsort()
        weights, stds = weights[:, back][:, :, back], stds[:, back]

        X = stacked_inputs(rows.X, weights, loadings, rows.levels)
        y = (weights @ rows.Z.nan_to_num()[..., None])[..., 0]
        mask = is_measured.cpu().numpy()
        places = np.where(mask, mask.cumsum().reshape(mask.shape) - 1, -1)
        (kept,) = np.nonzero(mask.ravel())
        data = Batch(X.flatten(0, 1), y.flatten(), stds.flatten() ** 2).take(kept)
        return cls(data, rows, labels, places)


class NearestOfEach:
    """Vecchia's predictions from k cells: those of the rows nearest a point for each output.

    By distance alone, a densely measured output would take every place. The methods are as in
    `Posterior`, on stacked inputs.
    """

    def __init__(
        self, prior: Prior, stack: Stack, metrics: list[Covariance], k: int, seed: int
    ) -> None:
        self.width = min(k, len(stack.data.y))
        self._n_each = min(k // len(metrics), len(stack.places))
        self._places = stack.places
        self._n_inputs = stack.rows.X.shape[1]
        self._searches = []
        for output, metric in enumerate(metrics):
            rows = np.flatnonzero(stack.places[:, output] >= 0)
            X = stack.rows.X[rows]
            search = Neighbourhood(metric, Batch(X, X[:, 0], X[:, 0]), seed)
            self._searches.append((search, rows[search.order]))
        y = stack.data.y
        no_trend = Evidence(y.new_zeros(0, 0), y.new_zeros(0), log_evidence=0.0, jitter=0.0)
        self._kriging = Kriging(prior, stack.data, no_trend)

    def _cells_of(self, slots_of_each: list[np.ndarray]) -> np.ndarray:
        """All the cells (q, k) of the rows that each output's search has found."""
        rows = np.full((len(slots_of_each[0]), self._n_each, len(self._searches)), -1)
        for output, slots in enumerate(slots_of_each):
            _, row_of_slot = self._searches[output]
            rows[:, : slots.shape[1], output] = np.where(slots < 0, -1, row_of_slot[slots])
        cells = np.where(rows[..., None] < 0, -1, self._places[rows])
        return first_distinct(cells.reshape(len(rows), -1), self.width)

    def _neighbours(self, X: Tensor) -> np.ndarray:
        points = X[:, : self._n_inputs].detach()
        return self._cells_of(
            [one.in_order(points, min(self._n_each, one.count)) for one, _ in self._searches]
        )

    def mean(self, X: Tensor) -> Tensor:
        return self.marginals(X)[0]

    def marginals(self, X: Tensor) -> tuple[Tensor, Tensor]:
        estimate = self._kriging.at(X, self._neighbours(X))
        return estimate.mean, estimate.variance

    def joint(self, X: Tensor) -> tuple[Tensor, Tensor]:
        points = X.reshape(-1, X.shape[-1])
        neighbours = self._neighbours(points)
        return joint_moments(self._kriging, X, self._kriging.at(points, neighbours), neighbours)

    def held_out(self, data: Batch, folds: Folds, predicted: np.ndarray) -> tuple[Tensor, Tensor]:
        searches = [
            (search, FoldSearch(folds, self._places[rows, output], search.points))
            for output, (search, rows) in enumerate(self._searches)
        ]
        mean, variance = data.y.new_empty(2, len(predicted))
        for part in spans(len(predicted), chunk_rows(self.width)):
            X = data.X[predicted[part]]
            slots = []
            for search, outside in searches:
                queries = Queries(predicted[part], search.locate(X[:, : self._n_inputs]))
                slots.append(outside.nearest(queries, min(self._n_each, search.count)))
            mean[part], variance[part], *_ = self._kriging.at(X, self._cells_of(slots))
        return mean, variance

    def paths(self, n_samples: int, rng: np.random.Generator) -> Paths:
        """A prior draw, plus the kriging of the rows less that draw (Matheron's rule)."""
        data = self._kriging.data
        unconditioned = PriorPaths(self._kriging.prior.covariance, data.X, n_samples, rng)
        residuals = data.y[:, None] - unconditioned.observed(data.X, data.noise_var, rng)

        def draw(X: Tensor) -> Tensor:
            neighbours = self._neighbours(X)
            weights = self._kriging.at(X, neighbours).weights
            return unconditioned(X) + weighted_sums(residuals, neighbours, weights)

        return draw


@dataclass(frozen=True)
class _MixedBasis(Basis):
    """Each function's own features times its loading, and then the trend's columns."""

    parts: list[Basis]
    n_inputs: int
    covariance: Covariance
    n_trend: int

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts) + self.n_trend

    @property
    def target(self) -> Covariance | None:
        return None if self.parts[0].target is None else self.covariance

    def features(self, X: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
        places, loadings, trend = X.split([self.n_inputs, len(self.parts), self.n_trend], -1)
        pairs = zip(self.parts, loadings.split(1, -1), strict=True)
        return torch.cat([*(part.features(places) * u for part, u in pairs), trend], -1).to(dtype)

    def residual_paths(
        self, n_samples: int, rng: np.random.Generator
    ) -> Callable[[Tensor, Tensor], Tensor | float]:
        each = [part.residual_paths(n_samples, rng) for part in self.parts]

        def draw(X: Tensor, features: Tensor) -> Tensor | float:
            places, loadings, _ = X.split([self.n_inputs, len(self.parts), self.n_trend], -1)
            terms = zip(self.parts, each, loadings.split(1, -1), strict=True)
            return sum(u * paths(places, part.features(places)) for part, paths, u in terms)

        return draw

    def shares(self, summands: list[Covariance], X: Tensor) -> Iterator[Share]:
        raise ValueError("The terms of several outputs cannot be taken apart.")

    def state(self) -> dict[str, Any]:
        return {str(place): part.state() for place, part in enumerate(self.parts)}


def on_bases(prior: Prior, stack: Stack, bases: list[Basis]) -> WeightPosterior:
    """The posterior with a basis for each function. What they miss counts as noise, as in FITC."""
    n_trend = stack.rows.levels[0].numel()
    basis = _MixedBasis(bases, stack.rows.X.shape[1], prior.covariance, n_trend)
    linear = LinearModel(prior, basis, absorbs=True)
    return WeightPosterior(linear, linear.sums(ArrayRows.of(stack.data), torch.float64))
