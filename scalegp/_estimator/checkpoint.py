"""The file that holds a fit's journal, and the check that it belongs to this fit."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from scalegp import __version__
from scalegp._data.rows import Batch, Rows, Sums
from scalegp._estimator.model_file import fingerprint, read_model, write_model
from scalegp._files import PathLike, check_writable
from scalegp._numerics.journal import Journal

_ODD = np.uint64(0x9E3779B97F4A7C15)


def _row_hashes(batch: Batch) -> Sums:
    """Whole numbers whose sum is exact, so it depends on every value but not on the chunks."""
    hashes = np.zeros(len(batch.y), np.uint64)
    for column in (*batch.X.T, batch.y, batch.noise_var):
        hashes = (hashes ^ column.numpy().view(np.uint64)) * _ODD
        hashes ^= hashes >> np.uint64(31)
    return (torch.from_numpy(hashes.view(np.uint16).reshape(-1, 4).sum(0, float)),)


def open_journal(path: PathLike | None, settings: dict[str, Any], raw: Rows) -> Journal:
    """A journal that is kept at `path`, with what an earlier run of this fit left there."""
    if path is None:
        return Journal()
    check_writable(path)
    # The sample notices a change in the order of the rows.
    data = [*raw.map_add(_row_hashes, 2**15), *raw.sample(1000, seed=0)]
    identity = {
        "data": fingerprint(data),
        "settings": fingerprint(settings),
        "version of scalegp": __version__,
    }
    entries, remedy = None, "Delete it to start afresh, or give checkpoint= another path."
    if Path(path).exists():
        try:
            contents = read_model(path)
            entries, theirs = contents["entries"], contents["identity"]
        except (ValueError, KeyError) as error:
            raise ValueError(f"{path} is damaged, or is not a checkpoint. {remedy}") from error
        if changed := [part for part in identity if identity[part] != theirs.get(part)]:
            raise ValueError(
                f"{path} is the checkpoint of a fit with other {' and '.join(changed)}. {remedy}"
            )
    return Journal(entries, lambda kept: write_model(path, {"identity": identity, "entries": kept}))
