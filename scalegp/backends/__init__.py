"""Settings objects for `GPRegressor(backend=...)`, one for each method of inference."""

from scalegp.backends._exact import Exact
from scalegp.backends._inducing import FITC, SVGP, VFE
from scalegp.backends._rff import RFF
from scalegp.backends._vecchia import Vecchia

__all__ = ["FITC", "RFF", "SVGP", "VFE", "Exact", "Vecchia"]
