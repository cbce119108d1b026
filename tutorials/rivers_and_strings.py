# %% [markdown]
# # What if my inputs are places on a river, or strings?
# The data are made up. Any table of similarities can be a kernel, wherever it was computed.

# %%
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from scipy.sparse import coo_array, csgraph
from scipy.spatial.distance import cdist
from sklearn.feature_extraction.text import TfidfVectorizer

from scalegp import GPRegressor
from scalegp.kernels import Precomputed

rng = np.random.default_rng(0)

# %% [markdown]
# ## A river
# Streams wind through a plain and join. Two reaches on either side of a ridge are 1 km apart, and
# may be 50 km apart by water. Nitrate drifts along the water, and we sample 60 of the 300 reaches.

# %%
grid = np.column_stack(np.divmod(np.arange(300), 15))
places = grid + rng.uniform(-0.2, 0.2, (300, 2))
are_neighbours = cdist(grid, grid) == 1
streams = csgraph.minimum_spanning_tree(are_neighbours * rng.uniform(1, 2, (300, 300)))
upstream, next_down = csgraph.breadth_first_order(streams, 0, directed=False)
reaches, below = upstream[1:], next_down[upstream[1:]]
lengths = np.linalg.norm(places[reaches] - places[below], axis=1)
nitrate = np.full(300, 15.0)
for reach, lower, length in zip(reaches, below, lengths, strict=True):
    nitrate[reach] = nitrate[lower] + 0.6 * np.sqrt(length) * rng.normal()
sampled = rng.choice(300, 60, replace=False)
readings = nitrate[sampled] + rng.normal(0, 0.1, 60)

# %% [markdown]
# On a tree, an exponential of the distance by water is a valid kernel. Its table has every reach,
# sampled or not. The fit learns its variance, and we choose its range by the evidence.

# %%
network = coo_array((lengths, (reaches, below)), shape=(300, 300))
by_water = csgraph.shortest_path(network, directed=False)
names = pd.DataFrame({"reach": [f"reach {number}" for number in range(300)]})
fits = []
for km in (5, 20, 80):
    table = pd.DataFrame(np.exp(-by_water / km), names.reach, names.reach)
    fits.append(GPRegressor(Precomputed(table, columns="reach")).fit(names.iloc[sampled], readings))
along_water = max(fits, key=lambda gp: gp.log_evidence_).predict(names)
as_the_crow_flies = GPRegressor().fit(places[sampled], readings).predict(places)
water_rmse, line_rmse = (
    np.sqrt(np.mean((m - nitrate) ** 2)) for m in (along_water, as_the_crow_flies)
)
print(f"The RMSE is {water_rmse:.2f} by water, and {line_rmse:.2f} by straight lines.")

# %% [markdown]
# ## Strings
# A piece of DNA binds more strongly for each TAT in it, and less for each GGC. The spectrum kernel
# compares how often two strings have each run of three letters.

# %%
pieces = pd.DataFrame({"dna": ["".join(rng.choice(list("ACGT"), 40)) for _ in range(300)]})
binding = pieces.dna.str.count("TAT") - pieces.dna.str.count("GGC") + rng.normal(0, 0.2, 300)
runs = TfidfVectorizer(analyzer="char", ngram_range=(3, 3)).fit_transform(pieces.dna)
spectrum = pd.DataFrame((runs @ runs.T).toarray(), pieces.dna, pieces.dna)
gp = GPRegressor(Precomputed(spectrum, columns="dna")).fit(pieces[:200], binding[:200])
report = gp.evaluate(pieces[200:], binding[200:])
print(report)

# %%
figure, axes = plt.subplots(2, 2, figsize=(10, 6), layout="constrained")
maps = {
    "True nitrate, and the samples": nitrate,
    f"By water: RMSE {water_rmse:.2f}": along_water,
    f"By straight lines: RMSE {line_rmse:.2f}": as_the_crow_flies,
}
for ax, (title, values) in zip(axes.flat, maps.items(), strict=False):
    ax.plot(*np.stack([places[reaches].T, places[below].T], 1), color="0.4", zorder=0)
    dots = ax.scatter(*places.T, c=values, s=30, vmin=nitrate.min(), vmax=nitrate.max())
    ax.set(title=title, xlabel="km", ylabel="km")
figure.colorbar(dots, ax=axes[0, 1], label="mg/l")
axes[0, 0].plot(*places[sampled].T, "o", color="red", fillstyle="none", markersize=8)
mean, std = gp.predict(pieces[200:], return_std=True)
axes[1, 1].errorbar(binding[200:], mean, 1.96 * std, fmt=".", elinewidth=0.5)
axes[1, 1].axline((0, 0), slope=1, color="0.5")
axes[1, 1].set(title="New pieces of DNA", xlabel="measured binding", ylabel="predicted")
Path("output").mkdir(exist_ok=True)
figure.savefig("output/rivers_and_strings.png")
