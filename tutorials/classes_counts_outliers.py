# %% [markdown]
# # What if my targets are classes or counts, or have outliers?

# %%
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import train_test_split

from scalegp import GPClassifier, GPRegressor
from scalegp.backends import SVGP

figure, axes = plt.subplots(1, 3, figsize=(13.5, 4.2), layout="constrained")

# %% [markdown]
# ## Classes
# The Wisconsin breast cancer data that scikit-learn ships, in raw units. The reliability plot shows
# whether a probability of 0.8 comes true four times in five.

# %%
X, X_test, y, y_test = train_test_split(*load_breast_cancer(return_X_y=True), random_state=0)
report = GPClassifier(backend=SVGP(n_inducing=100)).fit(X, y).evaluate(X_test, y_test)
print(report)
report.plot(axes[0])

# %% [markdown]
# ## Counts
# Made-up ones. Their intervals are whole numbers, never negative, and wider where the rate is high.

# %%
rng, x = np.random.default_rng(0), np.linspace(0, 10, 200)[:, None]
counts = rng.poisson(np.exp(1 + 1.5 * np.sin(x[:, 0])))
gp = GPRegressor(likelihood="poisson").fit(x, counts)
axes[1].fill_between(x[:, 0], *gp.predict_interval(x), step="mid", alpha=0.25, label="95% interval")
axes[1].plot(x, gp.predict(x), label="Rate")
axes[1].scatter(x, counts, 6, "0.2")
axes[1].set_title("Counts")
axes[1].legend(frameon=False)

# %% [markdown]
# ## Outliers
# Ten bad readings pull a Gaussian fit. Student's t expects a few, and passes them by.

# %%
readings = np.sin(x[:, 0]) + 0.1 * rng.standard_normal(200)
readings[rng.choice(200, 10, replace=False)] += 4
for likelihood in ("gaussian", "student_t"):
    mean = GPRegressor(likelihood=likelihood).fit(x, readings).predict(x)
    print(
        f"{likelihood}: off the true curve by {np.sqrt(np.mean((mean - np.sin(x[:, 0])) ** 2)):.3f}"
    )
    axes[2].plot(x, mean, label=likelihood)
axes[2].scatter(x, readings, 6, "0.2")
axes[2].set_title("Outliers")
axes[2].legend(frameon=False, loc="center right")
Path("output").mkdir(exist_ok=True)
figure.savefig("output/likelihoods.png")
