"""Choosing a device, and feeding it."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from torch import Tensor

Item = TypeVar("Item")

CPU = torch.device("cpu")
KINDS = ["cpu", "cuda"]


def check_device(name: Any) -> torch.device:
    """The device that the user's argument names, if it is there."""
    kind, _, index = str(name).partition(":")
    has_valid_index = index == "" or index.isdigit()
    if kind not in KINDS or not has_valid_index:
        raise ValueError(f'device must be "cpu", "cuda" or one like "cuda:1", not {name!r}.')
    if kind == "cpu":
        return CPU
    number = int(index or 0)
    if kind == "cuda":
        _require_gpu(name, number)
        if index == "":
            number = torch.cuda.current_device()
    return torch.device(kind, number)


def _require_gpu(name: Any, number: int) -> None:
    count = torch.cuda.device_count()
    if number >= count:
        built = "" if torch.version.cuda else " This torch was built without CUDA."
        raise ValueError(
            f'device="{name}" was asked for, but torch finds {count} CUDA GPU(s).{built} '
            'Use device="cpu", or check the driver and the installation of torch.'
        )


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
