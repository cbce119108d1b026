"""The backends by name."""

from scalegp.backends._base import Backend
from scalegp.backends._exact.backend import Exact
from scalegp.backends._lowrank.inducing import FITC, SVGP, VFE
from scalegp.backends._lowrank.rff import RFF
from scalegp.backends._vecchia.backend import Vecchia

BACKENDS: dict[str, type[Backend]] = {
    Exact.name: Exact,
    RFF.name: RFF,
    FITC.name: FITC,
    VFE.name: VFE,
    SVGP.name: SVGP,
    Vecchia.name: Vecchia,
}
