"""Who is compared with whom, on what. Each suite is one table of the manual."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Comparison:
    """Speed is relative to the fastest of `peers`. `in_units` scores y in its own units."""

    data: str
    peers: tuple[str, ...]
    others: tuple[str, ...]
    rows: int | None = None
    in_units: bool = False

    @property
    def label(self) -> str:
        return f"{self.data}, {self.rows:,} rows" if self.rows else self.data


def _ours(*backends: str) -> tuple[str, ...]:
    return tuple(f"scalegp {backend}" for backend in backends)


_GPYTORCH = ("GPyTorch SVGP", "GPyTorch SVGP, natural")
_TREES = "Gradient boosting"

SUITES = {
    "exact": [Comparison("kin40k", ("scikit-learn", "BoTorch"), _ours("exact"), rows=2000)],
    "flights": [Comparison("flights", _GPYTORCH, _ours("svgp"))],
    "tables": [Comparison(name, _GPYTORCH, _ours("svgp", "vfe")) for name in ("kin40k", "protein")],
    "growth": [
        Comparison("flights", (), _ours(backend), rows)
        for backend in ("rff", "fitc", "vfe", "svgp")
        for rows in (10**5, 10**6)
    ],
}
