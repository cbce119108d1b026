"""Kernel approximations as scikit-learn transformers, and the methods built on them."""

from scalegp.features._layer import FourierLayer
from scalegp.features._maps import Nystrom, RandomFourier
from scalegp.features._ridge import KernelRidge, kernel_product
from scalegp.features._spectral import KernelPCA, SpectralClustering

__all__ = [
    "FourierLayer",
    "KernelPCA",
    "KernelRidge",
    "Nystrom",
    "RandomFourier",
    "SpectralClustering",
    "kernel_product",
]
