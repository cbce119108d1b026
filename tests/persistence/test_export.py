"""An ONNX file gives what `predict` gives, in onnxruntime."""

import json
import sys

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
from typer.testing import CliRunner

from scalegp import GPRegressor, load
from scalegp._cli.commands import app
from scalegp.kernels import (
    RBF,
    Anova,
    ArcCosine,
    Clusters,
    Constant,
    Laplacian,
    Linear,
    Matern,
    Oscillator,
    Periodic,
    RandomWalk,
    RationalQuadratic,
    Spherical,
)
from tests.helpers import ROOT, held, small, wavy
from tests.tables.shops import shops

X, y = wavy(80, d=3)
NEW = 1.4 * wavy(37, d=3, seed=1)[0] - 0.2


def assert_serves(gp, path, table, cells=None):
    gp.export(path)
    session = onnxruntime.InferenceSession(path)
    cells = np.asarray(table) if cells is None else cells(session.get_modelmeta())
    expected = np.array(gp.predict(table, return_std=True))
    for count in (0, 1, 8, len(cells)):
        found = session.run(["mean", "std"], {"X": cells[:count]})
        np.testing.assert_allclose(found, expected[:, :count], rtol=1e-7, atol=1e-7)


@pytest.mark.filterwarnings("ignore:The column 'town' has 1 new level")
def test_a_default_fit_to_a_table(tmp_path):
    table, sales = shops(200)
    gp = GPRegressor().fit(table, np.exp(sales))
    assert gp.transform_ is not None
    new, _ = shops(301, seed=1, gaps=0.3)
    new.loc[::5, "town"] = "elsewhere"

    def cells(metadata):
        _, town, day = json.loads(metadata.custom_metadata_map["columns"])
        assert day["value"].startswith("days since 1970")
        days = (new.day - pd.Timestamp("1970-01-01")).dt.days
        return np.c_[new["size"], pd.Index(town["levels"]).get_indexer(new.town), days]

    assert_serves(gp, tmp_path / "model.onnx", new, cells)
    onnx.checker.check_model(tmp_path / "model.onnx", full_check=True)
    assert str(ROOT).encode() not in (tmp_path / "model.onnx").read_bytes()


@pytest.mark.parametrize(
    ("kernel", "backend"),
    [
        (Anova(ranks=True) + Linear() + Clusters(X[:5], 0.3), "exact"),
        (Periodic(columns=0) * RationalQuadratic() + Laplacian(), "svgp"),
        (Oscillator(0.3, 1.0, harmonics=2, columns=0) + RandomWalk(2, columns=1), "exact"),
        (ArcCosine(depth=2, tangent=True) + Spherical() + Constant(), "exact"),
    ],
    ids=["tables", "products", "series", "networks"],
)
def test_kernels(kernel, backend, tmp_path):
    gp = held(kernel, 0.1, small(backend), "linear").fit(X, y)
    assert_serves(gp, tmp_path / "model.onnx", NEW)


def test_local_and_calibrated_error_bars(rng, tmp_path):
    X, y = wavy(400, d=3)
    y += (X[:, 0] > 0.5) * rng.standard_t(4, 400)
    gp = GPRegressor(Matern(), backend=small("rff"), error_bars="local").fit(X, y)
    assert_serves(gp.calibrate(), tmp_path / "model.onnx", NEW)


def test_counts_on_the_globe_with_many_columns_and_gaps(rng, tmp_path):
    table = pd.DataFrame(wavy(90, d=21)[0] + X[0, 0] * rng.normal(size=(90, 1))).add_prefix("x")
    table.iloc[::3, 4:7] = np.nan
    kernel = Matern(1.5, 9.0, 1.0, columns=list(range(2, 21))) + RBF(columns=[0, 1])
    gp = GPRegressor(kernel, backend=small("fitc"), likelihood="poisson", geographic=True)
    gp.set_params(optimize=False).fit(table[:60], rng.poisson(3, 60))
    assert_serves(gp, tmp_path / "model.onnx", table[60:])


@pytest.mark.parametrize(
    ("gp", "target", "words"),
    [
        (held(RBF(), 0.1, "vecchia"), y, 'backend="vecchia".*backend="exact".*"svgp"'),
        (held(Matern(0.8), 0.1), y, "Matern of unusual nu"),
        (held(RBF(), 0.1), np.c_[y, -y], "a model of one output"),
    ],
)
def test_refusals_leave_no_file(gp, target, words, tmp_path):
    with pytest.raises(ValueError, match=words):
        gp.fit(X, target).export(tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_the_command_exports_or_names_a_missing_extra(tmp_path, monkeypatch):
    held(RBF(), 0.1).fit(X, y).save(tmp_path / "model.sgp")
    command = ["export", str(tmp_path / "model.sgp"), "-o", str(tmp_path / "model.onnx")]
    assert CliRunner().invoke(app, command).exit_code == 0
    onnx.checker.check_model(tmp_path / "model.onnx")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert 'pip install "scalegp[onnx]"' in CliRunner().invoke(app, command).output


def test_levels_that_are_numbers_stay_so_and_a_position_past_them_fails(tmp_path):
    table = pd.DataFrame({"route": [101, 7, 2.5, np.nan] * 20, "code": ["007", "12"] * 40})
    gp = held(RBF(1.0, 1.0), 0.1, categorical=["route", "code"]).fit(table, y + table.index % 4)
    gp.export(path := tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(path)
    route, code = json.loads(session.get_modelmeta().custom_metadata_map["columns"])
    rows = np.array([[route["levels"].index(one), 0.0] for one in (101, 7, 2.5, "")])
    assert code["levels"] == ["007", "12"]
    (mean,) = session.run(["mean"], {"X": rows})
    np.testing.assert_allclose(mean, gp.predict(table[:4].assign(code="007")), rtol=1e-7)
    with pytest.raises(Exception, match=r"(?i)out of"):
        session.run(["mean"], {"X": np.array([[4.0, 0.0]])})
    with pytest.raises(ValueError, match="with onnxruntime"):
        load(path)
