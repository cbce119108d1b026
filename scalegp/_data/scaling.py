"""The map from the user's units to the standardised ones in which every backend works."""

from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from scalegp._data.encoding import Feature
from scalegp._data.rows import Batch, Rows, Sums
from scalegp._data.target import TargetTransform
from scalegp._runtime.devices import CPU, upload
from scalegp._runtime.memory import chunk_rows

EARTH_RADIUS_KM = 6371.0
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


def _inputs_and_target(batch: Batch, geographic: bool) -> Tensor:
    return torch.cat([embed(batch.X, geographic), batch.y[:, None]], 1)


def _sums_and_squares(origin: Tensor, geographic: bool, batch: Batch) -> Sums:
    shifted = _inputs_and_target(batch, geographic) - origin
    return shifted.sum(0), shifted.square().sum(0)


def _means_and_stds(rows: Rows, geographic: bool) -> tuple[Tensor, Tensor]:
    """Of each internal input, and last of the target."""
    # Summing about one of the rows keeps the digits of columns with a large offset.
    origin = _inputs_and_target(rows.sample(1, seed=0), geographic)[0]
    of_chunk = partial(_sums_and_squares, origin, geographic)
    total, squares = rows.map_add(of_chunk, chunk_rows(8 * len(origin)))
    if not squares.isfinite().all():
        raise ValueError("X or y has values too large to square. Divide them by a constant.")
    shift = total / rows.count
    variances = (squares / rows.count - shift**2).clamp_min(0)
    return origin + shift, variances.sqrt()


@dataclass(frozen=True)
class Scaling:
    """`(X - centre) / scale` for the inputs, and `target` for y.

    With `geographic`, the user's first two columns become three internal ones. Internal rows lie
    on `device`, while this and the kernels' numbers stay on the CPU. If a table was encoded, its
    `features` are the inputs here, and `names` are theirs.
    """

    centre: Tensor
    scale: Tensor
    target: TargetTransform = field(default_factory=TargetTransform)
    geographic: bool = False
    names: tuple[str, ...] | None = None
    device: torch.device = CPU
    features: tuple[Feature, ...] = ()

    @classmethod
    def of(
        cls, rows: Rows, known_mean: float | None, geographic: bool, names: tuple[str, ...] | None
    ) -> "Scaling":
        """Standardise `rows`. A constant column or target gets the scale 1."""
        means, stds = _means_and_stds(rows, geographic)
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
        return Batch(
            upload(self._standardised(batch.X), self.device),
            upload(self.target.forward(batch.y), self.device),
            upload(batch.noise_var / self.target.variance_unit, self.device),
        )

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

    def project(self, X: Tensor) -> Tensor:
        """The nearest internal inputs that the user's columns can express."""
        return self.encode(self.decode(X)) if self.geographic else X.to(self.device)
