"""The model file: safetensors, with JSON metadata. Reading one runs no code from it."""

import copy
import hashlib
import json
import math
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from scalegp import __version__, kernels
from scalegp._registry import BACKENDS
from scalegp._runtime.files import PathLike, replacing
from scalegp.kernels._bridge import is_gpytorch_kernel

FORMAT_VERSION = 1
_CLASSES: dict[str, type] = {name: getattr(kernels, name) for name in kernels.__all__}
_CLASSES |= {backend.__name__: backend for backend in BACKENDS.values()}


def _checksum(text: str, tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(text.encode())
    for name in sorted(tensors):
        values = tensors[name].numpy()
        digest.update(f"{name}{values.dtype}{values.shape}".encode())
        digest.update(values.tobytes())
    return digest.hexdigest()


def _structure(module: torch.nn.Module) -> list[str]:
    """Each part's class and the plain settings that its weights do not record."""
    if not is_gpytorch_kernel(module):
        return [f"{type(part).__name__}({part.extra_repr()})" for part in module.modules()]
    parts = []
    for part in filter(is_gpytorch_kernel, module.modules()):
        settings: dict[str, Any] = {
            name: value
            for name, value in sorted(vars(part).items())
            if isinstance(value, int | float | str) and not name.startswith(("_", "training"))
        }
        dims: Any = part.active_dims
        settings["active_dims"] = None if dims is None else dims.tolist()
        parts.append(f"{type(part).__name__}({settings})")
    return parts


def _with_weights(templates: list[Any], structure: list[str], weights: dict[str, Tensor]) -> Any:
    """A copy, holding `weights`, of the template that has this structure."""
    for template in templates:
        shapes = {name: tensor.shape for name, tensor in template.state_dict().items()}
        same_shapes = shapes == {name: tensor.shape for name, tensor in weights.items()}
        if same_shapes and _structure(template) == structure:
            module = copy.deepcopy(template).double()
            module.load_state_dict(weights)
            return module
    raise ValueError(
        "This model has a GPyTorch kernel or a network, and the file holds its weights but not "
        "its code. Call load(path, kernel=...) with a kernel built as the first one was: "
        f"{', '.join(structure)}."
    )


def _encode(value: Any, tensors: dict[str, Tensor]) -> Any:
    """JSON for `value`. Its arrays go into `tensors`."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list):
        return [_encode(item, tensors) for item in value]
    if isinstance(value, tuple | range | set):
        return {"tuple": _encode(list(value), tensors)}
    if isinstance(value, dict):
        return {"dict": {key: _encode(item, tensors) for key, item in value.items()}}
    if isinstance(value, Tensor):
        name = str(len(tensors))
        tensors[name] = value.detach().cpu().clone(memory_format=torch.contiguous_format)
        return {"tensor": name}
    if hasattr(value, "__array__"):
        array = np.array(value, order="C")
        if array.dtype.kind not in "iuf":
            return _encode(array.tolist(), tensors)
        return {"array": _encode(torch.from_numpy(array), tensors)}
    if isinstance(value, torch.nn.Module):
        weights = _encode(dict(value.state_dict()), tensors)
        return {"module": _structure(value), "weights": weights}
    if type(value) in _CLASSES.values():
        settings = _encode(value.get_params(deep=False), tensors)
        return {"class": type(value).__name__, "settings": settings}
    raise ValueError(
        f"The model holds a {type(value).__name__}, which is outside code that a model file "
        "cannot describe. Use scalegp's own kernels and backends, or pickle the model."
    )


def _decode(value: Any, tensors: dict[str, Tensor], templates: list[Any]) -> Any:
    def decode(item: Any) -> Any:
        return _decode(item, tensors, templates)

    match value:
        case list():
            return [decode(item) for item in value]
        case {"float": text}:
            return float(text)
        case {"tuple": items}:
            return tuple(decode(items))
        case {"dict": items}:
            return {key: decode(item) for key, item in items.items()}
        case {"tensor": name}:
            return tensors[name]
        case {"array": tensor}:
            return decode(tensor).numpy()
        case {"class": name, "settings": settings}:
            return _CLASSES[name](**decode(settings))
        case {"module": structure, "weights": weights}:
            return _with_weights(templates, structure, decode(weights))
    return value


def write_model(path: PathLike, contents: dict[str, Any]) -> None:
    """Write nested dicts of numbers, text, arrays, kernels and backends, atomically."""
    tensors: dict[str, Tensor] = {}
    text = json.dumps(_encode(contents, tensors))
    metadata = {
        "format": "scalegp",
        "format_version": str(FORMAT_VERSION),
        "written_by": __version__,
        "model": text,
        "sha256": _checksum(text, tensors),
    }
    with replacing(path) as temporary:
        temporary.write_bytes(safetensors.torch.save(tensors, metadata))


def _outside_kernels(kernel: Any) -> list[Any]:
    if isinstance(kernel, kernels.Kernel):
        return [part for value in vars(kernel).values() for part in _outside_kernels(value)]
    return [kernel] if isinstance(kernel, torch.nn.Module) else []


def fingerprint(contents: Any) -> str:
    """A digest of anything that `write_model` takes."""
    tensors: dict[str, Tensor] = {}
    return _checksum(json.dumps(_encode(contents, tensors)), tensors)


def read_model(path: PathLike, kernel: Any = None) -> dict[str, Any]:
    """What `write_model` was given. `kernel` supplies the code of any torch modules."""
    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no model file at {path}.")
    damaged = f"{path} is damaged, or is not a scalegp model. Copy or save it again."
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            # Copies, so that the model does not depend on a file mapped into memory.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        version, text = int(metadata["format_version"]), metadata["model"]
        intact = metadata["format"] == "scalegp" and metadata["sha256"] == _checksum(text, tensors)
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise ValueError(damaged) from error
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, and this scalegp reads up to "
            f"{FORMAT_VERSION}. Upgrade scalegp."
        )
    if not intact:
        raise ValueError(damaged)
    return _decode(json.loads(text), tensors, _outside_kernels(kernel))
