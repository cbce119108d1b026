"""Predictions without seams, deep in a gap.

There the nearest rows all lie on one shore, and change to another all at once. So a point takes the
neighbours of each corner a of the triangle around it, in a fixed lattice, and blends the results:

    mean(x) = sum_a w_a(x) mean(x | N_a),      and likewise the variance

The weights w are barycentric, and fall to 0 where a corner is dropped. The lattice's spacing grows
with the distance from the rows, in powers of two, between which the result is blended too. Points
that share a corner share its factorisation.
"""

import numpy as np
import torch
from torch import Tensor

from scalegp._numerics.grid import label_rows
from scalegp._numerics.linalg import solve_lower
from scalegp._runtime.memory import spans
from scalegp.backends._trend_estimate import trend_and_target
from scalegp.backends._vecchia.kriging import Kriging
from scalegp.backends._vecchia.neighbours import Neighbourhood

MOST_AXES = 3
# A point is deep in a gap if its nearest neighbour is over this share of the way to its farthest.
# Beside a straight shore, that is some five rows' spacings out, and seams show from ten.
DEEP_RATIO = 0.65
# The spacing, as a share of the distance to that farthest neighbour. On satellite temperatures and
# on made-up holes, anything from 0.25 to 1 leaves the error as it is without blending.
_SPACING = 0.7
_CORNERS_AT_ONCE = 16
_POINTS_AT_ONCE = 256


def _simplex(points: Tensor, spacing: Tensor) -> tuple[Tensor, Tensor]:
    """The corners (q, d + 1, d) around points (q, d) in Kuhn's triangulation, and their weights."""
    scaled = points / spacing[:, None]
    origin = scaled.detach().floor()
    fractions, axes = (scaled - origin).sort(dim=1, descending=True)
    steps = torch.nn.functional.one_hot(axes, points.shape[1]).cumsum(1)
    corners = origin[:, None] + torch.nn.functional.pad(steps, (0, 0, 1, 0))
    ones = fractions.new_ones(len(points), 1)
    return corners * spacing[:, None, None], -fractions.diff(prepend=ones, append=0 * ones)


def _corners(points: Tensor, reach: Tensor) -> tuple[Tensor, Tensor]:
    """Those of two lattices, for points whose farthest neighbours are `reach` (q,) away."""
    level = torch.log2(_SPACING * reach)
    finer = level.detach().floor()
    coarser_share = (level - finer)[:, None]
    fine, fine_weights = _simplex(points, 2**finer)
    coarse, coarse_weights = _simplex(points, 2 ** (finer + 1))
    weights = [(1 - coarser_share) * fine_weights, coarser_share * coarse_weights]
    return torch.cat([fine, coarse], 1), torch.cat(weights, 1)


def _from_shared(kriging: Kriging, X: Tensor, neighbours: np.ndarray) -> Tensor:
    """The mean and the variance (b, p, 2) at points X (b, p, d), from neighbours (b, k)."""
    prior, evidence = kriging.prior, kriging.evidence
    with torch.no_grad():
        factors = kriging.factors(neighbours)
        columns = trend_and_target(prior, kriging.data.take(neighbours.ravel()))
        whitened = solve_lower(factors, columns.unflatten(0, neighbours.shape))
    moments = []
    for part in spans(X.shape[1], _POINTS_AT_ONCE):
        points = X[:, part]
        explained = solve_lower(
            factors, prior.covariance.matrix(kriging.data.X[neighbours], points)
        )
        kriged = explained.mT @ whitened
        missed = prior.trend(points) - kriged[..., :-1]
        of_trend = solve_lower(evidence.trend_factor, missed.mT).square().sum(1)
        variance = prior.covariance.diagonal(points) - explained.square().sum(1) + of_trend
        moments.append(
            torch.stack([kriged[..., -1] + missed @ evidence.coefficients, variance], -1)
        )
    return torch.cat(moments, 1)


def blended(
    kriging: Kriging, rows: Neighbourhood, X: Tensor, near: np.ndarray, k: int, multiscale: bool
) -> tuple[Tensor, Tensor]:
    """The mean and variance (q,) at X (q, d), whose usual neighbours are `near`. A corner has k."""
    points = rows.metric(X)
    reach = (points.new_tensor(rows.points[near]) - points[:, None]).norm(dim=2).amax(1)
    corners, weights = _corners(points, reach)
    places = corners.flatten(0, 1).cpu().numpy()
    labels = label_rows(places + 0.0)
    # Each use is one corner of one point. They are listed corner by corner.
    uses = labels.argsort(kind="stable")
    counts = np.bincount(labels)
    starts = counts.cumsum() - counts
    neighbours = rows.around(places[uses[starts]], k, multiscale)

    results, done = [], []
    # Corners with as many uses go together, so that little is padded.
    by_count = counts.argsort(kind="stable")
    for part in spans(len(counts), _CORNERS_AT_ONCE):
        batch = by_count[part]
        turns = np.arange(counts[batch].max())
        is_real = turns < counts[batch, None]
        padded = uses[starts[batch, None] + turns * is_real]
        moments = _from_shared(kriging, X[padded // weights.shape[1]], neighbours[batch])
        results.append(moments.flatten(0, 1)[np.flatnonzero(is_real)])
        done.append(padded[is_real])
    moments = torch.cat(results)[np.concatenate(done).argsort()].unflatten(0, weights.shape)
    mean, variance = (weights[..., None] * moments).sum(1).unbind(1)
    return mean, variance
