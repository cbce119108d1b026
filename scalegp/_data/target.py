"""The map between y in the user's units and the values that a backend models."""

import math
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from torch import Tensor

Values = TypeVar("Values", Tensor, np.ndarray, float)


@dataclass(frozen=True)
class TargetTransform:
    """`z = (y - centre) / scale`."""

    centre: float = 0.0
    scale: float = 1.0

    def forward(self, y: Values) -> Values:
        return (y - self.centre) / self.scale

    def inverse(self, z: Values) -> Values:
        return z * self.scale + self.centre

    @property
    def variance_unit(self) -> float:
        """An internal variance of 1, in squared units of y."""
        return self.scale**2

    def log_jacobian(self, n_rows: int) -> float:
        """What turns a log density of so many values of z into one of y."""
        return -n_rows * math.log(self.scale)
