"""The package as a user installs it, away from the checkout."""

import importlib
import os
import shutil
import subprocess
import sys

import pytest

from tests.helpers import ROOT, run_python

# With a named kernel, as the search would first compile its code afresh for this copy.
FIT = """
import numpy as np, scalegp
X = np.linspace(0, 1, 30)[:, None]
gp = scalegp.GPRegressor(scalegp.kernels.RBF(), backend="exact").fit(X, np.sin(6 * X[:, 0]))
print(scalegp.__file__, gp.predict([[0.25]])[0])
"""
PIP = sys.executable, "-m", "pip"
OFFLINE = "--no-deps", "--no-build-isolation"


def run(*command, cwd):
    subprocess.run(list(map(str, command)), cwd=cwd, check=True, capture_output=True)


def files_in(folder):
    return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def source(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "scalegp", source / "scalegp", ignore=shutil.ignore_patterns("__pyc*"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    return source


def installed(package, site):
    run(*PIP, "install", *OFFLINE, "--no-compile", "--target", site, package, cwd=site.parent)
    return site


def test_a_wheel_installs_every_file_and_its_copy_fits_and_predicts(source, tmp_path):
    run(*PIP, "wheel", *OFFLINE, ".", cwd=source)
    (wheel,) = source.glob("*.whl")
    site = installed(wheel, tmp_path / "site")
    assert files_in(site / "scalegp") == files_in(source / "scalegp")
    output = run_python(FIT, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)})
    location, prediction = output.split()
    assert location.startswith(str(site))
    assert float(prediction) == pytest.approx(0.9975, abs=0.01)


def test_a_git_url_installs_every_file(source, tmp_path):
    run("git", "init", cwd=source)
    run("git", "add", ".", cwd=source)
    run("git", "-c", "user.name=test", "-c", "user.email=", "commit", "-m", "All", cwd=source)
    site = installed(f"git+{source.as_uri()}", tmp_path / "site")
    assert files_in(site / "scalegp") == files_in(source / "scalegp")


@pytest.mark.parametrize("package", ["", ".bo", ".features", ".kernels", ".spatial"])
def test_every_public_name_is_there(package):
    module = importlib.import_module(f"scalegp{package}")
    assert all(getattr(module, name) is not None for name in module.__all__)


def test_the_package_runs_as_the_command():
    result = subprocess.run([sys.executable, "-m", "scalegp", "-h"], capture_output=True, cwd=ROOT)
    assert result.stdout.startswith(b"Usage: scalegp ")
