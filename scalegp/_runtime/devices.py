"""Where work runs: the device, the pools of threads, and settings of our own.

Torch, NumPy and SciPy each own a pool whose idle threads spin. Alternating between two of them
costs several times the work itself, so the BLAS pools are held to one thread while torch or our own
threads do the parallel work.
"""

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any, TypeVar

import sklearn.cluster  # noqa: F401  (loads the libraries that the controller must find)
import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor

from scalegp._runtime.memory import spans

Item = TypeVar("Item")

CPU = torch.device("cpu")
KINDS = ["cpu", "cuda"]
Result = TypeVar("Result")

_lock = threading.Lock()
# The limit on OpenBLAS, and how many callers are inside `serial_blas`.
_limit = ExitStack()
_holders = 0
# Whether this process has done numerical work, and so may have started OpenMP's pool.
_has_worked = False


def check_device(name: Any) -> torch.device:
    """The device that the user's argument names, if it is there."""
    kind, _, index = str(name).partition(":")
    has_valid_index = index == "" or index.isdigit()
    if kind not in KINDS or not has_valid_index:
        raise ValueError(f'device must be "cpu", "cuda" or one like "cuda:1", not {name!r}.')
    if kind == "cpu":
        return CPU
    number = int(index or 0)
    if kind != "cuda":
        return torch.device(kind, number)
    count = torch.cuda.device_count()
    if number >= count:
        built = "" if torch.version.cuda else " This torch was built without CUDA."
        raise ValueError(
            f'device="{name}" was asked for, but torch finds {count} CUDA GPU(s).{built} '
            'Use device="cpu", or check the driver and the installation of torch.'
        )
    return torch.device(kind, number if index else torch.cuda.current_device())


def on_host(values: Any) -> Any:
    """A tensor as a NumPy array, wherever it lies and whatever its graph. Others pass through."""
    if not isinstance(values, Tensor):
        return values
    plain = values.detach().cpu()
    if plain.dtype == torch.bfloat16:  # NumPy has no such type
        plain = plain.float()
    return plain.numpy()


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor` on `device`. A copy to a GPU takes a stream of its own, beside the running work."""
    if device.type != "cuda" or not tensor.is_cpu:
        return tensor.to(device)
    stream = torch.cuda.Stream(device)
    with torch.cuda.stream(stream):
        copy = tensor.pin_memory().to(device, non_blocking=True)
    stream.synchronize()
    # Or its memory could be handed out again while the default stream still reads it.
    copy.record_stream(torch.cuda.default_stream(device))
    return copy


def one_ahead(items: Iterator[Item]) -> Iterator[Item]:
    """The same items, each prepared by a thread while the one before is in use."""
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(lambda: next(items, None))
        while (item := coming.result()) is not None:
            coming = pool.submit(lambda: next(items, None))
            yield item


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


@contextmanager
def own_settings() -> Iterator[None]:
    """Inside the block gradients are on, precision is full, and the thread pools stay apart."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda", enabled=False),
        serial_blas(),
    ):
        yield
