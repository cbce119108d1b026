"""Covariance functions: plain numbers in the user's units, combined with `+` and `*`."""

from scalegp.kernels._arc_cosine import ArcCosine
from scalegp.kernels._categorical import Categorical
from scalegp.kernels._constant import Constant
from scalegp.kernels._deep import Deep
from scalegp.kernels._dot_product import Linear, Polynomial
from scalegp.kernels._gpytorch import GPyTorch
from scalegp.kernels._kernel import Kernel, Product, Sum
from scalegp.kernels._periodic import Periodic
from scalegp.kernels._spherical import Spherical
from scalegp.kernels._stationary import RBF, Cauchy, Laplacian, Matern, RationalQuadratic
from scalegp.kernels._tanimoto import Tanimoto

__all__ = [
    "RBF",
    "ArcCosine",
    "Categorical",
    "Cauchy",
    "Constant",
    "Deep",
    "GPyTorch",
    "Kernel",
    "Laplacian",
    "Linear",
    "Matern",
    "Periodic",
    "Polynomial",
    "Product",
    "RationalQuadratic",
    "Spherical",
    "Sum",
    "Tanimoto",
]
