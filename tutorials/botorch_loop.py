# %% [markdown]
# # How do I drop scalegp into my BoTorch loop?
# One line changes: the one that makes and fits the model. This needs the `bo` extra.

# %%
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from botorch.acquisition import qLogNoisyExpectedImprovement
from botorch.optim import optimize_acqf
from botorch.test_functions import Branin
from botorch.utils import draw_sobol_samples

from scalegp import GPRegressor
from scalegp.bo import as_botorch

torch.manual_seed(0)
function = Branin(noise_std=0.5, negate=True)  # BoTorch maximises
X = draw_sobol_samples(function.bounds, n=8, q=1, seed=0)[:, 0]
y = function(X)

# %% [markdown]
# There is no `Normalize` or `Standardize`: the model takes and gives raw units. As the history
# grows past a few thousand rows, pass `backend="svgp"` and change nothing else.

# %%
gp = GPRegressor()
for _ in range(9):
    model = as_botorch(gp.fit(X.numpy(), y.numpy()))  # was SingleTaskGP and fit_gpytorch_mll
    acquisition = qLogNoisyExpectedImprovement(model, X_baseline=X)
    points, _ = optimize_acqf(acquisition, function.bounds, q=2, num_restarts=4, raw_samples=128)
    X, y = torch.cat([X, points]), torch.cat([y, function(points)])
regret = float(function.evaluate_true(X).min()) + function.optimal_value
print(f"The best point tried is {regret:.3f} from the optimum.")

# %%
first, second = torch.meshgrid(torch.linspace(-5, 10, 80), torch.linspace(0, 15, 80), indexing="xy")
mean = gp.fit(X.numpy(), y.numpy()).predict(torch.stack([first, second], -1).reshape(-1, 2).numpy())
figure, ax = plt.subplots(figsize=(5.6, 4.4), layout="constrained")
figure.colorbar(ax.contourf(first, second, mean.reshape(80, 80), 20), label="Posterior mean")
ax.scatter(*X[:8].T, c="white", edgecolors="black", label="Start")
ax.scatter(*X[8:].T, c="C3", edgecolors="black", label="Proposed")
ax.legend(loc="upper right")
Path("output").mkdir(exist_ok=True)
figure.savefig("output/botorch_loop.png")
