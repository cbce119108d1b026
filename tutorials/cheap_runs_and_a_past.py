# %% [markdown]
# # How do I use a cheaper simulation, or last year's results?
# The drag of a made-up wing has several valleys. A coarse mesh costs a tenth of a fine one, and is
# a little wrong. So are the results for last year's wing.

# %%
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

from scalegp.bo import Fidelity, Optimizer

SHAPE = {"camber": (0, 1), "sweep": (0, 1), "twist": (0, 1)}
COSTS = {"coarse": 0.1, "fine": 1}


def drag(runs, error=0.0):
    """Its least value is 20."""
    offsets = runs[list(SHAPE)] - [0.7, 0.25, 0.6] - error
    return 20 + 100 * error + (30 * offsets**2 + 1 - np.cos(9 * offsets)).sum(axis=1)


def course(search, budget=14):
    """The least drag on the fine mesh, by the cost so far."""
    spent, drags = 0.0, {}
    while spent < budget:
        run = search.ask()
        mesh = run.mesh.item() if "mesh" in run else "fine"
        search.tell(run, drag(run, 0.02 * (mesh == "coarse")))
        spent += COSTS[mesh]
        if mesh == "fine":
            drags[spent] = search.best[1]
    return pd.Series(drags)


# %% [markdown]
# A `Fidelity` is one more parameter, and the search chooses its level. A past campaign is told
# under its own name. In both cases the model learns how far to trust the other source.

# %%
past = pd.DataFrame(np.random.default_rng(0).random((80, 3)), columns=list(SHAPE))
searches = {
    "fine runs alone": Optimizer(SHAPE),
    "with coarse runs": Optimizer(SHAPE | {"mesh": Fidelity(COSTS)}),
    "with last year's wing": Optimizer(SHAPE).tell(past, drag(past, -0.03), campaign="last year"),
}
courses = {name: course(search) for name, search in searches.items()}

# %% [markdown]
# Suppose that today's wing must have a sweep of 0.4. What should we try, and what can we expect?

# %%
search = searches["with last year's wing"]
runs = search.ask(2, fixed={"sweep": 0.4})
print(runs.join(search.predict(runs)))

# %%
figure, ax = plt.subplots(figsize=(7, 4), layout="constrained")
for name, drags in courses.items():
    ax.step(drags.index, drags - 20, where="post", label=name)
ax.set(xlabel="cost, in fine runs", ylabel="drag above the least possible", yscale="log")
ax.legend()
Path("output").mkdir(exist_ok=True)
figure.savefig("output/cheap_runs_and_a_past.png")
