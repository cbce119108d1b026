"""Keeping thread pools out of each other's way.

Torch, NumPy and SciPy each own a pool whose idle threads spin. Alternating between two of them
costs several times the work itself, so the BLAS pools are held to one thread while torch or our
own threads do the parallel work.
"""

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import TypeVar

import sklearn.cluster  # noqa: F401  (loads the libraries that the controller must find)
import torch
from threadpoolctl import ThreadpoolController

from scalegp._runtime.memory import spans

Result = TypeVar("Result")

_lock = threading.Lock()
# The limit on OpenBLAS, and how many callers are inside `serial_blas`.
_limit = ExitStack()
_holders = 0
# Whether this process has done numerical work, and so may have started OpenMP's pool.
_has_worked = False


def _after_fork() -> None:
    """A forked process has OpenMP's pool without its threads, and would wait for them for ever."""
    global _lock
    _lock = threading.Lock()
    if _has_worked:
        torch.set_num_threads(1)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


@cache
def _pools() -> ThreadpoolController:
    return ThreadpoolController()


@contextmanager
def serial_openmp() -> Iterator[None]:
    """One OpenMP thread inside the block, for the calling thread only."""
    with _pools().select(user_api="openmp").limit(limits=1):
        yield


@contextmanager
def serial_blas() -> Iterator[None]:
    """One OpenBLAS thread inside the block. The last of overlapping callers restores the count."""
    global _holders, _has_worked
    with _lock:
        _has_worked = True
        if _holders == 0:
            _limit.enter_context(_pools().select(internal_api="openblas").limit(limits=1))
        _holders += 1
    try:
        yield
    finally:
        with _lock:
            _holders -= 1
            if _holders == 0:
                _limit.close()


def in_parallel(work: Callable[[slice], Result], count: int, size: int) -> list[Result]:
    """`work` on each span of `size` items, in order, on as many threads as torch would use."""
    parts = spans(count, size)
    threads = min(torch.get_num_threads(), len(parts))
    if threads <= 1:
        return [work(part) for part in parts]
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(work, parts))
