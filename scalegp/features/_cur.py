"""The CUR decomposition (Mahoney and Drineas, 2009)."""

from typing import Any

import numpy as np
from scipy import linalg, sparse
from sklearn.utils import check_array
from sklearn.utils.extmath import randomized_svd

from scalegp._runtime.arguments import check_count, draw_seed
from scalegp._runtime.devices import on_host


class CUR(tuple[np.ndarray, np.ndarray, np.ndarray]):
    """`(C, U, R)`. The positions of C's `columns` and of R's `rows` are attributes."""

    columns: np.ndarray
    rows: np.ndarray


def cur(A: Any, rank: int, *, random_state: Any = 0) -> CUR:
    """`rank` actual columns C and rows R of a dense or sparse A (n, m), with `C @ U @ R` near A.

    Each next one has the greatest leverage on the leading singular vectors, less what those chosen
    before explain, so near copies are passed over. U is the best for them by least squares.
    """
    A = check_array(on_host(A), accept_sparse="csr", dtype=np.float64, input_name="A")
    if check_count("rank", rank) > min(A.shape):
        raise ValueError(f"rank can be at most {min(A.shape)} for the shape {A.shape}, not {rank}.")
    left, _, right = randomized_svd(A, rank, random_state=draw_seed(random_state) % 2**32)
    rows, columns = (linalg.qr(one, mode="r", pivoting=True)[1][:rank] for one in (left.T, right))
    C, R = (part.toarray() if sparse.issparse(part) else part for part in (A[:, columns], A[rows]))
    found = CUR((C, np.linalg.pinv(C) @ (A @ np.linalg.pinv(R)), R))
    found.columns, found.rows = columns, rows
    return found
