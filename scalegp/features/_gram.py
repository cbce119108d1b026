"""The gram matrix `Phi' Phi` of features Phi (n, M), and its leading eigenvectors.

It has the nonzero eigenvalues of `Phi Phi'`, the approximate kernel matrix, but is only M by M.
"""

from collections.abc import Iterable
from functools import reduce

import torch
from torch import Tensor

from scalegp._numerics.linalg import lower_product


def sum_in_place(parts: Iterable[Tensor]) -> Tensor:
    """The sum, which overwrites the first part."""
    return reduce(Tensor.add_, parts)


def lower_gram(chunks: Iterable[Tensor]) -> Tensor:
    """The lower triangle (M, M) of `Phi' Phi`, from Phi a few rows at a time."""
    return sum_in_place(lower_product(chunk, chunk) for chunk in chunks)


def leading_eigenpairs(gram: Tensor, count: int, argument: str) -> tuple[Tensor, Tensor]:
    """The largest eigenvalues (count,) of a lower triangle, descending, and vectors (M, count).

    `argument` is the user's name for `count`.
    """
    if count > len(gram):
        raise ValueError(
            f"{argument}={count} is too many: the map has {len(gram)} feature(s), and a Nyström "
            "map has no more than there are distinct rows. Ask for fewer."
        )
    values, vectors = torch.linalg.eigh(gram)
    values = values[-count:].flip(0)
    vectors = vectors[:, -count:].flip(1)
    # An eigenvector's sign is arbitrary, so its largest entry is made positive.
    largest_at = vectors.abs().argmax(0, keepdim=True)
    signs = vectors.gather(0, largest_at).sign()
    return values.clamp_min(0), vectors * signs
