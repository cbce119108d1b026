"""KISS-GP beside GPyTorch's, with the same kernel, noise and grid, and nothing learned."""

from collections.abc import Iterator

import numpy as np

from benchmarks.measure import Effort, Row, with_speed

_LENGTHSCALE = 0.1
_NOISE = 0.25
_GRID_SIZE = 64


def _function(X: np.ndarray) -> np.ndarray:
    return np.sin(14 * X[:, 0]) * np.cos(11 * X[:, 1])


def _by_scalegp(X: np.ndarray, y: np.ndarray, points: np.ndarray) -> np.ndarray:
    from scalegp import GPRegressor, backends, kernels

    backend = backends.KISS(grid_size=_GRID_SIZE)
    kernel = kernels.RBF(_LENGTHSCALE, 1.0)
    gp = GPRegressor(kernel, backend=backend, noise=_NOISE, mean="zero", optimize=False)
    return gp.fit(X, y).predict(points, return_std=True)[0]


def _by_gpytorch(X: np.ndarray, y: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Only its mean, as its variances take as long again."""
    import gpytorch
    import torch

    class Model(gpytorch.models.ExactGP):
        def forward(self, x: torch.Tensor) -> gpytorch.distributions.MultivariateNormal:
            return gpytorch.distributions.MultivariateNormal(x.new_zeros(len(x)), self.kernel(x))

    model = Model(torch.tensor(X), torch.tensor(y), gpytorch.likelihoods.GaussianLikelihood())
    rbf = gpytorch.kernels.RBFKernel().initialize(lengthscale=_LENGTHSCALE)
    model.kernel = gpytorch.kernels.GridInterpolationKernel(rbf, _GRID_SIZE, 2, [(0, 1), (0, 1)])
    model.likelihood.noise = _NOISE
    model.double().eval()
    settings = gpytorch.settings
    # Its preconditioner costs more time than it saves here, at a rank of 15 or of 150.
    with torch.no_grad(), settings.skip_posterior_variances(), settings.max_preconditioner_size(0):
        return model(torch.tensor(points)).mean.numpy()


def _measure(effort: Effort, library: str, n_rows: int) -> Row:
    rng = np.random.default_rng(0)
    X, points = rng.random((effort.size(n_rows, 60), 2)), rng.random((effort.size(10_000, 9), 2))
    y = _function(X) + _NOISE**0.5 * rng.standard_normal(len(X))
    run = _by_scalegp if library == "scalegp" else _by_gpytorch
    run(X[:50], y[:50], points[:9])
    mean, row = effort.timed(lambda: run(X, y, points))
    rmse = np.sqrt(np.mean((mean - _function(points)) ** 2))
    found = {"seconds": row["seconds"], "rmse": rmse, "peak": row["peak"]}
    return {"data": f"{n_rows:,} rows", "model": library} | found


def kiss(effort: Effort) -> Iterator[Row]:
    peer, ours = (effort.isolated(_measure, effort, who, 10**5) for who in ("GPyTorch", "scalegp"))
    yield from with_speed([peer], [ours])
    yield effort.isolated(_measure, effort, "scalegp", 10**6)
