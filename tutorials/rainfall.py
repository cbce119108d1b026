# %% [markdown]
# # How do I map rain, which is often exactly zero?
# The data are made up: one day's rain at 300 gauges, of which about half stayed dry.

# %%
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

from scalegp import GPRegressor

rng = np.random.default_rng(0)


def measure(places):
    east, north = places.T / 100
    wetness = np.sin(5 * east) * np.cos(4 * north) + 0.6 * np.sin(9 * north + 3 * east)
    return 12 * (wetness + rng.normal(0, 0.15, len(places))).clip(0) ** 2


gauges, elsewhere = rng.uniform(0, 100, (300, 2)), rng.uniform(0, 100, (1000, 2))
rain, rain_elsewhere = measure(gauges), measure(elsewhere)

# %% [markdown]
# Without a transform, the model predicts negative rain.

# %%
plain = GPRegressor(transform="none").fit(gauges, rain)
print(f"{np.mean(plain.predict_interval(elsewhere)[0] < 0):.0%} of its lower bounds are negative.")

# %% [markdown]
# With `transform="auto"`, the GP describes a root of the rain, and a dry gauge says only that
# this GP is below zero there. The forecast is sharper, and being dry has a chance of its own.

# %%
gp = GPRegressor(transform="auto").fit(gauges, rain)
before, after = (model.evaluate(elsewhere, rain_elsewhere) for model in (plain, gp))
print(
    f"With transform={gp.transform_!r}, the CRPS falls from {before.crps:.2f} to {after.crps:.2f}."
)

# %% [markdown]
# `predict_distribution` answers any question about the rain at a place.

# %%
side = np.linspace(0, 100, 80)
distribution = gp.predict_distribution(np.stack(np.meshgrid(side, side), -1).reshape(-1, 2))
layers = {
    "Expected rain (mm)": distribution.mean(),
    "Chance of any rain": distribution.sf(0),
    "Chance of over 10 mm": distribution.sf(10),
}
figure, axes = plt.subplots(1, 3, figsize=(12, 3.4), sharey=True, layout="constrained")
for ax, (title, values) in zip(axes, layers.items(), strict=True):
    figure.colorbar(ax.pcolormesh(side, side, values.reshape(80, 80), cmap="Blues"))
    ax.set(title=title, xlabel="east (km)", aspect="equal")
axes[0].set(ylabel="north (km)")
axes[1].plot(*gauges[rain == 0].T, ".", color="tab:orange", markersize=3)
axes[1].set(title="Chance of any rain, and dry gauges")
Path("output").mkdir(exist_ok=True)
figure.savefig("output/rain.png", bbox_inches="tight")
