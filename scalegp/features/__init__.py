"""Kernel approximations as scikit-learn transformers, and the methods built on them."""

from scalegp.features._cur import cur
from scalegp.features._maps import FourierLayer, Nystrom, RandomFourier
from scalegp.features._ridge import KernelRidge
from scalegp.features._solvers import kernel_product
from scalegp.features._spectral import KernelPCA, SpectralClustering

__all__ = [
    "FourierLayer",
    "KernelPCA",
    "KernelRidge",
    "Nystrom",
    "RandomFourier",
    "SpectralClustering",
    "cur",
    "kernel_product",
]
