"""Validation on training rows, each predicted without the rows around it."""

import numpy as np
import torch

from scalegp._numerics.scores import gaussian_crps
from scalegp._selection import thresholds
from scalegp.backends._vecchia.kriging import Kriging
from scalegp.backends._vecchia.neighbours import Neighbourhood


def gap_sizes(rows: Neighbourhood, n_columns: int) -> list[int]:
    """The sizes of gap, in rows, that are worth leaving. The first is 1."""
    if n_columns > thresholds.MAP_COLUMNS:
        return [1]
    largest = max(thresholds.LARGEST_GAP_SHARE * rows.count, 1)
    return [gap for gap in thresholds.GAPS if gap <= largest]


class HoldOut:
    """`n_rows` random rows in all, shared among gaps of several sizes, with k neighbours each."""

    def __init__(self, rows: Neighbourhood, gaps: list[int], n_rows: int, k: int) -> None:
        self.gaps = gaps
        rng = np.random.default_rng(rows.seed)
        n_each = min(n_rows // len(gaps), rows.count)
        self._slots = np.sort([rng.choice(rows.count, n_each, replace=False) for _ in gaps])
        by_gap = [
            rows.outside(slots, min(k, rows.count - gap), gap)
            for slots, gap in zip(self._slots, gaps, strict=True)
        ]
        self._neighbours = np.concatenate(by_gap)

    def describe(self) -> str:
        if self.gaps == [1]:
            return f"{self._slots.size:,} rows, each left out in turn"
        return f"{self._slots.size:,} rows in left-out blocks of up to {self.gaps[-1]:,} rows"

    @torch.no_grad()
    def loss(self, kriging: Kriging) -> float:
        """The log of the mean CRPS, averaged over the gaps, so that each size counts alike."""
        held = kriging.data.take(self._slots.ravel())
        estimate = kriging.at(held.X, self._neighbours)
        std = (estimate.variance.clamp_min(0) + kriging.prior.noise_of(held)).sqrt()
        scores = gaussian_crps((held.y - estimate.mean).cpu().numpy(), std.cpu().numpy())
        by_gap = scores.reshape(self._slots.shape).mean(1)
        return float(np.log(by_gap + 1e-12).mean())
