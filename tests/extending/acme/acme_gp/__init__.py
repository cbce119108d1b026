"""A package of someone else's, which uses only what scalegp makes public."""

from typing import ClassVar

import numpy as np
import torch

from scalegp import extend


@extend.register("acme.Stable")
class Stable(extend.StationaryKernel):
    numbers: ClassVar = {"power": (1.0, 0.1, 2.0)}

    def correlation(self, r, power):
        return torch.exp(-(r**power))


@extend.register("acme.Fractional")
class Fractional(extend.Kernel):
    numbers: ClassVar = {"hurst": (0.5, 0.05, 0.95)}

    def covariance(self, x, z, hurst):
        def spread(offset):
            return (offset.square().sum(-1) + 1e-30) ** hurst

        return (spread(x) + spread(z) - spread(x - z)) / 2


@extend.register("acme.Laplace")
class Laplace(extend.Likelihood):
    numbers: ClassVar = {"scale": (1.0, 1e-6, 1e6)}

    def log_density(self, y, f, scale):
        return -np.abs(y - f) / scale - np.log(2 * scale)
