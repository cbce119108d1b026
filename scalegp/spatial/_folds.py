"""Cross-validation by blocks of space."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.spatial import KDTree
from sklearn.model_selection import BaseCrossValidator

from scalegp._runtime.arguments import check_count, check_positive, draw_seed
from scalegp.spatial._cells import Column, positions

_BLOCKS_PER_FOLD = 5


def _blocks_of_size(offsets: np.ndarray, size: float) -> np.ndarray:
    """The block (n,) of each point (n, k), counting from 0 and skipping the empty blocks."""
    cells = pd.DataFrame((offsets // size).astype(np.int64))
    return cells.groupby(list(cells)).ngroup().to_numpy()


def _largest_blocks(offsets: np.ndarray, n_wanted: int) -> np.ndarray:
    """`_blocks_of_size` at about the largest size at which `n_wanted` blocks hold points."""
    # The margin keeps the farthest point out of a block of its own.
    side = 1.000001 * (offsets.max() or 1)
    for divisions in np.unique(np.geomspace(2, 4096, 40).round()):
        blocks = _blocks_of_size(offsets, side / divisions)
        if blocks.max() + 1 >= n_wanted:
            break
    return blocks


def _deal(block_rows: np.ndarray, n_folds: int, rng: np.random.Generator) -> np.ndarray:
    """The fold of each block. In random order, each joins the fold with the fewest rows so far."""
    fold_of_block = np.empty_like(block_rows)
    fold_rows = np.zeros(n_folds)
    for block in rng.permutation(len(block_rows)):
        emptiest = fold_rows.argmin()
        fold_of_block[block] = emptiest
        fold_rows[emptiest] += block_rows[block]
    return fold_of_block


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
        if self.block_size is not None:
            return _blocks_of_size(offsets, check_positive("block_size", self.block_size))
        n_wanted = min(_BLOCKS_PER_FOLD * self.n_splits, len(points))
        return _largest_blocks(offsets, n_wanted)

    def split(
        self, X: Any, y: Any = None, groups: Any = None
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields the training and test rows of each fold."""
        if check_count("n_splits", self.n_splits) < 2:
            raise ValueError("n_splits must be at least 2.")
        points, _ = positions(X, self.columns, self.geographic)
        blocks = self._blocks(points)
        block_rows = np.bincount(blocks)
        if len(block_rows) < self.n_splits:
            raise ValueError(
                f"The rows fall in {len(block_rows)} block(s), too few for {self.n_splits} folds. "
                "Use a smaller block_size or fewer folds."
            )
        rng = np.random.default_rng(draw_seed(self.random_state))
        fold_of_row = _deal(block_rows, self.n_splits, rng)[blocks]
        for fold in range(self.n_splits):
            train = np.flatnonzero(fold_of_row != fold)
            test = np.flatnonzero(fold_of_row == fold)
            if self.buffer:
                reach = check_positive("buffer", self.buffer)
                distance_to_test, _ = KDTree(points[test]).query(points[train])
                train = train[distance_to_test > reach]
            if len(train) == 0:
                raise ValueError(f"buffer={self.buffer} leaves no training rows. Use less.")
            yield train, test
