# %% [markdown]
# # How do I get from a survey table to a finished map?
# The survey is made up: zinc in the soil at 200 sites on a flood plain. It is highest by the river,
# and we have the distance from the river as a raster. This needs the `geo` extra.

# %%
import json
from pathlib import Path

import numpy as np
import pandas as pd
import xarray

from scalegp import GPRegressor, spatial

rng = np.random.default_rng(0)
Path("output").mkdir(exist_ok=True)


def from_the_river(x, y):
    return np.abs(x - 179_200 - 350 * np.sin((y - 330_000) / 450)) / 1000


def log_zinc(x, y):
    patches = np.sin(x / 170 + np.sin(y / 260)) * np.cos(y / 210) + np.sin((x + y) / 480)
    return 6.6 - 1.3 * from_the_river(x, y) + 0.3 * patches


x, y = rng.uniform([178_400, 330_150], [180_600, 332_350], (200, 2)).T
zinc = np.exp(log_zinc(x, y) + rng.normal(0, 0.15, 200))
survey = pd.DataFrame({"x": x, "y": y, "dist": from_the_river(x, y), "zinc": zinc})
survey.to_csv("output/survey.csv", index=False)

cells = xarray.Dataset(
    coords={"y": 330_020 + 40 * np.arange(62), "x": 178_220 + 40 * np.arange(65)}
)
cells["dist"] = from_the_river(cells.x, cells.y)
spatial.write_grid(cells.assign_attrs(crs="EPSG:28992"), "output/dist.tif")

corners = {
    "west": [(178_300, 330_300), (179_500, 330_050), (179_400, 332_450), (178_500, 332_200)],
    "east": [(179_500, 330_050), (180_750, 330_500), (180_500, 332_300), (179_400, 332_450)],
}
farms = [
    {
        "properties": {"name": name},
        "geometry": {"type": "Polygon", "coordinates": [ring + ring[:1]]},
    }
    for name, ring in corners.items()
]
Path("output/farms.geojson").write_text(
    json.dumps({"type": "FeatureCollection", "features": farms})
)

# %% [markdown]
# Fit. Zinc is skewed, so model its logarithm, with a trend in the distance.

# %%
survey = pd.read_csv("output/survey.csv")
X = survey[["x", "y", "dist"]]
gp = GPRegressor(transform="log", mean=["dist"]).fit(X, survey.zinc)
print(gp.summary())

# %% [markdown]
# Check. The model's variogram should follow the data's at short distances, which decide the map,
# and the residuals should show no patch of one colour.

# %%
report = gp.loo()
print(report.verdict)
spatial.variogram(X, survey.zinc, gp).plot().savefig("output/variogram.png")
spatial.plot_residuals(report, X).savefig("output/residuals.png")

# %% [markdown]
# Map, on the raster's cells and within the farms.

# %%
at = {"dist": "output/dist.tif"}
grid = spatial.predict_grid(
    gp, like="output/dist.tif", at=at, mask="output/farms.geojson", exceed=500
)
spatial.write_grid(grid, "output/zinc.tif")
spatial.plot_map(grid).savefig("output/zinc.png", dpi=80)

# %% [markdown]
# Each farm's mean is known far better than any one cell.

# %%
means = spatial.block_means(gp, "output/farms.geojson", at=at)
print(means.round())
