"""What one pass finds of the rows, and the maps from the user's X and y to standardised values."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple, Self, TypeVar

import numpy as np
import torch
from scipy import special
from torch import Tensor

from scalegp._numerics.optimize import bisect
from scalegp._runtime.devices import CPU, upload
from scalegp._runtime.memory import chunk_rows
from scalegp._table.encoding import Feature
from scalegp._table.rows import Batch, Rows, Sums

EARTH_RADIUS_KM = 6371.0
LONGITUDES = frozenset({"lon", "long", "lng", "longitude"})
LATITUDES = frozenset({"lat", "latitude"})
_EASTINGS = LONGITUDES | {"x", "east", "easting"}
_NORTHINGS = LATITUDES | {"y", "north", "northing"}
Values = TypeVar("Values", Tensor, np.ndarray, float)
# The square of its exponential is still finite.
LARGEST_LOG = 300.0
# An unasked logarithm turns straight at this share of the least y.
_KNEE_SHARE = 0.1
_FEWEST_SPARE_ROWS = 10
# A scale below this share of y's spread would cost the sums of squares their digits.
_LEAST_SHARE = 1e-3


def embed(X: Tensor, geographic: bool) -> Tensor:
    """Replace longitude and latitude by a position in km, so that distances are chords."""
    if not geographic:
        return X
    lon = torch.deg2rad(X[..., 0])
    lat = torch.deg2rad(X[..., 1])
    position = torch.stack([lat.cos() * lon.cos(), lat.cos() * lon.sin(), lat.sin()], -1)
    return torch.cat([EARTH_RADIUS_KM * position, X[..., 2:]], -1)


class Summary(NamedTuple):
    """Of rows in the user's units.

    Attributes:
        means: Of each internal input, and last of the target.
        squares: Their sums of squares about those.
        input_extremes, target_extremes: As in `Extent`.
        position_extremes: The same (2, 3) of positions on the globe; off it, (2, 0).
        total_noise_var: The sum of the known noises.
    """

    n_rows: Tensor
    means: Tensor
    squares: Tensor
    input_extremes: Tensor
    target_extremes: Tensor
    position_extremes: Tensor
    total_noise_var: Tensor

    @classmethod
    def of(cls, rows: Rows, geographic: bool) -> "Summary":
        """The pass is made only once for the same `rows`."""
        if geographic not in rows.summaries:
            chunk = chunk_rows(8 * (rows.sample(1, seed=0).X.shape[1] + 1))
            of_chunk = partial(summarise, geographic)
            rows.summaries[geographic] = rows.map_add(of_chunk, chunk, add=join_summaries)
        return cls(*rows.summaries[geographic])

    @property
    def mean_noise_var(self) -> float:
        return float(self.total_noise_var / self.n_rows)


def _extremes(values: Tensor) -> Tensor:
    return torch.stack([-values.amin(0), values.amax(0)])


def summarise(geographic: bool, batch: Batch) -> Sums:
    values = torch.cat([embed(batch.X, geographic), batch.y[:, None]], 1)
    # Summing about one of the rows keeps the digits of columns with a large offset.
    shifted = values - values[0]
    shift = shifted.mean(0)
    X = torch.cat([batch.X, batch.X[:, :1] % 360], 1) if geographic else batch.X
    return Summary(
        n_rows=values.new_tensor(len(values)),
        means=values[0] + shift,
        squares=shifted.sub_(shift).square_().sum(0),
        input_extremes=_extremes(X),
        target_extremes=_extremes(batch.y),
        position_extremes=_extremes(values[:, : 3 if geographic else 0]),
        total_noise_var=batch.noise_var.sum(),
    )


def join_summaries(first: Sums, second: Sums) -> Sums:
    """By the formulas of Chan, Golub and LeVeque (1983)."""
    old, new = Summary(*first), Summary(*second)
    n_rows = old.n_rows + new.n_rows
    new_share = new.n_rows / n_rows
    offset = new.means - old.means
    return Summary(
        n_rows=n_rows,
        means=old.means + new_share * offset,
        squares=old.squares + new.squares + old.n_rows * new_share * offset.square(),
        input_extremes=old.input_extremes.maximum(new.input_extremes),
        target_extremes=old.target_extremes.maximum(new.target_extremes),
        position_extremes=old.position_extremes.maximum(new.position_extremes),
        total_noise_var=old.total_noise_var + new.total_noise_var,
    )


def named_north_first(first: str, second: str) -> bool:
    return first.casefold() in _NORTHINGS and second.casefold() in _EASTINGS


def _as_ranges(extremes: Tensor) -> np.ndarray:
    return extremes.numpy().T * [-1, 1]


@dataclass(frozen=True)
class Extent:
    """Minus the least, and the greatest, raw values; so two extents join by `maximum`.

    Attributes:
        inputs: (2, d). On the globe, a last column holds longitudes from 0 to 360.
        target: (2,). Both are minus infinity if it is not known.
    """

    inputs: Tensor
    target: Tensor

    @classmethod
    def of(cls, rows: Rows, geographic: bool) -> "Extent":
        summary = Summary.of(rows, geographic)
        return cls(summary.input_extremes, summary.target_extremes)

    def join(self, other: "Extent") -> "Extent":
        return Extent(self.inputs.maximum(other.inputs), self.target.maximum(other.target))

    def ranges(self, n_columns: int) -> np.ndarray:
        """`(low, high)` of each input and then of the target, (d + 1, 2)."""
        return np.vstack([_as_ranges(self.inputs)[:n_columns], _as_ranges(self.target)])

    def map_ranges(self, geographic: bool) -> np.ndarray:
        """`(low, high)` of each input, (d, 2). Longitudes run past 180 if that is much shorter."""
        ranges = _as_ranges(self.inputs)
        if not geographic:
            return ranges
        from_0_to_360 = ranges[-1]
        if np.ptp(from_0_to_360) < 0.9 * np.ptp(ranges[0]):
            ranges[0] = from_0_to_360
        return ranges[:-1]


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


@dataclass(frozen=True)
class Warp:
    """`kind` is "log", "logit", "sqrt", or a power above 0 and at most 1.

    A power's inverse takes all that is negative to 0, so that 0 has a chance of its own.
    """

    kind: str | float
    # The least value that `inverse` gives.
    floor: float = 0.0

    @staticmethod
    def unasked(kind: str, y: np.ndarray) -> "UnaskedWarp":
        """A "sqrt" or a "log" for targets like y (n,), which holds the least of them."""
        mean = float(y.mean())
        if kind == "log":
            return UnaskedWarp(kind, knee=_KNEE_SHARE * float(y.min()), slope=mean)
        return UnaskedWarp(kind, knee=0.0, slope=2 * math.sqrt(mean))

    @staticmethod
    def named(name: str | float | None) -> "Warp | None":
        """From a checked `transform=` that leaves nothing to choose."""
        if isinstance(name, WarpName):
            return name.warp
        return None if name is None or name == "none" else Warp(name)

    @property
    def name(self) -> str | float:
        """What `transform_` shows, and `named` takes."""
        return self.kind

    def widened(self, rows: Rows) -> Self:
        """Ready to predict values like those of these raw rows."""
        return self

    @property
    def power(self) -> float | None:
        if isinstance(self.kind, str):
            return 0.5 if self.kind == "sqrt" else None
        return self.kind

    @property
    def is_exponential(self) -> bool:
        return self.kind == "log"

    @property
    def highest(self) -> float:
        return 1.0 if self.kind == "logit" else np.inf

    def forward(self, y: np.ndarray) -> np.ndarray:
        if self.power is not None:
            return y**self.power
        return np.log(y) if self.is_exponential else special.logit(y)

    def inverse(self, g: np.ndarray) -> np.ndarray:
        if self.power is not None:
            return g.clip(0) ** (1 / self.power)
        return np.exp(g.clip(max=LARGEST_LOG)) if self.is_exponential else special.expit(g)

    def log_slope(self, y: np.ndarray) -> np.ndarray:
        """Of `forward`, for y strictly inside its range."""
        if self.power is not None:
            return np.log(self.power) + (self.power - 1) * np.log(y)
        return -np.log(y) if self.is_exponential else -np.log(y) - np.log1p(-y)

    def noise_var(self, y: np.ndarray, known: np.ndarray) -> np.ndarray:
        """The user's known noise variances of y, in the transformed units."""
        return known

    def check(self, y: np.ndarray) -> None:
        if self.power is not None:
            is_wrong, needs, remedy = y < 0, "values from 0", 'transform="auto" or None'
        elif self.is_exponential:
            is_wrong, needs, remedy = y <= 0, "values above 0", 'transform="sqrt" if y has zeros'
        else:
            is_wrong, needs = (y <= 0) | (y >= 1), "shares strictly between 0 and 1"
            remedy = 'likelihood="binomial" for counts of successes, or divide percentages by 100'
        if is_wrong.any():
            raise ValueError(
                f"transform={self.kind!r} needs {needs}, but y holds {y[is_wrong][0]:g}. "
                f"Use {remedy}."
            )

    def __call__(self, rows: Batch) -> Batch:
        """Raw rows with their targets transformed. Under a power, a 0 is censored."""
        y = rows.y.numpy()
        self.check(y)
        if not y.all():
            rows = rows._replace(censored=rows.filled("censored").where(rows.y > 0, -1.0))
        return rows._replace(y=torch.from_numpy(self.forward(y)))

    def _totals(self, rows: Batch) -> Sums:
        y = rows.y.numpy()
        self.check(y)
        is_exact = (y > 0) & (rows.filled("censored").numpy() == 0)
        log_jacobian = self.log_slope(y[is_exact]).sum()
        return (torch.from_numpy(np.array([log_jacobian, np.sum(y == 0)])),)

    def survey(self, rows: Rows) -> tuple[float, int]:
        """Check the rows. Returns the summed `log_slope` of exact ones, and how many are 0."""
        (totals,) = rows.map_add(self._totals, 2**15)
        return float(totals[0]), int(totals[1])


class WarpName(str):
    """The kind of an unasked transform, which as `transform=` brings back all its numbers."""

    warp: "UnaskedWarp"


@dataclass(frozen=True, kw_only=True)
class UnaskedWarp(Warp):
    """One that the fit chose. It takes any y, and 0 is an ordinary value.

    Below y = `knee` it is a straight line, on which y rises by `slope` for each unit. That is its
    slope at the mean of y. The tangent at the knee would make a vast outlier of any negative y.
    """

    knee: float
    slope: float

    @property
    def name(self) -> WarpName:
        name = WarpName(self.kind)
        name.warp = self
        return name

    @property
    def bend(self) -> float:
        """The transformed knee."""
        return math.log(self.knee) if self.is_exponential else 0.0

    def widened(self, rows: Rows) -> Self:
        least = -float(Summary.of(rows, geographic=False).target_extremes[0])
        return replace(self, floor=min(self.floor, 2 * least))

    def forward(self, y: np.ndarray) -> np.ndarray:
        return super().forward(y.clip(self.knee)) + (y - self.knee).clip(max=0) / self.slope

    def inverse(self, g: np.ndarray) -> np.ndarray:
        if not self.is_exponential:
            # A 0 must come back from rounding as 0, since the density leaps there.
            g = g * (abs(g) > 1e-13 * self.slope)
        straight = self.slope * (g - self.bend).clip(max=0)
        return (super().inverse(g.clip(self.bend)) + straight).clip(self.floor)

    def log_slope(self, y: np.ndarray) -> np.ndarray:
        is_curved = y > self.knee
        curved = super().log_slope(np.where(is_curved, y, 1.0))
        return np.where(is_curved, curved, -math.log(self.slope))

    def check(self, y: np.ndarray) -> None:
        """Any y will do."""

    def noise_var(self, y: np.ndarray, known: np.ndarray) -> np.ndarray:
        """By the secant over two stds each way, as the tangent at a low y is far too steep."""
        reach = 2 * np.sqrt(known)
        return np.nan_to_num((self.forward(y + reach) - self.forward(y - reach)) / 4) ** 2

    def known_noise(self, y: np.ndarray, noise_var: np.ndarray) -> np.ndarray:
        """The opposite of `noise_var`."""
        logs = bisect(lambda logs: self.noise_var(y, np.exp(logs)), noise_var, LARGEST_LOG)
        return np.exp(logs) * (noise_var > 0)

    def __call__(self, rows: Batch) -> Batch:
        y = rows.y.numpy()
        known = self.noise_var(y, rows.noise_var.numpy())
        return rows._replace(y=torch.from_numpy(self.forward(y)), noise_var=torch.from_numpy(known))

    def _totals(self, rows: Batch) -> Sums:
        exact = rows.y[rows.filled("censored") == 0].numpy()
        return (torch.from_numpy(np.array([self.log_slope(exact).sum(), 0])),)


@dataclass(frozen=True)
class Scaling:
    """`(X - centre) / scale` for the inputs, and `target` for y.

    With `geographic`, the user's first two columns become three internal ones. Internal rows lie
    on `device`, while this and the kernels' numbers stay on the CPU. If a table was encoded, its
    `features` are the inputs here, and `names` are theirs. `zones` has an entry for each column of
    dates or durations, which are in days: its time zone, or None. `levels` has each category's.
    """

    centre: Tensor
    scale: Tensor
    target: TargetTransform = field(default_factory=TargetTransform)
    geographic: bool = False
    names: tuple[str, ...] | None = None
    device: torch.device = CPU
    features: tuple[Feature, ...] = ()
    time_column: int | None = None
    zones: Mapping[int, str | None] = field(default_factory=dict)
    levels: Mapping[int, tuple[str, ...]] = field(default_factory=dict)

    @classmethod
    def of(
        cls, rows: Rows, known_mean: float | None, geographic: bool, names: tuple[str, ...] | None
    ) -> "Scaling":
        """Standardise `rows`. A constant column or target gets the scale 1."""
        summary = Summary.of(rows, geographic)
        if not summary.squares.isfinite().all():
            raise ValueError("X or y has values too large to square. Divide them by a constant.")
        means, stds = summary.means, (summary.squares / rows.count).sqrt()
        if geographic:
            # One scale for all three axes, or the globe would be squashed.
            stds[:3] = stds[:3].square().mean().sqrt()
        varies = stds > 4 * torch.finfo(stds.dtype).eps * means.abs()
        scales = stds.where(varies, 1.0)

        y_mean = float(means[-1])
        y_centre = y_mean if known_mean is None else known_mean
        y_scale = float(scales[-1]) if varies[-1] else abs(y_mean - y_centre)
        target = TargetTransform(y_centre, y_scale or 1.0)
        return cls(means[:-1], scales[:-1], target, geographic, names)

    def about_linear_trend(self, sample: Batch, axes: tuple[int, ...]) -> "Scaling":
        """With y's scale taken about its best plane, as only the rest is left to the kernel."""
        rows = self(sample)
        spare_rows = len(rows.y) - len(axes) - 1
        if spare_rows < _FEWEST_SPARE_ROWS:
            return self
        columns = torch.cat([torch.ones_like(rows.y)[:, None], rows.X[:, list(axes)]], 1)
        plane = columns @ (torch.linalg.pinv(columns, rtol=1e-6) @ rows.y)
        share = max(float((rows.y - plane).norm()) / spare_rows**0.5, _LEAST_SHARE)
        return replace(self, target=replace(self.target, scale=self.target.scale * share))

    @property
    def n_columns(self) -> int:
        """How many inputs it takes."""
        return len(self.centre) - 1 if self.geographic else len(self.centre)

    @property
    def stds(self) -> np.ndarray:
        """Of each of those, in the user's units; or for a position on the globe, in km."""
        return self.scale[-self.n_columns :].numpy()

    @property
    def n_own_columns(self) -> int:
        """How many columns the user has. They come first."""
        return len({feature.column for feature in self.features}) or self.n_columns

    @property
    def level_numbers(self) -> dict[int, int]:
        """For each of those that is a category, the input that numbers its levels."""
        return {f.column: place for place, f in enumerate(self.features) if f.role == "level"}

    def own(self, X: Tensor) -> Tensor:
        """The internal inputs (..., k) that stand for the user's own columns."""
        n_more = self.n_columns - self.n_own_columns
        return X[..., :-n_more] if n_more else X

    def __call__(self, batch: Batch) -> Batch:
        """Raw rows as internal ones."""
        scaled = batch._replace(
            X=self._standardised(batch.X),
            y=self.target.forward(batch.y),
            noise_var=batch.noise_var / self.target.variance_unit,
        )
        return Batch(**{name: upload(part, self.device) for name, part in scaled.tensors().items()})

    def of_inputs(self, batch: Batch) -> Batch:
        """The same for X alone. Centring y would round a count, and lose a tiny amount."""
        return replace(self, target=TargetTransform())(batch)

    def _standardised(self, X: Tensor) -> Tensor:
        return (embed(X, self.geographic) - self.centre.to(X)) / self.scale.to(X)

    def encode(self, X: Tensor) -> Tensor:
        """Internal inputs for the user's inputs (..., n, d)."""
        return self._standardised(X).to(self.device)

    def decode(self, X: Tensor) -> Tensor:
        """The user's inputs for internal ones. Positions go to the nearest point of the globe."""
        X = X * self.scale.to(X) + self.centre.to(X)
        if not self.geographic:
            return X
        x, y, z = X[..., :3].unbind(-1)
        angles = torch.stack([torch.atan2(y, x), torch.atan2(z, torch.hypot(x, y))], -1)
        return torch.cat([torch.rad2deg(angles), X[..., 3:]], -1)

    def exactly_decoded(self, X: Tensor) -> Tensor:
        """`decode`, with whole numbers whole again, as an index of 2.999... would be read as 2."""
        raw = self.decode(X)
        with torch.no_grad():
            offset = self.centre.abs().to(X)[-raw.shape[-1] :]
            rounding = 8 * torch.finfo(raw.dtype).eps * (raw.abs() + offset)
            whole = raw.round()
            mended = whole.where((whole - raw).abs() <= rounding, raw)
        # The second term is zero but for its gradient.
        return mended + (raw - raw.detach())

    def box_around(self, rows: Rows) -> tuple[Tensor, Tensor]:
        """The lowest and the highest corner (d,) of the box of raw rows' internal inputs."""
        summary = Summary.of(rows, self.geographic)
        extremes = summary.input_extremes
        if self.geographic:
            extremes = torch.cat([summary.position_extremes, extremes[:, 2:-1]], 1)
        lowest, highest = -extremes[0], extremes[1]
        return (lowest - self.centre) / self.scale, (highest - self.centre) / self.scale

    def project(self, X: Tensor) -> Tensor:
        """The nearest internal inputs that the user's columns can express."""
        return self.encode(self.decode(X)) if self.geographic else X.to(self.device)
