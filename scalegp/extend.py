"""Kernels and likelihoods of your own."""

from collections.abc import Callable
from typing import TypeVar

from scalegp._registry import add_outside_class
from scalegp.kernels._outside import Kernel, StationaryKernel
from scalegp.likelihoods._outside import Likelihood

__all__ = ["Kernel", "Likelihood", "StationaryKernel", "register"]

_Class = TypeVar("_Class", bound=type)


def register(name: str) -> Callable[[_Class], _Class]:
    """A decorator that lets model files hold a class, under a name such as `"package.Class"`.

    A file holds the name and the parameters, and no code. So import the class before you load one,
    and never change its name.
    """
    if not isinstance(name, str) or "." not in name.strip("."):
        raise ValueError(
            f'register takes a name with a dot, as in @register("package.Class"), not {name!r}. '
            "Those without one are scalegp's own."
        )

    def decorate(kind: _Class) -> _Class:
        if not (
            isinstance(kind, type) and issubclass(kind, Kernel | StationaryKernel | Likelihood)
        ):
            raise TypeError(f"{kind!r} must derive from one of the classes of scalegp.extend.")
        add_outside_class(kind, name)
        return kind

    return decorate
