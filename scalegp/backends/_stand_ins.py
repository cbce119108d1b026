"""Gaussian posteriors, given a stand-in (a site) for each row, that answer for the rows."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from scalegp._data.rows import ArrayRows, Batch, Rows
from scalegp._data.samples import places_of
from scalegp._evaluation.folds import Folds
from scalegp.backends._posterior import Posterior, State
from scalegp.backends._prior import Prior
from scalegp.backends._wrapper import Wrapper
from scalegp.likelihoods._base import Outcomes
from scalegp.likelihoods._quadrature import Normal


class Sites(NamedTuple):
    """Gaussian observations (n, C) of C latent functions at the inputs X, in internal units.

    `known_noise` (n,) is the rows' own, where the sites are of the noisy values.
    """

    X: Tensor
    values: np.ndarray
    variances: np.ndarray
    known_noise: np.ndarray

    def rows(self, function: int) -> Batch:
        columns = self.values[:, function], self.variances[:, function] + self.known_noise
        return Batch(self.X, *(torch.from_numpy(c.copy()).to(self.X.device) for c in columns))

    @torch.no_grad()
    def cavities(self, posteriors: list[Posterior]) -> Normal:
        """What all the other sites say of the value that each one observes, (n, C)."""
        means, variances = [], []
        for function, posterior in enumerate(posteriors):
            rows = None if posterior.training_rows else self.rows(function)
            mean, variance = posterior.leave_one_out(rows)
            means.append(mean.cpu().numpy())
            variances.append(variance.cpu().numpy())
        total = np.column_stack(variances)
        # The difference loses its last digits where a site says next to nothing.
        return Normal(np.column_stack(means), np.maximum(total - self.variances, 1e-12 * total))


class _OfSites(Wrapper):
    """`prior` has the model's noise, which is not always that of the `posteriors`."""

    def __init__(
        self, prior: Prior, posteriors: list[Posterior], sites: Sites, log_evidence: float
    ) -> None:
        super().__init__(posteriors[0])
        self.prior = prior
        self.posteriors = posteriors
        self.sites = sites
        self.count = len(sites.X)
        self.log_evidence = log_evidence

    def leave_one_out(self, rows: Batch | None) -> tuple[Tensor, Tensor]:
        """The latent moments are the cavities. The variance has the rows' noise added, as ever."""
        every_row = self.training_rows
        assert every_row is not None
        cavities = self.sites.cavities(self.posteriors)
        noise_within = float(self.inner.prior.noise()) + self.sites.known_noise
        moments = cavities.mean[:, 0], cavities.variance[:, 0] - noise_within
        mean, variance = (torch.from_numpy(values).to(every_row.y) for values in moments)
        places = slice(None) if rows is None else places_of(rows, every_row)
        return mean[places], (variance + self.prior.noise_of(every_row))[places]

    def held_out(self, data: Batch, folds: Folds, predicted: np.ndarray) -> tuple[Tensor, Tensor]:
        """The sites of the remaining rows stay as they are."""
        return self.inner.held_out(self.sites.rows(0), folds, predicted)

    def state(self) -> State:
        return {
            "posteriors": {str(c): each.state() for c, each in enumerate(self.posteriors)},
            "noise": float(self.inner.prior.noise.in_user_units()),
            "sites": self.sites._asdict(),
            "log_evidence": self.log_evidence,
        }


class StandInPosterior(_OfSites):
    """The sites are those of expectation propagation, and `outcomes` what they stand for."""

    def __init__(
        self,
        prior: Prior,
        posteriors: list[Posterior],
        sites: Sites,
        outcomes: Outcomes,
        log_evidence: float,
    ) -> None:
        super().__init__(prior, posteriors, sites, log_evidence)
        self.outcomes = outcomes

    def latent_marginals(self, X: Tensor) -> tuple[Tensor, Tensor]:
        means, variances = zip(*(each.marginals(X) for each in self.posteriors), strict=True)
        return torch.stack(means, -1), torch.stack(variances, -1).clamp_min(0)

    @property
    def training_rows(self) -> Batch:
        X = self.sites.X
        y, known = (torch.from_numpy(values).to(X.device) for values in self.outcomes[:2])
        target = self.prior.scaling.target
        return Batch(X, target.forward(y), known / target.variance_unit)

    def update(self, rows: Rows) -> Posterior:
        raise ValueError(
            'partial_fit needs likelihood="gaussian", and rows that are not censored. Call fit on '
            "all the rows instead; warm_start=True makes that quicker."
        )

    def state(self) -> State:
        return super().state() | {"outcomes": self.outcomes._asdict()}


class ReweightedPosterior(_OfSites):
    """Each site is its own row, with a noise of its own. The evidence is that of an even noise."""

    def __init__(self, prior: Prior, inner: Posterior, sites: Sites, log_evidence: float) -> None:
        super().__init__(prior, [inner], sites, log_evidence)

    @property
    def training_rows(self) -> Batch:
        return self.sites._replace(variances=0 * self.sites.variances).rows(0)

    def update(self, rows: Rows) -> "ReweightedPosterior":
        """The new rows have the model's overall noise."""
        new = rows.load()
        y, known = new.y.cpu().numpy()[:, None], new.noise_var.cpu().numpy()
        added = Sites(new.X, y, np.full_like(y, float(self.prior.noise())), known)
        inner = self.inner.update(ArrayRows.of(added.rows(0)))
        arrays = (np.concatenate(pair) for pair in zip(self.sites[1:], added[1:], strict=True))
        sites = Sites(torch.cat([self.sites.X, new.X]), *arrays)
        log_evidence = self.log_evidence + inner.log_evidence - self.inner.log_evidence
        return ReweightedPosterior(self.prior, inner, sites, log_evidence)


def restored_with_sites(
    prior: Prior, state: State, restore_gaussian: Callable[[Prior, State], Posterior]
) -> Posterior:
    """The posterior of either kind whose `state()` this was."""
    inner_prior = with_noise(prior, state["noise"])
    posteriors = [restore_gaussian(inner_prior, each) for each in state["posteriors"].values()]
    sites, log_evidence = Sites(**state["sites"]), state["log_evidence"]
    if "outcomes" not in state:
        return ReweightedPosterior(prior, posteriors[0], sites, log_evidence)
    return StandInPosterior(prior, posteriors, sites, Outcomes(**state["outcomes"]), log_evidence)


def with_noise(prior: Prior, noise: float) -> Prior:
    """A held prior with another noise, in the user's units."""
    return Prior.held(prior.kernel, noise, prior.trend, prior.scaling)
