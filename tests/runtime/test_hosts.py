"""Forks, read-only installations, a missing compiler, and limits on memory."""

import multiprocessing
import os
import re
import sys
import tempfile
import warnings
from pathlib import Path

import psutil
import pytest
import torch
from threadpoolctl import threadpool_limits

from scalegp import GPClassifier, GPRegressor, load
from scalegp._runtime import devices, memory
from scalegp.backends import SVGP, VFE, Exact, Vecchia
from scalegp.kernels import RBF, Matern, Periodic, RationalQuadratic
from tests.helpers import assert_agree, held, in_own_process, wavy
from tests.problems import always_compile_the_pass

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
GB = 10**9


def predict_and_fit(gp):
    X, y = wavy(400)
    return gp.predict(X, True)[1].sum(), GPRegressor(Matern()).fit(X, y).score(X, y)


def fork_after_using_threads():
    torch.set_num_threads(2)
    gp = GPRegressor(Matern()).fit(*wavy(400))
    with multiprocessing.get_context("fork").Pool(1) as pool:
        in_child = pool.apply_async(predict_and_fit, [gp]).get(120)
    return torch.get_num_threads(), predict_and_fit(gp), in_child


@linux_only
def test_a_forked_process_predicts_and_fits():
    threads, in_parent, in_child = in_own_process(fork_after_using_threads)
    assert threads == 2
    assert_agree(in_parent, in_child, 1e-4)


def compile_without_a_writable_folder():
    def refuse(*arguments, **options):
        raise PermissionError("read-only file system")

    tempfile.TemporaryFile = refuse  # by which numba tries each folder
    from scalegp._numerics.compiled.kdtree import CompiledTree  # noqa: F401
    from scalegp._numerics.compiled.simd import compiled

    doubled = compiled(lambda x: 2 * x)
    return doubled(2), doubled.stats.cache_path


def test_compiled_code_needs_no_writable_folder():
    assert in_own_process(compile_without_a_writable_folder) == (4, None)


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


def without_compiled_code(obstacle, gp_path):
    if obstacle == "disabled":
        os.environ["NUMBA_DISABLE_JIT"] = "1"
    else:
        sys.modules["llvmlite"] = None
    always_compile_the_pass()
    models = [
        # Either obstacle leads to the same route, so one search on it is enough.
        GPRegressor(None if obstacle == "missing" else Matern()),
        GPRegressor(Matern(), backend=VFE(n_inducing=20)),
    ]
    with warnings.catch_warnings(record=True, action="always") as caught:
        predictions = load(gp_path).predict(wavy(5, seed=1)[0])
        scores = [gp.fit(*wavy(501)).calibrate().score(*wavy(99, seed=1)) for gp in models]
    return predictions, scores, [str(warning.message) for warning in caught]


@pytest.mark.parametrize("obstacle", ["disabled", "missing"])
def test_without_compiled_code_the_torch_route_runs_and_says_so(obstacle, tmp_path):
    gp = held(Matern(2.5, 0.5, 1.0), 0.01, Vecchia(n_predict_neighbors=20), "constant")
    gp.fit(*wavy(600)).save(path := tmp_path / "model.sgp")
    predictions, scores, (warning,) = in_own_process(without_compiled_code, obstacle, path)
    assert_agree(predictions, gp.predict(wavy(5, seed=1)[0]), 1e-9)
    assert min(scores) > 0.98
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
        GPRegressor(Matern(), backend="exact").fit(*wavy(3000))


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


def five_kernels():
    kernel = RBF() + Matern() + RationalQuadratic() + Periodic(1.0) * Matern(0.5)
    GPRegressor(kernel, backend=Exact(max_iter=1)).fit(*wavy(2000))


def twenty_classes():
    X, _ = wavy(10_000)
    gp = GPClassifier(Matern(), backend=SVGP(n_inducing=16, max_iter=1))
    gp.fit(X[:300], (20 * X[:300, 0]).astype(int)).predict_proba(X)


def many_neighbours():
    X, y = wavy(10_000)
    backend = Vecchia(n_neighbors=5, n_predict_neighbors=1000)
    held(Matern(1.5, 0.3, 1.0), 0.01, backend).fit(X, y).predict(X[:8], True)


def used(field):
    return 1024 * int(re.search(field + r":\s*(\d+)", Path("/proc/self/status").read_text())[1])


def with_less_memory_than_it_took(job):
    torch.set_num_threads(1)
    threadpool_limits(1)
    GPRegressor(Matern(), backend="vecchia").fit(*wavy(40))  # loads the code
    Path("/proc/self/clear_refs").write_text("5")
    before = used("VmRSS")
    job()
    # A quarter is left for what any job takes, such as the buffers of matrix products.
    room = 0.75 * (used("VmHWM") - before)
    if room < 1.5e8:
        return "small"
    memory.free_bytes = lambda: room
    try:
        job()
    except MemoryError:
        return "refused"
    return "ran"


@linux_only
@pytest.mark.parametrize("job", [five_kernels, twenty_classes, many_neighbours])
def test_a_job_takes_no_more_memory_than_it_asked_for(job):
    assert in_own_process(with_less_memory_than_it_took, job) in ("small", "refused")


def test_plain_cuda_means_the_current_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    assert [devices.check_device(name).index for name in ("cuda", "cuda:0")] == [1, 0]
