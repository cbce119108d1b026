"""Optuna's distributions as ranges, and their values as numbers within those ranges.

A category's number is its position, and a stepped value's is how many steps it is above the lowest.
"""

import math
import zlib
from typing import Any

import numpy as np
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.trial import FrozenTrial

from scalegp.bo._space import Choice, Integer, Real, Space

# With more values than this, plain random draws seldom coincide.
_MOST_SHUFFLED = 10_000


def _is_stepped(distribution: Any) -> bool:
    if isinstance(distribution, CategoricalDistribution):
        return False
    return not distribution.log and distribution.step is not None


def range_of(distribution: Any) -> Real:
    if isinstance(distribution, CategoricalDistribution):
        return Choice(0, len(distribution.choices) - 1)
    if _is_stepped(distribution):
        return Integer(0, round((distribution.high - distribution.low) / distribution.step))
    kind = Integer if isinstance(distribution, IntDistribution) else Real
    return kind(distribution.low, distribution.high, distribution.log)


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


def _count_to_shuffle(bound: Real) -> int | None:
    """How many values the range has, if they are few."""
    if not isinstance(bound, Integer):
        return None
    count = int(bound.high - bound.low) + 1
    return count if count <= _MOST_SHUFFLED else None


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
        numbers = bound.low + np.arange(count)
        odds = 1 / numbers if bound.log else np.ones(count)
        number = float(rng.choice(numbers, count, replace=False, p=odds / odds.sum())[digit])
    return distribution.to_external_repr(to_internal(distribution, number))
