"""What the `features` argument of `KernelRidge`, `KernelPCA` and `SpectralClustering` means."""

from typing import Any

from sklearn.base import clone

from scalegp.features._feature_map import FeatureMap
from scalegp.features._nystrom import Nystrom
from scalegp.features._transformer import Transformer

_EXACT_UP_TO = 2000

Map = FeatureMap | Transformer


def wants_exact(features: Any, n_rows: int) -> bool:
    """Whether `features` asks for the kernel itself on this many rows."""
    if hasattr(features, "transform") and not isinstance(features, type):
        return False
    if not isinstance(features, str) or features not in ("auto", "exact"):
        raise ValueError(
            'features must be "auto", "exact", a RandomFourier, a Nystrom or any scikit-learn '
            f"transformer, not {features!r}."
        )
    return features == "exact" or n_rows <= _EXACT_UP_TO


def fitted_map(owner: Any, X: Any, y: Any, n_rows: int) -> Map:
    """The map that an estimator's `kernel`, `features` and `random_state` describe."""
    if wants_exact(owner.features, n_rows):
        # With every row as a landmark, the features reproduce the kernel matrix.
        chosen = Nystrom(n_features=n_rows, landmarks="uniform", random_state=owner.random_state)
    elif isinstance(owner.features, FeatureMap):
        chosen = clone(owner.features)
    elif isinstance(owner.features, str):
        chosen = Nystrom(random_state=owner.random_state)
    elif owner.kernel is None:
        return Transformer(owner.features).fit(X, y)
    else:
        raise ValueError("The features of a transformer are the kernel, so leave kernel= out.")
    if owner.kernel is not None:
        chosen.set_params(kernel=owner.kernel)
    return chosen.fit(X, y)
