"""`backend="auto"`, and turning the user's `backend` argument into a fit."""

from dataclasses import replace

import numpy as np
import torch

from scalegp._data.rows import ArrayRows, Batch
from scalegp._registry import BACKENDS
from scalegp._runtime.memory import TooLargeError, chunk_rows, spans
from scalegp.backends._base import Backend, Fit, Posterior
from scalegp.backends._exact.backend import Exact
from scalegp.backends._lowrank.inducing import SVGP
from scalegp.backends._problem import Problem
from scalegp.backends._vecchia.backend import Vecchia
from scalegp.kernels._inspection import holds_network

_EXACT_UP_TO = 3000
_HELD_OUT, _PILOT_ROWS = 10_000, 30_000
# Training seldom takes more than this off the error of inducing points.
_WITHIN_REACH = 1.12


def check_backend(backend: object) -> Backend | None:
    """The settings that the user's argument names, or None for "auto"."""
    if isinstance(backend, Backend):
        return backend
    if isinstance(backend, type):
        raise ValueError(f"The backend is a class. Call it, as in {backend.__name__}().")
    if isinstance(backend, str) and backend.lower() in ("auto", *BACKENDS):
        return None if backend.lower() == "auto" else BACKENDS[backend.lower()]()
    raise ValueError(
        f"backend must be one of {['auto', *BACKENDS]}, or a settings object from "
        f"scalegp.backends such as SVGP(n_inducing=256), not {backend!r}."
    )


def _because(fit: Fit, reason: str) -> Fit:
    return replace(fit, choices=[f"Backend {fit.backend.name}, as {reason}.", *fit.choices])


def fit_problem(problem: Problem, backend: Backend | None) -> Fit:
    """Fit with these settings, or with None as "auto" does."""
    if problem.likelihood is not None and backend is not None and not backend._any_likelihood:
        able = " or ".join(f'"{name}"' for name, b in BACKENDS.items() if b._any_likelihood)
        raise ValueError(
            f'The "{backend.name}" backend needs Gaussian noise. For classes, counts or '
            f'Student-t noise use backend={able}, or "auto".'
        )
    return _fit_automatically(problem) if backend is None else backend._fit(problem)


def _fit_automatically(problem: Problem) -> Fit:
    """The exact GP while it is quick; beyond, Vecchia or inducing points, by held-out error."""
    if problem.likelihood is not None:
        return _because(SVGP()._fit(problem), "the likelihood is not Gaussian")
    if holds_network(problem.kernel):
        return _because(SVGP()._fit(problem), "the kernel holds a network")
    if problem.rows.count <= _EXACT_UP_TO:
        return _because(Exact()._fit(problem), f"there are at most {_EXACT_UP_TO:,} rows")
    if problem.rows.remote:
        return _because(SVGP()._fit(problem), "the rows should stay on the cluster")
    # Once a fit has gone without room, it resumes that way even if there is room by then.
    no_room = problem.checkpoint.entry("no room for Vecchia")
    try:
        nearest = None if no_room.saved else Vecchia()._fit(problem.within("vecchia"))
    except TooLargeError:
        no_room.keep(True)
        nearest = None
    if nearest is None:
        return _because(SVGP()._fit(problem), "the rows are too many to hold in memory")
    if problem.noise == 0 and not problem.sample.noise_var.any():
        return _because(nearest, "inducing points cannot interpolate")
    return _contest(problem, nearest)


@torch.no_grad()
def _mean_at(posterior: Posterior, rows: Batch) -> torch.Tensor:
    parts = spans(len(rows.y), chunk_rows(posterior.width))
    return torch.cat([posterior.mean(rows.X[part]) for part in parts])


def _contest(problem: Problem, nearest: Fit) -> Fit:
    """Try untrained inducing points on a sample, and train them only if they come close."""
    from scalegp.backends._vecchia.posterior import VecchiaPosterior

    rival = nearest.posterior
    assert isinstance(rival, VecchiaPosterior)
    order, size = rival.rows.tree.ranks, min(_HELD_OUT, rival.count // 5)
    rest = rival.count - size
    slots = np.flatnonzero(order >= rest)
    held = rival.rows.data.take(slots)
    # Rows of known large noise say little about either.
    weight = (rival.prior.noise_of(held) + 1e-12).rsqrt()

    def error(mean: torch.Tensor, part: slice = slice(None)) -> float:
        return float((weight[part] * (held.y[part] - mean).abs()).sum()) + 1e-100

    def rival_error(part: slice) -> float:
        return error(rival.from_earlier(slots[part], rest), part)

    def keeping(count: int) -> ArrayRows:
        return ArrayRows.of(rival.rows.data.take(np.flatnonzero(order < count)))

    kernel, glance = rival.prior.kernel, slice(None, None, max(size // 2000, 1))
    pilot = problem.quiet(rows=keeping(min(rest, _PILOT_ROWS)), kernel=kernel, optimize=False)
    mean = _mean_at(SVGP()._fit(pilot.within("pilot")).posterior, held.take(glance))
    ratio = error(mean, glance) / rival_error(glance)
    if ratio > _WITHIN_REACH:
        return _because(nearest, f"a pilot with inducing points had {ratio:.2f} times its error")
    sparse = SVGP()._fit(problem.on(keeping(rest)).within("rival"))
    ratio = error(_mean_at(sparse.posterior, held)) / rival_error(slice(None))
    where = f"on {size:,} held-out training rows"
    if ratio > 1:
        return _because(nearest, f"inducing points had {ratio:.3f} times its error {where}")
    sparse.posterior = sparse.posterior.update(ArrayRows.of(held))
    return _because(sparse, f"it had {ratio:.3f} times Vecchia's error {where}")
