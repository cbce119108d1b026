"""The map from the user's units to the standardised ones in which every backend works."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from scalegp._data.rows import Batch, Rows, Sums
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
    lon, lat = torch.deg2rad(X[..., 0]), torch.deg2rad(X[..., 1])
    position = torch.stack([lat.cos() * lon.cos(), lat.cos() * lon.sin(), lat.sin()], -1)
    return torch.cat([EARTH_RADIUS_KM * position, X[..., 2:]], -1)


def _table(batch: Batch, geographic: bool) -> Tensor:
    return torch.cat([embed(batch.X, geographic), batch.y[:, None]], 1)


def _moments(origin: Tensor, geographic: bool, batch: Batch) -> Sums:
    shifted = _table(batch, geographic) - origin
    return shifted.sum(0), shifted.square().sum(0)


@dataclass(frozen=True)
class Scaling:
    """`(X - centre) / scale` and `(y - y_centre) / y_scale`.

    With `geographic`, the user's first two columns become three internal ones. Internal rows lie
    on `device`, while this and the kernels' numbers stay on the CPU.
    """

    centre: Tensor
    scale: Tensor
    y_centre: float = 0.0
    y_scale: float = 1.0
    geographic: bool = False
    names: tuple[str, ...] | None = None
    device: torch.device = CPU

    @classmethod
    def of(
        cls, rows: Rows, known_mean: float | None, geographic: bool, names: tuple[str, ...] | None
    ) -> "Scaling":
        """Standardise `rows`. A constant column or target gets the scale 1."""
        # Summing about one of the rows keeps the digits of columns with a large offset.
        origin = _table(rows.sample(1, seed=0), geographic)[0]
        total, squares = rows.map_add(
            partial(_moments, origin, geographic), chunk_rows(8 * len(origin))
        )
        if not squares.isfinite().all():
            raise ValueError("X or y has values too large to square. Divide them by a constant.")
        shift = total / rows.count
        centre, spread = origin + shift, (squares / rows.count - shift**2).clamp_min(0).sqrt()
        if geographic:
            spread[:3] = spread[:3].square().mean().sqrt()
        varies = spread > 4 * torch.finfo(spread.dtype).eps * centre.abs()
        scale = spread.where(varies, 1.0)
        y_centre = float(centre[-1]) if known_mean is None else known_mean
        y_scale = float(scale[-1]) if varies[-1] else abs(float(centre[-1]) - y_centre) or 1.0
        return cls(centre[:-1], scale[:-1], y_centre, y_scale, geographic, names)

    def about_linear_trend(self, sample: Batch) -> "Scaling":
        """With y's scale taken about its best plane, as only the rest is left to the kernel."""
        X, y, _ = self(sample)
        spare = len(y) - X.shape[1] - 1
        if spare < _FEWEST_SPARE_ROWS:
            return self
        columns = torch.cat([torch.ones_like(y)[:, None], X], 1)
        residual = y - columns @ (torch.linalg.pinv(columns, rtol=1e-6) @ y)
        share = max(float(residual.norm()) / spare**0.5, _LEAST_SHARE)
        return replace(self, y_scale=self.y_scale * share)

    @property
    def n_columns(self) -> int:
        """How many columns the user has."""
        return len(self.centre) - self.geographic

    def __call__(self, batch: Batch) -> Batch:
        y, known = (batch.y - self.y_centre) / self.y_scale, batch.noise_var / self.y_scale**2
        return Batch(*(upload(t, self.device) for t in (self._standardised(batch.X), y, known)))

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
