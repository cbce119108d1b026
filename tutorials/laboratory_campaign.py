# %% [markdown]
# # How do I run a laboratory's campaign?
# The reaction is made up. We want a high yield at a low cost, with little impurity. There are six
# ligands, the oven is set in steps of 5 degrees, and three solvents make up a mixture. A hot run in
# mostly ether boils dry.

# %%
from pathlib import Path

import numpy as np
import pandas as pd

from scalegp.bo import Categorical, Constraint, Optimizer, Real

rng = np.random.default_rng(0)
ligands = pd.DataFrame(
    {"cone angle": [120, 135, 150, 165, 180, 195], "price": [1, 2, 4, 9, 6, 12]}, list("ABCDEF")
)


def run_in_the_laboratory(runs):
    ligand = ligands.loc[runs.ligand].reset_index(drop=True)
    activity = np.exp(-(((ligand["cone angle"] - 168) / 35) ** 2))
    solvency = 1 - (runs.water - 0.2) ** 2 - 0.5 * (runs.ether - 0.5) ** 2
    conversion = 1 / (1 + np.exp((80 - runs.heat) / 10))
    results = {
        "yield": 100 * activity * solvency * conversion + rng.normal(0, 1, len(runs)),
        "cost": ligand.price + 3 * runs.ether + runs.heat / 50,
        "impurity": 0.01 * np.exp((runs.heat - 70) / 20) * (1 + runs.water),
    }
    return pd.DataFrame(results).mask((runs.heat > 100) & (runs.ether > 0.6), axis=0)


# %% [markdown]
# Describe the space. A constraint on the parameters is always met. One on any other name is an
# outcome, which is measured and modelled.

# %%
solvents = ["water", "ether", "toluene"]
lab = Optimizer(
    {
        "ligand": Categorical(list(ligands.index), descriptors=ligands),
        "heat": Real(60, 120, step=5),
        **dict.fromkeys(solvents, Real(0, 1, step=0.05)),
    },
    objectives={"yield": "max", "cost": "min"},
    constraints=[
        Constraint(dict.fromkeys(solvents, 1), low=1, high=1),
        Constraint("impurity", high=0.06),
    ],
)

# %% [markdown]
# Four runs a day. The impurity comes back from analysis a day late, and the campaign is saved each
# night.

# %%
Path("output").mkdir(exist_ok=True)
at_the_analyst = []
for _ in range(10):
    runs = lab.ask(4)
    results = run_in_the_laboratory(runs)
    lab.tell(runs, results[["yield", "cost"]])
    if at_the_analyst:
        lab.tell(at_the_analyst.pop())
    at_the_analyst.append(runs.join(results["impurity"]))
    lab.save("output/campaign.sgo")
    lab = Optimizer.load("output/campaign.sgo")
lab.tell(at_the_analyst.pop())

# %% [markdown]
# No run on the front is both cheaper and better than another. Which to use is your choice.

# %%
print(lab.pareto_front.round(3))
lab.plot().savefig("output/progress.png")
lab.plot_front().savefig("output/front.png")
lab.plot_effects("yield").savefig("output/effects.png")
