"""The parameters that a fit learns, with their bounds and weak priors."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from scalegp._numerics.linalg import Array
from scalegp._runtime.devices import on_host

Role = Literal[
    "lengthscale", "variance", "noise", "shape", "period", "rotation", "points", "network", "other"
]


class _Policy(NamedTuple):
    """How a kind of positive number is learned.

    Attributes:
        log_std: The prior's standard deviation, on the log scale.
        lowest: The lower bound, as a multiple of the value that is typical of the data.
        highest: The upper bound, likewise.
    """

    log_std: float
    lowest: float
    highest: float


_POLICY: dict[Role, _Policy] = {
    "lengthscale": _Policy(log_std=1.0, lowest=1e-5, highest=1e4),
    "variance": _Policy(log_std=1.5, lowest=1e-6, highest=1e5),
    "noise": _Policy(log_std=2.0, lowest=1e-8, highest=1e3),
    "shape": _Policy(log_std=1.5, lowest=1e-3, highest=1e3),
    "period": _Policy(log_std=2.0, lowest=1e-3, highest=1e3),
}
# The prior has full weight up to this many rows per hyperparameter, and then fades, so that it
# stops tiny problems from collapsing and leaves the optimum of larger ones where it was.
_ROWS_PER_PARAMETER = 4
_FADED_WEIGHT = 0.01
# Of Student's t on the difference between two tied entries, so that a few can break away.
_TIE_DF = 4.0
# A logarithm this near a bound counts as on it.
_ON_BOUND = 1e-3


def as_tensor(values: ArrayLike) -> Tensor:
    """A float64 copy, whatever the strides, flags and torch defaults."""
    return torch.from_numpy(np.array(on_host(values), dtype=np.float64, order="C"))


@dataclass(eq=False)
class Parameter:
    """An unconstrained float64 tensor with box bounds and a Gaussian prior.

    It is learned if `value.requires_grad`. The arrays broadcast to the shape of `value`.

    Attributes:
        centre: The prior's mean.
        spread: The prior's standard deviation. If it is infinite, there is no prior.
        guessed: Whether its start came from the data, not from the user.
        step: The size of a change that matters.
        tie: The scale of a heavy-tailed prior on how its entries differ from each other in their
            distance from the centre. The Gaussian prior then holds only their common level.
    """

    value: Tensor
    role: Role = "other"
    lower: np.ndarray | float = -math.inf
    upper: np.ndarray | float = math.inf
    centre: np.ndarray | float = 0.0
    spread: float = math.inf
    guessed: bool = False
    step: np.ndarray | float = 1.0
    tie: float = math.inf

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
        self._held = None if free else given
        self._unit = unit
        # The typical value may cost a look at the data, and one that is given and held needs none.
        needs_typical = free or given is None
        centre = np.log(np.asarray(typical(), dtype=float)) if needs_typical else 0.0
        with np.errstate(divide="ignore"):  # the noise may be held at zero
            start = centre if given is None else np.log(np.asarray(given, dtype=float) / unit)
        self._array = None if free else np.exp(start)
        policy = _POLICY[role]
        super().__init__(
            as_tensor(start).requires_grad_(free),
            role,
            # The bounds widen to take in the user's own start.
            lower=np.minimum(centre + math.log(policy.lowest), start),
            upper=np.maximum(centre + math.log(policy.highest), start),
            centre=centre,
            spread=policy.log_std,
            guessed=given is None,
        )

    def __call__(self) -> Tensor:
        return self.value.exp()

    def like(self, other: Array) -> Array:
        """The same in the kind, and on the device, of `other`."""
        if not isinstance(other, np.ndarray):
            return self().to(other)
        return np.exp(self.value.numpy(force=True)) if self._array is None else self._array

    def hold(self) -> None:
        """Stop learning it, and keep its present value."""
        self.value.requires_grad_(False)
        self._array = np.exp(self.value.numpy())

    def summed(self, by_logarithm: Array) -> tuple[Tensor, Array]:
        """For `ParameterVector.gradient`, from the gradients (n, k) of its uses in k columns."""
        return self.value, by_logarithm.sum(0 if self.value.ndim else None)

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
        if self._held is None:
            values = self().detach().numpy() * self._unit
        else:
            values = np.array(self._held, dtype=float)
        return values if values.ndim else float(values)


def _flatten(tensors: Sequence[Tensor]) -> np.ndarray:
    if not tensors:
        return np.empty(0)
    return np.concatenate([tensor.numpy(force=True).ravel() for tensor in tensors])


class ParameterVector:
    """The free parameters among `parameters`, seen as one flat vector (p,).

    `lower`, `upper`, `centre` and `roles` have one value for each entry.
    """

    def __init__(self, parameters: Iterable[Parameter], n_rows: int) -> None:
        self.parameters = [parameter for parameter in parameters if parameter.free]
        self.tensors = [parameter.value for parameter in self.parameters]
        self.lower = self.per_entry("lower")
        self.upper = self.per_entry("upper")
        self.centre = self.per_entry("centre")
        self.roles = self.per_entry("role")
        self.size = len(self.lower)
        sizes = [tensor.numel() for tensor in self.tensors]
        ends = zip(self.tensors, sizes, accumulate(sizes), strict=True)
        self._places = {tensor: slice(end - size, end) for tensor, size, end in ends}

        prior_std = self.per_entry("spread")
        n_with_prior = np.count_nonzero(np.isfinite(prior_std))
        weight = (_ROWS_PER_PARAMETER * n_with_prior / n_rows) ** 2
        self._weak_precision = np.clip(weight, _FADED_WEIGHT, 1.0) / prior_std**2
        self._ties = [(self._places[p.value], p.tie) for p in self.parameters if p.tie < math.inf]
        for place, _ in self._ties:
            self._weak_precision[place] /= place.stop - place.start

    def per_entry(self, attribute: str) -> np.ndarray:
        """An attribute of the parameters, repeated for each of their entries."""
        parts = [np.full(p.value.shape, getattr(p, attribute)).ravel() for p in self.parameters]
        return np.concatenate(parts) if parts else np.empty(0)

    def entries_of(self, parameters: Iterable[Parameter]) -> list[int]:
        """The places of those of these parameters that are free."""
        places = [self._places[one.value] for one in parameters if one.free]
        return [entry for place in places for entry in range(place.start, place.stop)]

    def get(self) -> np.ndarray:
        """A copy (p,) of the present values."""
        return _flatten(self.tensors)

    def set(self, vector: np.ndarray) -> None:
        """Assign the vector (p,), clipped to the bounds."""
        values = vector.clip(self.lower, self.upper)
        for tensor, place in self._places.items():
            part = values[place].reshape(tensor.shape)
            if tensor.is_cpu:
                tensor.detach().numpy()[...] = part  # a view, and a cheaper call than copy_
            else:
                tensor.detach().copy_(torch.from_numpy(part))

    def gradient(self, outputs: Sequence[Tensor], cotangents: Sequence[Array]) -> np.ndarray:
        """The gradient (p,) of `sum(<output, cotangent>)`. Graphs survive, as chunks share them.

        An output that is itself a parameter needs no autograd, whose every call is slow.
        """
        direct = np.zeros(self.size)
        live_outputs = []
        live_cotangents = []
        for output, cotangent in zip(outputs, cotangents, strict=True):
            if output in self._places:
                direct[self._places[output]] += np.ravel(on_host(cotangent))
            elif output.requires_grad:
                live_outputs.append(output)
                live_cotangents.append(torch.as_tensor(cotangent, device=output.device))
        if not live_outputs or not self.size:
            return direct
        given: list[Tensor] | None = live_cotangents
        if not any(output.ndim for output in live_outputs):
            # The first call with cotangents takes half a second, as torch then imports SymPy.
            with torch.enable_grad():
                live_outputs = list(map(torch.mul, live_outputs, live_cotangents))
            given = None
        gradients = torch.autograd.grad(
            live_outputs, self.tensors, given, retain_graph=True, materialize_grads=True
        )
        return direct + _flatten(gradients)

    def jacobian(self, outputs: Tensor) -> np.ndarray:
        """The derivatives (m, p) of `outputs` (m,)."""
        if not outputs.requires_grad:
            return np.zeros((len(outputs), self.size))
        units = torch.eye(len(outputs), dtype=outputs.dtype, device=outputs.device)
        blocks = torch.autograd.grad(
            outputs,
            self.tensors,
            units,
            retain_graph=True,
            allow_unused=True,
            is_grads_batched=True,
        )
        columns = [
            np.zeros((len(units), tensor.numel()))
            if block is None
            else block.reshape(len(units), -1)
            for block, tensor in zip(blocks, self.tensors, strict=True)
        ]
        return np.hstack(columns)

    def _pairs(self, offset: np.ndarray) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
        """For m tied entries: the log density (m, m) of each pair, and its present precision."""
        for place, tie in self._ties:
            tied = offset[place]
            growth = 1 + (tied[:, None] - tied) ** 2 / (2 * _TIE_DF * tie**2)
            yield place, -_TIE_DF * np.log(growth) / len(tied), 1 / (len(tied) * tie**2 * growth)

    def prior_information(self) -> np.ndarray:
        """About minus the second derivatives (p, p) of `log_prior`."""
        information = np.diag(self._weak_precision)
        for place, _, precisions in self._pairs(self.get() - self.centre):
            information[place, place] += np.diag(precisions.sum(1)) - precisions
        return information

    def log_prior(self) -> tuple[float, np.ndarray]:
        """The weak prior's log density, up to a constant, and its gradient (p,)."""
        offset = self.get() - self.centre
        gradient = -self._weak_precision * offset
        value = float(gradient @ offset) / 2
        for place, log_densities, precisions in self._pairs(offset):
            value += float(log_densities.sum()) / 2
            gradient[place] += precisions @ offset[place] - precisions.sum(1) * offset[place]
        return value, gradient
