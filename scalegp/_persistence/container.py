"""The file that holds a model, a search or a checkpoint: safetensors, with JSON metadata.

Decoding runs no code from a file.
"""

import copy
import hashlib
import json
import math
from dataclasses import asdict, dataclass
from datetime import date
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from scalegp import __version__
from scalegp._persistence.migrations import FORMAT_VERSION, migrated
from scalegp._registry import SAVED_CLASSES, SAVED_NAMES
from scalegp._runtime.files import PathLike, check_writable, replacing
from scalegp._runtime.progress import Checkpoint
from scalegp._table.columns import label_of
from scalegp._table.dates import is_duration
from scalegp._table.rows import Batch, Rows, Sums
from scalegp._table.scaling import UnaskedWarp, WarpName
from scalegp.kernels._inspection import module_structure, torch_modules

Kind = Literal["regressor", "classifier", "outputs", "search", "checkpoint"]
_REMEDY = "It is left as it is. Give checkpoint= another path."
_ODD = np.uint64(0x9E3779B97F4A7C15)


def encode(value: Any, tensors: dict[str, Tensor]) -> Any:
    """JSON for `value`. Its arrays go into `tensors`."""
    if is_duration(value):
        return {"duration": pd.Timedelta(value).isoformat()}
    if isinstance(value, date | np.datetime64):
        return pd.Timestamp(value).isoformat(" ")
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}
    if isinstance(value, WarpName):
        return {"unasked": asdict(value.warp)}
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
    if isinstance(value, pd.DataFrame) and len(value) == value.shape[1]:
        labels = [list(map(label_of, axis)) for axis in value.axes]
        return {"table": encode([value.to_numpy(), *labels], tensors)}
    if hasattr(value, "__array__"):
        array = np.array(value, order="C")
        is_numeric = array.dtype.kind in "iuf"
        if not is_numeric:
            return encode(list(array) if array.dtype.kind in "mM" else array.tolist(), tensors)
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
            case {"duration": text}:
                return pd.Timedelta(text)
            case {"unasked": numbers}:
                return UnaskedWarp(**numbers).name
            case {"tuple": items}:
                return tuple(self(items))
            case {"dict": items}:
                return {key: self(item) for key, item in items.items()}
            case {"tensor": name}:
                return self.tensors[name]
            case {"array": tensor}:
                return self(tensor).numpy()
            case {"table": parts}:
                return pd.DataFrame(*self(parts))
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


def _checksum(text: str, tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(text.encode())
    for name in sorted(tensors):
        values = tensors[name].numpy()
        digest.update(f"{name}{values.dtype}{values.shape}".encode())
        digest.update(values.tobytes())
    return digest.hexdigest()


def fingerprint(contents: Any) -> str:
    """A digest of anything that a file can hold."""
    tensors: dict[str, Tensor] = {}
    return _checksum(json.dumps(encode(contents, tensors)), tensors)


def write_file(path: PathLike, kind: Kind, contents: dict[str, Any]) -> None:
    """Write nested dicts of numbers, text, arrays and registered classes, atomically."""
    tensors: dict[str, Tensor] = {}
    # The version stands here too, so that the checksum covers it.
    labelled = {"kind": kind, "format_version": FORMAT_VERSION} | contents
    text = json.dumps(encode(labelled, tensors))
    metadata = {
        "format": "scalegp",
        "format_version": str(FORMAT_VERSION),
        "written_by": __version__,
        "model": text,
        "sha256": _checksum(text, tensors),
    }
    with replacing(path) as temporary:
        temporary.write_bytes(safetensors.torch.save(tensors, metadata))


def read_file(path: PathLike, kernel: Any = None) -> tuple[Kind, dict[str, Any]]:
    """The kind and the contents, in the current format. `kernel` supplies any torch modules."""
    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no model file at {path}.")
    damaged = f"{path} is damaged, or is not a scalegp model. Copy or save it again."
    if Path(path).suffix.lower() == ".onnx":
        damaged = f"{path} is not a file from save(). Open a file from export() with onnxruntime."
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            # Copies, so that the model does not depend on a file mapped into memory.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        version = int(metadata["format_version"])
        text = metadata["model"]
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
    contents = migrated(Decoder(tensors, torch_modules(kernel))(json.loads(text)))
    return contents["kind"], contents


def _row_hashes(batch: Batch) -> Sums:
    """Whole numbers whose sum is exact, so it depends on every value but not on the chunks."""
    hashes = np.zeros(len(batch.y), np.uint64)
    extras = map(batch.filled, ("exposure", "censored", "noise_share"))
    for column in (*batch.X.T, batch.y, batch.noise_var, *extras):
        hashes = (hashes ^ column.numpy().view(np.uint64)) * _ODD
        hashes ^= hashes >> np.uint64(31)
    return (torch.from_numpy(hashes.view(np.uint16).reshape(-1, 4).sum(0, float)),)


def _earlier_run(path: Path) -> dict[str, Any] | None:
    """What a checkpoint holds, or None if there is no file yet."""
    if not path.exists():
        return None
    try:
        kind, contents = read_file(path)
    except ValueError:
        kind, contents = None, {}
    if kind != "checkpoint":
        raise ValueError(
            f"{path} holds something that is not a checkpoint, or is damaged. {_REMEDY}"
        )
    return contents


def open_checkpoint(
    path: PathLike, settings: dict[str, Any], raw: Rows, *, shared: bool
) -> Checkpoint:
    """A checkpoint that is kept at `path`, with what an earlier run of this fit left there.

    `shared` says that other fits, such as the folds of a search, were given the same path. Each
    then keeps a file of its own beside it.
    """
    check_writable(path)
    # The sample notices a change in the order of the rows.
    data = [*raw.map_add(_row_hashes, 2**15), *raw.sample(1000, seed=0)]
    identity = {
        "data": fingerprint(data),
        "settings": fingerprint(settings),
        "version of scalegp": __version__,
    }
    file = Path(path)
    earlier = _earlier_run(file)
    if shared and (earlier is None or earlier["identity"] != identity):
        file = file.with_name(f"{file.name}.{fingerprint(identity)[:12]}")
        earlier = _earlier_run(file)
    if earlier is not None and earlier["identity"] != identity:
        changed = [part for part in identity if identity[part] != earlier["identity"].get(part)]
        raise ValueError(
            f"{file} is the checkpoint of a fit with other {' and '.join(changed)}. {_REMEDY}"
        )

    def write(entries: dict[str, Any]) -> None:
        write_file(file, "checkpoint", {"identity": identity, "entries": entries})

    return Checkpoint(None if earlier is None else earlier["entries"], write)
