# %% [markdown]
# # How well can I predict where there is no station?
# The data are made up: 45 stations read the temperature on 14 days. Nearby ones share their
# weather, and each station is also a little warm or cold for reasons of its own.

# %%
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from scipy.signal import lfilter

from scalegp import GPRegressor
from scalegp.kernels import Matern

rng = np.random.default_rng(0)
n_stations, n_days = 45, 14
places = rng.uniform(0, 100, (n_stations, 2))  # in km
station = np.repeat(np.arange(n_stations), n_days)
X = pd.DataFrame(places[station], columns=["east", "north"])
X["day"] = np.tile(np.arange(n_days), n_stations)

covariance = Matern(1.5, lengthscale=80, variance=4)(places, places)
changes = np.linalg.cholesky(covariance) @ rng.normal(size=(n_stations, n_days))
weather = lfilter([1], [1, -0.7], changes).ravel()  # each day keeps much of the day before
y = 12 + weather + rng.normal(0, 1.5, n_stations)[station] + rng.normal(0, 0.3, len(X))

# %% [markdown]
# Fit to 30 of the stations. `time=` says which column is the time, so the other two are the place.
# The fit then looks for the effects that such a network can have, and the summary names
# those that it kept.

# %%
is_known = station < 30
gp = GPRegressor(time="day").fit(X[is_known], y[is_known])
print(gp.summary())

# %% [markdown]
# `loo()` leaves out one reading, whose station's level is known from its other days. That speaks
# for filling a gap in a record. `hold_out="sites"` leaves out the whole station, and is a better
# guide to the error at the 15 stations that the fit has never seen. With so few stations, both of
# those figures are rough.

# %%
one_reading = gp.loo()
whole_station = gp.loo(hold_out="sites")
new_stations = gp.evaluate(X[~is_known], y[~is_known])
print(f"RMSE without one reading:   {one_reading.rmse:.2f} °C")
print(f"RMSE without whole station: {whole_station.rmse:.2f} °C")
print(f"RMSE at new stations:       {new_stations.rmse:.2f} °C")
print(f"Their 95% intervals cover {new_stations.coverage:.0%} of the readings.")

# %% [markdown]
# At a new station the prediction follows the weather. The station's own level is unknown, so the
# readings run above or below the line, and the interval is wide enough to allow for that.

# %%
shown = {"A": 30, "B": 31, "C": 32}
layout = [["map", name] for name in shown]
figure, axes = plt.subplot_mosaic(layout, figsize=(11, 5.5), layout="constrained")
axes["map"].scatter(*places[:30].T, color="grey", label="known station")
axes["map"].scatter(*places[30:].T, marker="^", label="new station")
axes["map"].set(xlabel="east (km)", ylabel="north (km)", aspect="equal")
for name, number in shown.items():
    axes["map"].annotate(name, places[number], xytext=(5, 5), textcoords="offset points")
    rows, readings = X[station == number], y[station == number]
    axes[name].fill_between(rows.day, *gp.predict_interval(rows), alpha=0.25, label="95% interval")
    axes[name].plot(rows.day, gp.predict(rows), label="prediction")
    axes[name].plot(rows.day, readings, "k.", label="reading")
    axes[name].set(ylabel=f"station {name} (°C)")
axes["C"].set(xlabel="day")
for name in ("map", "A"):
    axes[name].legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, frameon=False)
Path("output").mkdir(exist_ok=True)
figure.savefig("output/stations.png")
