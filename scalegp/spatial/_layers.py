"""Reading a grid's Dataset as flat images, for a file or a figure."""

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from xarray import DataArray, Dataset


def flat_layers(grid: "Dataset") -> dict[str, "DataArray"]:
    """Every slice over (y, x), both ascending. Those of one variable are numbered, as `name_0`."""
    layers = {}
    for name, variable in grid.sortby(["y", "x"]).data_vars.items():
        if not {"y", "x"} <= set(variable.dims):
            continue
        stack = variable.transpose(..., "y", "x")
        for index in np.ndindex(stack.shape[:-2]):
            numbered_name = "_".join(map(str, (name, *index)))
            layers[numbered_name] = stack[index]
    return layers


def outer_edges(axis: "DataArray") -> tuple[float, float]:
    """The lower edge of the first cell and the upper edge of the last, from their centres."""
    centres = np.sort(axis.values)
    n_steps = len(centres) - 1
    step = np.ptp(centres) / n_steps if n_steps > 0 else axis.attrs["step"]
    if not np.allclose(np.diff(centres), step, rtol=1e-4, atol=0):
        raise ValueError(f"The grid's {axis.name} values are not evenly spaced. Resample it.")
    return centres[0] - step / 2, centres[-1] + step / 2
