# %% [markdown]
# # How do I fit a table that has words, dates and gaps?
# The data are made up: sales of flats, in 40 districts, over six years. Some ages are not known,
# and a flat without a balcony has an empty cell for its size.

# %%
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingRegressor

from scalegp import GPRegressor

rng = np.random.default_rng(0)
n = 1000
district = rng.choice(40, n, p=rng.dirichlet(np.ones(40)))
area, age, days = rng.lognormal(4.2, 0.4, n), rng.uniform(0, 100, n), rng.integers(2200, size=n)
balcony = np.where(rng.random(n) < 0.4, np.nan, rng.uniform(2, 15, n))
log_price = (
    2
    + 0.8 * np.log(area)
    + rng.normal(0, 0.25, 40)[district]
    + 0.3 * (age / 50 - 1) ** 2
    + np.nan_to_num(0.05 + balcony / 100)
    + days / 6000
)
price = np.exp(log_price + rng.normal(0, 0.06, n))
flats = pd.DataFrame(
    {
        "district": [f"district {number}" for number in district],
        "area": area,
        "age": np.where(rng.random(n) < 0.1, np.nan, age),
        "balcony": balcony,
        "sold": pd.Timestamp("2018-01-01") + pd.to_timedelta(days, "D"),
    }
)
train, test = slice(600), slice(600, None)

# %% [markdown]
# The table goes in as it is. The summary says how each column was read, and how much it matters.

# %%
gp = GPRegressor(transform="auto").fit(flats[train], price[train])
print(gp.summary())
report = gp.evaluate(flats[test], price[test])
print(report.verdict)

# %% [markdown]
# Boosting needs the categories typed and the dates as numbers, and has no error bars.

# %%
coded = flats.astype({"district": "category", "sold": "int64"})
trees = HistGradientBoostingRegressor("gamma", max_iter=300, learning_rate=0.05)
boosted = trees.fit(coded[train], price[train]).predict(coded[test])
boosting_rmse = np.sqrt(np.mean((boosted - price[test]) ** 2))
print(f"RMSE: {report.rmse:.1f} thousand, and {boosting_rmse:.1f} for boosting")

# %% [markdown]
# What the model is not told shows in the interval.

# %%
flat = flats[test].dropna().head(1)
cases = {
    "All known": flat,
    "Age missing": flat.assign(age=np.nan),
    "A new district": flat.assign(district="the new quarter"),
}
distribution = gp.predict_distribution(pd.concat(cases))
lower, upper = distribution.interval(0.95)

figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
left.plot(price[test], boosted, "x", color="darkorange", markersize=4, label="Boosting")
left.plot(price[test], gp.predict(flats[test]), ".", markersize=4, label="scalegp")
left.axline((300, 300), (400, 400), color="grey", linewidth=0.8)
left.set(xlabel="Price (thousands)", ylabel="Predicted")
left.legend(frameon=False)
right.errorbar(
    list(cases),
    distribution.mean(),
    [distribution.mean() - lower, upper - distribution.mean()],
    fmt="o",
)
right.set(title="95% intervals for one flat", ylabel="Price (thousands)", xlim=(-0.5, 2.5))
Path("output").mkdir(exist_ok=True)
figure.savefig("output/table.png")
