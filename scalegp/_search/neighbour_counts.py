"""How many neighbours Vecchia predicts from. That is a tolerance, and needs no targets.

More neighbours move the mean, in the mean square, by just the latent variance that they remove. So
they are doubled until little is left to remove: among the rows, and then in the gaps of a map.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from scalegp.backends import Vecchia
from scalegp.backends._vecchia.posterior import VecchiaPosterior

COUNTS = (30, 60, 120, 240)
# Twice the neighbours take up to eight times the work. So fewer will do, if they leave at most this
# share more of the latent variance than the most do, and this share more of an observation's.
_OF_LATENT = 0.15
_OF_OBSERVED = 0.015
# Far rows lean on the kernel's long range, which real data bear out least, so they must gain more.
_WORTH_THINNING = 0.05
_PROBED_POINTS = 200
# Gaps are sought in the rows' box, grown by this share on each side.
_BOX_MARGIN = 0.05


def _log_variances(posterior: VecchiaPosterior, X: Tensor, neighbours: np.ndarray) -> np.ndarray:
    """Of the latent function and of an observation, each averaged over the points X (q, d)."""
    latent = posterior.kriging.at(X, neighbours).variance.clamp_min(0).mean()
    noise = posterior.prior.noise_of(posterior.some_rows(_PROBED_POINTS)).mean()
    return np.log([float(latent) + 1e-30, float(latent + noise) + 1e-30])


def _among_rows(posterior: VecchiaPosterior, k: int) -> np.ndarray:
    rows = posterior.rows
    slots = np.arange(0, rows.count, max(rows.count // _PROBED_POINTS, 1))
    neighbours = rows.outside(slots, k, multiscale=rows.is_shared)
    return _log_variances(posterior, rows.data.X[slots], neighbours)


def _at_points(posterior: VecchiaPosterior, X: Tensor, multiscale: bool, k: int) -> np.ndarray:
    neighbours = posterior.rows.nearest(X, min(k, posterior.count), multiscale=multiscale)
    return _log_variances(posterior, X, neighbours)


def _enough(log_variances: Callable[[int], np.ndarray], fewest: int) -> int:
    """The first count from `fewest` on that does nearly as well as the most."""
    allowed = log_variances(COUNTS[-1]) + np.array([_OF_LATENT, _OF_OBSERVED])
    counts = (k for k in COUNTS[:-1] if k >= fewest and (log_variances(k) <= allowed).all())
    return next(counts, COUNTS[-1])


@torch.no_grad()
def last_gain(posterior: VecchiaPosterior) -> float:
    """What the last doubling removes among the rows, in multiples of what is worth a doubling."""
    fewer, most = (_among_rows(posterior, k) for k in COUNTS[-2:])
    return float(((fewer - most) / [_OF_LATENT, _OF_OBSERVED]).max())


def _points_in_gaps(posterior: VecchiaPosterior, n_near: int) -> Tensor:
    """Random points in and just around the box of the rows, less those that lie among rows."""
    rows = posterior.rows
    lowest, highest = rows.data.X.aminmax(dim=0)
    shape = 10 * _PROBED_POINTS, len(lowest)
    shares = np.random.default_rng([rows.seed, 7]).uniform(-_BOX_MARGIN, 1 + _BOX_MARGIN, shape)
    X = posterior.prior.scaling.project(lowest + (highest - lowest) * lowest.new_tensor(shares))
    points = rows.locate(X)
    is_in_gap = rows.gap_ratios(points, rows.closest(points, n_near)) > posterior.gap_ratio
    return X[np.flatnonzero(is_in_gap)[:_PROBED_POINTS]]


@torch.no_grad()
def choose_neighbours(
    posterior: VecchiaPosterior, given: Vecchia, is_map: bool
) -> tuple[VecchiaPosterior, list[str]]:
    """The posterior with enough neighbours, and that in words. `given` are the user's settings."""
    most, is_shared = COUNTS[-1], posterior.rows.is_shared
    n_near = most
    if posterior.count > 2 * most:
        n_near = _enough(partial(_among_rows, posterior), COUNTS[0])

    multiscale = is_shared if given.multiscale is None else bool(given.multiscale)
    n_in_gaps = given.n_gap_neighbors or n_near
    X = _points_in_gaps(posterior, n_near) if is_map else None
    if X is not None and len(X):
        if given.multiscale is None and not is_shared:
            near, far = (_at_points(posterior, X, thinned, most) for thinned in (False, True))
            multiscale = bool(near[0] - far[0] > _WORTH_THINNING)
        if given.n_gap_neighbors is None:
            n_in_gaps = _enough(partial(_at_points, posterior, X, multiscale), n_near)
    n_in_gaps = max(n_near, n_in_gaps)
    blend = is_map if given.blend is None else bool(given.blend)
    why = f"{n_near} prediction neighbours, and {n_in_gaps} in gaps, by the variance they remove."
    return posterior.predicting_from(n_near, n_in_gaps, multiscale, blend), [why]
