"""Each contender fits `X, y` and returns the mean and std of new observations at `X_test`.

They import their libraries when called, because importing BoTorch changes GPyTorch's settings.
"""

import os
from collections.abc import Callable
from functools import partial

import numpy as np

Prediction = tuple[np.ndarray, np.ndarray]


def _device() -> str:
    return os.environ.get("SCALEGP_DEVICE", "cpu")


def _scalegp(backend: str, X: np.ndarray, y: np.ndarray, X_test: np.ndarray) -> Prediction:
    from scalegp import GPRegressor, kernels

    kernel = kernels.Matern(2.5) if backend == "exact" else None
    return (
        GPRegressor(kernel, backend=backend, device=_device())
        .fit(X, y)
        .predict(X_test, return_std=True)
    )


def load_compiled_pass() -> None:
    """Only a large fit loads it."""
    from scalegp import GPRegressor

    X = np.random.default_rng(0).random((120_000, 4))
    GPRegressor(backend="svgp", noise=1.0, optimize=False).fit(X, X[:, 0])


def gpytorch_svgp(X: np.ndarray, y: np.ndarray) -> Callable[[np.ndarray], Prediction]:
    """Trains GPyTorch's SVGP, and returns its way to predict."""
    import gpytorch
    import torch
    from gpytorch import kernels, variational
    from sklearn.cluster import KMeans

    torch.manual_seed(0)
    centres = (
        KMeans(min(512, len(y)), n_init=1, max_iter=10, random_state=0)
        .fit(X[:10_000])
        .cluster_centers_
    )
    inputs, targets, points = (torch.tensor(a).float().to(_device()) for a in (X, y, centres))

    class Model(gpytorch.models.ApproximateGP):
        def __init__(self) -> None:
            weights = variational.CholeskyVariationalDistribution(len(points))
            super().__init__(variational.VariationalStrategy(self, points, weights))
            self.mean = gpytorch.means.ConstantMean()
            self.kernel = kernels.ScaleKernel(kernels.MaternKernel(2.5, ard_num_dims=X.shape[1]))

        def forward(self, x: torch.Tensor) -> gpytorch.distributions.MultivariateNormal:
            return gpytorch.distributions.MultivariateNormal(self.mean(x), self.kernel(x))

    model, likelihood = Model(), gpytorch.likelihoods.GaussianLikelihood()
    bound = gpytorch.mlls.VariationalELBO(likelihood, model, len(y)).to(_device())
    adam = torch.optim.Adam([*model.parameters(), *likelihood.parameters()], lr=0.01)
    steps = 1000 if len(y) > 1024 else 2  # the untimed run on a few rows only warms up
    order = torch.cat([torch.randperm(len(y)) for _ in range(1 + steps * 1024 // len(y))])
    for batch in order.split(1024)[:steps]:
        bound.zero_grad()
        (-bound(model(inputs[batch]), targets[batch])).backward()
        adam.step()
    bound.eval()

    @torch.no_grad()
    def predict(X_test: np.ndarray) -> Prediction:
        parts = (likelihood(model(part)) for part in torch.tensor(X_test).to(inputs).split(4096))
        mean, std = torch.cat([torch.stack([part.mean, part.stddev]) for part in parts], 1).cpu()
        return mean.numpy(), std.numpy()

    return predict


def _gpytorch(X: np.ndarray, y: np.ndarray, X_test: np.ndarray) -> Prediction:
    return gpytorch_svgp(X, y)(X_test)


def _scikit_learn(X: np.ndarray, y: np.ndarray, X_test: np.ndarray) -> Prediction:
    from sklearn.gaussian_process import GaussianProcessRegressor, kernels

    matern = kernels.Matern(np.ones(X.shape[1]), nu=2.5)
    gp = GaussianProcessRegressor(kernels.ConstantKernel() * matern + kernels.WhiteKernel())
    return gp.fit(X, y).predict(X_test, return_std=True)


def _botorch(X: np.ndarray, y: np.ndarray, X_test: np.ndarray) -> Prediction:
    import torch
    from botorch.fit import fit_gpytorch_mll
    from botorch.models import SingleTaskGP
    from gpytorch.mlls import ExactMarginalLogLikelihood

    torch.manual_seed(0)
    low, span = X.min(0), np.ptp(X, axis=0)  # its priors expect the unit cube
    model = SingleTaskGP(torch.tensor((X - low) / span), torch.tensor(y[:, None]))
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    with torch.no_grad():
        posterior = model.posterior(torch.tensor((X_test - low) / span), observation_noise=True)
        return posterior.mean[:, 0].numpy(), posterior.variance[:, 0].sqrt().numpy()


def _gpboost(quick: bool, X: np.ndarray, y: np.ndarray, X_test: np.ndarray) -> Prediction:
    import gpboost

    settings = {"num_neighbors": 10} if quick else {}
    model = gpboost.GPModel(
        gp_coords=X, cov_function="exponential", gp_approx="vecchia", **settings
    )
    model.fit(y=y, X=np.ones((len(y), 1)), params={"delta_rel_conv": 1e-4} if quick else None)
    if quick:
        model.set_prediction_data(num_neighbors_pred=40)
    found = model.predict(gp_coords_pred=X_test, X_pred=np.ones((len(X_test), 1)), predict_var=True)
    return found["mu"], np.sqrt(found["var"])


def _boosting(X: np.ndarray, y: np.ndarray, X_test: np.ndarray) -> Prediction:
    from sklearn.ensemble import HistGradientBoostingRegressor

    trees = HistGradientBoostingRegressor(
        max_iter=600, learning_rate=0.05, max_features=0.5, early_stopping=False, random_state=0
    )
    return trees.fit(X, y).predict(X_test), np.full(len(X_test), np.nan)


CONTENDERS: dict[str, Callable[[np.ndarray, np.ndarray, np.ndarray], Prediction]] = {
    **{
        f"scalegp {backend}": partial(_scalegp, backend)
        for backend in ("auto", "exact", "rff", "fitc", "svgp", "vecchia")
    },
    "GPyTorch SVGP": _gpytorch,
    "scikit-learn": _scikit_learn,
    "BoTorch": _botorch,
    "GPBoost": partial(_gpboost, False),
    "GPBoost, quick": partial(_gpboost, True),
    "Gradient boosting": _boosting,
}
