# %% [markdown]
# # How do I use random features and Nyström in a scikit-learn pipeline?
# A feature map turns a linear model into a kernel method whose cost is linear in the rows. The data
# are scikit-learn's handwritten digits.

# %%
from pathlib import Path

import matplotlib.pyplot as plt
from sklearn.datasets import load_digits
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline

from scalegp.features import KernelPCA, Nystrom, RandomFourier
from scalegp.kernels import RBF

X, X_test, y, y_test = train_test_split(*load_digits(return_X_y=True), random_state=0)
kernel = RBF(lengthscale=30.0)  # one length scale, as all the pixels are in the same units

# %% [markdown]
# Nyström adapts to the data, so it needs fewer features. Random features need not see the data.

# %%
figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
sizes, accuracy = [32, 64, 128, 256, 512], {}
for kind in (RandomFourier, Nystrom):
    models = [make_pipeline(kind(kernel, size), RidgeClassifier(0.01)) for size in sizes]
    accuracy[kind.__name__] = [model.fit(X, y).score(X_test, y_test) for model in models]
    left.semilogx(sizes, accuracy[kind.__name__], marker="o", base=2, label=kind.__name__)
linear = RidgeClassifier().fit(X, y).score(X_test, y_test)
left.axhline(linear, color="0.5", label="No features")
left.set(xlabel="Features", ylabel="Test accuracy")
left.legend(frameon=False)
print({name: round(scores[-1], 3) for name, scores in accuracy.items()}, f"against {linear:.3f}")

# %% [markdown]
# The same maps drive kernel ridge regression, spectral clustering and, here, kernel PCA.

# %%
scores = KernelPCA(kernel, features=Nystrom(n_features=256)).fit_transform(X)
dots = right.scatter(*scores.T, 7, y, cmap="tab10", vmin=-0.5, vmax=9.5)
figure.colorbar(dots, ticks=range(10), label="Digit")
right.set(xlabel="First component", ylabel="Second component")
Path("output").mkdir(exist_ok=True)
figure.savefig("output/features.png")
