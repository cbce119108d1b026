"""How far the error at a point should differ from what the stationary GP expects.

    log scale(x) = fade(x) * w' phi(x),        1 / df(x) = fade(x) / df

The error is `std * scale * t`, with Student's t. The features phi are the sizes of the nearest
rows' own standardised errors, at three ranges, and the stationary mean and std. The fade is 1 among
the rows and falls to 0 in gaps, where those errors say nothing.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
from scipy.spatial import KDTree

from scalegp._numerics.search import sorting_tree
from scalegp._runtime.devices import in_parallel
from scalegp._validation.folds import Folds, FoldSearch, Queries

# The arrays of so many points' neighbours stay in the cache.
_POINTS_AT_ONCE = 2**11
# So many degrees of freedom are a normal distribution to six digits.
NORMAL_DF = 1e7
# Errors are averaged over about so many of the nearest rows.
_RANGES = (2, 6, 32)
# Rounded or repeated targets have errors of exactly 0, which would draw the scale down without end.
# These floors are on the local mean of z^2 and of |z|, and on the scale.
_LEAST_SIZES = (1e-4, 1e-2)
LEAST_SCALE = 0.01
# The fade ends after this part of the way from a usual point to one that is infinitely far.
_FADE_WIDTH = 0.6
# The errors that a point may go by: all; for a training row, the others; or those listed (q, k).
Usable = Literal["all", "others"] | np.ndarray


class Shape(NamedTuple):
    """At n points: the factors on the stationary stds, and the tails' degrees of freedom."""

    noise_ratio: np.ndarray
    df: np.ndarray
    latent_ratio: np.ndarray

    @classmethod
    def uniform(cls, n_points: int) -> "Shape":
        return cls(np.ones(n_points), np.full(n_points, NORMAL_DF), np.ones(n_points))

    def take(self, part: slice | np.ndarray) -> "Shape":
        return Shape(*(values[part] for values in self))

    def times(self, stretch: np.ndarray | float) -> "Shape":
        return Shape(self.noise_ratio * stretch, self.df, self.latent_ratio * stretch)

    def without_noise(self, variance: np.ndarray, jitter: float) -> "Shape":
        """The same error, all put down to the function, whose stationary `variance` is (n,).

        A noise that only steadies the factorisation is no part of the readings.
        """
        # Rounding can leave no variance to stretch. Then the jitter stays where it was.
        stretchable = variance.clip(min=jitter / 100)
        noise_ratio = self.noise_ratio * np.sqrt(1 - variance / stretchable)
        return Shape(noise_ratio, self.df, self.latent_ratio * np.sqrt(1 + jitter / stretchable))


class Surroundings(NamedTuple):
    """Of n points.

    Attributes:
        features: (n, p), of which the last is the log of the stationary std.
        isolation: The distance to the nearest row, over that to the farthest neighbour.
    """

    features: np.ndarray
    isolation: np.ndarray


@dataclass(frozen=True, eq=False)
class ErrorMap:
    """Standardised errors z at distinct points (n, k), whose distances are in length scales.

    `sizes` (n, 2) holds the means of `z^2` and of `|z|` at each. The points are the kernel's
    coordinates times `weights`, which is one number or (k,).
    """

    points: np.ndarray
    sizes: np.ndarray
    weights: np.ndarray | float = 1.0

    @cached_property
    def _tree(self) -> Any:
        return sorting_tree(self.points)

    def with_sizes(self, sizes: np.ndarray) -> "ErrorMap":
        changed = ErrorMap(self.points, sizes, self.weights)
        vars(changed)["_tree"] = self._tree
        return changed

    def _nearby_sizes(self, distances: np.ndarray, rows: np.ndarray) -> list[np.ndarray]:
        """Their logs (q, 2) at each range. The last row has no weight, so they vary smoothly."""
        squared = distances**2 + 1e-200
        taper = 1 - squared / squared[:, -1:] + 1e-9
        sizes = self.sizes.take(rows, axis=0)
        is_missing = np.isnan(sizes) | (rows < 0)[..., None]
        taper[is_missing[..., 0]] = 0
        sizes[is_missing] = 0
        found = []
        for count in _RANGES:
            reach = squared[:, min(count, rows.shape[1]) - 1, None]
            weights = taper * np.exp(-(squared / reach).clip(max=30))
            totals = (weights[:, None] @ sizes)[:, 0]
            means = totals / (weights.sum(1, keepdims=True) + 1e-300)
            found.append(np.log(means + _LEAST_SIZES))
        return found

    def outside(self, folds: Folds, coordinates: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        """For the rows `predicted` (q,), the nearest points (q, k) outside their folds, or -1.

        `coordinates` are those of all the rows. A point is in the fold of the row nearest to it.
        """
        rows = coordinates * self.weights
        search = FoldSearch(folds, KDTree(rows).query(self.points)[1], self.points)
        count = min(_RANGES[-1], len(self.points))
        return search.nearest(Queries(predicted, rows[predicted]), count)

    def around(
        self, coordinates: np.ndarray, mean: np.ndarray, std: np.ndarray, usable: Usable = "all"
    ) -> Surroundings:
        """At q points with these stationary moments, in internal units. NaN errors are not used."""
        points = coordinates * self.weights
        first = 1 if isinstance(usable, str) and usable == "others" else 0
        ranks = range(first + 1, min(first + _RANGES[-1], len(self.points)) + 1)
        tree = self._tree  # built once, before the threads start

        def nearest(part: slice) -> tuple[np.ndarray, np.ndarray]:
            if isinstance(usable, str):
                return tree.query(points[part], ranks)
            rows = usable[part]
            distances = np.linalg.norm(self.points[rows] - points[part, None], axis=2)
            farthest = np.where(rows < 0, 1e-50, distances).max(1, keepdims=True)
            return np.where(rows < 0, farthest, distances), rows

        def of_part(part: slice) -> Surroundings:
            distances, rows = nearest(part)
            moments = mean[part], np.log(std[part] + 1e-100)
            features = np.column_stack([*self._nearby_sizes(distances, rows), *moments])
            return Surroundings(features, distances[:, 0] / (distances[:, -1] + 1e-100))

        features, isolations = zip(*in_parallel(of_part, len(points), _POINTS_AT_ONCE), strict=True)
        return Surroundings(np.concatenate(features), np.concatenate(isolations))


@dataclass(frozen=True, eq=False)
class Rule:
    """From surroundings to a shape.

    Attributes:
        ranges: (2, p). The features are kept within them, as nothing was learned beyond.
        weights: (1 + p,), an intercept first.
        usual_isolation: Up to this, a point lies among the rows.
    """

    ranges: np.ndarray
    weights: np.ndarray
    df: float
    usual_isolation: float

    def _fade(self, surroundings: Surroundings) -> np.ndarray:
        """It falls as a point leaves the rows, and as its stationary variance outgrows theirs."""
        width = _FADE_WIDTH * (1 - self.usual_isolation) + 1e-12
        away = ((surroundings.isolation - self.usual_isolation) / width).clip(0, 1)
        log_excess = (surroundings.features[:, -1] - self.ranges[1, -1]).clip(0)
        return (1 + np.cos(np.pi * away)) / 2 * np.exp(-2 * log_excess)

    def shape(self, surroundings: Surroundings) -> Shape:
        fade = self._fade(surroundings)
        log_scale = self.weights[0] + surroundings.features.clip(*self.ranges) @ self.weights[1:]
        log_scale = log_scale.clip(min=np.log(LEAST_SCALE))
        df = 1 / (fade / self.df + 1 / NORMAL_DF)
        std_ratio = np.exp(fade * log_scale) / np.sqrt(1 - 2 / df)
        return Shape(std_ratio, df, std_ratio)


@dataclass(frozen=True, eq=False)
class LocalScale:
    """All that local error bars need.

    If it `is_noise` that changes, the posterior allows for that, and its own variance stays. One
    that `is_calibrations` was made by `calibrate`, and goes when the calibration does.
    """

    errors: ErrorMap
    rule: Rule
    is_noise: bool = False
    is_calibrations: bool = False

    def at(self, points: np.ndarray, mean: np.ndarray, std: np.ndarray, usable: Usable) -> Shape:
        """The arguments are those of `ErrorMap.around`."""
        shape = self.rule.shape(self.errors.around(points, mean, std, usable))
        return shape._replace(latent_ratio=np.ones(len(points))) if self.is_noise else shape

    @classmethod
    def restore(cls, state: dict[str, Any]) -> "LocalScale":
        """From `asdict`."""
        parts: dict[str, Any] = {
            "errors": ErrorMap(**state["errors"]),
            "rule": Rule(**state["rule"]),
        }
        return cls(**state | parts)
