"""Run the comparisons, and write each one's table into the manual."""

import argparse
import os
from pathlib import Path

from benchmarks import (
    approximations,
    boosting,
    campaigns,
    cokriging,
    design,
    everyday,
    limits,
    mapping,
    optimisation,
    output,
    regression,
    sampling,
    scale,
    series,
    sources,
    targets,
    uncertainty,
)
from benchmarks.measure import Effort

_DOCS = Path(__file__).parent.parent / "docs"
_HEADLINED = (regression.exact, regression.flights, regression.maps, regression.tables)
SUITES = {
    suite.__name__: suite
    for suite in (
        *_HEADLINED,
        everyday.first_run,
        everyday.small_jobs,
        boosting.catboost,
        regression.latency,
        sampling.more_rows,
        sampling.networks,
        series.forecasts,
        series.long_series,
        series.false_cycles,
        cokriging.cokriging,
        mapping.mapping,
        limits.limits,
        uncertainty.local,
        targets.species,
        approximations.features,
        optimisation.regret,
        design.next_sites,
        design.emulators,
        sources.fidelities,
        sources.pasts,
        campaigns.reactions,
        scale.rows,
        scale.cells,
        scale.cluster,
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; all by default")
    parser.add_argument("--quick", action="store_true", help="tiny made-up data; writes nothing")
    parser.add_argument("--repeats", type=int, default=Effort.repeats, help="runs of each job")
    parser.add_argument(
        "--patience",
        type=float,
        default=Effort.patience,
        help="seconds after which a job is not repeated",
    )
    parser.add_argument("--device", default="cpu", help="for scalegp and GPyTorch; only prints")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"there is no suite {', '.join(unknown)}; choose from {', '.join(SUITES)}")
    os.environ["SCALEGP_DEVICE"] = options.device
    # Some suites work in a folder of their own.
    os.environ["SCALEGP_DATA"] = os.path.abspath(os.environ.get("SCALEGP_DATA", "."))
    effort = Effort(1 if options.quick else options.repeats, options.patience, options.quick)
    print(machine := output.machine(options.device))
    for name in options.suites or SUITES:
        try:
            rows = list(SUITES[name](effort))
        except FileNotFoundError as missing:
            print(f"\nSkipped {name}: set SCALEGP_DATA to a folder with {missing.filename}.")
            continue
        print(f"\n{name}\n{(table := output.table(rows))}", flush=True)
        if not options.quick and options.device == "cpu":
            output.write_block(_DOCS / "benchmarks.md", name, table)
            output.write_block(_DOCS / "benchmarks.md", "machine", machine)
            if SUITES[name] is regression.flights:
                output.plot_error_against_time(rows, _DOCS / "images" / f"{name}.png")
            if SUITES[name] in _HEADLINED:
                headlines = output.headlines(_DOCS / "benchmarks.md")
                output.write_block(_DOCS.parent / "README.md", "headlines", headlines)


if __name__ == "__main__":
    main()
