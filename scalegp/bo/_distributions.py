"""Optuna's distributions as ranges, and their values as numbers within those ranges.

A category's number is its position, and a stepped value's is how many steps it is above the lowest.
"""

import math
import zlib
from typing import Any

import numpy as np
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState

from scalegp.bo._parameters import Categorical, Integer, Parameter, Real
from scalegp.bo._space import Space

# With more values than this, plain random draws seldom coincide.
_MOST_SHUFFLED = 10_000


def _is_stepped(distribution: Any) -> bool:
    if isinstance(distribution, CategoricalDistribution):
        return False
    return not distribution.log and distribution.step is not None


def range_of(distribution: Any) -> Parameter:
    if isinstance(distribution, CategoricalDistribution):
        return Categorical(range(len(distribution.choices)))
    if _is_stepped(distribution):
        return Integer(0, round((distribution.high - distribution.low) / distribution.step))
    kind = Integer if isinstance(distribution, IntDistribution) else Real
    return kind(distribution.low, distribution.high, distribution.log)


def _hull(first: Any, second: Any) -> Any:
    """The range that holds both, or None if their steps differ."""
    if first is None or first == second:
        return first
    if isinstance(first, CategoricalDistribution) or type(first) is not type(second):
        return None
    is_off_step = first.step is not None and (first.low - second.low) % first.step > 0
    if (first.log, first.step) != (second.log, second.step) or is_off_step:
        return None
    low, high = min(first.low, second.low), max(first.high, second.high)
    return type(first)(low, high, log=first.log, step=first.step)


def union_of(trials: list[FrozenTrial]) -> dict[str, BaseDistribution]:
    """Every parameter that varies in a completed trial, in the order in which they first came."""
    found: dict[str, Any] = {}
    for trial in trials:
        for name, own in trial.distributions.items() if trial.state == TrialState.COMPLETE else ():
            found[name] = _hull(found.get(name, own), own)
    return {name: one for name, one in found.items() if one is not None and not one.single()}


def to_number(distribution: Any, internal: float) -> float:
    """From Optuna's internal representation of a value."""
    if _is_stepped(distribution):
        return (internal - distribution.low) / distribution.step
    return internal


def to_internal(distribution: Any, number: float) -> float:
    """The inverse of `to_number`."""
    if _is_stepped(distribution):
        # Optuna silently drops a value that rounding has put above its range.
        return min(distribution.low + number * distribution.step, distribution.high)
    return number


def _count_to_shuffle(parameter: Parameter) -> int | None:
    """How many values it has, if they are few."""
    return int(parameter._count) if parameter._count <= _MOST_SHUFFLED else None


def random_value(trial: FrozenTrial, name: str, distribution: BaseDistribution, seed: int) -> Any:
    """A random value, which differs from trial to trial however many samplers share the seed.

    Few values are dealt like shuffled cards. The trial's number is read as a numeral with a digit
    for each such parameter, so no combination comes twice before all have come once.
    """
    bound = range_of(distribution)
    stream = [seed, zlib.crc32(name.encode())]
    count = _count_to_shuffle(bound)
    if count is None:
        space = Space([bound])
        rng = np.random.default_rng([*stream, trial.number])
        number = space.decode(rng.random((1, space.width))).item()
    else:
        earlier = [_count_to_shuffle(range_of(other)) for other in trial.distributions.values()]
        later_digits, earlier_digits = divmod(trial.number, math.prod(filter(None, earlier)))
        digit = later_digits % count
        rng = np.random.default_rng([*stream, earlier_digits])
        numbers = bound._values(np.arange(count))
        odds = 1 / numbers if isinstance(bound, Real) and bound.log else np.ones(count)
        number = float(rng.choice(numbers, count, replace=False, p=odds / odds.sum())[digit])
    return distribution.to_external_repr(to_internal(distribution, number))
