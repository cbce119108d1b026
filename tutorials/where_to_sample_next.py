# %% [markdown]
# # Where should my next ten samples go?
# The survey is made up. Its samples lie along two roads, and one corner is dear to reach.

# %%
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

from scalegp import GPRegressor, next_points

rng = np.random.default_rng(0)


def lead_at(places):
    plume = np.exp(-((places.x - 600) ** 2 + (places.y - 550) ** 2) / 250**2)
    return 80 + 150 * plume + 25 * np.sin(places.x / 120) * np.cos(places.y / 160)


along = rng.uniform(0, 1000, 50)
roads = np.r_[np.c_[along[:25], 250 + 0.2 * along[:25]], np.c_[np.full(25, 400), along[25:]]]
survey = pd.DataFrame(roads + rng.normal(0, 50, (50, 2)), columns=["x", "y"]).clip(0, 1000)
gp = GPRegressor().fit(survey, lead_at(survey) + rng.normal(0, 3, 50))

metres = np.linspace(0, 1000, 41)
grid = pd.DataFrame({"x": np.tile(metres, 41), "y": metres.repeat(41)})
std = gp.predict(grid, return_std=True, latent=True)[1]

# %% [markdown]
# The ten cells of highest std would all be in one corner. `next_points` asks instead how much each
# sample would tell about the whole field, given those that it has chosen before.

# %%
is_dear = (grid.x > 600) & (grid.y > 600)
plans = {
    "For the whole map": next_points(gp, grid, 10),
    "If the north-east costs ten times": next_points(gp, grid, 10, cost=1 + 9 * is_dear),
    "To learn what exceeds 200 ppm": next_points(gp, grid, 10, threshold=200),
}


def rmse_after(chosen):
    places = pd.concat([survey, grid.iloc[chosen]], ignore_index=True)
    better = GPRegressor().fit(places, lead_at(places) + rng.normal(0, 3, len(places)))
    return better.evaluate(grid, lead_at(grid)).rmse


planned_rmse = rmse_after(plans["For the whole map"])
highest_rmse = rmse_after(std.argsort()[-10:])
print(f"RMSE with the planned ten: {planned_rmse:.1f}; with the ten highest: {highest_rmse:.1f}")

# %%
figure, axes = plt.subplots(1, 3, figsize=(11, 3.8), layout="constrained", sharey=True)
for ax, (title, chosen) in zip(axes, plans.items(), strict=True):
    shades = ax.pcolormesh(metres, metres, std.reshape(41, 41), cmap="Blues")
    ax.plot(survey.x, survey.y, "k.", markersize=4)
    ax.plot(grid.x[chosen], grid.y[chosen], "ro", markeredgecolor="white", clip_on=False)
    ax.set(title=title, xlabel="metres", aspect="equal")
axes[2].contour(metres, metres, gp.predict(grid).reshape(41, 41), [200], colors="darkorange")
figure.colorbar(shades, label="std of lead (ppm)")
Path("output").mkdir(exist_ok=True)
figure.savefig("output/where_to_sample_next.png")
