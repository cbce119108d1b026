"""The README, the manual and the tutorials run, and the tutorials show what they say."""

import re
import runpy
import shlex
from itertools import product

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from matplotlib.layout_engine import ConstrainedLayoutEngine
from typer.testing import CliRunner

from scalegp._cli.commands import app
from tests.helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(python|sh)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def share_of_the_best_front(names):
    """By hypervolume, against making every run that there is."""
    shares = np.arange(0, 1.01, 0.05)
    settings = product("ABCDEF", range(60, 121, 5), shares, shares)
    runs = pd.DataFrame(settings, columns=["ligand", "heat", "water", "ether"])
    every = names["run_in_the_laboratory"](runs[runs.water + runs.ether < 1.01].reset_index())

    def volume(results):
        results = results.sort_values("cost")
        return np.diff(results.cost, append=12) @ results["yield"].cummax()

    return volume(names["lab"].pareto_front) / volume(every.query("impurity <= 0.06 and cost < 12"))


CLAIMS = {
    "botorch_loop": lambda v: v["regret"] < 0.5,
    "cheap_runs_and_a_past": lambda v: all(
        v["courses"][name].min() - 20 < (v["courses"]["fine runs alone"].min() - 20) / 2
        for name in ("with coarse runs", "with last year's wing")
    ),
    "where_to_sample_next": lambda v: v["planned_rmse"] < 0.8 * v["highest_rmse"],
    "classes_counts_outliers": lambda v: v["report"].accuracy > 0.94,
    "co_kriging": lambda v: v["rmse_together"] < 0.5 * v["rmse_alone"],
    "emulate_a_simulator": lambda v: (
        v["rmse"] < min(0.88, 0.8 * v["rmse_alone"]) and 38 < v["best_angle"] < 44
    ),
    "table_as_it_comes": lambda v: (
        v["report"].rmse < 0.8 * v["boosting_rmse"] and abs(v["report"].coverage - 0.95) < 0.03
    ),
    "elevation_map": lambda v: v["report"].r2 > 0.97 and abs(v["report"].coverage - 0.95) < 0.015,
    "features_in_a_pipeline": lambda v: v["accuracy"]["Nystrom"][-1] > v["linear"] + 0.03,
    "laboratory_campaign": lambda v: (
        share_of_the_best_front(v) > 0.9 and v["lab"].pareto_front.impurity.max() <= 0.06
    ),
    "map_from_csv": lambda v: (
        v["report"].r2 > 0.8
        and v["means"]["std"].max() < v["grid"]["std"].mean() / 4
        and abs(
            np.average(v["means"]["mean"], weights=v["means"]["area"]) - v["grid"]["mean"].mean()
        )
        < 5
    ),
    "millions_of_rows": lambda v: v["report"].rmse < 2.1,
    "network_of_stations": lambda v: (
        v["whole_station"].rmse > 2 * v["one_reading"].rmse
        and 0.6 < v["new_stations"].rmse / v["whole_station"].rmse < 1.6
        and v["new_stations"].coverage > 0.8
    ),
    "rainfall": lambda v: (
        v["after"].crps < 0.85 * v["before"].crps and v["distribution"].mean().min() >= 0
    ),
    "rivers_and_strings": lambda v: (
        v["water_rmse"] < 0.8 * v["line_rmse"] and v["report"].r2 > 0.85
    ),
    "species_survey": lambda v: abs(v["gp"].trend_[2] + 1.5) < 3 * v["gp"].trend_std_[2] < 1,
    "light_curve": lambda v: (
        abs(v["period"] - 6.3) < 0.1 and v["report"].rmse < 0.3 * v["line_rmse"]
    ),
    "daily_sales": lambda v: (
        v["report"].rmse < 0.5 * v["simple_rmse"] and v["report"].coverage > 0.85
    ),
    "trust_the_error_bars": lambda v: v["after"].interval_score < 0.8 * v["before"].interval_score,
    # Half of all settings are above 0.18, and the best of 150 random ones is 0.085.
    "tune_a_model": lambda v: max(v["lowest"], v["study"].best_value) < 0.1,
}


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Laying a figure out takes longer than drawing it, and nobody looks at these.
    monkeypatch.setattr(ConstrainedLayoutEngine, "execute", lambda engine, figure: None)
    yield
    plt.close("all")


@pytest.mark.filterwarnings("ignore:The column 'soil' has 1 new level")
@pytest.mark.parametrize(
    "page", [p for p in PAGES if "```python" in p.read_text("utf-8")], ids=lambda p: p.name
)
def test_page(page):
    names = {}
    for language, code in BLOCK.findall(page.read_text("utf-8")):
        if language == "python":
            exec(compile(code, page.name, "exec"), names)
        for line in re.findall(r"^scalegp (.*)", code * (language == "sh"), re.MULTILINE):
            result = CliRunner().invoke(app, shlex.split(line, comments=True))
            assert result.exit_code == 0, result.output
    assert len(names) > 1


@pytest.mark.filterwarnings("ignore:The column 'district' has 1 new level")
@pytest.mark.filterwarnings("ignore:Optimization failed", "ignore:A not p.d.")
@pytest.mark.parametrize("script", sorted((ROOT / "tutorials").glob("*.py")), ids=lambda p: p.stem)
def test_tutorial(script, tmp_path, monkeypatch):
    monkeypatch.setenv("ROWS", "4000" if script.stem == "trust_the_error_bars" else "20000")
    assert CLAIMS[script.stem](runpy.run_path(str(script)))
    assert list(tmp_path.glob("output/*.png"))
