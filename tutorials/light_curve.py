# %% [markdown]
# # How do I find a star's period, and fill the gaps in its light curve?
# The data are made up: a spotted star that turns in 6.3 days, seen a few times on clear nights. Its
# spots come and go within weeks, so the curve never quite repeats. Each reading has a known error.

# %%
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

from scalegp import GPRegressor, series

rng = np.random.default_rng(0)
nights = np.flatnonzero(rng.random(150) < 0.8)
day = np.sort(nights.repeat(3) + rng.uniform(0, 0.3, 3 * len(nights)))
lags = day[:, None] - day
spots = np.exp(-0.5 * (lags / 30) ** 2 - 2 * np.sin(np.pi * lags / 6.3) ** 2)
true = 12 + 0.1 * rng.multivariate_normal(np.zeros(len(day)), spots, method="eigh")
error = rng.uniform(0.005, 0.02, len(day))
curve = pd.DataFrame({"day": day, "magnitude": true + rng.normal(0, error), "error": error})

# %% [markdown]
# The telescope was closed for two spells of ten days. The times need not be even or in order, and
# `noise_var` takes the squared errors.

# %%
is_closed = curve.day.between(45, 55) | curve.day.between(100, 110)
seen, missed = curve[~is_closed], curve[is_closed]
gp = GPRegressor().fit(seen[["day"]], seen.magnitude, noise_var=seen.error**2)
print(gp.summary())

# %% [markdown]
# The period is a setting of the kernel's `Oscillator`.

# %%
(period,) = [value for name, value in gp.kernel_.get_params().items() if name.endswith("_period")]
report = gp.evaluate(missed[["day"]], missed.magnitude, noise_var=missed.error**2)
line = np.interp(missed.day, seen.day, seen.magnitude)
line_rmse = np.sqrt(np.mean((line - missed.magnitude) ** 2))
print(f"The period is {period:.2f} days.")
print(f"In the gaps, the RMSE is {report.rmse:.3f}, against {line_rmse:.3f} for a straight line.")

# %% [markdown]
# A float as the horizon is a duration in the times' own units. The forecast carries the cycle on,
# and its band widens as the spots are forgotten.

# %%
figure = series.plot(gp, 25.0)
top = figure.axes[0]
top.plot(missed.day, missed.magnitude, "x", color="C3", markersize=4, label="Not seen by the fit")
top.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=4, frameon=False)
Path("output").mkdir(exist_ok=True)
figure.savefig("output/light_curve.png")
plt.close(figure)
