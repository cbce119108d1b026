"""Covariance functions: hyperparameters in the user's units, combined with `+` and `*`."""

from scalegp.kernels._anova import Anova
from scalegp.kernels._categorical import Categorical
from scalegp.kernels._clusters import Clusters
from scalegp.kernels._dot_product import ArcCosine, Linear, Polynomial, Tanimoto
from scalegp.kernels._kernel import GPyTorch, Kernel, Product, Sum
from scalegp.kernels._outside import Deep
from scalegp.kernels._precomputed import Precomputed
from scalegp.kernels._series import Oscillator, RandomWalk
from scalegp.kernels._stationary import (
    RBF,
    Cauchy,
    Constant,
    Laplacian,
    Matern,
    Periodic,
    RationalQuadratic,
    Spherical,
)

__all__ = [
    "RBF",
    "Anova",
    "ArcCosine",
    "Categorical",
    "Cauchy",
    "Clusters",
    "Constant",
    "Deep",
    "GPyTorch",
    "Kernel",
    "Laplacian",
    "Linear",
    "Matern",
    "Oscillator",
    "Periodic",
    "Polynomial",
    "Precomputed",
    "Product",
    "RandomWalk",
    "RationalQuadratic",
    "Spherical",
    "Sum",
    "Tanimoto",
]
