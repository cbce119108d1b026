"""What single kernels share: columns, bounds, starting values and matrices."""

import math
from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from scipy.spatial.distance import pdist
from sklearn.base import clone
from torch import Tensor

from scalegp._numerics.linalg import Array, like
from scalegp._numerics.parameters import BoundReached, Parameter, Positive, Role
from scalegp._runtime.devices import on_host
from scalegp._table.dates import is_duration
from scalegp._table.scaling import Scaling
from scalegp.kernels._covariance import (
    Context,
    Covariance,
    Cross,
    Factor,
    Pullback,
    Spectral,
    Term,
)
from scalegp.kernels._kernel import Kernel
from scalegp.kernels._profiles import RadialMatrix, radial_matrix
from scalegp.kernels._ranks import Ranks, quantiles_of

Bounds = Mapping[str, tuple[ArrayLike | None, ArrayLike | None]] | None
Names = str | tuple[str, ...] | list[str]
Columns = int | str | tuple[int | str, ...] | list[int] | list[str] | None


@dataclass(eq=False, repr=False, kw_only=True)
class OnColumns(Kernel):
    """The arguments that nearly all single kernels end with, which `RBF` describes."""

    fixed: Names = ()
    columns: Columns = None
    bounds: Bounds = None


class Range(NamedTuple):
    """In the user's units: one number or one per column. An end of 0 or infinity is open."""

    low: np.ndarray
    high: np.ndarray

    def clip(self, values: ArrayLike) -> np.ndarray:
        return np.clip(np.asarray(values, dtype=float), self.low, self.high)


def _in_days(value: Any) -> Any:
    """Durations as numbers, and all else as it is."""
    if isinstance(value, list | tuple):
        return [_in_days(item) for item in value]
    return pd.Timedelta(value) / pd.Timedelta(days=1) if is_duration(value) else value


def _checked_range(pair: Any, what: str) -> Range:
    problem = ValueError(
        f"{what} must be (low, high) with 0 <= low < high, not {pair!r}. None leaves an end open. "
        "To hold a number, name it in fixed=."
    )
    try:
        given_low, given_high = map(_in_days, pair)
        low = np.asarray(0.0 if given_low is None else on_host(given_low))
        high = np.asarray(math.inf if given_high is None else on_host(given_high))
        are_numbers = low.dtype.kind in "iuf" and high.dtype.kind in "iuf"
        is_valid = are_numbers and ((low >= 0) & (low < high)).all()  # False for NaN too
    except (TypeError, ValueError) as error:
        raise problem from error
    if not is_valid:
        raise problem
    return Range(low.astype(float), high.astype(float))


def _checked_bounds(bounds: Any, kernel_name: str, learnable: tuple[str, ...]) -> dict[str, Range]:
    """A kernel's argument `bounds`, which may name any of the `learnable` numbers."""
    if bounds is None:
        return {}
    if not isinstance(bounds, Mapping):
        raise TypeError(
            f"{kernel_name}'s bounds must be a dict, such as "
            f'{{"{learnable[0]}": (0.1, 10)}}, not {bounds!r}.'
        )
    if unknown := [name for name in bounds if name not in learnable]:
        raise ValueError(f"{kernel_name} has {unknown} in bounds=. Choose from {learnable}.")
    return {
        name: _checked_range(pair, f"The bounds of {kernel_name}'s {name}")
        for name, pair in bounds.items()
    }


class Bounded(Positive):
    """A positive number that stays within a range. An open end keeps its usual bound."""

    def __init__(
        self,
        given: ArrayLike | None,
        typical: Callable[[], ArrayLike],
        allowed: Range,
        *,
        role: Role,
        free: bool,
        unit: float,
        name: str,
    ) -> None:
        if given is not None:
            _require_within(np.asarray(given), allowed, name)
        self._allowed = allowed
        internal = Range(allowed.low / unit, allowed.high / unit)
        super().__init__(
            given, lambda: internal.clip(typical()), role=role, free=free, unit=unit, name=name
        )
        with np.errstate(divide="ignore"):
            self.lower = np.where(allowed.low > 0, np.log(internal.low), self.lower)
        self.upper = np.where(allowed.high < math.inf, np.log(internal.high), self.upper)

    def bounds_reached(self) -> list[BoundReached]:
        """Only the open ends, as ending on one of the user's own bounds is what was asked for."""
        is_open = {
            "lower": (self._allowed.low == 0).any(),
            "upper": (self._allowed.high == math.inf).any(),
        }
        return [bound for bound in super().bounds_reached() if is_open[bound.end]]

    def in_user_units(self) -> float | np.ndarray:
        # Going through the logarithm can leave a value on a bound just outside it.
        values = self._allowed.clip(super().in_user_units())
        return values if values.ndim > 0 else float(values)


def _require_within(given: np.ndarray, allowed: Range, name: str) -> None:
    if given.ndim == 0 and max(allowed.low.ndim, allowed.high.ndim) > 0:
        raise ValueError(
            f"{name} is one number that its columns share, but its bounds are given per column. "
            "Give one pair of bounds, or one starting value for each column."
        )
    if (allowed.clip(given) != given).any():
        raise ValueError(
            f"{name} is {given.tolist()}, which is outside its bounds ({allowed.low.tolist()}, "
            f"{allowed.high.tolist()}). Give a value within them, or None to start from the data."
        )


def median_distance(points: Tensor) -> float:
    """The median over distinct pairs of a few hundred of the rows, or 1 if all are equal."""
    distances = pdist(on_host(points[:300]))
    distances = distances[distances > 0]
    middle = (len(distances) - 1) // 2
    return float(np.partition(distances, middle)[middle]) if len(distances) else 1.0


def _listed(value: Any) -> list[Any]:
    return [value] if isinstance(value, str | Integral) else list(value)


def resolve_columns(kernel: Any, scaling: Scaling, default: list[int]) -> list[int]:
    """The positions of the kernel's `columns` among the inputs."""
    count = scaling.n_own_columns
    names = scaling.names or ()
    if getattr(kernel, "columns", None) is None:
        return default
    positions = []
    for column in _listed(kernel.columns):
        if isinstance(column, str) and column in names:
            positions.append(names.index(column))
        elif np.issubdtype(type(column), np.integer) and -count <= column < count:
            positions.append(int(column) % count)
        else:
            raise ValueError(
                f"{type(kernel).__name__} has {column!r} in columns=, but X has {count} columns. "
                f"Use positions 0 to {count - 1}" + (f" or the names {names}." if names else ".")
            )
    if not positions or len(set(positions)) < len(positions):
        raise ValueError(f"columns={kernel.columns!r} must name at least one column, each once.")
    if scaling.geographic and len({0, 1} & set(positions)) == 1:
        raise ValueError(
            "With geographic=True a kernel takes longitude and latitude together or not at all, "
            f"but columns={kernel.columns!r} has only one of them."
        )
    return positions


def _internal_columns(columns: list[int], geographic: bool) -> tuple[list[int], list[int]]:
    """The internal columns behind the user's `columns`, and each one's place among those."""
    if not geographic:
        return columns, list(range(len(columns)))
    # Longitude and latitude are the three axes of a position, which all go by the longitude.
    position = [0, 1, 2] if 0 in columns else []
    others = [column for column in columns if column > 1]
    owners = map(columns.index, [0] * len(position) + others)
    return position + [column + 1 for column in others], list(owners)


class Leaf(Covariance, Factor):
    """The covariance of a kernel that is not a sum or a product.

    Its matrix is `_between(embed(A), embed(B))`.

    Attributes:
        columns: The user's columns that it reads.
        owners: For each of `inputs`, its place in `columns`.
        on_globe: Whether it reads longitude and latitude.
        centre, scale: Of each of `inputs`, in the user's units.
        n_axes: How many length scales it can have.
    """

    _variance: Positive

    def __init__(
        self,
        kernel: Any,
        context: Context,
        learnable: tuple[str, ...],
        others: tuple[str, ...] = (),
    ) -> None:
        """`bounds` may name the `learnable` positive numbers, and `fixed` the `others` too."""
        self.kernel = kernel
        self.name = type(kernel).__name__
        self._fixed = _listed(kernel.fixed or ())
        names = learnable + others
        if unknown := [name for name in self._fixed if name not in names]:
            raise ValueError(f"{self.name} has {unknown} in fixed=. Choose from {names}.")
        self._bounds = _checked_bounds(kernel.bounds, self.name, learnable)
        scaling = context.scaling
        self.columns = self._resolved_columns(context)
        self.on_globe = scaling.geographic and 0 in self.columns
        inputs, owners = _internal_columns(self.columns, scaling.geographic)
        self._input_places = np.array(inputs)
        self.inputs = torch.from_numpy(self._input_places)
        self.owners = torch.from_numpy(np.array(owners))
        self.centre = scaling.centre[self.inputs]
        self.scale = scaling.scale[self.inputs]
        self._width = len(scaling.scale)
        self._reads_all = inputs == list(range(self._width))
        self._numbers: dict[str, Positive] = {}
        self.n_axes = len(self.columns)
        self._quantiles = self._checked_quantiles(context)
        self.ranks = None if self._quantiles is None else self._ranks_at(self._quantiles, context)
        self.input_map = self.ranks or context.input_map

    def _checked_quantiles(self, context: Context) -> np.ndarray | None:
        """(K, columns), in the user's units."""
        given = getattr(self.kernel, "ranks", None)
        if given is None or given is False:
            return None
        if given is True and context.sample is not None:
            return quantiles_of(context.scaling.decode(context.sample[0])[:, self.columns].numpy())
        quantiles = np.asarray(given)
        is_table = quantiles.dtype.kind in "iuf" and quantiles.shape[1:] == (len(self.columns),)
        if not (is_table and np.isfinite(quantiles).all() and len(quantiles) > 1):
            raise ValueError(
                f"{self.name}'s ranks must be True, for a fit to find them, or a table of "
                f"quantiles with {len(self.columns)} column(s), not {given!r}."
            )
        return np.sort(quantiles.astype(float), axis=0)

    def _ranks_at(self, quantiles: np.ndarray, context: Context) -> Ranks | None:
        """A position on the globe is never ranked."""
        ranked = slice(3 * self.on_globe, None)
        own = quantiles[:, self.owners[ranked].numpy()]
        standardised = (own - self.centre[ranked].numpy()) / self.scale[ranked].numpy()
        return Ranks.of(self.inputs[ranked], standardised, context.input_map) if own.size else None

    def _resolved_columns(self, context: Context) -> list[int]:
        own = list(range(context.scaling.n_own_columns))
        unlabelled = [column for column in own if column not in context.labelled]
        return resolve_columns(self.kernel, context.scaling, unlabelled or own)

    def require_dates(self, name: str, context: Context) -> None:
        if not context.scaling.zones.keys() >= set(self.columns):
            raise ValueError(
                f"{self.name} has {name}={getattr(self.kernel, name)!r}, but reads a column that "
                "holds no dates. Pass the times as dates, and name their column with columns=."
            )

    def refuse_globe(self) -> None:
        if self.on_globe:
            raise ValueError(
                f"With geographic=True, {self.name} cannot use longitude and latitude. Restrict it "
                "to other inputs with columns=, and multiply it by a Matern on those two."
            )

    def lengthscale_shape(self) -> tuple[int, ...]:
        """One that is given as a number is shared by the inputs."""
        given = self.kernel.lengthscale
        return () if given is not None and np.size(given) == 1 else (len(self.inputs),)

    def is_free(self, name: str, context: Context) -> bool:
        return context.learn and name not in self._fixed

    def range_of(self, name: str, per_column: bool) -> Range:
        """The user's bounds on a number, which are 0 and infinity if there are none."""
        if name not in self._bounds:
            return Range(np.array(0.0), np.array(math.inf))
        ends = [self._shaped(f"bound on {name}", end, per_column) for end in self._bounds[name]]
        return Range(*(end.squeeze() for end in ends))

    def number(
        self,
        name: str,
        role: Role,
        context: Context,
        typical: Callable[[], ArrayLike],
        *,
        per_column: bool = False,
        alone: ArrayLike = 1.0,
    ) -> Positive:
        """Check and register the kernel's attribute `name`.

        If that is None, `typical` is its value by the data, and `alone` its value without any.
        """
        allowed = self.range_of(name, per_column)
        given = getattr(self.kernel, name)
        if is_duration(given) and context.sample is not None:
            self.require_dates(name, context)
        if given is not None:
            given = self._checked(name, given, per_column)
        elif context.sample is None or (role == "variance" and context.unit_variances):
            # There is no y to start from. Otherwise `given` stays None, and `typical` is used.
            given = allowed.clip(alone)
        unit = context.unit if role == "variance" else 1.0
        free, label = self.is_free(name, context), f"{self.name}'s {name}"
        kind = partial(Bounded, allowed=allowed) if name in self._bounds else Positive
        self._numbers[name] = kind(given, typical, role=role, free=free, unit=unit, name=label)
        return self._numbers[name]

    def _checked(self, name: str, given: Any, per_column: bool) -> np.ndarray:
        values = np.asarray(on_host(_in_days(given)))
        if values.dtype.kind not in "iuf" or not (np.isfinite(values) & (values > 0)).all():
            raise ValueError(f"{self.name}'s {name} must be positive and finite, not {given!r}.")
        return self._shaped(name, values, per_column)

    def _shaped(self, name: str, given: np.ndarray, per_column: bool) -> np.ndarray:
        """`given` as one number, or as one for each of the kernel's columns."""
        values, count = given, self.n_axes
        lacks_latitude = self.on_globe and count > 2 and values.shape == (count - 1,)
        if per_column and lacks_latitude:
            values = np.insert(values, self.columns.index(1), values[0])
        if values.size == 1 and not (per_column and count == 1):
            values = values.reshape(())
        if values.ndim == 0:
            return values
        if not (per_column and values.shape == (count,)):
            allowed = f"one number, or one for each of its {count} columns"
            raise ValueError(
                f"{self.name}'s {name} has shape {values.shape}. "
                f"Give {allowed if per_column else 'one number'}."
            )
        if self.on_globe and values[self.columns.index(0)] != values[self.columns.index(1)]:
            raise ValueError(
                f"With geographic=True, longitude and latitude share one {name} in km, but "
                f"{self.name} has {given.tolist()}. Give the same number for both."
            )
        return values

    def selected(self, A: Array) -> Array:
        """The kernel's `inputs` among the columns of A (..., n, d), which may be A itself."""
        A = A if self.input_map is None else self.input_map(A)
        return A if self._reads_all else A[..., self._input_places]

    def centred(self, A: Array) -> Array:
        """The kernel's inputs in the user's units, less their mean."""
        return self.selected(A) * like(self.scale, A)

    def raw(self, A: Array) -> Array:
        """The kernel's inputs in the user's units."""
        return self.centred(A) + like(self.centre, A)

    def widen(self, values: Tensor) -> Tensor:
        """Spread `values` (n, inputs) over all the internal columns, with zeros in the others."""
        return values.new_zeros(len(values), self._width).index_copy(1, self.inputs, values)

    def embed(self, A: Array) -> Array:
        return self.raw(A)

    @abstractmethod
    def _between(self, U: Array, V: Array, dtype: torch.dtype) -> Array:
        """The covariances (..., n, m) between embedded points (..., n, k) and (..., m, k)."""

    def matrix(self, A: Array, B: Array, dtype: torch.dtype = torch.float64) -> Array:
        U = self.embed(A)
        return self._between(U, U if B is A else self.embed(B), dtype)

    def against(self, B: Array) -> Cross:
        return partial(self._to_embedded, self.embed(B))

    def _to_embedded(self, V: Array, A: Array) -> Array:
        return self._between(self.embed(A), V, torch.float64)

    def diagonal(self, A: Array) -> Array:
        variance = self._variance.like(A)
        return variance.expand(A.shape[:-1]) if isinstance(A, Tensor) else np.full(len(A), variance)

    def coordinates(self, A: Tensor) -> Tensor:
        """Without a length scale, nearness is that of the standardised inputs."""
        return self.selected(A) / len(self.inputs) ** 0.5

    def variance(self) -> Tensor:
        return self._variance()

    def parameters(self) -> list[Parameter]:
        return list(self._numbers.values())

    def numbers(self) -> dict[str, Any]:
        """The current values of the kernel's attributes, in the user's units."""
        numbers = {name: number.in_user_units() for name, number in self._numbers.items()}
        return numbers if self._quantiles is None else numbers | {"ranks": self._quantiles}

    def describe(self) -> Any:
        return clone(self.kernel).set_params(**self.numbers())


@dataclass(eq=False)
class ColumnFactor(Spectral):
    """For one column of a kernel that is a product over them. The first carries the variance."""

    whole: Any
    place: int

    def __post_init__(self) -> None:
        self._column = slice(self.place, self.place + 1)
        self.inputs = self.whole.inputs[self._column]

    def variance(self) -> Tensor:
        variance = self.whole.variance()
        return torch.ones_like(variance) if self.place else variance

    def frequencies(self, draws: Tensor) -> Tensor:
        """From draws that are in the column's own units."""
        is_own = torch.from_numpy(np.arange(len(self.whole.inputs)) == self.place)
        return self.whole.widen(draws * (is_own * self.whole.scale))


class Radial(Leaf, Spectral):
    """A `profile` of the distance between embedded points."""

    @property
    def takes_arrays(self) -> bool:
        return self.profile.distance == "euclidean"

    def coordinates(self, A: Tensor) -> Tensor:
        return self.embed(A)

    def terms(self) -> list[Term]:
        return [Term(stationary=(self,))]

    def _between(self, U: Array, V: Array, dtype: torch.dtype) -> Array:
        return radial_matrix(U, V, self._variance.like(U), self.profile, dtype, self.alpha())

    def _embed_with_pullback(self, X: Array) -> tuple[Array, Pullback]:
        """By autograd. A subclass may know a cheaper way."""
        U = self.embed(torch.as_tensor(X))
        return like(U.detach(), X), lambda by_points: [(U, by_points)]

    def band(self, X: Array, start: int) -> tuple[Array, Pullback]:
        if not self.takes_arrays:
            return super().band(X, start)
        profile, alpha = self.profile, self.alpha()
        variance = math.exp(self._variance.value.item())
        U, pull_points = self._embed_with_pullback(X)
        stretched = U * profile.stretch
        radial = RadialMatrix.of(stretched[start:], stretched, variance, profile, alpha is not None)

        def pull_back(by_matrix: Array) -> list[tuple[Tensor, Array]]:
            by_left, by_points, by_variance, by_alpha = radial.pull_back(by_matrix, True, True)
            by_points[start:] += by_left
            found = pull_points(by_points * profile.stretch)
            found.append((self._variance.value, variance * by_variance))
            return found if alpha is None else [*found, (alpha, by_alpha)]

        return radial.correlations * variance, pull_back
