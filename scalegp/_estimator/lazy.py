"""Predictions on a Dask collection, as Dask arrays that are computed only on demand."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from scalegp._data.dask_rows import PERSIST, as_dask_array, unordered_steps
from scalegp._data.opening import dask_cells
from scalegp._data.rows import Extras
from scalegp._data.schema import Encoded
from scalegp._estimator.answers import Answers

# Takes inputs (q, d) and their extras, and gives one array (q, ...) or several.
Answer = Callable[[Answers, Any, Extras], Any]


def _answer_block(
    X: np.ndarray, answers: Answers, answer: Answer, extras: Extras, n_arrays: int
) -> np.ndarray:
    """The results side by side, with a row for each of X."""
    if not len(X):
        return np.empty((0, n_arrays * math.prod(answers.shape)))
    schema = answers.model.schema
    cells = np.ma.filled(X.astype(float, copy=False), np.nan)
    schema.check_part(cells)
    found = answer(answers, Encoded(schema, schema.encode(cells)), extras)
    return np.column_stack([found] if n_arrays == 1 else found)


def answer_lazily(answers: Answers, answer: Answer, X: Any, extras: Extras, n_arrays: int) -> Any:
    """What `answer` would give for the whole of X, block by block."""
    import dask

    X = dask_cells(answers.model.schema, X)
    if any(map(np.ndim, extras.values())):
        raise ValueError(
            "With a Dask collection, noise_var must be one number for all the rows, and so must "
            "exposure."
        )
    array = as_dask_array(X)
    if unordered_steps(array):
        warnings.warn(
            "A merge, shuffle or sort puts these rows in another order each time that they are "
            f"computed, so the predictions will not line up with the frame. {PERSIST}",
            stacklevel=4,
        )
    width = math.prod(answers.shape)
    results = array.map_blocks(
        _answer_block,
        dask.delayed(answers, traverse=False),
        answer,
        dict(extras),
        n_arrays,
        chunks=(array.chunks[0], (n_arrays * width,)),
        meta=np.empty((0, n_arrays * width)),
    )
    starts = range(0, n_arrays * width, width)
    arrays = tuple(results[:, slice(at, at + width) if answers.shape else at] for at in starts)
    return arrays[0] if n_arrays == 1 else arrays
