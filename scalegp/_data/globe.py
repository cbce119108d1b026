"""Longitudes and latitudes as positions in space."""

import torch
from torch import Tensor

EARTH_RADIUS_KM = 6371.0


def embed(X: Tensor, geographic: bool) -> Tensor:
    """Replace longitude and latitude by a position in km, so that distances are chords."""
    if not geographic:
        return X
    lon = torch.deg2rad(X[..., 0])
    lat = torch.deg2rad(X[..., 1])
    position = torch.stack([lat.cos() * lon.cos(), lat.cos() * lon.sin(), lat.sin()], -1)
    return torch.cat([EARTH_RADIUS_KM * position, X[..., 2:]], -1)
