"""Textbook formulas on dense NumPy matrices, sharing no code with the package."""

import numpy as np
from scipy.stats import multivariate_normal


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


def central_differences(function, point, step=1e-5):
    steps = step * np.eye(len(point))
    return np.array([(function(point + s) - function(point - s)) / (2 * step) for s in steps])
