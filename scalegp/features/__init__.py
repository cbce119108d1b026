"""Kernel approximations as scikit-learn transformers, and the methods built on them."""

from scalegp.features._clustering import SpectralClustering
from scalegp.features._fourier import RandomFourier
from scalegp.features._layer import FourierLayer
from scalegp.features._nystrom import Nystrom
from scalegp.features._pca import KernelPCA
from scalegp.features._product import kernel_product
from scalegp.features._ridge import KernelRidge

__all__ = [
    "FourierLayer",
    "KernelPCA",
    "KernelRidge",
    "Nystrom",
    "RandomFourier",
    "SpectralClustering",
    "kernel_product",
]
