"""The package as a user installs it, away from the checkout."""

import importlib
import os
import shutil
import subprocess
import sys

import pytest

from tests.helpers import ROOT, run_python

FIT = """
import numpy as np, scalegp
X = np.linspace(0, 1, 30)[:, None]
print(scalegp.__file__, scalegp.GPRegressor().fit(X, np.sin(6 * X[:, 0])).predict([[0.25]])[0])
"""


def run(*command, cwd):
    subprocess.run(list(map(str, command)), cwd=cwd, check=True, capture_output=True)


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_installed_copy_fits_and_predicts(route, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "scalegp", source / "scalegp", ignore=shutil.ignore_patterns("__pyc*"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    pip, offline = (sys.executable, "-m", "pip"), ("--no-deps", "--no-build-isolation")
    if route == "wheel":
        run(*pip, "wheel", *offline, ".", cwd=source)
        (package,) = source.glob("*.whl")
    else:
        run("git", "init", cwd=source)
        run("git", "add", ".", cwd=source)
        run("git", "-c", "user.name=test", "-c", "user.email=", "commit", "-m", "All", cwd=source)
        package = f"git+{source.as_uri()}"
    run(*pip, "install", *offline, "--target", site, package, cwd=tmp_path)
    output = run_python(FIT, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)})
    location, prediction = output.split()
    assert location.startswith(str(site))
    assert float(prediction) == pytest.approx(0.9975, abs=0.01)


@pytest.mark.parametrize("package", ["", ".bo", ".features", ".kernels", ".spatial"])
def test_every_public_name_is_there(package):
    module = importlib.import_module(f"scalegp{package}")
    assert all(getattr(module, name) is not None for name in module.__all__)
