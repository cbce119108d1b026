"""Settings objects for `GPRegressor(backend=...)`, one for each method of inference."""

from scalegp.backends._exact.backend import Exact
from scalegp.backends._kiss.backend import KISS
from scalegp.backends._lowrank.features import Features
from scalegp.backends._lowrank.inducing import FITC, VFE
from scalegp.backends._lowrank.rff import RFF
from scalegp.backends._lowrank.svgp import SVGP
from scalegp.backends._vecchia.backend import Vecchia

__all__ = ["FITC", "KISS", "RFF", "SVGP", "VFE", "Exact", "Features", "Vecchia"]
