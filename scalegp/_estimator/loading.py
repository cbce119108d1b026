"""`scalegp.load`."""

from typing import Any

from scalegp._estimator.classifier import GPClassifier
from scalegp._estimator.regressor import GPRegressor
from scalegp._model.state import model_from
from scalegp._outputs.training import outputs_from
from scalegp._persistence.container import read_file
from scalegp._runtime.devices import check_device, own_settings
from scalegp._runtime.files import PathLike


def load(path: PathLike, *, kernel: Any = None, device: str = "cpu") -> Any:
    """Open a `GPRegressor` or `GPClassifier` written by `save`. No code from the file is run.

    Args:
        path: The file.
        kernel: If the model has a GPyTorch or deep kernel, one that is built in the same way.
            The file supplies its weights.
        device: Where the model is to predict, wherever it was fitted. KISS stays on the CPU.
    """
    with own_settings():
        kind, contents = read_file(path, kernel)
        if kind == "checkpoint":
            raise ValueError(f"{path} is a checkpoint, not a model. Resume it with checkpoint=.")
        if kind == "search":
            raise ValueError(f"{path} is an optimiser, not a model. Open it with Optimizer.load.")
        arguments = contents["arguments"] | {"device": device}
        estimator = GPClassifier(**arguments) if kind == "classifier" else GPRegressor(**arguments)
        restore = outputs_from if kind == "outputs" else model_from
        estimator._hold_new_fit(restore(contents, check_device(device)))
    return estimator
