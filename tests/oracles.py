"""Textbook formulas on dense NumPy matrices, sharing no code with the package."""

import numpy as np
from scipy import special
from scipy.stats import multivariate_normal, norm


def condition(train, cross, test, y, H=None, H_test=None):
    """Mean, covariance and log evidence, given the covariances of the observations (n, n), of the
    queries with them (q, n) and of the queries (q, q). `H` are trend columns with a flat prior."""
    inverse = np.linalg.inv(train)
    covariance = test - cross @ inverse @ cross.T
    trend, trend_test = np.zeros(len(y)), 0.0
    if H is not None:
        information = H.T @ inverse @ H
        beta = np.linalg.solve(information, H.T @ inverse @ y)
        gap = H_test - cross @ inverse @ H
        covariance = covariance + gap @ np.linalg.solve(information, gap.T)
        trend, trend_test = H @ beta, H_test @ beta
    mean = trend_test + cross @ inverse @ (y - trend)
    return mean, covariance, multivariate_normal(trend, train).logpdf(y)


def exact(kernel, X, y, noise, queries, **trend):
    train = kernel(X) + np.diag(np.broadcast_to(noise, len(X)))
    return condition(train, kernel(queries, X), kernel(queries), y, **trend)


def sparse(method, kernel, Z, X, y, noise, queries, **trend):
    """FITC or VFE, as in Quiñonero-Candela and Rasmussen (2005) and Titsias (2009)."""

    def nystrom(A, B):
        return kernel(A, Z) @ np.linalg.solve(kernel(Z), kernel(Z, B))

    Q = nystrom(X, X)
    missed, noise = np.diag(kernel(X) - Q), np.broadcast_to(noise, len(X))
    train = Q + np.diag(noise + missed if method == "fitc" else noise)
    mean, covariance, evidence = condition(train, nystrom(queries, X), kernel(queries), y, **trend)
    return mean, covariance, evidence - (0 if method == "fitc" else (missed / noise).sum() / 2)


class DenseVecchia:
    """Vecchia (1988) for a Matern kernel, one row at a time, with neighbours by brute force.

    `noise` (n,) are the rows' noise variances, and `H` (n, p) their trend columns.
    """

    def __init__(self, nu, lengthscales, variance, X, y, noise, H):
        self.nu = nu
        self.lengthscales = lengthscales
        self.variance = variance
        self.X = X
        self.y = y
        self.H = H
        self.observed = self.matern(self.distances(X)) + np.diag(noise)

    def distances(self, points):
        """From each point to each row, in length scales."""
        return np.linalg.norm((points[:, None] - self.X) / self.lengthscales, axis=-1)

    def matern(self, distances):
        """Rasmussen and Williams (2006), equation 4.14."""
        s = np.sqrt(2 * self.nu) * np.maximum(distances, 1e-30)
        constant = 2 ** (1 - self.nu) / special.gamma(self.nu)
        return self.variance * constant * s**self.nu * special.kv(self.nu, s)

    def likelihood(self, ranks, k):
        """The log of the product of each row's density given its k nearest rows of lower rank.

        Returns it at the trend's coefficients by generalised least squares, with those and their
        information matrix.
        """
        n_rows = len(self.y)
        distances = self.distances(self.X)
        # Row i of `to_errors @ y` is y[i] less its prediction from its neighbours.
        to_errors = np.eye(n_rows)
        variances = np.empty(n_rows)
        for i in range(n_rows):
            earlier = np.flatnonzero(ranks < ranks[i])
            near = earlier[np.argsort(distances[i, earlier])[:k]]
            weights = np.linalg.solve(self.observed[np.ix_(near, near)], self.observed[near, i])
            to_errors[i, near] = -weights
            variances[i] = self.observed[i, i] - weights @ self.observed[near, i]

        precision = to_errors.T @ np.diag(1 / variances) @ to_errors
        information = self.H.T @ precision @ self.H
        beta = np.linalg.solve(information, self.H.T @ precision @ self.y)
        errors = to_errors @ (self.y - self.H @ beta)
        return norm.logpdf(errors, scale=np.sqrt(variances)).sum(), beta, information

    def predict(self, queries, H_test, k, beta, information):
        """Latent means and variances, each by kriging from the k nearest rows, with one trend."""
        residuals = self.y - self.H @ beta
        means = []
        variances = []
        for distances, h in zip(self.distances(queries), H_test, strict=True):
            near = np.argsort(distances)[:k]
            cross = self.matern(distances[near])
            weights = np.linalg.solve(self.observed[np.ix_(near, near)], cross)
            missed = h - weights @ self.H[near]
            of_trend = missed @ np.linalg.solve(information, missed)
            means.append(h @ beta + weights @ residuals[near])
            variances.append(self.variance - weights @ cross + of_trend)
        return np.array(means), np.array(variances)


def central_differences(function, point, step=1e-5):
    steps = step * np.eye(len(point))
    return np.array([(function(point + s) - function(point - s)) / (2 * step) for s in steps])
