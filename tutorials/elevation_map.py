# %% [markdown]
# # How do I map a million elevations, with error bars?
# `make demo` runs this. Set the environment variable `ROWS` to use fewer.

# %%
import os
import time
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.colors import LogNorm, TwoSlopeNorm

from scalegp import GPRegressor

here = Path(globals().get("__file__", "notebook")).parent
etopo = np.load(here / "data" / "etopo.npz")
X, y, test = etopo["X"], etopo["y"], etopo["test"]  # degrees, metres, and the held-out cells
rows = int(os.environ.get("ROWS", 10**6))
rng = np.random.default_rng(0)
train, test = (rng.permutation(np.flatnonzero(cells))[:rows] for cells in (~test, test))

# %% [markdown]
# The model needs no arguments. Its error bars are wide in the mountains and narrow on the plains.
# The very first fit also compiles some code, which is kept for later runs.

# %%
start = time.perf_counter()
gp = GPRegressor().fit(X[train], y[train])
print(f"Fitted in {time.perf_counter() - start:.0f} s.\n\n{gp.summary()}\n")
report = gp.evaluate(X[test], y[test])
print(report)

# %%
(west, south), (east, north) = X.min(0), X.max(0)
width = min(700, int(rows**0.5))  # in pixels; fewer rows need fewer
lon, lat = np.meshgrid(np.linspace(west, east, width), np.linspace(south, north, width * 41 // 70))
lower, upper = gp.predict_interval(np.c_[lon.ravel(), lat.ravel()])

figure, axes = plt.subplots(1, 2, figsize=(12, 3.5), layout="constrained", sharey=True)
layers = [
    ("Predicted elevation (m)", (lower + upper) / 2, "BrBG_r", TwoSlopeNorm(0)),
    ("Half-width of the 95% interval (m)", (upper - lower) / 2, "magma", LogNorm()),
]
for ax, (title, values, colours, norm) in zip(axes, layers, strict=True):
    extent = (west, east, south, north)
    image = ax.imshow(values.reshape(lon.shape), colours, norm, origin="lower", extent=extent)
    figure.colorbar(image, shrink=0.9)
    ax.set(title=title, xlabel="Longitude")
axes[0].set_ylabel("Latitude")
Path("output").mkdir(exist_ok=True)
figure.savefig("output/elevation_map.png", dpi=100)
print("\nWrote output/elevation_map.png")
