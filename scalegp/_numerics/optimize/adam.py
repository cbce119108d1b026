"""Adam (Kingma and Ba, 2015, algorithm 1), with one learning rate for each entry.

Each step is `rate * m / (sqrt(v) + epsilon)`, for running means m of the gradient and v of its
square. `torch.optim` is avoided, as it takes over a second to import its compiler.
"""

from typing import TypedDict

import numpy as np

from scalegp._numerics.parameters import ParameterVector

_MEAN_DECAY = 0.9  # beta_1
_SQUARE_DECAY = 0.99  # beta_2
_EPSILON = 1e-8


class AdamState(TypedDict):
    """The number of steps taken, and the running means (p,) of the gradient and of its square."""

    steps: int
    mean: np.ndarray
    square: np.ndarray


class Adam:
    """Moves `vector` uphill at the learning `rates` (p,).

    Attributes:
        state: All that it remembers. A step replaces it and changes no part of it, so a checkpoint
            can hold it without a copy. Assign it to resume.
    """

    def __init__(self, vector: ParameterVector, rates: np.ndarray) -> None:
        self._vector = vector
        self._rates = rates
        self.state = AdamState(steps=0, mean=np.zeros(vector.size), square=np.zeros(vector.size))

    def step(self, gradient: np.ndarray, damping: float = 1.0) -> None:
        """Take one step on this gradient (p,), at `damping` times the rates."""
        old = self.state
        steps = old["steps"] + 1
        mean = old["mean"] + (1 - _MEAN_DECAY) * (gradient - old["mean"])
        square = old["square"] + (1 - _SQUARE_DECAY) * (gradient**2 - old["square"])
        self.state = AdamState(steps=steps, mean=mean, square=square)

        # Both means start at zero, which biases the early ones.
        unbiased_mean = mean / (1 - _MEAN_DECAY**steps)
        unbiased_square = square / (1 - _SQUARE_DECAY**steps)
        move = damping * self._rates * unbiased_mean / (np.sqrt(unbiased_square) + _EPSILON)
        self._vector.set(self._vector.get() + move)
