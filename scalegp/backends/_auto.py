"""`backend="auto"`, and turning the user's `backend` argument into a fit."""

from scalegp.backends._backend import Backend, Fit
from scalegp.backends._exact import Exact
from scalegp.backends._inducing import SVGP
from scalegp.backends._problem import Problem
from scalegp.backends._registry import BACKENDS

_EXACT_UP_TO = 3000


def check_backend(backend: object) -> Backend | None:
    """The settings that the user's argument names, or None for "auto"."""
    if isinstance(backend, Backend):
        return backend
    if isinstance(backend, str) and backend.lower() in ("auto", *BACKENDS):
        return None if backend.lower() == "auto" else BACKENDS[backend.lower()]()
    raise ValueError(
        f"backend must be one of {['auto', *BACKENDS]}, or a settings object from "
        f"scalegp.backends such as SVGP(n_inducing=256), not {backend!r}."
    )


def fit_automatically(problem: Problem) -> Fit:
    """Choose a backend by the number of rows, and fit it."""
    small = problem.rows.count <= _EXACT_UP_TO
    fit = (Exact() if small else SVGP())._fit(problem)
    size = "at most" if small else "more than"
    fit.choices.insert(0, f"Backend {fit.backend.name}, as there are {size} {_EXACT_UP_TO:,} rows.")
    return fit
