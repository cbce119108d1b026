import json
import pickle
from pathlib import Path

import gpytorch
import numpy as np
import pytest
import safetensors
import safetensors.torch
import torch

from scalegp import load
from scalegp._persistence.container import FORMAT_VERSION
from scalegp.bo import Optimizer
from scalegp.kernels import RBF
from tests.helpers import NAMES, held, wavy
from tests.saved_models.write import FOLDER, answers, campaign_records, next_steps

X, y = wavy(300)


@pytest.fixture
def saved(tmp_path):
    held(RBF(0.4), 0.01).fit(X[:20], y[:20]).save(tmp_path / "model.sgp")
    return tmp_path / "model.sgp"


@pytest.mark.filterwarnings("ignore:The column 'soil' has 1 new level")
@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.sgp")), ids=lambda path: path.stem)
def test_released_files_give_the_same_answers(path):
    expected = json.loads(path.with_suffix(".json").read_text())
    found = answers(load(path))
    if path.stem in ("v1-calibrated", "v2-calibrated", "v3-calibrated"):
        # Their calibration moved only the intervals, and the std now follows it.
        expected["prediction"], found["prediction"] = (
            expected["prediction"][0],
            found["prediction"][0],
        )
    if path.stem == "v1-calibrated":
        # Its local scale was a plain mean over neighbours, and is now a smooth one.
        widths = (np.ptp(one.pop("interval"), axis=0) for one in (found, expected))
        np.testing.assert_allclose(*widths, rtol=0.05)
    for key, values in expected.items():
        tolerance = np.full(np.shape(values), 1e-6)
        if "calibrated" in path.stem and key == "interval":
            # In a gap they keep the width of 1.959964 stds, which was rounded to 1.96.
            tolerance[..., -1] = 5e-5
        if path.stem in ("v2-local", "v3-local") and key != "numbers":
            # The last point lies in a gap, into which local error bars now fade more slowly. Under
            # this model's log transform, the mean follows the variance.
            tolerance[..., -1] = 0.025
        assert (np.abs(np.subtract(found[key], values)) <= tolerance * np.abs(values) + 1e-8).all()


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_released_searches_go_on_as_they_would_have(version):
    path = FOLDER / f"v{version}-search.sgo"
    found = next_steps(Optimizer.load(path))
    for key, values in json.loads(path.with_suffix(".json").read_text()).items():
        np.testing.assert_allclose(found[key], values, rtol=1e-12)


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*campaign.sgo")), ids=lambda path: path.stem)
def test_released_campaigns_are_whole(path):
    assert campaign_records(Optimizer.load(path)) == json.loads(
        path.with_suffix(".json").read_text()
    )


def test_every_backend_has_a_fixture_of_the_current_format():
    assert all((FOLDER / f"v{FORMAT_VERSION}-{name}.sgp").exists() for name in NAMES)


def test_any_cut_or_changed_byte_is_called_damage(saved, rng):
    whole, expected = saved.read_bytes(), load(saved).predict(X)
    for size in (0, 4, len(whole) // 2, len(whole) - 1):
        saved.write_bytes(whole[:size])
        with pytest.raises(ValueError, match=r"model\.sgp is damaged"):
            load(saved)
    refused = 0
    for place in rng.choice(len(whole), 200, replace=False):
        saved.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        try:
            found = load(saved).predict(X)
        except ValueError:
            refused += 1
        else:
            assert (found == expected).all()
    assert refused > 190


def test_a_pickle_is_not_opened(saved):
    saved.write_bytes(pickle.dumps(load(saved)))
    with pytest.raises(ValueError, match="not a scalegp model"):
        load(saved)


def test_a_newer_format_asks_for_an_upgrade(saved):
    with safetensors.safe_open(saved, "pt") as file:
        metadata = file.metadata() | {"format_version": str(FORMAT_VERSION + 1)}
    saved.write_bytes(safetensors.torch.save({"any": torch.zeros(1)}, metadata))
    with pytest.raises(ValueError, match="Upgrade scalegp"):
        load(saved)


def test_a_full_disk_leaves_the_old_file(saved, monkeypatch):
    gp, before, write = load(saved), saved.read_bytes(), Path.write_bytes

    def fill_up(path, data):
        write(path, data[:100])
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fill_up)
    with pytest.raises(OSError, match="No space"):
        gp.save(saved)
    assert list(saved.parent.iterdir()) == [saved]
    assert saved.read_bytes() == before


def test_a_gpytorch_kernel_needs_its_code_back(tmp_path):
    held(gpytorch.kernels.MaternKernel(1.5), 0.01).fit(X, y).save(tmp_path / "model.sgp")
    for wrong in (None, gpytorch.kernels.MaternKernel(2.5)):
        with pytest.raises(ValueError, match=r"kernel=\.\.\..*MaternKernel"):
            load(tmp_path / "model.sgp", kernel=wrong)
