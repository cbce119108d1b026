"""A posterior given the means of cells whose rows were never held."""

import numpy as np
import torch
from torch import Tensor

from scalegp._data.cell_sums import CellSums
from scalegp._data.pools import Pools
from scalegp._data.rows import Batch, Rows
from scalegp._data.summary import Summary
from scalegp._evaluation.folds import Folds
from scalegp.backends._pooling.posterior import OfPools, pooled
from scalegp.backends._posterior import Posterior, State


class StreamedPosterior(OfPools):
    pools: CellSums

    def leave_one_out(self, rows: Batch | None) -> tuple[Tensor, Tensor]:
        assert rows is not None
        labels = self.pools.labels_of(rows.X.cpu().numpy())
        if labels.max() >= self.pools.count:
            raise ValueError(
                "These are not the training rows, so they cannot be left out. For held-out rows, "
                "use evaluate."
            )
        return self._given_the_rest(rows, labels)

    def held_out(self, data: Batch, folds: Folds, predicted: np.ndarray) -> tuple[Tensor, Tensor]:
        in_memory = pooled(self.inner, Pools(data, self.pools.cell_width))
        return in_memory.held_out(data, folds, predicted)

    def update(self, rows: Rows) -> "StreamedPosterior":
        if Summary.of(rows, geographic=False).mean_noise_var:
            raise ValueError(
                "This model keeps only the sums of cells, whose rows all have the same noise. Add "
                "rows without noise_var or gaps, or call fit on all the rows."
            )
        cells = self.pools.with_rows(rows)
        return StreamedPosterior(self.inner.given(cells.means(float(self.prior.noise()))), cells)

    def state(self) -> State:
        cells = {name: getattr(self.pools, name) for name in ("indices", "totals", "cell_width")}
        return self.inner.state() | {"cells": cells}

    @classmethod
    def restore(cls, inner: Posterior, cells: State) -> "StreamedPosterior":
        device: torch.device = inner.prior.scaling.device
        return cls(inner, CellSums(**cells, device=device))
