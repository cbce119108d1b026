"""Expectation propagation (Minka, 2001), with all the sites updated at once.

Each row has a site, a Gaussian observation m with a variance v. Its cavity N(mu, s) is what the
other sites say of its latent value. With the slope a and the curvature b of `log Z` there,

    m = mu + a / b,      v = 1 / b - s

make cavity times site match cavity times likelihood in mean and variance. So any backend that
takes a known noise for each row, and can leave one row out, takes any likelihood.
"""

from dataclasses import replace

import numpy as np
from scipy.optimize import minimize

from scalegp._data.rows import ArrayRows
from scalegp._runtime.memory import chunk_rows, spans
from scalegp._selection import thresholds
from scalegp.backends._posterior import Posterior
from scalegp.backends._problem import Problem
from scalegp.backends._stand_ins import Sites
from scalegp.likelihoods import Gaussian
from scalegp.likelihoods._base import Likelihood, ObservationModel, Outcomes
from scalegp.likelihoods._quadrature import LOG_ROOT_2PI, Average, Normal

# A site's variance stays within these multiples of its cavity's.
_LEAST_VARIANCE = 1e-9
_MOST_VARIANCE = 1e5
# An outlier's curvature is negative, and a site so vague would have a huge value.
_MOST_VARIANCE_OF_OUTLIER = 1e3
_NODES_A_ROW = 256
# As a share of y's variance. Sharper sites at the start would follow the outliers.
_FIRST_NOISE = 0.1
# Of a weak prior on the logs of the likelihood's parameters. Zeros alone would let them run off.
_LOG_STD = 1.5


class Propagation:
    """The sites of one problem's rows, and the likelihood's parameters, as they stand.

    Attributes:
        own_noise: The model's noise, in the user's units, if it belongs to the likelihood. Gaussian
            noise does not: its sites are of the noisy values, and the backend has the noise.
        score: The log probability of each row given the others, summed, at the last sweep.
        change: How far its cavities lay from those of the sweep before, in their stds.
    """

    def __init__(
        self, problem: Problem, outcomes: Outcomes, likelihood: Likelihood, own_noise: float
    ) -> None:
        self._problem = problem
        self._target = target = problem.scaling.target
        self.outcomes = outcomes
        self.likelihood = likelihood
        self.own_noise = own_noise
        self._first_values = likelihood.get_params() | {"noise": own_noise}
        self.score = -np.inf
        self._score_of_sites = 0.0
        self.change = np.inf
        self._cavity: Normal | None = None
        self._damping = thresholds.SITE_DAMPING
        values, variances = (
            array.reshape(len(array), -1)
            for array in likelihood._pseudo_observations(outcomes, target)
        )
        if likelihood._has_noise and not likelihood._conjugate:
            variances = variances + _FIRST_NOISE * target.variance_unit + outcomes.known[:, None]
        known_noise = outcomes.known * likelihood._conjugate / target.variance_unit
        self.sites = Sites(
            problem.data.X, target.forward(values), variances / target.variance_unit, known_noise
        )

    def problems(self, noise: float | None) -> list[Problem]:
        """The Gaussian problem of each latent function. `noise` is as for `Problem`."""
        gaussian = ObservationModel(Gaussian(), self._target)
        every_rows = map(self.sites.rows, range(self.sites.values.shape[1]))
        return [
            replace(self._problem, rows=ArrayRows.of(rows), observations=gaussian, noise=noise)
            for rows in every_rows
        ]

    def _tilt(
        self, cavity: Normal, rows: np.ndarray, likelihood: Likelihood, noise: float
    ) -> Average:
        """At some rows. The cavity (n, C) and the derivatives are in internal units."""
        target = self._target
        parts = []
        for part in spans(len(rows), chunk_rows(_NODES_A_ROW * cavity.mean.shape[1])):
            mean, variance = cavity.take(rows[part])
            if mean.shape[1] == 1:
                mean, variance = mean[:, 0], variance[:, 0]
            in_user_units = Normal(target.inverse(mean), variance * target.variance_unit)
            parts.append(likelihood._tilt(self.outcomes.take(rows[part]), in_user_units, noise))
        logs, slope, curvature = map(np.concatenate, zip(*parts, strict=True))
        shape = len(rows), -1
        slope, curvature = slope * target.scale, curvature * target.variance_unit
        return Average(logs, slope.reshape(shape), curvature.reshape(shape))

    def learn_numbers(self, cavity: Normal, names: list[str]) -> None:
        """Those of the likelihood, and "noise" for `own_noise`, by the leave-one-out score."""
        n_rows = len(cavity.mean)
        rows = np.arange(0, n_rows, max(n_rows // thresholds.NUMBER_ROWS, 1))
        unit = self._target.variance_unit
        ranges = {name: (n.least, n.most) for name, n in self.likelihood._parameters.items()}
        ranges["noise"] = (1e-8 * unit, 1e4 * unit)
        values = self.likelihood.get_params() | {"noise": self.own_noise}

        def at(logs: np.ndarray) -> tuple[Likelihood, float]:
            changed = values | dict(zip(names, np.exp(logs).tolist(), strict=True))
            noise = changed.pop("noise")
            return type(self.likelihood)(**changed), noise

        start = np.log([values[name] for name in names])
        centre = np.log([self._first_values[name] for name in names])

        def loss(logs: np.ndarray) -> float:
            score = self._tilt(cavity, rows, *at(logs)).value.mean()
            return float(np.square((logs - centre) / _LOG_STD).sum() / 2 / n_rows - score)

        lower, upper = np.log([ranges[name] for name in names]).T
        # The cavities hold only near the present values.
        bounds = zip((start - 1).clip(lower, upper), (start + 1).clip(lower, upper), strict=True)
        options = {"maxiter": thresholds.NUMBER_ITERATIONS, "eps": 1e-5, "gtol": 1e-3}
        found = minimize(loss, start, method="L-BFGS-B", bounds=list(bounds), options=options)
        self.likelihood, self.own_noise = at(found.x)

    def log_evidence(self, posteriors: list[Posterior]) -> float:
        """Of y in the user's units, from the posteriors that gave the last sweep its cavities.

        It is that of the sites, with each row's own `log Z` in place of its site's.
        """
        gaussian = sum(posterior.log_evidence for posterior in posteriors)
        return gaussian - self._score_of_sites + self.score

    def sweep(self, cavity: Normal) -> None:
        """Move every site part of the way to where these cavities put it."""
        n_rows = len(cavity.mean)
        logs, slope, curvature = self._tilt(
            cavity, np.arange(n_rows), self.likelihood, self.own_noise
        )
        most = _MOST_VARIANCE_OF_OUTLIER if self.likelihood._heavy_tailed else _MOST_VARIANCE
        curvature = (curvature * cavity.variance).clip(1 / most, 1 - _LEAST_VARIANCE)
        precision = curvature / (1 - curvature) / cavity.variance
        pull = precision * (cavity.mean + slope * cavity.variance / curvature)

        variance = cavity.variance + self.sites.variances
        misfit = (self.sites.values - cavity.mean) ** 2 / variance
        self._score_of_sites = -float((misfit / 2 + np.log(variance) / 2 + LOG_ROOT_2PI).sum())
        old_precision = 1 / self.sites.variances
        old_pull = old_precision * self.sites.values
        precision = old_precision + self._damping * (precision - old_precision)
        pull = old_pull + self._damping * (pull - old_pull)
        self.sites = self.sites._replace(values=pull / precision, variances=1 / precision)

        if self._cavity is not None:
            moves = (cavity.mean - self._cavity.mean) ** 2 / cavity.variance
            stretches = np.log(cavity.variance / self._cavity.variance) ** 2 / 4
            self.change = float(np.sqrt(np.mean(moves + stretches)))
        self.score = float(logs.sum())
        self._cavity = cavity

    def calm(self) -> None:
        """Take shorter steps, as sites that all move at once can overshoot together."""
        self._damping = max(0.7 * self._damping, thresholds.LEAST_DAMPING)
