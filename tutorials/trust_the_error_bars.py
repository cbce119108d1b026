# %% [markdown]
# # Can I trust these error bars?
# A textbook GP has one variance for plains and mountains alike. These real elevations have both.
# Set the environment variable `ROWS` to fit fewer.

# %%
import os
from pathlib import Path

import numpy as np
import pandas as pd

from scalegp import GPRegressor, diagnose

here = Path(globals().get("__file__", "notebook")).parent
etopo = np.load(here / "data" / "etopo.npz")
cells = pd.DataFrame(np.c_[etopo["X"], etopo["y"]], columns=["lon", "lat", "elevation"])
rows = int(os.environ.get("ROWS", 20_000))
cells = cells.query("-125 < lon < -90 and 30 < lat < 50").sample(rows * 3 // 2, random_state=0)
X, y = cells[["lon", "lat"]], cells["elevation"]
textbook = GPRegressor(backend="vecchia", error_bars="uniform").fit(X[:rows], y[:rows])

# %% [markdown]
# On average its intervals hold. The groups show that they fail in the west and waste width in the
# east, and the PIT histogram has a hump.

# %%
before = textbook.evaluate(X[rows:], y[rows:], groups="region")
print(before)
Path("output").mkdir(exist_ok=True)
before.plot().savefig("output/before.png")

# %% [markdown]
# By default, each error bar is sized by the errors of the rows near it.

# %%
gp = GPRegressor(backend="vecchia").fit(X[:rows], y[:rows])
after = gp.evaluate(X[rows:], y[rows:], groups="region")
print(after)
after.plot().savefig("output/after.png")

# %% [markdown]
# `diagnose` asks another question: is the kernel sensible, and are there enough neighbours?

# %%
diagnosis = diagnose(gp, X[:rows], y[:rows])
print(diagnosis)
diagnosis.plot().savefig("output/diagnosis.png")
