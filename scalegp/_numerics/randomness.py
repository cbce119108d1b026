"""Sources of the random numbers behind random Fourier features (Rahimi and Recht, 2007).

A kernel builds `count` frequencies in `width` dimensions from uniform, normal, gamma and Poisson
draws. All but `Tailed` give each row its exact distribution, so the features stay unbiased. The
sources differ in how the rows depend on each other, which lowers the variance.
"""

import math

import numpy as np
from scipy import linalg, special, stats


class Independent:
    """Plain Monte Carlo. The other sources space their rows more evenly.

    Attributes:
        needs_isotropy: Whether it serves only kernels that look the same in every direction.
    """

    needs_isotropy = False

    def __init__(self, count: int, width: int, rng: np.random.Generator) -> None:
        self.count = count
        self.width = width
        self.rng = rng

    def uniform(self) -> np.ndarray:
        """Draws (count, width) between 0 and 1."""
        return self.rng.random((self.count, self.width))

    def normal(self) -> np.ndarray:
        """Standard normal draws (count, width)."""
        return self.rng.standard_normal((self.count, self.width))

    def gamma(self, shape: float) -> np.ndarray:
        """Gamma draws (count, 1) with mean 1."""
        return self.rng.gamma(shape, 1 / shape, (self.count, 1))

    def poisson(self, rate: np.ndarray) -> np.ndarray:
        """Poisson draws (count, width)."""
        return self.rng.poisson(rate, (self.count, self.width))

    def _lengths(self, dimension: int) -> np.ndarray:
        """The lengths (count, 1) of standard normal vectors, one from each of their strata."""
        strata = self.rng.permutation(self.count)
        levels = (strata + self.rng.random(self.count)) / self.count
        chi_squared = 2 * special.gammaincinv(dimension / 2, levels)
        return np.sqrt(chi_squared)[:, None]


class Tailed(Independent):
    """Importance sampling, with far more gamma draws in both tails. Rows count by `weights`."""

    def __init__(self, count: int, width: int, rng: np.random.Generator) -> None:
        super().__init__(count, width, rng)
        self.weights = np.ones(count)

    def gamma(self, shape: float) -> np.ndarray:
        wider = shape / 3
        draws = super().gamma(wider).clip(1e-100)
        # The ratio of the two densities, up to a constant.
        self.weights *= np.exp((shape - wider) * (np.log(draws) - draws + 1))[:, 0]
        return draws


class Sobol(Independent):
    """Scrambled Sobol points through inverse distribution functions (Avron and others, 2016)."""

    def __init__(self, count: int, width: int, rng: np.random.Generator) -> None:
        super().__init__(count, width, rng)
        # The sequence is balanced in runs whose length is a power of two.
        exponent = (count - 1).bit_length()
        points = stats.qmc.Sobol(2 * width, seed=rng).random_base2(exponent)
        # Shuffled, so that the factors of a product are independent of each other.
        self._unused = rng.permutation(points[:count]).clip(1e-10, 1 - 1e-10)

    def _take(self, columns: int) -> np.ndarray:
        """Uniform draws (count, columns) from dimensions that no earlier draw has used."""
        taken = self._unused[:, :columns]
        self._unused = self._unused[:, columns:]
        return taken

    def uniform(self) -> np.ndarray:
        return self._take(self.width)

    def normal(self) -> np.ndarray:
        return special.ndtri(self.uniform())

    def gamma(self, shape: float) -> np.ndarray:
        return special.gammaincinv(shape, self._take(1)) / shape

    def poisson(self, rate: np.ndarray) -> np.ndarray:
        return stats.poisson.ppf(self.uniform(), rate)


class Orthogonal(Independent):
    """Sets of directions at right angles (Yu and others, 2016)."""

    needs_isotropy = True

    def normal(self) -> np.ndarray:
        set_size = min(self.width, self.count)
        n_sets = math.ceil(self.count / set_size)
        Q, R = np.linalg.qr(self.rng.standard_normal((n_sets, self.width, set_size)))
        # Q is uniform over rotations only once the diagonal of R is made positive.
        Q *= np.sign(R.diagonal(axis1=1, axis2=2))[:, None]
        directions = Q.mT.reshape(-1, self.width)[: self.count]
        return directions * self._lengths(self.width)


class Fastfood(Independent):
    """Products `S H G Pi H B` of Hadamard and diagonal matrices (Le, Sarlos and Smola, 2013)."""

    needs_isotropy = True

    def normal(self) -> np.ndarray:
        # Hadamard matrices have a power of two as their size. The spare columns are dropped.
        size = 1 << (self.width - 1).bit_length()
        H = linalg.hadamard(size, float)
        products = []
        for _ in range(math.ceil(self.count / size)):
            G = self.rng.standard_normal(size)
            B = self.rng.choice([-1, 1], self.width)
            Pi_H_B = self.rng.permutation(H)[:, : self.width] * B
            row_length = np.linalg.norm(G) * np.sqrt(size)
            products.append(H * G @ Pi_H_B / row_length)
        S = self._lengths(size)
        return np.concatenate(products)[: self.count] * S


METHODS = {"iid": Independent, "orthogonal": Orthogonal, "sobol": Sobol, "fastfood": Fastfood}
