"""The kernels, likelihoods and backends by name.

A class listed here can be asked for by its name, and kept in a model file. Each backend is also
put through the conformance tests.
"""

from scalegp import kernels
from scalegp.backends import FITC, KISS, RFF, SVGP, VFE, Exact, StateSpace, Vecchia
from scalegp.backends._base import Backend
from scalegp.likelihoods import (
    Binomial,
    Gamma,
    Gaussian,
    NegativeBinomial,
    Poisson,
    StudentT,
    Tweedie,
)
from scalegp.likelihoods._base import Likelihood
from scalegp.likelihoods._classes import Classes

_BACKENDS: list[type[Backend]] = [Exact, RFF, FITC, VFE, SVGP, Vecchia, KISS, StateSpace]
_LIKELIHOODS: list[type[Likelihood]] = [
    Gaussian,
    StudentT,
    Poisson,
    NegativeBinomial,
    Binomial,
    Gamma,
    Tweedie,
]
_KERNELS: list[type] = [getattr(kernels, name) for name in kernels.__all__]

BACKENDS = {backend.name: backend for backend in _BACKENDS}
LIKELIHOODS = {likelihood.name: likelihood for likelihood in _LIKELIHOODS}
# By the names that model files use, which must therefore never change.
SAVED_CLASSES = {kind.__name__: kind for kind in (*_KERNELS, *_LIKELIHOODS, Classes, *_BACKENDS)}
SAVED_NAMES = {kind: name for name, kind in SAVED_CLASSES.items()}


def add_outside_class(kind: type, name: str) -> None:
    """A class that is defined again, as in a notebook, takes over its own name."""
    holder = SAVED_CLASSES.get(name, kind)
    if (holder.__module__, holder.__qualname__) != (kind.__module__, kind.__qualname__):
        raise ValueError(f"The name {name!r} already stands for {holder}. Choose another.")
    SAVED_CLASSES[name] = kind
    SAVED_NAMES[kind] = name


def _refuse_class(value: object, what: str) -> None:
    if isinstance(value, type):
        raise ValueError(f"The {what} is a class. Call it, as in {value.__name__}().")


def resolve_backend(backend: object) -> Backend | None:
    """The settings that the user's argument names, or None for "auto"."""
    _refuse_class(backend, "backend")
    if isinstance(backend, Backend):
        return backend
    name = backend.lower() if isinstance(backend, str) else None
    if name == "auto":
        return None
    if name in BACKENDS:
        return BACKENDS[name]()
    raise ValueError(
        f"backend must be one of {['auto', *BACKENDS]}, or a settings object from "
        f"scalegp.backends such as SVGP(n_inducing=256), not {backend!r}."
    )


def resolve_likelihood(likelihood: object) -> Likelihood:
    """The likelihood that the user's argument names."""
    _refuse_class(likelihood, "likelihood")
    if isinstance(likelihood, Likelihood):
        return likelihood
    if isinstance(likelihood, str) and likelihood in LIKELIHOODS:
        return LIKELIHOODS[likelihood]()
    raise ValueError(
        f"likelihood must be one of {list(LIKELIHOODS)}, or an object from scalegp.likelihoods "
        f"such as StudentT(df=4), not {likelihood!r}. For classes, use GPClassifier."
    )
