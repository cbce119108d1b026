"""Gaussian rows and the posterior given them. Rows at one place may stand as their mean.

The backend then knows only the means of the pools (`_table/pools.py`). This is the way back from
those to the rows.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from scalegp._table.pools import CellSums, EvenPools, Pools, have_noise
from scalegp._table.rows import Batch, Rows, places_of
from scalegp._table.scaling import Summary
from scalegp._validation.folds import Folds
from scalegp.backends._base import NOT_TRAINING_ROWS, Backend, Means, Posterior, State
from scalegp.backends._problem import Prior
from scalegp.backends._vecchia.growing import grown
from scalegp.backends._vecchia.posterior import VecchiaPosterior


@dataclass(frozen=True, eq=False)
class Pooled:
    """Its methods are those of `Posterior`, for the rows themselves.

    Attributes:
        posterior: Given the rows, or the means of their pools.
        pools: `Pools` keep their rows, and `CellSums` never held them.
    """

    posterior: Posterior
    pools: EvenPools | None = None

    @property
    def _noise(self) -> float:
        return float(self.posterior.prior.noise())

    @property
    def count(self) -> int:
        return self.posterior.count if self.pools is None else self.pools.n_rows

    @property
    def log_evidence(self) -> float:
        log_scatter = 0.0 if self.pools is None else self.pools.log_scatter(self._noise)[0]
        return self.posterior.log_evidence + log_scatter

    @property
    def training_rows(self) -> Batch | None:
        if self.pools is None:
            return self.posterior.training_rows
        return self.pools.rows if isinstance(self.pools, Pools) else None

    def some_rows(self, count: int) -> Batch | None:
        if self.pools is None:
            return self.posterior.some_rows(count)
        rows = self.training_rows
        return rows and rows.spread(count)

    def leave_one_out(self, rows: Batch | None) -> tuple[Tensor, Tensor]:
        pools = self.pools
        if isinstance(pools, Pools):
            places = slice(None) if rows is None else places_of(rows, pools.rows)
            return self.given_the_rest(pools.rows.take(places), pools.labels[places])
        if isinstance(pools, CellSums):
            assert rows is not None
            labels = pools.labels_of(rows.X.cpu().numpy())
            if labels.max() >= pools.count:
                raise ValueError(NOT_TRAINING_ROWS)
            return self.given_the_rest(rows, labels)
        return self.posterior.leave_one_out(rows)

    def given_the_rest(
        self, own: Batch, own_pools: np.ndarray, left_out: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """What the other pools say of a row's latent value, updated by the rest of its own pool.

        `left_out` (2, m) is the posterior's own `leave_one_out`, if that is at hand.
        """
        prior, means = self.posterior.prior, self.posterior.training_rows
        assert means is not None
        labels = torch.from_numpy(own_pools).to(own.y.device)
        noise_of_means = prior.noise_of(means)
        if len(means.y) > prior.trend.size:
            elsewhere, variance = (
                self.posterior.leave_one_out(None) if left_out is None else left_out
            )
            precision = 1 / (variance - noise_of_means).clamp_min(1e-12 * variance)
        else:
            # The other pools cannot even fix the trend.
            elsewhere, precision = torch.zeros_like(means.y), torch.zeros_like(means.y)

        own_noise = prior.noise_of(own)
        pool_precision = 1 / noise_of_means[labels]
        rest_precision = (pool_precision - 1 / own_noise).clamp_min(0)
        # The weighted residuals of the rest sum to those of the whole pool, less the row's own.
        pool_pull = pool_precision * (means.y - elsewhere)[labels]
        rest_pull = pool_pull - (own.y - elsewhere[labels]) / own_noise
        total_precision = precision[labels] + rest_precision
        return elsewhere[labels] + rest_pull / total_precision, 1 / total_precision + own_noise

    def held_out(self, data: Batch, folds: Folds, predicted: np.ndarray) -> tuple[Tensor, Tensor]:
        """Whole pools are left out, once any that reach into several folds have been parted."""
        if self.pools is None:
            return self.posterior.held_out(data, folds, predicted)
        pools = Pools(data, self.pools.cell_width, apart=folds.number)
        means = pools.means(self._noise)
        are_the_same = isinstance(self.pools, Pools) and pools.count == self.pools.count
        posterior = self.posterior if are_the_same else self.posterior.given(means)
        _, first_rows = np.unique(pools.labels, return_index=True)
        labels, order = np.unique(pools.labels[predicted], return_inverse=True)
        mean, variance = posterior.held_out(means, folds.among(first_rows), labels)
        return mean[order], variance[order]

    def means_for(self, rows: Batch, Y: Tensor) -> Means:
        """For rows that have no noises of their own."""
        pools = self.pools
        if not isinstance(pools, Pools):
            return self.posterior.means_for(rows, Y)
        means = np.column_stack([pools.total(y) / pools.sizes for y in Y.cpu().numpy().T])
        return self.posterior.means_for(pools.means(self._noise), Y.new_tensor(means))

    def _on(self, pools: EvenPools) -> "Pooled":
        return Pooled(self.posterior.given(pools.means(self._noise)), pools)

    def given(self, data: Batch) -> "Pooled":
        if self.pools is None:
            return Pooled(self.posterior.given(data))
        return self._on(Pools(data, self.pools.cell_width))

    def update(self, rows: Rows, may_pool: bool = False) -> "Pooled":
        """With `may_pool`, it starts to pool if the new rows bring repeats."""
        posterior, pools = self.posterior, self.pools
        if isinstance(pools, Pools):
            return self.given(pools.rows.join(rows.load()))
        if isinstance(pools, CellSums):
            if Summary.of(rows, geographic=False).mean_noise_var:
                raise ValueError(
                    "This model keeps only the sums of cells, whose rows all have the same noise. "
                    "Add rows without noise_var, gaps or censoring, or call fit on all the rows."
                )
            return self._on(pools.with_rows(rows))
        if isinstance(posterior, VecchiaPosterior) and (larger := grown(posterior, rows.load())):
            return Pooled(larger)
        if not may_pool:
            return Pooled(posterior.update(rows))
        assert posterior.training_rows is not None
        data = posterior.training_rows.join(rows.load())
        repeats = Pools(data, None)
        is_worth_it = repeats.are_worth_it and have_noise(data, self._noise)
        return self._on(repeats) if is_worth_it else self.given(data)

    def state(self) -> State:
        state, pools = self.posterior.state(), self.pools
        if isinstance(pools, Pools):
            state["pools"] = {"rows": pools.rows.tensors(), "cell_width": pools.cell_width}
        if isinstance(pools, CellSums):
            names = "indices", "totals", "cell_width"
            state["cells"] = {name: getattr(pools, name) for name in names}
        return state

    @classmethod
    def restore(cls, backend: Backend, prior: Prior, state: State) -> "Pooled":
        state = dict(state)
        pools, cells = state.pop("pools", None), state.pop("cells", None)
        posterior = backend._restore(prior, state)
        if pools is not None:
            return cls(posterior, Pools(Batch(**pools["rows"]), pools["cell_width"]))
        return cls(posterior, cells and CellSums(**cells, device=prior.scaling.device))
