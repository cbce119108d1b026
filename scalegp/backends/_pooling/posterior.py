"""A posterior given the means of pools, which answers for the rows themselves."""

import numpy as np
import torch
from torch import Tensor

from scalegp._data.pools import EvenPools, Pools
from scalegp._data.rows import Batch, Rows
from scalegp._data.samples import places_of
from scalegp._evaluation.folds import Folds
from scalegp.backends._posterior import Means, Posterior, State
from scalegp.backends._wrapper import Wrapper


class OfPools(Wrapper):
    """`inner` is conditioned on `pools.means`, at its own prior's noise."""

    def __init__(self, inner: Posterior, pools: EvenPools) -> None:
        super().__init__(inner)
        self.pools = pools
        self.count = pools.n_rows
        log_scatter, _ = pools.log_scatter(float(self.prior.noise()))
        self.log_evidence = inner.log_evidence + log_scatter

    def _given_the_rest(self, own: Batch, own_pools: np.ndarray) -> tuple[Tensor, Tensor]:
        """What the other pools say of a row's latent value, updated by the rest of its own pool."""
        labels = torch.from_numpy(own_pools).to(own.y.device)
        means = self.inner.training_rows
        assert means is not None
        noise_of_means = self.prior.noise_of(means)
        if self.pools.count > self.prior.trend.size:
            elsewhere, variance = self.inner.leave_one_out(None)
            precision = 1 / (variance - noise_of_means).clamp_min(1e-12 * variance)
        else:
            # The other pools cannot even fix the trend.
            elsewhere, precision = torch.zeros_like(means.y), torch.zeros_like(means.y)

        own_noise = self.prior.noise_of(own)
        pool_precision = 1 / noise_of_means[labels]
        rest_precision = (pool_precision - 1 / own_noise).clamp_min(0)
        # The weighted residuals of the rest sum to those of the whole pool, less the row's own.
        pool_pull = pool_precision * (means.y - elsewhere)[labels]
        rest_pull = pool_pull - (own.y - elsewhere[labels]) / own_noise
        total_precision = precision[labels] + rest_precision
        return elsewhere[labels] + rest_pull / total_precision, 1 / total_precision + own_noise


class PooledPosterior(OfPools):
    """One that keeps the rows."""

    pools: Pools

    @property
    def training_rows(self) -> Batch:
        return self.pools.rows

    def leave_one_out(self, rows: Batch | None) -> tuple[Tensor, Tensor]:
        places = slice(None) if rows is None else places_of(rows, self.pools.rows)
        return self._given_the_rest(self.pools.rows.take(places), self.pools.labels[places])

    def held_out(self, data: Batch, folds: Folds, predicted: np.ndarray) -> tuple[Tensor, Tensor]:
        """Whole pools are left out, once any that reach into several folds have been parted."""
        pools = Pools(data, self.pools.cell_width, apart=folds.number)
        means = pools.means(float(self.prior.noise()))
        is_parted = pools.count > self.pools.count
        inner = self.inner.given(means) if is_parted else self.inner
        _, first_rows = np.unique(pools.labels, return_index=True)
        labels, order = np.unique(pools.labels[predicted], return_inverse=True)
        mean, variance = inner.held_out(means, folds.among(first_rows), labels)
        return mean[order], variance[order]

    def means_for(self, rows: Batch, Y: Tensor) -> Means:
        """For rows that have no noises of their own."""
        pools = self.pools
        means = np.column_stack([pools.total(y) / pools.sizes for y in Y.cpu().numpy().T])
        assert self.inner.training_rows is not None
        return self.inner.means_for(self.inner.training_rows, Y.new_tensor(means))

    def given(self, data: Batch) -> "PooledPosterior":
        return pooled(self.inner, Pools(data, self.pools.cell_width))

    def update(self, rows: Rows) -> "PooledPosterior":
        return self.given(self.pools.rows.join(rows.load()))

    def state(self) -> State:
        rows = self.pools.rows
        own = {"X": rows.X, "y": rows.y, "noise_var": rows.noise_var}
        return self.inner.state() | {"pools": {"rows": own, "cell_width": self.pools.cell_width}}


def pooled(like: Posterior, pools: Pools) -> PooledPosterior:
    """The posterior given `pools`, with the prior and the settings of `like`."""
    return PooledPosterior(like.given(pools.means(float(like.prior.noise()))), pools)


def without_pools(posterior: Posterior) -> Posterior:
    """The backend's own posterior."""
    return posterior.inner if isinstance(posterior, OfPools) else posterior
