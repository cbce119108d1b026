# %% [markdown]
# # How do I tune a scikit-learn model in few trials?
# A support-vector classifier on handwritten digits. This needs the `bo` extra.

# %%
from pathlib import Path

import optuna
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC

from scalegp.bo import Integer, Optimizer, OptunaSampler, Real

X, y = (values[:600] for values in load_digits(return_X_y=True))


def error(C, gamma, components):
    model = make_pipeline(PCA(int(components), svd_solver="full"), SVC(C=C, gamma=gamma))
    return 1 - cross_val_score(model, X, y, cv=3).mean()


# %% [markdown]
# Ask for a point, try it, tell the result. The optimiser minimises.

# %%
optimizer = Optimizer([Real(0.01, 1000, log=True), Real(1e-6, 0.1, log=True), Integer(2, 40)])
for _ in range(22):
    (point,) = optimizer.ask()
    optimizer.tell(point, error(*point))
(C, gamma, components), lowest = optimizer.best
print(f"Error {lowest:.3f} with C={C:.3g}, gamma={gamma:.3g} and {components:.0f} components")
Path("output").mkdir(exist_ok=True)
optimizer.plot().savefig("output/tuning.png")


# %% [markdown]
# The same search in Optuna.


# %%
def objective(trial):
    C = trial.suggest_float("C", 0.01, 1000, log=True)
    gamma = trial.suggest_float("gamma", 1e-6, 0.1, log=True)
    return error(C, gamma, trial.suggest_int("components", 2, 40))


study = optuna.create_study(sampler=OptunaSampler(seed=0))
study.optimize(objective, n_trials=22)
print(f"Error {study.best_value:.3f} with {study.best_params}")
