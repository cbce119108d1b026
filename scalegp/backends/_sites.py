"""Expectation propagation (Minka, 2001), with all the sites updated at once.

Each row has a site, a Gaussian observation m with a variance v. Its cavity N(mu, s) is what the
other sites say of its latent value. With the slope a and the curvature b of `log Z` there,

    m = mu + a / b,      v = 1 / b - s

make cavity times site match cavity times likelihood in mean and variance. So any backend that takes
a known noise for each row, and can leave one row out, takes any likelihood.
"""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple, cast

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from scalegp._numerics.linalg import add_diagonal, cholesky
from scalegp._numerics.optimize import Trace
from scalegp._runtime.memory import chunk_rows, spans
from scalegp._runtime.progress import Tick, no_tick
from scalegp._table.pools import Pools
from scalegp._table.rows import Batch
from scalegp._table.scaling import TargetTransform
from scalegp.backends._base import Posterior
from scalegp.backends._exact import DensePosterior, require_dense
from scalegp.backends._lowrank.posterior import WeightPosterior
from scalegp.backends._pooled import Pooled
from scalegp.backends._problem import Prior
from scalegp.backends._state_space.posterior import StatePosterior
from scalegp.backends._vecchia.posterior import EVIDENCE_CONDITIONALS, VecchiaPosterior
from scalegp.likelihoods._base import Likelihood, Outcomes
from scalegp.likelihoods._quadrature import LOG_ROOT_2PI, Average, Normal

# A site's variance stays within these multiples of its cavity's.
_LEAST_VARIANCE = 1e-9
_MOST_VARIANCE = 1e5
# An outlier's curvature is negative, and a site so vague would have a huge value.
_MOST_VARIANCE_OF_OUTLIER = 1e3
_NODES_PER_ROW = 256
# As a share of y's variance. Sharper sites at the start would follow the outliers.
_FIRST_NOISE = 0.1
# Of a weak prior on the logs of the likelihood's parameters. Zeros alone would let them run off.
_LOG_STD = 1.5
# The likelihood's parameters take so many steps in a sweep, on so many rows.
_PARAMETER_ITERATIONS = 3
_PARAMETER_ROWS = 2000
# The share of its way that a site moves in a sweep, at first and at the least.
_DAMPING = 0.9
_LEAST_DAMPING = 0.1
# A row raises its own class and lowers the others, so each difference is corrected twice.
_DAMPING_OF_CLASSES = 0.6
# Sites have settled when a sweep moves the latent means by so many of their stds. The limit grows
# with the number of sites, within this range.
_SETTLED_PER_SITE = 5e-6
_SETTLED = (1e-3, 0.1)
_MOST_SWEEPS = 80
# On very many rows they also end when the leave-one-out score gains less than this, in nats a row.
# For land or sea from a million rows that is after five sweeps, and twenty more gain 0.003 a row.
_MANY_ROWS = 40_000
_LEAST_GAIN_PER_N2 = 2.5e-9
_CAP_ON_LEAST_GAIN = 2.5e-3
_MOST_LEVERAGE = 0.999
_CLEAR_GAIN = 1.5  # standard errors
# In a sweep, Vecchia predicts from this many neighbours, and estimates the trends from about this
# many conditionals. Up to the last number of functions share those out.
_SWEEP_NEIGHBOURS = 30
_SWEEP_CONDITIONALS = 20_000
_MOST_SHARES = 25
_BAND_ROWS = 256


class Sites(NamedTuple):
    """Gaussian observations (n, C) of C latent functions at the inputs X, in internal units.

    They observe the latent value plus the posterior's noise and the row's own `known_noise` (n,).
    """

    X: Tensor
    values: np.ndarray
    variances: np.ndarray
    known_noise: np.ndarray

    @classmethod
    def of_gaussian(cls, rows: Batch, noise: np.ndarray) -> "Sites":
        """Gaussian rows, each with this noise (n,) beside its known one."""
        y, known_noise = rows.y.cpu().numpy(), rows.noise_var.cpu().numpy()
        return cls(rows.X, y[:, None], noise[:, None], known_noise)

    def rows(self) -> list[Batch]:
        """The Gaussian rows of each function."""
        noises = self.variances + self.known_noise[:, None]
        return [
            Batch(self.X, *(torch.from_numpy(column.copy()).to(self.X.device) for column in pair))
            for pair in zip(self.values.T, noises.T, strict=True)
        ]

    def join(self, other: "Sites") -> "Sites":
        arrays = map(np.concatenate, zip(self[1:], other[1:], strict=True))
        return Sites(torch.cat([self.X, other.X]), *arrays)

    def take(self, index: slice | np.ndarray) -> "Sites":
        return Sites(self.X[index], *(array[index] for array in self[1:]))

    @torch.no_grad()
    def cavities(self, functions: list[Pooled], places: slice | np.ndarray = slice(None)) -> Normal:
        """What all the other sites say of the value that each of those at `places` observes."""
        own = self.take(places)
        if isinstance(functions[0].posterior, VecchiaPosterior) and functions[0].some_rows(1):
            moments = _from_neighbours(functions, own, places)
        else:
            moments = [
                torch.stack(one.leave_one_out(None))[:, places]
                if one.some_rows(1)
                else torch.stack(one.leave_one_out(rows))
                for one, rows in zip(functions, own.rows(), strict=True)
            ]
        mean, total = torch.stack(moments, -1).cpu().numpy()
        # The difference loses its last digits where a site says next to nothing.
        return Normal(mean, np.maximum(total - own.variances, 1e-12 * total))


def _from_neighbours(
    functions: list[Pooled], own: Sites, places: slice | np.ndarray
) -> list[Tensor]:
    """Each function's `leave_one_out` (2, q) at the sites `own`. They share their neighbours."""
    first, *others = (cast(VecchiaPosterior, one.posterior) for one in functions)
    pools = functions[0].pools
    labels = (pools.labels if isinstance(pools, Pools) else np.arange(first.count))[places]
    slot_of_label = first.rows.in_given_order()
    # By slot, one row's neighbours are mostly the last one's, and so are still in the cache.
    slots = np.flatnonzero(np.bincount(slot_of_label[labels]))
    by_slot = own.X.new_ones(2, first.count, len(functions))
    by_slot[:, slots] = first.without_own(others, slots)
    moments = by_slot[:, slot_of_label].unbind(-1)
    if pools is None:
        return [of_one[:, places] for of_one in moments]
    each = zip(functions, own.rows(), moments, strict=True)
    return [torch.stack(one.given_the_rest(rows, labels, of_one)) for one, rows, of_one in each]


class Conditioner:
    """Gives the posterior of each latent function, for any sites at the inputs of one `like` them.

    The functions and the sweeps share what depends on the inputs alone: the kernel's matrix, or the
    neighbours. Those stay even under another `prior`.
    """

    def __init__(self, like: Pooled, prior: Prior | None = None) -> None:
        if isinstance(like.posterior, VecchiaPosterior):
            like = Pooled(like.posterior.remembering(), like.pools)
        self.like, self._pools = like, like.pools
        self._prior = prior or like.posterior.prior

    def pooled(self, sites: Sites) -> list[tuple[Batch, Pools | None]]:
        """The rows that the backend sees of each function, and any pools whose means they are."""
        if self._pools is None:
            return [(rows, None) for rows in sites.rows()]
        each = [Pools(rows, self._pools.cell_width) for rows in sites.rows()]
        return [(pools.means(float(self._prior.noise())), pools) for pools in each]

    @cached_property
    def _matrix(self) -> Tensor:
        X = cast(DensePosterior, self.like.posterior).data.X
        require_dense(len(X), X.device, copies=4)
        return torch.cat([self._prior.covariance.matrix(part, X) for part in X.split(_BAND_ROWS)])

    def _given(self, data: Batch, n_functions: int, is_final: bool) -> Posterior:
        like, prior = self.like.posterior, self._prior
        if isinstance(like, DensePosterior):
            factor, jitter = cholesky(add_diagonal(self._matrix, prior.noise_of(data)))
            return DensePosterior(prior, data, factor, jitter)
        if isinstance(like, StatePosterior):
            return StatePosterior.condition(prior, like.axis, data)
        if not isinstance(like, VecchiaPosterior):
            return like.given(data)
        size = EVIDENCE_CONDITIONALS if is_final else _SWEEP_CONDITIONALS
        posterior = like.with_targets(prior, data, size // min(n_functions, _MOST_SHARES))
        if is_final:
            posterior.rows.forget()
            return posterior
        k = max(_SWEEP_NEIGHBOURS, like.counts.likelihood)
        return posterior.predicting_from(k, k, like.multiscale, blend=False)

    @torch.no_grad()
    def __call__(self, sites: Sites, is_final: bool = False) -> list[Pooled]:
        """For a sweep, which leaves out every row and so takes few neighbours; or to be kept."""
        each = self.pooled(sites)
        return [Pooled(self._given(data, len(each), is_final), pools) for data, pools in each]


class Propagation:
    """The sites of some rows, and the likelihood's parameters, as they stand.

    The rows have internal inputs, and all else in the user's units.

    Attributes:
        own_noise: The model's noise, in the user's units, if it belongs to the likelihood. Gaussian
            noise does not: its sites are of the noisy values, and the backend has the noise.
        score: The log probability of each row given the others, summed, at the last sweep.
        change: How far its cavities lay from those of the sweep before, in their stds.
    """

    def __init__(
        self, rows: Batch, target: TargetTransform, likelihood: Likelihood, own_noise: float
    ) -> None:
        self._target = target
        self.outcomes = outcomes = Outcomes.of(rows)
        self.likelihood = self._first_likelihood = likelihood
        self.own_noise = own_noise
        self._values = self._first_values = likelihood.get_params() | {"noise": own_noise}
        self.score = -np.inf
        self._score_of_sites = 0.0
        self.change = np.inf
        self._cavity: Normal | None = None
        self._damping = _DAMPING if likelihood._n_functions == 1 else _DAMPING_OF_CLASSES
        self._logs = np.zeros(len(outcomes.y))
        values, variances = (
            array.reshape(len(array), -1)
            for array in likelihood._pseudo_observations(outcomes, target)
        )
        unit = target.variance_unit
        known_noise = outcomes.noise_var / unit
        if likelihood._has_noise and not likelihood._conjugate:
            # The known noise is then part of the likelihood's own.
            variances = variances + unit * (_FIRST_NOISE + known_noise[:, None])
            known_noise = np.zeros_like(known_noise)
        self.sites = Sites(rows.X, target.forward(values), variances / unit, known_noise)

    def _tilt(
        self, cavity: Normal, rows: Outcomes, likelihood: Likelihood, noise: float
    ) -> Average:
        """At some rows. Their cavity (n, C) and the derivatives are in internal units."""
        target = self._target
        parts = []
        for part in spans(len(rows.y), chunk_rows(_NODES_PER_ROW * cavity.mean.shape[1])):
            mean, variance = cavity.take(part)
            if mean.shape[1] == 1:
                mean, variance = mean[:, 0], variance[:, 0]
            in_user_units = Normal(target.inverse(mean), variance * target.variance_unit)
            parts.append(likelihood._tilt(rows.take(part), in_user_units, noise))
        logs, slope, curvature = map(np.concatenate, zip(*parts, strict=True))
        shape = len(rows.y), -1
        slope, curvature = slope * target.scale, curvature * target.variance_unit
        return Average(logs, slope.reshape(shape), curvature.reshape(shape))

    def learn_parameters(self, cavity: Normal, names: list[str]) -> None:
        """Those of the likelihood, and "noise" for `own_noise`, by the leave-one-out score."""
        n_rows = len(cavity.mean)
        rows = np.arange(0, n_rows, max(n_rows // _PARAMETER_ROWS, 1))
        unit = self._target.variance_unit
        ranges = {name: (n.least, n.most) for name, n in self.likelihood._parameters.items()}
        ranges["noise"] = (1e-8 * unit, 1e4 * unit)
        typical_y = float(np.abs(self.outcomes.y).mean()) or 1.0

        def at(logs: np.ndarray) -> tuple[Likelihood, float]:
            changed = dict(zip(names, np.exp(logs).tolist(), strict=True))
            noise = changed.pop("noise", self.own_noise)
            return self._first_likelihood._stepped(changed, typical_y), noise

        start = np.log([self._values[name] for name in names])
        centre = np.log([self._first_values[name] for name in names])

        def loss(logs: np.ndarray) -> float:
            score = self._tilt(cavity.take(rows), self.outcomes.take(rows), *at(logs)).value.mean()
            return float(np.square((logs - centre) / _LOG_STD).sum() / 2 / n_rows - score)

        lower, upper = np.log([ranges[name] for name in names]).T
        # The cavities hold only near the present values.
        bounds = zip((start - 1).clip(lower, upper), (start + 1).clip(lower, upper), strict=True)
        options = {"maxiter": _PARAMETER_ITERATIONS, "eps": 1e-5, "gtol": 1e-3, "ftol": 1e-4}
        found = minimize(loss, start, method="L-BFGS-B", bounds=list(bounds), options=options)
        self._values = dict(zip(names, np.exp(found.x), strict=True))
        self.likelihood, self.own_noise = at(found.x)

    def _log_evidence(self, functions: list[Pooled]) -> float:
        """In internal units, from the functions that gave the last sweep its cavities.

        It is that of the sites, with each row's own `log Z` in place of its site's.
        """
        gaussian = sum(function.log_evidence for function in functions)
        score = self.score - self._target.log_jacobian(len(self.outcomes.y))
        return gaussian - self._score_of_sites + score

    def sweep(self, cavity: Normal) -> None:
        """Move every site part of the way to where these cavities put it."""
        logs, slope, curvature = self._tilt(cavity, self.outcomes, self.likelihood, self.own_noise)
        most = _MOST_VARIANCE_OF_OUTLIER if self.likelihood._heavy_tailed else _MOST_VARIANCE
        curvature = (curvature * cavity.variance).clip(1 / most, 1 - _LEAST_VARIANCE)
        precision = curvature / (1 - curvature) / cavity.variance
        pull = precision * (cavity.mean + slope * cavity.variance / curvature)

        variance = cavity.variance + self.sites.variances
        misfit = (self.sites.values - cavity.mean) ** 2 / variance
        self._score_of_sites = -float((misfit / 2 + np.log(variance) / 2 + LOG_ROOT_2PI).sum())
        old_precision = 1 / self.sites.variances
        old_pull = old_precision * self.sites.values
        # The first sites of classes know nothing of the kernel's scale, and would linger.
        share = 1.0 if self.score == -np.inf and cavity.mean.shape[1] > 1 else self._damping
        precision = old_precision + share * (precision - old_precision)
        pull = old_pull + share * (pull - old_pull)
        self.sites = self.sites._replace(values=pull / precision, variances=1 / precision)

        if self._cavity is not None:
            moves = (cavity.mean - self._cavity.mean) ** 2 / cavity.variance
            stretches = np.log(cavity.variance / self._cavity.variance) ** 2 / 4
            self.change = float(np.sqrt(np.mean(moves + stretches)))
            if cavity.mean.shape[1] > 1:
                # The cavities of far classes drift on and on, to no effect on any probability.
                self.change = min(self.change, float(np.sqrt(np.mean((logs - self._logs) ** 2))))
        self._logs = logs
        self.score = float(logs.sum())
        self._cavity = cavity

    def is_clearly_better(self, new: Pooled, old: Pooled, n_rows: int) -> bool:
        """Whether `new` has the better leave-one-out means of the first function, at some rows.

        All else is as at the last sweep.
        """
        assert self._cavity is not None
        sites = self.sites
        rows = np.arange(0, len(sites.X), max(len(sites.X) // n_rows, 1))
        first = sites._replace(values=sites.values[:, :1], variances=sites.variances[:, :1])
        cavity, outcomes, scores = self._cavity.take(rows), self.outcomes.take(rows), []
        for function in (new, old):
            cavity.mean[:, :1] = first.cavities([function], rows).mean
            scores.append(self._tilt(cavity, outcomes, self.likelihood, self.own_noise).value)
        gains = scores[0] - scores[1]
        return bool(gains.mean() > _CLEAR_GAIN * gains.std() / np.sqrt(len(rows)))

    def calm(self) -> None:
        """Take shorter steps, as sites that all move at once can overshoot together."""
        self._damping = max(0.7 * self._damping, _LEAST_DAMPING)

    def _settles(self, cavity: Normal) -> bool:
        """Sweep once, and say whether the sites have come to stay."""
        last_change, last_score = self.change, self.score
        self.sweep(cavity)
        if self.change > last_change:
            self.calm()
        n_rows = len(self.outcomes.y)
        least_gain = n_rows * min(_LEAST_GAIN_PER_N2 * n_rows, _CAP_ON_LEAST_GAIN)
        # Deep inside a class the cavities drift on and on, to no effect on any probability.
        has_levelled = n_rows > _MANY_ROWS and abs(self.score - last_score) < least_gain
        tolerance = float(np.clip(_SETTLED_PER_SITE * self.sites.values.size, *_SETTLED))
        return self.change < tolerance or has_levelled

    def settle(
        self,
        condition: Callable[[Sites], list[Pooled]],
        tick: Tick = no_tick,
        affordable: float = np.inf,
    ) -> Trace:
        """Sweep until the sites stay, or `affordable` times. The history is of the log evidence."""
        history = []
        self.change, self._cavity = np.inf, None
        for _ in range(_MOST_SWEEPS):
            functions = condition(self.sites)
            has_settled = self._settles(self.sites.cavities(functions))
            history.append(self._log_evidence(functions))
            tick(1)
            if has_settled or len(history) >= affordable:
                return Trace(history)
        return Trace(history, converged=self.change < _SETTLED[1])

    @torch.no_grad()
    def recover(self, posteriors: list[WeightPosterior]) -> Normal:
        """Find the sites that these training rows left in posteriors of weights; and the cavities.

        With the posteriors held, a cavity is the marginal less the site, and gives the site again.
        """
        parts = torch.stack([posterior.parts(self.sites.X) for posterior in posteriors], 2)
        mean, of_weights, missed = parts.cpu().numpy()
        linear = posteriors[0].linear
        noise = float(linear.prior.noise()) + self.sites.known_noise[:, None]
        beside_site = noise + missed * linear.absorbs

        def cavities() -> Normal:
            # No row can have told the weights more than they know.
            variances = np.maximum(self.sites.variances, of_weights / _MOST_LEVERAGE - beside_site)
            self.sites = self.sites._replace(variances=variances)
            shrinkage = 1 - of_weights / (variances + beside_site)
            values = self.sites.values
            variance = of_weights / shrinkage + missed + noise
            return Normal(values - (values - mean) / shrinkage, variance)

        # Sites that say little leave cavities that are the marginals.
        vague = _MOST_VARIANCE * (of_weights + missed)
        self.sites = self.sites._replace(values=mean, variances=vague)
        self._damping = _DAMPING / 2
        for _ in range(_MOST_SWEEPS):
            if self._settles(cavities()):
                break
        return cavities()
