"""GPyTorch kernels that read indices and bits."""

import gpytorch
import numpy as np
import pytest
import torch

from scalegp import GPRegressor, load
from scalegp.kernels import GPyTorch
from tests import oracles
from tests.helpers import assert_agree, held, small, wavy

X, y = wavy(210, d=1)
TASKS = np.arange(210) % 7
X, y = np.c_[X, TASKS], np.where(TASKS % 2, -y, y)


def multitask():
    torch.manual_seed(0)
    index = gpytorch.kernels.IndexKernel(7, rank=1, active_dims=[1])
    return (gpytorch.kernels.RBFKernel(active_dims=[0]) * index).double()


class Tanimoto(gpytorch.kernels.Kernel):
    def forward(self, x1, x2, diag=False, **_):
        both = x1 @ x2.mT
        matrix = both / (x1.sum(-1)[..., :, None] + x2.sum(-1)[..., None, :] - both)
        return matrix.diagonal(dim1=-2, dim2=-1) if diag else matrix


@pytest.mark.parametrize("kind", ["indices", "bits"])
def test_raw_columns_give_the_dense_formula(kind, rng):
    kernel = multitask() if kind == "indices" else Tanimoto()
    rows = X if kind == "indices" else np.c_[np.ones(210), rng.random((210, 9)) < 0.3]

    @torch.no_grad()
    def formula(A, B=None):
        pair = torch.tensor(A), torch.tensor(A if B is None else B)
        return y[:150].var() * kernel(*pair).to_dense().numpy()

    gp = held(GPyTorch(kernel, standardize=False), 0.1).fit(rows[:150], y[:150])
    mean, covariance, _ = oracles.exact(formula, rows[:150], y[:150], 0.1, rows[150:])
    assert_agree(
        gp.predict(rows[150:], True, latent=True), [mean, covariance.diagonal() ** 0.5], 1e-7
    )


@pytest.mark.parametrize("name", ["exact", "vecchia", "svgp"])
def test_tasks_are_learned_and_saved(name, tmp_path):
    backend = small(name).set_params(**{"n_inducing": 70} if name == "svgp" else {})
    gp = GPRegressor(GPyTorch(multitask()), backend=backend).fit(X[:150], y[:150])
    assert gp.score(X[150:], y[150:]) > 0.95
    gp.save(tmp_path / "model.sgp")
    for template in (multitask(), GPyTorch(multitask())):
        assert_agree(load(tmp_path / "model.sgp", kernel=template).predict(X), gp.predict(X), 1e-9)


@pytest.mark.filterwarnings("ignore:A jitter", "ignore:The fit is flat")
def test_standardised_indices_and_bits_name_the_remedy(rng):
    remedy = r"kernels\.GPyTorch\(kernel, standardize=False\)"
    for kernel in (multitask(), GPyTorch(multitask(), standardize=True)):
        with pytest.raises(ValueError, match=f"IndexKernel reads whole numbers.*{remedy}"):
            GPRegressor(kernel).fit(X, y)
    with pytest.warns(UserWarning, match=f"Tanimoto reads columns of 0 and 1.*{remedy}"):
        held(Tanimoto(), 1e6).fit(rng.random((30, 9)) < 0.3, y[:30])
