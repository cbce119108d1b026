# %% [markdown]
# # How do I map a species from counts with uneven effort?
# The data are made up: 500 longlines, each with its own number of hooks. The fish like a middling
# depth, gather on a few grounds, and swim in shoals.

# %%
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

from scalegp import GPRegressor

rng = np.random.default_rng(0)


def describe(east, north):
    log_depth = np.log((30 + 3 * east + 25 * np.sin(north / 8)) / 120)
    return pd.DataFrame(
        {"east": east, "north": north, "log_depth": log_depth, "squared": log_depth**2}
    )


def fish_a_hook(places):
    grounds = np.sin(places.east / 9) * np.cos(places.north / 12)
    return np.exp(-3 + grounds - 1.5 * places.squared).to_numpy()


lines = describe(*rng.uniform(0, 100, (2, 500)))
hooks = rng.integers(50, 600, 500)
catch = rng.negative_binomial(2, 1 / (1 + hooks * fish_a_hook(lines) / 2))

# %% [markdown]
# `exposure` makes the model describe the catch for each hook. `mean` fits a parabola in the log of
# the depth, and leaves the position to the kernel. The negative binomial allows for shoals.

# %%
gp = GPRegressor(likelihood="negative_binomial", mean=["log_depth", "squared"])
gp.fit(lines, catch, exposure=hooks)
print(pd.DataFrame({"estimate": gp.trend_, "standard error": gp.trend_std_}, gp.trend_names_))
report = gp.loo()
print(report.verdict)

# %% [markdown]
# Predict for a standard line of 100 hooks.

# %%
side = np.linspace(0, 100, 60)
sea = describe(*(axis.ravel() for axis in np.meshgrid(side, side)))
distribution = gp.predict_distribution(sea, exposure=100)
layers = {
    "True fish on 100 hooks": 100 * fish_a_hook(sea),
    "Predicted": distribution.mean(),
    "Chance of an empty line": distribution.cdf(0),
}
figure, axes = plt.subplots(1, 3, figsize=(12, 3.4), sharey=True, layout="constrained")
for ax, (title, values), most in zip(axes, layers.items(), [14, 14, 1], strict=True):
    figure.colorbar(ax.pcolormesh(side, side, values.reshape(60, 60), vmin=0, vmax=most))
    ax.set(title=title, xlabel="east (km)", aspect="equal")
axes[0].set(ylabel="north (km)")
Path("output").mkdir(exist_ok=True)
figure.savefig("output/species.png", bbox_inches="tight")
