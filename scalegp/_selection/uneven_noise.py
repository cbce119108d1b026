"""Where it is the noise that changes from place to place, the mean should trust calm rows more.

Each row is given the noise that local error bars find at its place, and the rows are conditioned on
again (after Kersting and others, 2007). That stays if it predicts left-out rows better. It does not
where the function itself is rougher, as the extra noise then smooths real detail away.
"""

from dataclasses import replace

import numpy as np
import torch

from scalegp._data.rows import ArrayRows
from scalegp._runtime.progress import Progress
from scalegp._selection import thresholds
from scalegp._selection.fitting import fit_backend
from scalegp._selection.local_scale import LocalScale
from scalegp.backends._base import Backend
from scalegp.backends._posterior import Posterior
from scalegp.backends._problem import Problem
from scalegp.backends._stand_ins import ReweightedPosterior, Sites
from scalegp.likelihoods._local import t_log_density


@torch.no_grad()
def reweighted(
    problem: Problem, backend: Backend, posterior: Posterior, local: LocalScale
) -> tuple[Posterior, LocalScale, list[str]]:
    """The better posterior, the error bars that go with it, and any change in words."""
    rows = posterior.training_rows
    if rows is None or posterior.count > thresholds.REWEIGHTED_UP_TO:
        return posterior, local, []
    prior = posterior.prior
    y, known = rows.y.cpu().numpy(), rows.noise_var.cpu().numpy()
    noise = float(prior.noise())
    some = rows.X[:: max(len(y) // 100, 1)]
    if noise < float(posterior.marginals(some)[1].mean()) or noise < thresholds.FREE_OF_NOISE:
        return posterior, local, []

    mean, variance = (values.cpu().numpy() for values in posterior.leave_one_out(None))
    points = prior.covariance.coordinates(rows.X).cpu().numpy()
    std_ratio, df, _ = local.at(points, mean, np.sqrt(variance), are_rows=True)
    sites = Sites(rows.X, y[:, None], noise * std_ratio[:, None] ** 2, known)
    held = replace(
        problem,
        rows=ArrayRows.of(sites.rows(0)),
        kernel=prior.kernel,
        noise=0.0,
        optimize=False,
        n_restarts=0,
        progress=Progress(),
    )
    inner = fit_backend(held, backend).posterior
    cavity = sites.cavities([inner])

    def score(mean: np.ndarray, variance: np.ndarray) -> float:
        scale = np.sqrt(variance * (1 - 2 / df))
        return float((t_log_density((y - mean) / scale, df) - np.log(scale)).sum())

    before = score(mean, (variance - known) * std_ratio**2 + known)
    after = score(cavity.mean[:, 0], (cavity.variance + sites.variances)[:, 0])
    if after < before + thresholds.CLEAR_WIN:
        return posterior, local, []
    gain = f"as that raises the leave-one-out score by {after - before:,.0f} nats"
    changed = ReweightedPosterior(prior, inner, sites, posterior.log_evidence)
    return changed, replace(local, is_noise=True), [f"Rows count by their local noise, {gain}."]
