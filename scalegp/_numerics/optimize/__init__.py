"""Optimisers over a `ParameterVector`. They maximise, and objectives are in nats."""

from scalegp._numerics.optimize.adam import Adam, AdamState
from scalegp._numerics.optimize.quasi_newton import Objective, lbfgs
from scalegp._numerics.optimize.scoring import CurvedObjective, fisher_scoring
from scalegp._numerics.optimize.stopping import Trace

__all__ = ["Adam", "AdamState", "CurvedObjective", "Objective", "Trace", "fisher_scoring", "lbfgs"]
