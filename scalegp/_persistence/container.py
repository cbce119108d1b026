"""The file that holds a model, a search or a checkpoint: safetensors, with JSON metadata."""

import hashlib
import json
from pathlib import Path
from typing import Any, Literal

import safetensors
import safetensors.torch
from torch import Tensor

from scalegp import __version__
from scalegp._persistence.encoding import Decoder, encode
from scalegp._persistence.migrations import FORMAT_VERSION, migrated
from scalegp._runtime.files import PathLike, replacing
from scalegp.kernels._inspection import torch_modules

Kind = Literal["regressor", "classifier", "outputs", "search", "checkpoint"]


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
