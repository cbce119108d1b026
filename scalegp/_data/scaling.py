"""The map from the user's units to the standardised ones in which every backend works."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from scalegp._data.encoding import Feature
from scalegp._data.globe import embed
from scalegp._data.rows import Batch, Rows
from scalegp._data.summary import Summary
from scalegp._data.target import TargetTransform
from scalegp._runtime.devices import CPU, upload

_FEWEST_SPARE_ROWS = 10
# A scale below this share of y's spread would cost the sums of squares their digits.
_LEAST_SHARE = 1e-3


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
