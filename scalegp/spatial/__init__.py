"""Maps and geostatistics. Grids need the `geo` extra."""

from scalegp.spatial._blocks import BlockedKFold
from scalegp.spatial._drawing import plot_map
from scalegp.spatial._maps import predict_grid, simulate_grid
from scalegp.spatial._rasters import write_grid
from scalegp.spatial._variogram import Variogram, variogram

__all__ = [
    "BlockedKFold",
    "Variogram",
    "plot_map",
    "predict_grid",
    "simulate_grid",
    "variogram",
    "write_grid",
]
