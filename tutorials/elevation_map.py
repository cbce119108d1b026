"""Map a million elevations, with error bars. `make demo` runs this."""

import argparse
import time
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.colors import TwoSlopeNorm

from scalegp import GPRegressor

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rows", type=int, default=10**6, help="how many training cells to use")
parser.add_argument("--output", type=Path, default=Path("output/elevation_map.png"))
options = parser.parse_args()

etopo = np.load(Path(__file__).parent / "data" / "etopo.npz")
X, y, test = etopo["X"], etopo["y"], etopo["test"]  # degrees, metres, and the held-out cells
train = np.random.default_rng(0).permutation(np.flatnonzero(~test))[: options.rows]

start = time.perf_counter()
gp = GPRegressor(backend="svgp").fit(X[train], y[train])
print(f"Fitted in {time.perf_counter() - start:.0f} s.\n\n{gp.summary()}\n")
print(gp.evaluate(X[test], y[test]))

west, south = X.min(0)
east, north = X.max(0)
lon, lat = np.meshgrid(np.linspace(west, east, 700), np.linspace(south, north, 410))
mean, std = gp.predict(np.c_[lon.ravel(), lat.ravel()], return_std=True)

figure, axes = plt.subplots(1, 2, figsize=(12, 3.6), layout="constrained", sharey=True)
layers = [
    ("Predicted elevation (m)", mean, {"cmap": "BrBG_r", "norm": TwoSlopeNorm(0)}),
    ("Standard deviation (m)", std, {"cmap": "magma"}),
]
for ax, (title, values, style) in zip(axes, layers, strict=True):
    extent = (west, east, south, north)
    image = ax.imshow(values.reshape(lon.shape), origin="lower", extent=extent, **style)
    figure.colorbar(image, shrink=0.9)
    ax.set(title=title, xlabel="Longitude")
axes[0].set_ylabel("Latitude")
options.output.parent.mkdir(exist_ok=True)
figure.savefig(options.output, dpi=110)
print(f"\nWrote {options.output}")
