"""Working under settings of our own, whatever the caller has set."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from scalegp._runtime.threads import serial_blas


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
