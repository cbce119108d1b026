"""Rows at one place, reduced to their weighted mean and their scatter about it.

With noise variances `lam_i` and weights `w_i = 1 / lam_i`, a pool's mean `m = sum w y / sum w` is
one observation of its latent value, with noise `1 / sum w`. It is sufficient for that value, so

    log p(y) = log p(means) + log p(y | means)

and the last term, the scatter, depends on the noise alone (Binois, Gramacy and Ludkovski, 2018).
That is exact for equal inputs, and nearly so for the rows of a cell within which f hardly varies.
"""

import math
from functools import cached_property

import numpy as np
import torch

from scalegp._data.rows import Batch
from scalegp._numerics.grid import label_rows, may_repeat


class Pools:
    """Rows in internal units, and the pool of each.

    Attributes:
        cell_width: In standard deviations of each input; or None if only equal rows are pooled.
        labels: (n,), numbered from 0 in the order in which they first appear.
        sizes: How many rows each pool has.
    """

    def __init__(
        self, rows: Batch, cell_width: float | None, apart: np.ndarray | None = None
    ) -> None:
        """Rows whose whole numbers in `apart` (n,) differ never share a pool."""
        self.rows = rows
        self.cell_width = cell_width
        self._X = rows.X.cpu().numpy()
        self._y = rows.y.cpu().numpy()
        self._known_noise = rows.noise_var.cpu().numpy()
        if cell_width is not None:
            self.labels = label_rows(np.floor(self._X / cell_width).astype(np.int64))
        elif may_repeat(self._X):
            self.labels = label_rows(self._X + 0.0)  # adding 0 turns -0 into 0
        else:
            self.labels = np.arange(len(self._y))
        if apart is not None:
            self.labels = label_rows(np.column_stack([self.labels, apart]))
        self.sizes = np.bincount(self.labels)

    @property
    def count(self) -> int:
        return len(self.sizes)

    @property
    def degrees_of_freedom(self) -> int:
        """Of the scatter."""
        return len(self._y) - self.count

    def total(self, values: np.ndarray) -> np.ndarray:
        """Each pool's sum of the rows' `values` (n,)."""
        return np.bincount(self.labels, values, self.count)

    @cached_property
    def _is_alike(self) -> bool:
        """Whether all rows have the same noise, so that the means do not depend on it."""
        return bool(self._known_noise.min() == self._known_noise.max())

    @cached_property
    def _plain_means(self) -> np.ndarray:
        return self.total(self._y) / self.sizes

    @cached_property
    def _sum_of_squares(self) -> float:
        return float(np.square(self._y - self._plain_means[self.labels]).sum())

    @cached_property
    def _places(self) -> np.ndarray:
        """The inputs (m, d) of each pool: those of its rows, or the centroid of its cell's."""
        if self.cell_width is not None:
            return np.column_stack([self.total(column) / self.sizes for column in self._X.T])
        places = np.empty((self.count, self._X.shape[1]))
        places[self.labels] = self._X
        return places

    def rough_noise(self) -> float:
        """The noise, on top of any known one, that the scatter suggests. It may be negative."""
        in_company = self.sizes[self.labels] > 1
        scatter = self._sum_of_squares / self.degrees_of_freedom
        return scatter - float(self._known_noise[in_company].mean())

    def means(self, noise: float) -> Batch:
        """One row for each pool, with the weights that are best for this noise."""
        if self._is_alike:
            y = self._plain_means
            noise_share = 1 / self.sizes
            known_noise = self._known_noise[0] * noise_share
        else:
            weights = 1 / (noise + self._known_noise)
            weights /= self.total(weights)[self.labels]
            y = self.total(weights * self._y)
            noise_share = self.total(weights**2)
            known_noise = self.total(weights**2 * self._known_noise)
        columns = self._places, y, known_noise, noise_share
        return Batch(*(torch.from_numpy(values).to(self.rows.X.device) for values in columns))

    def log_scatter(self, noise: float) -> tuple[float, float]:
        """`log p(y | means)` at this noise, and its derivative by the noise."""
        freedom = self.degrees_of_freedom
        if self._is_alike:
            variance = noise + self._known_noise[0]
            misfit = self._sum_of_squares / variance
            logs = freedom * math.log(2 * math.pi * variance) + np.log(self.sizes).sum()
            return -float(misfit + logs) / 2, float((misfit - freedom) / variance) / 2
        weights = 1 / (noise + self._known_noise)
        precisions = self.total(weights)
        residuals = self._y - (self.total(weights * self._y) / precisions)[self.labels]
        misfit = weights @ residuals**2
        logs = freedom * math.log(2 * math.pi) - np.log(weights).sum() + np.log(precisions).sum()
        slope_of_logs = weights.sum() - (self.total(weights**2) / precisions).sum()
        slope_of_misfit = -np.square(weights * residuals).sum()
        return -float(misfit + logs) / 2, -float(slope_of_misfit + slope_of_logs) / 2

    def information(self, noise: float) -> float:
        """About Fisher's information in the scatter, on the log of the noise."""
        known_noise = self._known_noise[0] if self._is_alike else self._known_noise
        return self.degrees_of_freedom / 2 * float(np.mean((noise / (noise + known_noise)) ** 2))
