"""The file that holds a fit's checkpoint, and the check that it belongs to this fit."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from scalegp import __version__
from scalegp._data.rows import Batch, Rows, Sums
from scalegp._persistence.container import fingerprint, read_file, write_file
from scalegp._runtime.checkpoint import Checkpoint
from scalegp._runtime.files import PathLike, check_writable

_REMEDY = "It is left as it is. Give checkpoint= another path."
_ODD = np.uint64(0x9E3779B97F4A7C15)


def _row_hashes(batch: Batch) -> Sums:
    """Whole numbers whose sum is exact, so it depends on every value but not on the chunks."""
    hashes = np.zeros(len(batch.y), np.uint64)
    extras = batch.filled("exposure"), batch.filled("censored")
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
