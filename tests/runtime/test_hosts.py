"""Forks, read-only installations, a missing compiler, and limits on memory."""

import os
import sys

import numpy as np
import psutil
import pytest
import torch

from scalegp import GPRegressor
from scalegp._runtime import devices, memory
from scalegp.backends import Vecchia
from tests.helpers import ROOT, assert_agree, run_python, wavy

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
GB = 10**9


@linux_only
def test_a_forked_process_predicts_and_fits():
    code = """
import multiprocessing, torch
from scalegp import GPRegressor
from tests.helpers import wavy
torch.set_num_threads(2)
X, y = wavy(400)
gp = GPRegressor().fit(X, y)
def job(_):
    return gp.predict(X, True)[1].sum(), GPRegressor().fit(X, y).score(X, y)
with multiprocessing.get_context("fork").Pool(2) as pool:
    results = pool.map_async(job, range(2)).get(120)
print(torch.get_num_threads(), *job(0), *results[1])
"""
    threads, *numbers = map(float, run_python(code, cwd=ROOT).split())
    assert threads == 2
    assert_agree(numbers[:2], numbers[2:], 1e-4)


def test_compiled_code_needs_no_writable_folder():
    code = """
import tempfile
def refuse(*arguments, **options):
    raise PermissionError("read-only file system")
tempfile.TemporaryFile = refuse  # by which numba tries each folder
import numpy as np
from scalegp._numerics.search import build_tree
tree = build_tree(np.arange(100.0)[:, None], np.arange(100))
print(type(tree).__name__, tree.order[tree.nearest(np.array([[41.2]]), 1)[0, 0]])
"""
    assert run_python(code).split() == ["CompiledTree", "41"]


@pytest.mark.parametrize("ending", ["nbi", "nbc"])
@pytest.mark.parametrize("kept_share", [0, 0.5])
def test_a_damaged_compiler_cache_is_rebuilt(ending, kept_share, tmp_path, monkeypatch):
    from scalegp._numerics.compiled.simd import compiled

    def doubled(x):
        return 2 * x

    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
    assert compiled(doubled)(2) == 4
    (file,) = tmp_path.rglob(f"*.{ending}")
    file.write_bytes(file.read_bytes()[: int(kept_share * file.stat().st_size)])
    assert compiled(doubled)(3) == 6
    later = compiled(doubled)
    assert later(4) == 8
    assert later.stats.cache_hits


@pytest.mark.parametrize(
    "obstacle", ["os.environ['NUMBA_DISABLE_JIT'] = '1'", "sys.modules['llvmlite'] = None"]
)
def test_without_compiled_code_the_torch_route_runs_and_says_so(obstacle, tmp_path):
    code = f"""
import os, sys, warnings
{obstacle}
from scalegp import GPRegressor, backends, load
from tests.problems import always_compile_the_pass
from tests.helpers import wavy
always_compile_the_pass()
with warnings.catch_warnings(record=True, action="always") as caught:
    print(*load(sys.argv[1]).predict(wavy(5, seed=1)[0]))
    for backend in ("auto", backends.VFE(n_inducing=20)):
        print(GPRegressor(backend=backend).fit(*wavy(501)).calibrate().score(*wavy(99, seed=1)))
print(*(warning.message for warning in caught), sep="\\n")
"""
    gp = GPRegressor(backend=Vecchia(n_predict_neighbors=20)).fit(*wavy(600))
    gp.save(tmp_path / "model.sgp")
    predictions, *scores, warning = run_python(code, tmp_path / "model.sgp", cwd=ROOT).splitlines()
    assert_agree(np.array(predictions.split(), float), gp.predict(wavy(5, seed=1)[0]), 1e-9)
    assert [float(score) > 0.98 for score in scores] == [True, True]
    assert "compiled code cannot be built" in warning


CONTAINERS = {
    "version 2": ("0::/", {"memory.max": 2 * GB, "memory.current": 1.9 * GB}),
    "nested": (
        "0::/jobs/ours",
        {
            "jobs/memory.max": 2 * GB,
            "jobs/memory.current": 1.9 * GB,
            "jobs/ours/memory.max": "max",
            "jobs/ours/memory.current": GB,
        },
    ),
    "version 1, seen from inside": (
        "5:cpu:/\n4:memory:/docker/abc",
        {"memory/memory.limit_in_bytes": 2 * GB, "memory/memory.usage_in_bytes": 1.9 * GB},
    ),
    "cached files give way": (
        "0::/",
        {
            "memory.max": 2 * GB,
            "memory.current": 2 * GB,
            "memory.stat": f"anon 1\ninactive_file {GB // 10}",
        },
    ),
}


@linux_only
@pytest.mark.parametrize("kind", CONTAINERS)
def test_a_nearly_full_container_refuses_a_job(kind, tmp_path, monkeypatch):
    memberships, files = CONTAINERS[kind]
    for name, content in {"memberships": memberships, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content if isinstance(content, str) else f"{content:.0f}\n")
    monkeypatch.setattr(memory, "_MEMBERSHIPS", tmp_path / "memberships")
    monkeypatch.setattr(memory, "_GROUPS", tmp_path)
    with pytest.raises(MemoryError, match="but 100 MB is free"):
        GPRegressor(backend="exact").fit(*wavy(3000))


@linux_only
def test_a_limit_on_the_address_space_counts():
    process = psutil.Process()
    before = process.rlimit(psutil.RLIMIT_AS)
    process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + GB, before[1]))
    try:
        free = memory.free_bytes()
    finally:
        process.rlimit(psutil.RLIMIT_AS, before)
    assert free == pytest.approx(GB, rel=0.1)


JOBS = {
    "five kernels": """
kernel = RBF() + Matern() + RationalQuadratic() + Periodic(1.0) * Matern(0.5)
job = lambda: GPRegressor(kernel, backend=Exact(max_iter=1)).fit(X[:2000], y[:2000])
""",
    "twenty classes": """
backend, labels = SVGP(n_inducing=16, max_iter=1), (20 * X[:, 0]).astype(int)
job = lambda: GPClassifier(backend=backend).fit(X[:300], labels[:300]).predict_proba(X)
""",
    "many neighbours": """
backend = Vecchia(n_neighbors=5, n_predict_neighbors=1000)
job = lambda: held(Matern(1.5, 0.3, 1.0), 0.01, backend).fit(X, y).predict(X[:8], True)
""",
}


@linux_only
@pytest.mark.parametrize("job", JOBS)
def test_a_job_takes_no_more_memory_than_it_asked_for(job):
    code = f"""
import pathlib, re
from scalegp import GPClassifier, GPRegressor
from scalegp._runtime import memory
from scalegp.backends import *
from scalegp.kernels import *
from tests.helpers import held, wavy
X, y = wavy(10_000)
{JOBS[job]}
def used(field):
    return 1024 * int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
GPRegressor(Matern(), backend="vecchia").fit(X[:40], y[:40])  # loads the code
pathlib.Path("/proc/self/clear_refs").write_text("5")
before = used("VmRSS")
job()
# A quarter is left for what any job takes, such as the buffers of matrix products.
memory.free_bytes = lambda: 0.75 * (used("VmHWM") - before)
try:
    print("small" if memory.free_bytes() < 1.5e8 else job())
except MemoryError:
    print("refused")
"""
    env = os.environ | {"OMP_NUM_THREADS": "1"}
    assert run_python(code, cwd=ROOT, env=env).strip() in ("small", "refused")


def test_plain_cuda_means_the_current_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    assert [devices.check_device(name).index for name in ("cuda", "cuda:0")] == [1, 0]
