"""Expectations under a normal law, by Gauss-Hermite quadrature.

E g(f) = sum_j w_j g(mean + std * x_j)
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

_TRAINING_NODES = 24


class Expectation(NamedTuple):
    """`E log p(y | f)` for each row (n,), under independent normal laws of its C latent values.

    `slope` and `curvature` (n, C) are its first derivative in their means, and minus its second.
    """

    value: Tensor
    slope: Tensor
    curvature: Tensor


def on_interval(low: np.ndarray, high: np.ndarray, n_nodes: int) -> tuple[np.ndarray, np.ndarray]:
    """Gauss-Legendre nodes and weights (n, n_nodes), for n intervals. Empty ones weigh 0."""
    nodes, weights = _legendre_rule(n_nodes)
    half = (high - low).clip(0)[:, None] / 2
    return low[:, None] + half * (1 + nodes), half * weights


_legendre_rule = cache(np.polynomial.legendre.leggauss)


def normal_density(z: np.ndarray) -> np.ndarray:
    return np.exp(-(z**2) / 2) / np.sqrt(2 * np.pi)


@cache
def normal_rule(n_nodes: int) -> tuple[np.ndarray, np.ndarray]:
    """The nodes x and the weights w, which sum to 1."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(n_nodes)
    return nodes, weights / weights.sum()


def by_quadrature(
    log_density: Callable[[Tensor], Tensor], mean: Tensor, variance: Tensor
) -> Expectation:
    """For one latent value a row, with moments (n, 1).

    `log_density` maps latent values (nodes, n) to log densities. It runs on the CPU, where the
    likelihood's few numbers are.
    """
    device = mean.device
    learning = torch.is_grad_enabled()
    nodes, weights = map(torch.from_numpy, normal_rule(_TRAINING_NODES))
    with torch.enable_grad():
        mean = mean[:, 0].detach().cpu().requires_grad_()
        variance = variance[:, 0].detach().cpu().requires_grad_()
        value = weights @ log_density(mean + variance.sqrt() * nodes[:, None])
        slope, by_variance = torch.autograd.grad(value.sum(), (mean, variance), retain_graph=True)
    # Under a normal law, the derivative in the variance is half the second in the mean.
    curvature = -2 * by_variance
    value = value if learning else value.detach()
    return Expectation(value.to(device), slope[:, None].to(device), curvature[:, None].to(device))
