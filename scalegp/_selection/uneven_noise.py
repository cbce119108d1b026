"""Where it is the noise that changes from place to place, the mean should trust calm rows more.

Each row is given the noise that local error bars find at its place, and the rows are conditioned on
again (after Kersting and others, 2007). That stays if it predicts left-out rows better. It does not
where the function itself is rougher, as the extra noise then smooths real detail away.
"""

from dataclasses import replace

import numpy as np
import torch

from scalegp._data.rows import ArrayRows, Batch
from scalegp._numerics.scores import t_log_density
from scalegp._runtime.progress import Progress
from scalegp._selection import thresholds
from scalegp._selection.fitting import fit_backend
from scalegp._selection.local_scale import LocalScale
from scalegp.backends import Vecchia
from scalegp.backends._base import Backend
from scalegp.backends._pooled import Pooled
from scalegp.backends._prior import Prior
from scalegp.backends._problem import Problem
from scalegp.backends._pseudo_observations import PseudoObservations
from scalegp.backends._sites import Sites


def _held(problem: Problem, backend: Backend, prior: Prior, rows: Batch, noise: float) -> Pooled:
    held = replace(
        problem,
        rows=ArrayRows.of(rows),
        kernel=prior.kernel,
        noise=noise,
        optimize=False,
        n_restarts=0,
        progress=Progress(),
    )
    return fit_backend(held, backend).pseudo.functions[0]


def _tried(
    problem: Problem, backend: Backend, plain: Pooled, local: LocalScale
) -> tuple[PseudoObservations, float]:
    """With a noise for each row, and what that adds to the leave-one-out score.

    The evidence stays that of an even noise.
    """
    prior, rows = plain.posterior.prior, plain.training_rows
    assert rows is not None
    y, known = rows.y.cpu().numpy(), rows.noise_var.cpu().numpy()
    mean, variance = (values.cpu().numpy() for values in plain.leave_one_out(None))
    points = prior.covariance.coordinates(rows.X).cpu().numpy()
    std_ratio, df, _ = local.at(points, mean, np.sqrt(variance), "others")
    sites = Sites.of_gaussian(rows, float(prior.noise()) * std_ratio**2)
    inner = _held(problem, backend, prior, sites.rows()[0], noise=0.0)
    cavity = sites.cavities([inner])

    def score(mean: np.ndarray, variance: np.ndarray) -> float:
        scale = np.sqrt(variance * (1 - 2 / df))
        return float((t_log_density((y - mean) / scale, df) - np.log(scale)).sum())

    before = score(mean, (variance - known) * std_ratio**2 + known)
    after = score(cavity.mean[:, 0], (cavity.variance + sites.variances)[:, 0])
    pseudo = PseudoObservations(prior, [inner], plain.log_evidence, rows=rows, sites=sites)
    return pseudo, after - before


def _fails_a_quick_try(
    problem: Problem, backend: Backend, prior: Prior, rows: Batch, local: LocalScale
) -> bool:
    """Leaving out every row twice takes long with many neighbours, so few are tried first."""
    few = thresholds.HELD_OUT_NEIGHBOURS
    if not isinstance(backend, Vecchia) or len(rows.y) <= thresholds.EXACT_UP_TO:
        return False
    if (backend.n_predict_neighbors or 0) <= few:
        return False
    quick = backend._resized(few)
    plain = _held(problem, quick, prior, rows, float(prior.noise.in_user_units()))
    return _tried(problem, quick, plain, local)[1] < 0


@torch.no_grad()
def reweighted(
    problem: Problem, backend: Backend, pseudo: PseudoObservations, local: LocalScale
) -> tuple[PseudoObservations, LocalScale, list[str]]:
    """The better posterior, the error bars that go with it, and any change in words."""
    unchanged: tuple[PseudoObservations, LocalScale, list[str]] = pseudo, local, []
    (plain,), posterior = pseudo.functions, pseudo.posterior
    rows = plain.training_rows if plain.count <= thresholds.REWEIGHTED_UP_TO else None
    if rows is None:
        return unchanged
    noise = float(posterior.prior.noise())
    some = rows.X[:: max(len(rows.y) // 100, 1)]
    if noise < float(posterior.marginals(some)[1].mean()) or noise < thresholds.FREE_OF_NOISE:
        return unchanged
    if _fails_a_quick_try(problem, backend, posterior.prior, rows, local):
        return unchanged
    changed, gain = _tried(problem, backend, plain, local)
    if gain < thresholds.CLEAR_WIN:
        return unchanged
    why = f"as that raises the leave-one-out score by {gain:,.0f} nats"
    return changed, replace(local, is_noise=True), [f"Rows count by their local noise, {why}."]
