# %% [markdown]
# # How do I forecast a series that has a trend and a season?
# The data are made up: twelve years of a town's monthly use of water. It grows, it peaks each
# summer, and it wanders a little from month to month.

# %%
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from scipy.signal import lfilter

from scalegp import GPRegressor

rng = np.random.default_rng(0)
years = np.arange(12 * 12) / 12
trend = 100 + 2 * years + 0.1 * years**2
season = -8 * np.cos(2 * np.pi * years) + 3 * np.sin(4 * np.pi * years)
wander = lfilter([1], [1, -0.7], rng.normal(0, 0.8, len(years)))
X = pd.DataFrame({"year": 2012 + years})
y = trend + season + wander + rng.normal(0, 0.5, len(years))

# %% [markdown]
# Fit to the first ten years. The fit finds the period by itself, and keeps each term only
# if it helps to predict held-out months, including later ones from earlier ones.

# %%
is_past = years < 10
gp = GPRegressor(time="year").fit(X[is_past], y[is_past])
print(gp.summary())

# %% [markdown]
# Score the last two years, against the simple forecast that repeats the last known year.

# %%
report = gp.evaluate(X[~is_past], y[~is_past])
last_year_again = np.tile(y[is_past][-12:], 2)
simple_rmse = np.sqrt(np.mean((y[~is_past] - last_year_again) ** 2))
print(f"RMSE {report.rmse:.1f}, against {simple_rmse:.1f} for repeating the last year")
print(f"The 95% intervals cover {report.coverage:.0%} of those months.")

# %% [markdown]
# `predict_terms` takes the forecast apart. Its first column is the model's constant mean, and the
# others are the kernel's terms, in the order of the summary. The wander dies away within months, so
# the season and the slow growth carry the forecast. The rows fix each term's shape far better than
# its level, which could belong to any of them, so each is drawn about its own average.

# %%
means, _ = gp.predict_terms(X)
parts = pd.DataFrame(means - means.mean(axis=0), columns=gp.term_names_).drop(columns="trend")
figure, axes = plt.subplots(1 + parts.shape[1], sharex=True, figsize=(9, 8), layout="constrained")
future = X[~is_past]
axes[0].plot(X.year, y, "k.", markersize=3, label="observed")
axes[0].plot(future.year, gp.predict(future), label="forecast")
axes[0].fill_between(future.year, *gp.predict_interval(future), alpha=0.25, label="95% interval")
axes[0].set(title="Use of water", ylabel="megalitres")
axes[0].legend(ncols=3)
for ax, name in zip(axes[1:], parts, strict=True):
    ax.plot(X.year, parts[name])
    ax.axvline(future.year.min(), color="grey", linestyle=":")
    ax.set(title=name, ylabel="megalitres")
axes[-1].set(xlabel="year")
Path("output").mkdir(exist_ok=True)
figure.savefig("output/forecast.png")
