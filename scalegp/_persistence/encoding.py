"""Nested contents as JSON and a table of tensors, and back. Decoding runs no code from a file."""

import copy
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from scalegp._registry import SAVED_CLASSES, SAVED_NAMES
from scalegp.kernels._inspection import module_structure


def encode(value: Any, tensors: dict[str, Tensor]) -> Any:
    """JSON for `value`. Its arrays go into `tensors`."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list):
        return [encode(item, tensors) for item in value]
    if isinstance(value, tuple | range | set):
        return {"tuple": encode(list(value), tensors)}
    if isinstance(value, dict):
        return {"dict": {key: encode(item, tensors) for key, item in value.items()}}
    if isinstance(value, Tensor):
        name = str(len(tensors))
        tensors[name] = value.detach().cpu().clone(memory_format=torch.contiguous_format)
        return {"tensor": name}
    if hasattr(value, "__array__"):
        array = np.array(value, order="C")
        is_numeric = array.dtype.kind in "iuf"
        if not is_numeric:
            return encode(array.tolist(), tensors)
        return {"array": encode(torch.from_numpy(array), tensors)}
    if isinstance(value, torch.nn.Module):
        return {
            "module": module_structure(value),
            "weights": encode(dict(value.state_dict()), tensors),
        }
    if type(value) in SAVED_NAMES:
        settings = encode(value.get_params(deep=False), tensors)
        return {"class": SAVED_NAMES[type(value)], "settings": settings}
    raise ValueError(
        f"The model holds a {type(value).__name__}, which is outside code that a model file "
        "cannot describe. Pickle the model; or if it is a kernel or likelihood that derives from "
        "scalegp.extend, name it with scalegp.extend.register."
    )


def _shapes(weights: dict[str, Tensor]) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in weights.items()}


@dataclass(frozen=True)
class Decoder:
    """`templates` supply the code of any torch modules, of which a file holds only the weights."""

    tensors: dict[str, Tensor]
    templates: list[torch.nn.Module]

    def __call__(self, value: Any) -> Any:
        match value:
            case list():
                return [self(item) for item in value]
            case {"float": text}:
                return float(text)
            case {"tuple": items}:
                return tuple(self(items))
            case {"dict": items}:
                return {key: self(item) for key, item in items.items()}
            case {"tensor": name}:
                return self.tensors[name]
            case {"array": tensor}:
                return self(tensor).numpy()
            case {"class": name, "settings": settings}:
                return self._instance(name, self(settings))
            case {"module": structure, "weights": weights}:
                return self._module(structure, self(weights))
        return value

    def _instance(self, name: str, settings: dict[str, Any]) -> Any:
        if name not in SAVED_CLASSES and "." in name:
            raise ValueError(
                f"This file holds a {name}, which is not registered. Loading imports nothing, so "
                "first import the module that defines it."
            )
        if name not in SAVED_CLASSES:
            raise ValueError(f"This file holds a {name}, which this scalegp lacks. Upgrade it.")
        return SAVED_CLASSES[name](**settings)

    def _module(self, structure: list[str], weights: dict[str, Tensor]) -> torch.nn.Module:
        """A copy, holding `weights`, of the template that has this structure."""
        for template in self.templates:
            same_shapes = _shapes(template.state_dict()) == _shapes(weights)
            if same_shapes and module_structure(template) == structure:
                module = copy.deepcopy(template).double()
                module.load_state_dict(weights)
                return module
        raise ValueError(
            "This model has a GPyTorch kernel or a network, and the file holds its weights but "
            "not its code. Call load(path, kernel=...) with a kernel built as the first one was: "
            f"{', '.join(structure)}."
        )
