"""Cross-validation by blocks of space."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from scipy.spatial import KDTree
from sklearn.model_selection import BaseCrossValidator

from scalegp._estimator.validation import check_count, check_positive, draw_seed
from scalegp.spatial._positions import Column, positions

_BLOCKS_A_FOLD = 5


class BlockedKFold(BaseCrossValidator):
    """K folds made of whole square blocks, so that a test row's neighbours are held out with it.

    Args:
        n_splits: The number of folds.
        block_size: A block's side, in the units of the coordinates, or km if `geographic`. Take
            the size of the gaps that the map must fill. `None` gives each fold about five blocks.
        buffer: Training rows within this distance of a test row are left out too.
        columns: The coordinates, by name or position; the first two columns by default.
        geographic: Whether they are longitude and latitude.
        random_state: Seeds the dealing of blocks to folds.
    """

    def __init__(
        self,
        n_splits: int = 5,
        *,
        block_size: float | None = None,
        buffer: float = 0.0,
        columns: Sequence[Column] | None = None,
        geographic: bool = False,
        random_state: Any = 0,
    ) -> None:
        self.n_splits = n_splits
        self.block_size = block_size
        self.buffer = buffer
        self.columns = columns
        self.geographic = geographic
        self.random_state = random_state

    def get_n_splits(self, X: Any = None, y: Any = None, groups: Any = None) -> int:
        return self.n_splits

    def _blocks(self, points: np.ndarray) -> np.ndarray:
        """The block (n,) of each point, numbered from 0."""
        offsets = points - points.min(0)

        def of_size(size: float) -> np.ndarray:
            labels = np.zeros(len(points), np.int64)
            for cells in (offsets // size).astype(np.int64).T:
                labels = np.unique(labels * (cells.max() + 1) + cells, return_inverse=True)[1]
            return labels

        if self.block_size is not None:
            return of_size(check_positive("block_size", self.block_size))
        for divisions in np.unique(np.geomspace(2, 4096, 40).round()):
            labels = of_size(1.000001 * (offsets.max() or 1) / divisions)
            if labels.max() + 1 >= min(_BLOCKS_A_FOLD * self.n_splits, len(points)):
                break
        return labels

    def split(
        self, X: Any, y: Any = None, groups: Any = None
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields the training and test rows of each fold."""
        if check_count("n_splits", self.n_splits) < 2:
            raise ValueError("n_splits must be at least 2.")
        points = positions(X, self.columns, self.geographic)
        blocks = self._blocks(points)
        sizes = np.bincount(blocks)
        if len(sizes) < self.n_splits:
            raise ValueError(
                f"The rows fall in {len(sizes)} block(s), too few for {self.n_splits} folds. "
                "Use a smaller block_size or fewer folds."
            )
        fold_of, filled = np.empty_like(sizes), np.zeros(self.n_splits)
        for block in np.random.default_rng(draw_seed(self.random_state)).permutation(len(sizes)):
            fold_of[block] = filled.argmin()
            filled[fold_of[block]] += sizes[block]
        for fold in range(self.n_splits):
            held = fold_of[blocks] == fold
            train, test = np.flatnonzero(~held), np.flatnonzero(held)
            if self.buffer:
                reach = check_positive("buffer", self.buffer)
                train = train[KDTree(points[test]).query(points[train])[0] > reach]
            if not len(train):
                raise ValueError(f"buffer={self.buffer} leaves no training rows. Use less.")
            yield train, test
