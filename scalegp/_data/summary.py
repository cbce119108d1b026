"""All that a fit needs to know of its rows before it starts, from one pass over them."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from scalegp._data.globe import embed
from scalegp._data.rows import Batch, Rows, Sums
from scalegp._runtime.memory import chunk_rows


class Summary(NamedTuple):
    """Of rows in the user's units.

    Attributes:
        means: Of each internal input, and last of the target.
        squares: Their sums of squares about those.
        input_extremes, target_extremes: As in `Extent`.
        position_extremes: The same (2, 3) of positions on the globe; off it, (2, 0).
        total_noise_var: The sum of the known noises.
    """

    n_rows: Tensor
    means: Tensor
    squares: Tensor
    input_extremes: Tensor
    target_extremes: Tensor
    position_extremes: Tensor
    total_noise_var: Tensor

    @classmethod
    def of(cls, rows: Rows, geographic: bool) -> "Summary":
        """The pass is made only once for the same `rows`."""
        if geographic not in rows.summaries:
            chunk = chunk_rows(8 * (rows.sample(1, seed=0).X.shape[1] + 1))
            of_chunk = partial(summarise, geographic)
            rows.summaries[geographic] = rows.map_add(of_chunk, chunk, add=join_summaries)
        return cls(*rows.summaries[geographic])

    @property
    def mean_noise_var(self) -> float:
        return float(self.total_noise_var / self.n_rows)


def _extremes(values: Tensor) -> Tensor:
    return torch.stack([-values.amin(0), values.amax(0)])


def summarise(geographic: bool, batch: Batch) -> Sums:
    values = torch.cat([embed(batch.X, geographic), batch.y[:, None]], 1)
    # Summing about one of the rows keeps the digits of columns with a large offset.
    shifted = values - values[0]
    shift = shifted.mean(0)
    X = torch.cat([batch.X, batch.X[:, :1] % 360], 1) if geographic else batch.X
    return Summary(
        n_rows=values.new_tensor(len(values)),
        means=values[0] + shift,
        squares=shifted.sub_(shift).square_().sum(0),
        input_extremes=_extremes(X),
        target_extremes=_extremes(batch.y),
        position_extremes=_extremes(values[:, : 3 if geographic else 0]),
        total_noise_var=batch.noise_var.sum(),
    )


def join_summaries(first: Sums, second: Sums) -> Sums:
    """By the formulas of Chan, Golub and LeVeque (1983)."""
    old, new = Summary(*first), Summary(*second)
    n_rows = old.n_rows + new.n_rows
    new_share = new.n_rows / n_rows
    offset = new.means - old.means
    return Summary(
        n_rows=n_rows,
        means=old.means + new_share * offset,
        squares=old.squares + new.squares + old.n_rows * new_share * offset.square(),
        input_extremes=old.input_extremes.maximum(new.input_extremes),
        target_extremes=old.target_extremes.maximum(new.target_extremes),
        position_extremes=old.position_extremes.maximum(new.position_extremes),
        total_noise_var=old.total_noise_var + new.total_noise_var,
    )
