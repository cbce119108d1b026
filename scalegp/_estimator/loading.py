"""`scalegp.load`."""

from typing import Any

from scalegp._estimator.base import own_settings
from scalegp._estimator.classifier import GPClassifier
from scalegp._estimator.regressor import GPRegressor
from scalegp._persistence.container import read_model
from scalegp._runtime.files import PathLike


def load(path: PathLike, *, kernel: Any = None, device: str = "cpu") -> Any:
    """Open a `GPRegressor` or `GPClassifier` written by `save`. No code from the file is run.

    Args:
        path: The file.
        kernel: If the model has a GPyTorch or deep kernel, one that is built in the same way.
            The file supplies its weights.
        device: Where the model is to predict, wherever it was fitted.
    """
    with own_settings():
        contents = read_model(path, kernel)
        if "entries" in contents:
            raise ValueError(f"{path} is a checkpoint, not a model. Resume it with checkpoint=.")
        if "ranges" in contents:
            raise ValueError(f"{path} is an optimiser, not a model. Open it with Optimizer.load.")
        kind = GPClassifier if "classes" in contents else GPRegressor
        model = kind(**contents["arguments"] | {"device": device})
        model._restore(contents)
    return model
