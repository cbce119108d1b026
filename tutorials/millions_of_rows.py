# %% [markdown]
# # How do I train on a million rows, or a hundred million?
# SVGP learns from minibatches, then reads every row once. Its memory does not grow with the rows.
# The data are made up; set the environment variable `ROWS` to make more or fewer.

# %%
import os
from pathlib import Path
from tempfile import TemporaryDirectory

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

from scalegp import GPRegressor
from scalegp.backends import SVGP
from scalegp.sources import Parquet

rows, rng = int(os.environ.get("ROWS", 10**6)), np.random.default_rng(0)


def readings(count):
    table = pd.DataFrame(rng.uniform(0, [24, 365, 30], (count, 3)), columns=["hour", "day", "wind"])
    load = 50 + 10 * np.sin(table.hour / 3.8) * np.cos(table.day / 58) - 0.2 * table.wind
    return table.assign(load=load + rng.normal(0, 2, count))


scratch = TemporaryDirectory()
folder = Path(scratch.name)
for part in range(10):
    readings(rows // 10).to_parquet(folder / f"part-{part}.parquet")

# %% [markdown]
# The files are never loaded whole. If the process is killed, the same call resumes from the
# checkpoint.

# %%
gp = GPRegressor(backend=SVGP(n_inducing=128), checkpoint=folder / "fit.checkpoint")
gp.fit(Parquet(folder, target="load"))
print(gp.summary())

# %% [markdown]
# Later rows cost one more pass over those rows alone.

# %%
fresh, test = readings(rows // 10), readings(5000)
gp.partial_fit(fresh.drop(columns="load"), fresh["load"])
report = gp.evaluate(test.drop(columns="load"), test["load"], groups="spread")
print(report)
scratch.cleanup()

# %% [markdown]
# Training stops by itself once the bound levels off.

# %%
figure, ax = plt.subplots(figsize=(6, 3.8), layout="constrained")
ax.plot(20 * np.arange(len(gp.history_)), gp.history_ / rows, marker="o")
ax.set(xlabel="Minibatch step", ylabel="Bound on the log evidence, per row")
Path("output").mkdir(exist_ok=True)
figure.savefig("output/training.png")
