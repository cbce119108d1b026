"""Run the comparisons, and write each one's table into the manual."""

import argparse
import multiprocessing
import os
import platform
import re
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path

from benchmarks import data
from benchmarks.measure import measure
from benchmarks.suites import SUITES, Comparison

_MANUAL = Path(__file__).parent.parent / "docs" / "benchmarks.md"
_COLUMNS = {
    "seconds": ("Time (s)", ".1f"),
    "speed": ("Speed", ".1f"),
    "rmse": ("RMSE", "#.4g"),
    "nll": ("NLL", ".3f"),
    "crps": ("CRPS", "#.3g"),
    "interval_score": ("Interval score", "#.3g"),
    "coverage": ("Coverage", ".3f"),
    "peak": ("Peak (GB)", ".2f"),
    "added": ("Added (GB)", ".2f"),
    "warm_up": ("Warm-up (s)", ".0f"),
}


def _line(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _rows(comparison: Comparison) -> list[str]:
    results = {}
    for contender in (*comparison.peers, *comparison.others):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            job = (contender, comparison.data, comparison.rows, comparison.in_units)
            results[contender] = process.submit(measure, *job).result()
    lines = []
    for contender, result in results.items():
        if comparison.peers:
            fastest = min(results[peer]["seconds"] for peer in comparison.peers)
            result["speed"] = fastest / result["seconds"]
        cells = [
            format(result[key], style).rstrip(".") if key in result else ""
            for key, (_, style) in _COLUMNS.items()
        ]
        lines.append(_line([comparison.label, contender, *cells]))
        print(lines[-1], flush=True)
    return lines


def _table(comparisons: list[Comparison]) -> str:
    titles = ["Data", "Model", *(title for title, _ in _COLUMNS.values())]
    print(_line(titles))
    lines = [_line(titles), _line(["---"] * len(titles))]
    for comparison in comparisons:
        lines += _rows(comparison)
    packages = ("torch", "gpytorch", "botorch", "scikit-learn", "gpboost")
    versions = ", ".join(f"{package} {version(package)}" for package in packages)
    return "\n".join([*lines, "", f"{os.cpu_count()} {platform.machine()} cores; {versions}."])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; all by default")
    names = parser.parse_args().suites or list(SUITES)
    if unknown := set(names) - set(SUITES):
        parser.error(f"there is no suite {', '.join(unknown)}; choose from {', '.join(SUITES)}")
    for name in names:
        if missing := {c.data for c in SUITES[name] if not data.is_available(c.data)}:
            print(f"Skipped {name}: set SCALEGP_DATA to a folder with {sorted(missing)}.")
            continue
        block = f"<!-- {name} -->\n{_table(SUITES[name])}\n<!-- end -->"
        place = re.compile(f"<!-- {name} -->.*?<!-- end -->", re.DOTALL)
        _MANUAL.write_text(place.sub(block, _MANUAL.read_text()))


if __name__ == "__main__":
    main()
