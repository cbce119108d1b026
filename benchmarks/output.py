"""Tables and plots of the results."""

import os
import platform
import re
from importlib.metadata import version
from pathlib import Path

from benchmarks.measure import Row

_PACKAGES = "scalegp torch numpy numba gpytorch botorch optuna scikit-learn gpboost dask"
# Any other key is its own title, and holds text.
_COLUMNS = {
    "data": ("Data", ""),
    "work": ("Work", ""),
    "model": ("Model", ""),
    "seconds": ("Time (s)", ".3g"),
    "speed": ("Speed", ".3g"),
    "whole": ("Whole fit (s)", ".3g"),
    "limit": ("Limit (s)", ".2g"),
    "share": ("Share reached", ".0%"),
    "rates": ("Measured rates", ""),
    "rmse": ("RMSE", ".5g"),
    "mae": ("MAE", ".3g"),
    "nll": ("NLL", ".3f"),
    "crps": ("CRPS", ".3g"),
    "ratio": ("Ratio", ".2f"),
    "coverage": ("Coverage", ".3f"),
    "fifths": ("Coverage, flattest to roughest fifth", ""),
    "kernel_error": ("Kernel error", ".2g"),
    "peak": ("Peak (GB)", ".2f"),
    "added": ("Added (GB)", ".2f"),
}
# The README's rows: the work, its suite and data, the peer, our model, and the score to show.
_HEADLINES = [
    ("A million elevations", "maps", "etopo", "GPyTorch SVGP", "scalegp auto", "RMSE"),
    ("Temperatures with gaps", "maps", "heaton", "GPBoost, quick", "scalegp auto", "RMSE"),
    ("A million flights, SVGP", "flights", "flights", "GPyTorch SVGP", "scalegp svgp", "NLL"),
    ("2,000 rows, exact", "exact", "kin40k, 2,000 rows", "BoTorch", "scalegp exact", "RMSE"),
    ("36,000 rows of a table", "tables", "kin40k", "Gradient boosting", "scalegp auto", "RMSE"),
]


def cell(row: Row, key: str) -> str:
    return format(row[key], _COLUMNS.get(key, ("", ""))[1]) if key in row else ""


def table(rows: list[Row]) -> str:
    present = dict.fromkeys(key for row in rows for key in row if key != "runs")
    keys = [key for key in _COLUMNS if key in present] + [
        key for key in present if key not in _COLUMNS
    ]
    titles = [_COLUMNS.get(key, (key,))[0] for key in keys]
    lines = [titles, *([cell(row, key) for key in keys] for row in rows)]
    header, *body = (f"| {' | '.join(line)} |" for line in lines)
    return "\n".join([header, "|---" * len(keys) + "|", *body])


def machine(device: str) -> str:
    import psutil
    import torch

    chip = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    parts = [f"{os.cpu_count()} cores of {chip[1] if chip else platform.machine()}"]
    parts += [f"{psutil.virtual_memory().total / 2**30:.0f} GB"]
    parts += [] if device == "cpu" else [torch.cuda.get_device_name(device)]
    versions = ", ".join(f"{package} {version(package)}" for package in _PACKAGES.split())
    return f"{', '.join(parts)}; Python {platform.python_version()}, {versions}."


def plot_error_against_time(rows: list[Row], path: Path) -> None:
    """Of the rows that have a peer, which must share one data set."""
    from matplotlib.figure import Figure

    rows = [row for row in rows if "speed" in row]
    (name,) = {row["data"] for row in rows}
    figure = Figure((6.6, 3.5), layout="constrained")
    ax = figure.add_subplot()
    for row in rows:
        seconds, marker = row["seconds"], "o" if "scalegp" in row["model"] else "s"
        spread = [[seconds - min(row["runs"])], [max(row["runs"]) - seconds]]
        ax.errorbar(seconds, row["rmse"], xerr=spread, fmt=marker, label=row["model"])
    ax.set(title=name, xlabel="Seconds to fit and predict", ylabel="Test RMSE", xlim=(0, None))
    ax.margins(y=0.15)
    ax.legend(frameon=False, fontsize=8, loc="upper left", bbox_to_anchor=(1, 1))
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=90)


def write_block(manual: Path, name: str, text: str) -> None:
    place = re.compile(f"<!-- {name} -->.*?<!-- end -->", re.DOTALL)
    block = f"<!-- {name} -->\n{text}\n<!-- end -->"
    manual.write_text(place.sub(lambda _: block, manual.read_text()))


def _read_block(manual: Path, name: str) -> dict[tuple[str, str], dict[str, str]]:
    """A table's rows, by their data and their model."""
    block = manual.read_text().split(f"<!-- {name} -->\n")[1].split("\n<!-- end -->")[0]
    titles, _, *lines = (line[2:-2].split(" | ") for line in block.splitlines())
    return {(line[0], line[1]): dict(zip(titles, line, strict=True)) for line in lines}


def headlines(manual: Path) -> str:
    """The README's table, from those in the manual."""
    rows = []
    for work, suite, data, peer, ours, score in _HEADLINES:
        found = _read_block(manual, suite)
        pair = found[data, peer], found[data, ours]
        theirs, own = (float(row["Time (s)"]) for row in pair)
        errors = ", ".join(f"{float(row[score]):.3g}" for row in pair)
        rows.append(
            {
                "work": work,
                "Peer": f"{peer}, {theirs:.0f} s",
                "scalegp": f"{own:.1f} s",
                "Faster by": f"{theirs / own:.1f}",
                "Error: peer, then ours": f"{score} {errors}",
            }
        )
    return table(rows)
