"""The numbers that a fit learns, with their bounds and weak priors."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from scalegp._runtime.devices import on_host

Role = Literal[
    "lengthscale", "variance", "noise", "shape", "period", "rotation", "points", "network", "other"
]

# For each role: the prior's deviation on the log scale, and the bounds as multiples of the value
# that is typical of the data.
_POLICY: dict[Role, tuple[float, float, float]] = {
    "lengthscale": (1.0, 1e-5, 1e4),
    "variance": (1.5, 1e-6, 1e5),
    "noise": (2.0, 1e-8, 1e3),
    "shape": (1.5, 1e-3, 1e3),
    "period": (2.0, 1e-3, 1e3),
}
# The prior has full weight up to this many rows per hyperparameter, and then fades, so that it
# stops tiny problems from collapsing and leaves the optimum of larger ones where it was.
_ROWS_PER_PARAMETER = 4
_FADED_WEIGHT = 0.01
_ON_BOUND = 1e-3


def as_tensor(values: ArrayLike) -> Tensor:
    """A float64 copy, whatever the strides, flags and torch defaults."""
    return torch.from_numpy(np.array(on_host(values), dtype=np.float64, order="C"))


@dataclass(eq=False)
class Parameter:
    """An unconstrained float64 tensor with box bounds and a Gaussian prior.

    It is learned if `value.requires_grad`. `guessed` says that its start came from the data, and
    `step` is the size of a change that matters.
    """

    value: Tensor
    role: Role = "other"
    lower: np.ndarray | float = -math.inf
    upper: np.ndarray | float = math.inf
    centre: np.ndarray | float = 0.0
    spread: float = math.inf
    guessed: bool = False
    step: np.ndarray | float = 1.0

    @property
    def free(self) -> bool:
        return self.value.requires_grad


class BoundReached(NamedTuple):
    """A learned number that ended on the "lower" or "upper" `end` of its range."""

    name: str
    role: Role
    end: str


class Positive(Parameter):
    """A positive quantity, held as its logarithm in internal units."""

    def __init__(
        self,
        given: ArrayLike | None,
        typical: Callable[[], ArrayLike],
        *,
        role: Role,
        free: bool,
        unit: float = 1.0,
        name: str = "the noise",
    ) -> None:
        """`given` is in the user's units, `typical()` in internal ones, and `unit` their ratio."""
        self.name = name
        self._held, self._unit = None if free else given, unit
        centre = np.log(np.asarray(typical(), dtype=float)) if free or given is None else 0.0
        with np.errstate(divide="ignore"):
            start = centre if given is None else np.log(np.asarray(given, dtype=float) / unit)
        spread, lowest, highest = _POLICY[role]
        super().__init__(
            as_tensor(start).requires_grad_(free),
            role,
            np.minimum(centre + math.log(lowest), start),
            np.maximum(centre + math.log(highest), start),
            centre,
            spread,
            guessed=given is None,
        )

    def __call__(self) -> Tensor:
        return self.value.exp()

    def bounds_reached(self) -> list[BoundReached]:
        """The ends of its range on which learning has left any of its entries."""
        if not self.free:
            return []
        reached = []
        for end, bound in (("lower", self.lower), ("upper", self.upper)):
            on_bound = np.abs(self.value.detach().numpy() - bound) < _ON_BOUND
            if on_bound.any():
                entries = np.flatnonzero(on_bound).tolist() if on_bound.size > 1 else ""
                reached.append(BoundReached(f"{self.name}{entries}", self.role, end))
        return reached

    def in_user_units(self) -> float | np.ndarray:
        """The current value. One that was given and held comes back exactly."""
        current = self().detach().numpy() * self._unit
        values = np.array(current if self._held is None else self._held, dtype=float)
        return values if values.ndim else float(values)


class ParameterVector:
    """The free parameters among `parameters`, seen as one flat vector."""

    def __init__(self, parameters: Iterable[Parameter], n_rows: int) -> None:
        self.parameters = [p for p in parameters if p.free]
        self.tensors = [p.value for p in self.parameters]
        self.lower, self.upper = self.per_entry("lower"), self.per_entry("upper")
        self.centre, self.roles = self.per_entry("centre"), self.per_entry("role")
        self.size = len(self.lower)
        spread = self.per_entry("spread")
        weight = (_ROWS_PER_PARAMETER * np.isfinite(spread).sum() / n_rows) ** 2
        self.prior_precision = np.clip(weight, _FADED_WEIGHT, 1.0) / spread**2

    def per_entry(self, attribute: str) -> np.ndarray:
        """An attribute of the parameters, repeated for each of their entries."""
        parts = [np.full(p.value.shape, getattr(p, attribute)).ravel() for p in self.parameters]
        return np.concatenate(parts) if parts else np.empty(0)

    def get(self) -> np.ndarray:
        return self._flatten([tensor.detach() for tensor in self.tensors])

    def set(self, vector: np.ndarray) -> None:
        """Assign the vector, clipped to the bounds."""
        values = torch.from_numpy(np.clip(vector, self.lower, self.upper))
        parts = values.split([tensor.numel() for tensor in self.tensors]) if self.size else []
        with torch.no_grad():
            for tensor, part in zip(self.tensors, parts, strict=True):
                tensor.copy_(part.view(tensor.shape))

    def gradient(self, outputs: Sequence[Tensor], cotangents: Sequence[Tensor]) -> np.ndarray:
        """The gradient of `sum(<output, cotangent>)`. Graphs survive, as chunks share them."""
        pairs = [
            (o, c.to(o.device)) for o, c in zip(outputs, cotangents, strict=True) if o.requires_grad
        ]
        if not pairs or not self.size:
            return np.zeros(self.size)
        live, weights = zip(*pairs, strict=True)
        return self._flatten(
            torch.autograd.grad(
                live, self.tensors, weights, retain_graph=True, materialize_grads=True
            )
        )

    def log_prior(self) -> tuple[float, np.ndarray]:
        """The weak prior's log density, up to a constant, and its gradient."""
        offset = self.get() - self.centre
        slope = self.prior_precision * offset
        return -0.5 * float((slope * offset).sum()), -slope

    @staticmethod
    def _flatten(tensors: Sequence[Tensor]) -> np.ndarray:
        return (
            np.concatenate([t.cpu().numpy().ravel() for t in tensors]) if tensors else np.empty(0)
        )
