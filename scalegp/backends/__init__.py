"""Settings objects for `GPRegressor(backend=...)`, one for each method of inference."""

from scalegp.backends._exact import Exact
from scalegp.backends._kiss.backend import KISS
from scalegp.backends._lowrank.features import RFF, Features
from scalegp.backends._lowrank.inducing import FITC, SVGP, VFE
from scalegp.backends._state_space.backend import StateSpace
from scalegp.backends._vecchia.backend import Vecchia

__all__ = ["FITC", "KISS", "RFF", "SVGP", "VFE", "Exact", "Features", "StateSpace", "Vecchia"]
