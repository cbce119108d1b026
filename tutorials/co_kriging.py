# %% [markdown]
# # How do I map a costly measurement with the help of a cheap one?
# The data are made up. Clay was measured in a laboratory at 35 sites. A probe read the soil's
# resistivity at those and at 365 more, and resistivity falls where clay rises.

# %%
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

from scalegp import GPRegressor

rng = np.random.default_rng(0)


def true_clay(places):
    east, north = places.east / 100, places.north / 100
    return 30 + 8 * np.sin(1.3 * east + np.cos(north)) * np.cos(1.1 * north) + 4 * np.sin(2 * east)


sites = pd.DataFrame(rng.uniform(0, 800, (400, 2)), columns=["east", "north"])
resistivity = 200 * np.exp(-true_clay(sites) / 20 + sites.north / 4000 + rng.normal(0, 0.05, 400))
clay = (true_clay(sites) + rng.normal(0, 1, 400)).where(sites.index < 35)

# %% [markdown]
# Give y a column for each output, with NaN where it was not measured. Each keeps its own units and
# noise, and may have its own transform.

# %%
measured = pd.DataFrame({"clay": clay, "resistivity": resistivity})
together = GPRegressor(transform=[None, "log"]).fit(sites, measured)
alone = GPRegressor().fit(sites[:35], clay[:35])
print(together.summary())

# %%
side = np.linspace(0, 800, 60)
field = pd.DataFrame({"east": np.tile(side, 60), "north": np.repeat(side, 60)})
maps = {
    "True clay (%)": true_clay(field).to_numpy(),
    "From the 35 samples": alone.predict(field),
    "With the probe too": together.predict(field)[:, 0],
}
truth, *estimates = maps.values()
rmse_alone, rmse_together = (np.sqrt(np.mean((values - truth) ** 2)) for values in estimates)
print(f"RMSE: {rmse_alone:.1f} alone, and {rmse_together:.1f} together")

figure, axes = plt.subplots(1, 3, figsize=(11, 3.5), sharey=True, layout="constrained")
for ax, (title, values) in zip(axes, maps.items(), strict=True):
    image = ax.pcolormesh(side, side, values.reshape(60, 60), vmin=18, vmax=42, cmap="YlOrBr")
    ax.set(title=title, xlabel="east (m)", aspect="equal")
axes[0].set(ylabel="north (m)")
axes[1].plot(sites.east[:35], sites.north[:35], "k.")
figure.colorbar(image, ax=axes)
Path("output").mkdir(exist_ok=True)
figure.savefig("output/co_kriging.png")
