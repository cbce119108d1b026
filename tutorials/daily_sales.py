# %% [markdown]
# # How do I forecast daily sales that have holidays and a price?
# The data are made up: three years of a bakery's loaves. Sales grow, peak on Saturdays and in
# winter, fall with the price, and leap on the day before a public holiday.

# %%
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.signal import lfilter

from scalegp import GPRegressor, series

rng = np.random.default_rng(0)
dates = pd.date_range("2022-01-03", "2024-12-29")
days = np.arange(len(dates))
price = rng.choice([3.0, 3.25, 3.5, 3.75], len(days) // 14 + 1).repeat(14)[: len(days)]
eves = ["04-30", "08-14", "10-31", "12-24", "12-31"]
before_holiday = dates.strftime("%m-%d").isin(eves)
week = np.array([-14, -10, -8, -2, 12, 38, -16])[dates.day_of_week]
year = 18 * np.cos(2 * np.pi * dates.day_of_year / 365.25)
weather = lfilter([1], [1, -0.7], rng.normal(0, 3, len(days)))
loaves = 330 + 0.04 * days + week + year - 40 * price + 70 * before_holiday + weather
sales = pd.DataFrame({"date": dates, "price": price, "before_holiday": before_holiday})
sales["loaves"] = (loaves + rng.normal(0, 4, len(days))).round()

# %% [markdown]
# Keep the last twelve weeks back. The fit finds the week, the year and the growth by itself.

# %%
past, future = sales[:-84], sales[-84:]
inputs = ["date", "price", "before_holiday"]
gp = GPRegressor().fit(past[inputs], past.loaves)
print(gp.summary())

# %% [markdown]
# Before trusting a forecast, see how it would have done from earlier dates.

# %%
print(series.backtest(gp, 84))

# %% [markdown]
# A forecast needs the other columns. A table gives the planned prices and the holidays, day by day.
# A single value for each answers a question such as "what if a loaf cost 3.00?".

# %%
planned = series.forecast(gp, "12 weeks", at=future[inputs])
print(planned.head(7).round())
cheap = series.forecast(gp, 7, at={"price": 3.0, "before_holiday": False})
print(f"At 3.00, next week would sell {cheap['mean'].sum():.0f} loaves.")

report = gp.evaluate(future[inputs], future.loaves)
last_week_again = np.tile(past.loaves[-7:], 12)
simple_rmse = np.sqrt(np.mean((future.loaves - last_week_again) ** 2))
print(f"RMSE {report.rmse:.1f}, against {simple_rmse:.1f} for repeating the last week.")
print(f"The 95% intervals cover {report.coverage:.0%} of those days.")

# %% [markdown]
# The picture takes the forecast apart, with a panel for each term of the kernel.

# %%
Path("output").mkdir(exist_ok=True)
series.plot(gp, 84, at=future[inputs]).savefig("output/sales.png")
