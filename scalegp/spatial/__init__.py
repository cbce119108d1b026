"""Maps and geostatistics. Grids need the `geo` extra."""

from scalegp.spatial._block_means import block_means
from scalegp.spatial._folds import BlockedKFold
from scalegp.spatial._layers import plot_map, plot_residuals
from scalegp.spatial._maps import fill, predict_grid, simulate_grid
from scalegp.spatial._variogram import CrossVariograms, Variogram, variogram
from scalegp.spatial._writing import write_grid

__all__ = [
    "BlockedKFold",
    "CrossVariograms",
    "Variogram",
    "block_means",
    "fill",
    "plot_map",
    "plot_residuals",
    "predict_grid",
    "simulate_grid",
    "variogram",
    "write_grid",
]
