# %% [markdown]
# # How do I emulate a costly simulator, and learn which inputs matter?
# The simulator gives the range of a thrown ball. Its costly version has air drag. Its cheap version
# is the schoolbook formula, which throws far too far. We can afford 14 costly runs.

# %%
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from scipy import stats
from scipy.integrate import solve_ivp

from scalegp import GPRegressor

NAMES = ["speed (m/s)", "angle (degrees)", "height (m)"]
LOW, HIGH = np.array([10, 10, 0.5]), np.array([30, 80, 10])
GRAVITY, DRAG = 9.81, 0.01


def cheap(speed, angle, height):
    across, up = speed * np.cos(np.radians(angle)), speed * np.sin(np.radians(angle))
    return across * (up + np.sqrt(up**2 + 2 * GRAVITY * height)) / GRAVITY


def costly(speed, angle, height):
    def motion(_, state):
        velocity = state[2:]
        return [*velocity, *([0, -GRAVITY] - DRAG * np.linalg.norm(velocity) * velocity)]

    start = [0, height, speed * np.cos(np.radians(angle)), speed * np.sin(np.radians(angle))]
    flight = solve_ivp(motion, (0, 10), start, events=lambda _, state: state[1], rtol=1e-7)
    return flight.y_events[0][0, 0]


runs = stats.qmc.scale(stats.qmc.Halton(3, rng=0).random(160), LOW, HIGH)
X, X_test = runs[:100], runs[100:]
Y = np.full((100, 2), np.nan)
Y[:, 0] = cheap(*X.T)
Y[:14, 1] = [costly(*run) for run in X[:14]]

# %% [markdown]
# The two fidelities are two outputs, of which the costly one is mostly missing.

# %%
gp = GPRegressor().fit(X, Y)
alone = GPRegressor().fit(X[:14], Y[:14, 1])
truth = np.array([costly(*run) for run in X_test])
rmse = np.sqrt(np.mean((gp.predict(X_test)[:, 1] - truth) ** 2))
rmse_alone = np.sqrt(np.mean((alone.predict(X_test) - truth) ** 2))
print(f"RMSE: {rmse:.2f} m, and {rmse_alone:.2f} m without the cheap runs")

# %% [markdown]
# The gradient is in metres for one unit of each input. The best angle is where it changes sign.

# %%
angles = np.linspace(10, 80, 141)
throws = np.c_[np.full(141, 25.0), angles, np.full(141, 2.0)]
slopes = gp.predict_gradient(throws)[:, 1, 1]
best_angle = angles[np.abs(slopes).argmin()]
print(f"At 25 m/s from 2 m, throw at {best_angle} degrees")

# %% [markdown]
# Sobol indices need thousands of runs, which the emulator gives in a moment.

# %%
indices = stats.sobol_indices(
    func=lambda inputs: gp.predict(inputs.T)[:, 1],
    n=1024,
    dists=[stats.uniform(low, high - low) for low, high in zip(LOW, HIGH, strict=True)],
    rng=0,
)

figure, (left, middle, right) = plt.subplots(1, 3, figsize=(12, 3.5), layout="constrained")
mean, std = gp.predict(throws, return_std=True)
left.plot(angles, mean[:, 0], color="grey", label="Cheap")
left.plot(angles, mean[:, 1], label="Costly, emulated")
left.fill_between(angles, *(mean[:, 1] + sign * 2 * std[:, 1] for sign in (-1, 1)), alpha=0.3)
left.plot(angles[::14], [costly(*throw) for throw in throws[::14]], "k.", label="Costly, true")
left.set(xlabel=NAMES[1], ylabel="Range (m)")
left.legend(frameon=False)
middle.plot(angles, slopes)
middle.axhline(0, color="grey", linewidth=0.8)
middle.set(xlabel=NAMES[1], ylabel="Metres for a degree")
right.barh(NAMES, indices.total_order)
right.set(xlabel="Total Sobol index")
Path("output").mkdir(exist_ok=True)
figure.savefig("output/simulator.png")
