"""The backends by name."""

from scalegp.backends._backend import Backend
from scalegp.backends._exact import Exact
from scalegp.backends._inducing import FITC, SVGP, VFE
from scalegp.backends._rff import RFF
from scalegp.backends._vecchia import Vecchia

BACKENDS: dict[str, type[Backend]] = {
    Exact.name: Exact,
    RFF.name: RFF,
    FITC.name: FITC,
    VFE.name: VFE,
    SVGP.name: SVGP,
    Vecchia.name: Vecchia,
}
