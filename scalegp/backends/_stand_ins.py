"""The posterior of any likelihood: Gaussian posteriors, given a stand-in (a site) for each row."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from scalegp._data.rows import Batch, Rows
from scalegp._data.samples import places_of
from scalegp._evaluation.folds import Folds
from scalegp.backends._posterior import Posterior, State
from scalegp.backends._prior import Prior
from scalegp.backends._wrapper import Wrapper
from scalegp.likelihoods._tilted import Normal, Outcomes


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


class StandInPosterior(Wrapper):
    """`prior` has the model's noise, which is not always that of the `posteriors`."""

    def __init__(
        self,
        prior: Prior,
        posteriors: list[Posterior],
        sites: Sites,
        outcomes: Outcomes,
        log_evidence: float,
    ) -> None:
        super().__init__(posteriors[0])
        self.prior = prior
        self.posteriors = posteriors
        self.sites = sites
        self.outcomes = outcomes
        self.count = len(outcomes.y)
        self.log_evidence = log_evidence

    def latent_marginals(self, X: Tensor) -> tuple[Tensor, Tensor]:
        means, variances = zip(*(each.marginals(X) for each in self.posteriors), strict=True)
        return torch.stack(means, -1), torch.stack(variances, -1).clamp_min(0)

    @property
    def training_rows(self) -> Batch:
        X = self.sites.X
        y, known = (torch.from_numpy(values).to(X.device) for values in self.outcomes[:2])
        target = self.prior.scaling.target
        return Batch(X, target.forward(y), known / target.variance_unit)

    def leave_one_out(self, rows: Batch | None) -> tuple[Tensor, Tensor]:
        """The latent moments are the cavities. The variance has the rows' noise added, as ever."""
        every_row = self.training_rows
        cavities = self.sites.cavities(self.posteriors)
        mean, variance = (torch.from_numpy(values[:, 0]).to(every_row.y) for values in cavities)
        noise_within = self.inner.prior.noise() + mean.new_tensor(self.sites.known_noise)
        variance = variance - noise_within + self.prior.noise_of(every_row)
        places = slice(None) if rows is None else places_of(rows, every_row)
        return mean[places], variance[places]

    def held_out(self, data: Batch, folds: Folds, predicted: np.ndarray) -> tuple[Tensor, Tensor]:
        """The sites of the remaining rows stay as they are."""
        return self.inner.held_out(self.sites.rows(0), folds, predicted)

    def update(self, rows: Rows) -> Posterior:
        raise ValueError(
            'partial_fit needs likelihood="gaussian", and rows that are not censored. Call fit on '
            "all the rows instead; warm_start=True makes that quicker."
        )

    def state(self) -> State:
        own = {
            "posteriors": {str(c): each.state() for c, each in enumerate(self.posteriors)},
            "noise": float(self.inner.prior.noise.in_user_units()),
            "sites": self.sites._asdict(),
            "outcomes": self.outcomes._asdict(),
            "log_evidence": self.log_evidence,
        }
        return {"stand_ins": own}

    @classmethod
    def restore(
        cls, prior: Prior, state: State, restore_gaussian: Callable[[Prior, State], Posterior]
    ) -> "StandInPosterior":
        inner = with_noise(prior, state["noise"])
        posteriors = [restore_gaussian(inner, each) for each in state["posteriors"].values()]
        sites, outcomes = Sites(**state["sites"]), Outcomes(**state["outcomes"])
        return cls(prior, posteriors, sites, outcomes, state["log_evidence"])


def with_noise(prior: Prior, noise: float) -> Prior:
    """A held prior with another noise, in the user's units."""
    return Prior.held(prior.kernel, noise, prior.trend, prior.scaling)
