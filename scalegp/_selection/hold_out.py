"""Validation on training rows, each predicted without the block of rows around it."""

import numpy as np
import torch

from scalegp._evaluation.scores import gaussian_crps
from scalegp._numerics.search import LEAF
from scalegp.backends._vecchia.kriging import Kriging
from scalegp.backends._vecchia.neighbours import Neighbourhood

_GAPS = (1, LEAF, 8 * LEAF, 64 * LEAF)
_LARGEST_GAP_SHARE = 1 / 16
# Beyond three columns every point is far from the rows, and gaps are no separate matter.
_MAP_COLUMNS = 3


def gap_sizes(rows: Neighbourhood, n_columns: int) -> list[int]:
    """The sizes of block, in rows, that are worth leaving out. The first is 1."""
    largest = _LARGEST_GAP_SHARE * rows.count if n_columns <= _MAP_COLUMNS else 1
    return [gap for gap in _GAPS if gap <= max(largest, 1)]


class HoldOut:
    """`count` random rows in all, shared among gaps of several sizes, with k neighbours each."""

    def __init__(self, rows: Neighbourhood, gaps: list[int], count: int, k: int) -> None:
        self.gaps = gaps
        rng, each = np.random.default_rng(rows.seed), min(count // len(self.gaps), rows.count)
        self._slots = np.stack([rng.choice(rows.count, each, replace=False) for _ in self.gaps])
        self._slots.sort()
        self._neighbours = np.concatenate(
            [
                rows.outside(slots, min(k, rows.count - gap), gap)
                for slots, gap in zip(self._slots, self.gaps, strict=True)
            ]
        )

    def describe(self) -> str:
        if self.gaps == [1]:
            return f"{self._slots.size:,} rows, each left out in turn"
        return f"{self._slots.size:,} rows in left-out blocks of up to {self.gaps[-1]:,} rows"

    @torch.no_grad()
    def loss(self, kriging: Kriging) -> float:
        """The log of the mean CRPS, averaged over the gaps, so that each size counts alike."""
        hold_out = kriging.data.take(self._slots.ravel())
        estimate = kriging.at(hold_out.X, self._neighbours)
        std = (estimate.variance.clamp_min(0) + kriging.prior.noise_of(hold_out)).sqrt()
        scores = gaussian_crps((hold_out.y - estimate.mean).cpu().numpy(), std.cpu().numpy())
        by_gap = scores.reshape(self._slots.shape).mean(1)
        return float(np.log(by_gap + 1e-12).mean())
