import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from scalegp._cli.commands import app
from scalegp.bo import Categorical, Constraint, Integer, Optimizer, Real

SPACE = """
[parameters.ligand]
levels = ["amber", "blue", 7]
descriptors = "ligands.csv"
[parameters.heat]
low = 60
high = 120
step = 5
[parameters.share]
low = 0.1
high = 1
log = true
[parameters.turns]
type = "integer"
low = 1
high = 9
[objectives]
yield = "max"
[[constraints]]
on = {heat = 1, turns = 5}
high = 130
[[constraints]]
on = "impurity"
high = 0.5
"""


def suggest(options="results.csv -n 3", status=0):
    result = CliRunner().invoke(
        app, f"suggest space.toml {options}".split(), catch_exceptions=False
    )
    assert result.exit_code == status, result.output
    return result.stderr if status else result.stdout


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("space.toml").write_text(SPACE)
    Path("ligands.csv").write_text("ligand,mass\n7,2\nblue,5\namber,1\n")


@pytest.fixture
def results():
    runs = pd.read_csv(io.StringIO(suggest("results.csv -n 9")), dtype={"ligand": str})
    runs["yield"] = (runs.heat * runs.share).round(2).astype(object)
    runs["impurity"] = runs.turns / 10
    runs.loc[6, "yield"] = "Failed"
    runs.loc[7:, "impurity"] = np.nan
    runs.loc[8, "yield"] = np.nan
    runs.assign(note="by hand").to_csv("results.csv", index=False)
    return runs


def test_it_proposes_what_the_library_does(results):
    space = {
        "ligand": Categorical(["amber", "blue", 7], [[1], [5], [2]]),
        "heat": Real(60, 120, step=5),
        "share": Real(0.1, 1, log=True),
        "turns": Integer(1, 9),
    }
    limits = [Constraint({"heat": 1, "turns": 5}, high=130), Constraint("impurity", high=0.5)]
    lab = Optimizer(space, objectives={"yield": "max"}, constraints=limits)
    runs = lab.ask(9)
    lab.tell(runs[:7], results[["yield", "impurity"]][:7].apply(pd.to_numeric, errors="coerce"))
    lab.tell(runs[7:8], results[["yield"]][7:8])
    expected, found = lab.ask(3), pd.read_csv(io.StringIO(suggest()), dtype={"ligand": str})
    assert list(found) == [*space, "yield", "impurity", "note"]
    assert list(found.ligand) == list(map(str, expected.ligand))
    np.testing.assert_allclose(found[list(space)[1:]], expected[list(space)[1:]], rtol=1e-4)


def test_a_spreadsheets_habits_change_nothing(results):
    expected = suggest().replace(",\n", "\n").replace(",", ";").splitlines()[1:]
    shouted = results.assign(ligand=results.ligand.str.upper()).rename(columns=str.title)
    Path("saved.csv").write_text(f"Campaign 3\n\n{shouted.to_csv(index=False, sep=';')}\n")
    assert suggest("saved.csv -n 3").splitlines()[1:] == expected


def test_pasted_runs_are_pending_and_a_header_alone_is_a_start():
    first = suggest()
    Path("results.csv").write_text(first.splitlines()[0])
    assert suggest() == first
    Path("results.csv").write_text(first)
    assert not set(suggest().splitlines()[1:]) & set(first.splitlines())


def test_faults_are_named(results):
    results.assign(ligand="pink").to_csv("level.csv", index=False)
    assert "'pink' for 'ligand'" in suggest("level.csv", 1)
    results.assign(impurity="low").to_csv("word.csv", index=False)
    assert "column 'impurity', row 1 under the header: 'low'" in suggest("word.csv", 1)
    Path("space.toml").write_text(SPACE.replace("step", "stride"))
    assert "[parameters.heat] has ['low', 'high', 'stride']" in suggest(status=1)


def test_rows_come_in_the_files_own_layout(results):
    expected = pd.read_csv(io.StringIO(suggest()))
    order = ["Turns", "Who", "Yield", "Share", "Impurity", "Heat", "Ligand"]
    saved = results.assign(who="me").rename(columns=str.title)[order]
    saved.to_csv("saved.csv", index=False, sep="\t")
    found = pd.read_csv(io.StringIO(suggest("saved.csv -n 3")), sep="\t")
    assert list(found) == order
    assert found[["Who", "Yield", "Impurity"]].isna().all(axis=None)
    for name in ("turns", "share", "heat", "ligand"):
        assert list(found[name.title()]) == list(expected[name])


def test_numbers_are_round_and_still_meet_the_constraints():
    ranges = "".join(f"[parameters.{name}]\nlow = 0\nhigh = 1\n" for name in "abc")
    mixture = "[[constraints]]\non = {a = 1, b = 1, c = 1}\nlow = 1\nhigh = 1\n"
    Path("space.toml").write_text(f'{ranges}[objectives]\ngain = "max"\n{mixture}')
    runs = pd.read_csv(io.StringIO(suggest("results.csv -n 12")))
    runs.assign(gain=runs.a - runs.c).to_csv("results.csv", index=False)
    texts = pd.read_csv(io.StringIO(suggest()), dtype=str)[["a", "b", "c"]]
    assert texts.stack().str.fullmatch(r"[01](\.\d{1,8})?").all()
    np.testing.assert_allclose(texts.astype(float).sum(axis=1), 1, atol=1e-7)


def test_runs_outside_the_ranges_draw_a_warning(results):
    results.assign(share=100 * results.share).to_csv("percent.csv", index=False)
    with pytest.raises(UserWarning, match=r"9 of the 9 runs.*'share'"):
        suggest("percent.csv")


def test_no_option_of_another_command_is_advised(results):
    for cell in ("", "warm"):
        results.assign(heat=[*results.heat[:-1], cell]).to_csv("bad.csv", index=False)
        message = suggest("bad.csv", 1)
        assert "column 'heat', row 9" in message
        assert "--" not in message


def test_costs_a_past_and_held_settings_reach_the_search():
    Path("space.toml").write_text(
        "[parameters.a]\nlow = 0\nhigh = 1\n[parameters.b]\nlow = 0\nhigh = 1\n"
        '[parameters.mesh]\nlevels = ["coarse", "fine"]\ncosts = [1, 10]\n'
        '[objectives]\nloss = "min"\n'
    )
    runs = pd.DataFrame(np.random.default_rng(0).random((33, 2)), columns=["a", "b"])
    runs = runs.assign(mesh="fine", loss=(runs.a - runs.b) ** 2, Campaign=["2025"] * 30 + [""] * 3)
    runs.to_csv("results.csv", index=False)
    found = pd.read_csv(io.StringIO(suggest("results.csv -n 1 --fixed B=0.4 --fixed mesh=fine")))
    assert (found.b.item(), found.mesh.item()) == (0.4, "fine")
    assert found.a.item() == pytest.approx(0.4, abs=0.1)
    assert "NAME=VALUE" in suggest("results.csv --fixed c=1", status=1)


def test_a_model_is_pointed_to_next():
    from scalegp import GPRegressor

    GPRegressor().fit([[0.0], [1], [2]], [0, 1, 0.5]).save("space.toml")
    assert "scalegp next" in suggest(status=1)
