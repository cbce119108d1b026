"""Whether a compiled module can be used here. Each has a slower twin in torch or SciPy."""

import warnings
from functools import cache
from importlib import import_module


@cache
def _obstacle(module: str) -> str | None:
    """Why the module does not build, if it does not."""
    try:
        if import_module("numba").config.DISABLE_JIT:
            return "NUMBA_DISABLE_JIT is set"
        import_module(module).build()
    except Exception as error:  # numba and LLVM raise errors of many kinds
        first_line = str(error).strip().partition("\n")[0]
        return f"{type(error).__name__}: {first_line}"
    return None


@cache
def _warn_once(obstacle: str) -> None:
    warnings.warn(
        f"scalegp's compiled code cannot be built ({obstacle}), so a much slower route runs. For "
        "full speed, leave NUMBA_DISABLE_JIT unset and install a numba that scalegp asks for.",
        stacklevel=2,
    )


def builds(module: str) -> bool:
    """Whether the module of this name compiles. The first call builds it, or loads it from disk."""
    obstacle = _obstacle(module)
    if obstacle is not None:
        _warn_once(obstacle)
    return obstacle is None
