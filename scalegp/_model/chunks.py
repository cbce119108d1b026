"""Evaluating a function of internal inputs on many of the user's, a chunk at a time."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from scalegp._data.scaling import Scaling
from scalegp._numerics.parameters import as_tensor
from scalegp._runtime.memory import chunk_rows, spans
from scalegp._runtime.progress import Progress
from scalegp._runtime.threads import serial_blas


def require_finite(*results: np.ndarray) -> None:
    if not all(np.isfinite(result).all() for result in results):
        raise ValueError(
            "The prediction overflowed, because some inputs lie extremely far from the training "
            "rows. Check their units."
        )


def in_chunks(
    function: Callable[[Tensor], Tensor],
    X: np.ndarray,
    scaling: Scaling,
    width: int,
    verbose: bool | str = False,
) -> np.ndarray:
    """The results (n, ...) at X (n, d), whose every row needs `width` numbers of working space."""
    parts = spans(len(X), chunk_rows(width, scaling.device))
    progress = Progress(verbose if len(parts) > 1 else False)
    results = None
    with torch.no_grad(), serial_blas(), progress.stage("Predicting", len(X), "row") as tick:
        for part in parts:
            values = function(scaling.encode(as_tensor(X[part]))).cpu().numpy()
            if results is None:
                results = np.empty((len(X), *values.shape[1:]))
            results[part] = values
            tick(len(values))
    assert results is not None
    require_finite(results)
    return results
