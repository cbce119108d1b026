"""Sources of the random numbers behind `count` frequencies. Each gives every row its exact law."""

import numpy as np
from scipy import linalg, special, stats


class Independent:
    """Plain Monte Carlo. The other sources spread their rows more evenly."""

    needs_isotropy = False

    def __init__(self, count: int, width: int, rng: np.random.Generator) -> None:
        self.count, self.width, self.rng = count, width, rng

    def uniform(self) -> np.ndarray:
        """(count, width)."""
        return self.rng.random((self.count, self.width))

    def normal(self) -> np.ndarray:
        """(count, width)."""
        return self.rng.standard_normal((self.count, self.width))

    def gamma(self, shape: float) -> np.ndarray:
        """(count, 1), with mean 1."""
        return self.rng.gamma(shape, 1 / shape, (self.count, 1))

    def poisson(self, rate: np.ndarray) -> np.ndarray:
        """(count, width)."""
        return self.rng.poisson(rate, (self.count, self.width))

    def _lengths(self, freedom: int) -> np.ndarray:
        """The lengths (count, 1) of Gaussian vectors, one from each stratum."""
        levels = (self.rng.permutation(self.count) + self.rng.random(self.count)) / self.count
        return np.sqrt(2 * special.gammaincinv(freedom / 2, levels))[:, None]


class Sobol(Independent):
    """Scrambled Sobol points through inverse distribution functions."""

    def __init__(self, count: int, width: int, rng: np.random.Generator) -> None:
        super().__init__(count, width, rng)
        points = stats.qmc.Sobol(2 * width, seed=rng).random_base2((count - 1).bit_length())
        # Shuffled, so that the factors of a product are independent of each other.
        self._unused = rng.permutation(points[:count]).clip(1e-10, 1 - 1e-10)

    def _take(self, columns: int) -> np.ndarray:
        taken, self._unused = self._unused[:, :columns], self._unused[:, columns:]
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
    """Blocks of directions at right angles (Yu and others, 2016)."""

    needs_isotropy = True

    def normal(self) -> np.ndarray:
        size = min(self.width, self.count)
        Q, R = np.linalg.qr(self.rng.standard_normal((-(-self.count // size), self.width, size)))
        Q *= np.sign(R.diagonal(axis1=1, axis2=2))[:, None]
        return Q.mT.reshape(-1, self.width)[: self.count] * self._lengths(self.width)


class Fastfood(Independent):
    """Blocks `S H G Pi H B` of Hadamard and diagonal matrices (Le, Sarlos and Smola, 2013)."""

    needs_isotropy = True

    def normal(self) -> np.ndarray:
        size = 1 << (self.width - 1).bit_length()
        H, blocks = linalg.hadamard(size, float), []
        for _ in range(-(-self.count // size)):
            G, B = self.rng.standard_normal(size), self.rng.choice([-1, 1], self.width)
            right = self.rng.permutation(H)[:, : self.width] * B
            blocks.append(H * G @ right / (np.linalg.norm(G) * np.sqrt(size)))
        return np.concatenate(blocks)[: self.count] * self._lengths(size)


METHODS = {"iid": Independent, "orthogonal": Orthogonal, "sobol": Sobol, "fastfood": Fastfood}
