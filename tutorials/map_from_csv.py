# %% [markdown]
# # How do I get from a CSV of samples to a map with uncertainty?
# The samples are 500 real elevations round Hawaii. This needs the `geo` extra.

# %%
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.model_selection import cross_val_score

from scalegp import GPRegressor, spatial

here = Path(globals().get("__file__", "notebook")).parent
etopo = np.load(here / "data" / "etopo.npz")
cells = pd.DataFrame(np.c_[etopo["X"], etopo["y"]], columns=["lon", "lat", "elevation"])
hawaii = cells.query("-161 < lon < -154 and 18 < lat < 23")
Path("output").mkdir(exist_ok=True)
hawaii.sample(500, random_state=0).to_csv("output/samples.csv", index=False)

# %% [markdown]
# Fit. With `geographic=True` the length scale is in km.

# %%
samples = pd.read_csv("output/samples.csv")
X, y = samples[["lon", "lat"]], samples["elevation"]
gp = GPRegressor(geographic=True).fit(X, y)
print(gp.summary())

# %% [markdown]
# The model's variogram should follow the data's at short distances, which decide the map. Holding
# out whole blocks shows how well gaps are filled; leaving out single rows is the easier test.

# %%
spatial.variogram(X, y, gp, max_distance=150).plot().savefig("output/variogram.png")
folds = spatial.BlockedKFold(4, block_size=80, geographic=True)
errors = -cross_val_score(gp, X, y, cv=folds, scoring="neg_root_mean_squared_error")
print(f"RMSE in 80 km gaps: {errors.mean():.0f} m; between samples: {gp.loo().rmse:.0f} m")

# %% [markdown]
# The map, as a picture and as a GeoTIFF. The mean is smoother than the real sea floor; each
# simulation is as rough, and agrees with the samples too.

# %%
grid = spatial.predict_grid(gp, resolution=0.04)
spatial.write_grid(grid, "output/hawaii.tif")
spatial.plot_map(grid, points=X).savefig("output/hawaii.png")
simulations = spatial.simulate_grid(gp, resolution=0.04, n_samples=3)
spatial.plot_map(simulations).savefig("output/simulations.png")
