"""The training rows as a backend sees them, and the way back to the rows.

A backend solves for Gaussian rows alone. Any other row stands as its site (`_sites.py`), a Gaussian
observation of each latent function; so does a Gaussian row that counts by its local noise.

    rows  ->  sites  ->  means of pools (`_pooled.py`)  ->  a posterior for each latent function

Rows have internal inputs here. Their y and extras are internal too if they are Gaussian, and are
otherwise in the user's units, as centring would round a count.
"""

from dataclasses import dataclass, field, replace
from typing import cast

import numpy as np
import torch
from torch import Tensor

from scalegp._table.rows import ArrayRows, Batch, Rows, distinct_places_of, merged_sample
from scalegp._table.weights import WHOLE_WEIGHTS
from scalegp._validation.folds import Folds
from scalegp.backends._base import NOT_TRAINING_ROWS, Backend, Posterior, State
from scalegp.backends._lowrank.posterior import WeightPosterior
from scalegp.backends._pooled import Pooled
from scalegp.backends._problem import Prior
from scalegp.backends._sites import Conditioner, Propagation, Sites
from scalegp.likelihoods import Gaussian
from scalegp.likelihoods._base import Likelihood
from scalegp.likelihoods._quadrature import Normal

# How many rows are kept for leave-one-out, if the backend keeps none.
KEPT_ROWS = 100_000


def _stacked(moments: list[tuple[Tensor, Tensor]]) -> Normal:
    """(n, C), from those of each function."""
    return Normal(*(torch.stack(parts, 1).cpu().numpy() for parts in zip(*moments, strict=True)))


@dataclass(frozen=True, eq=False)
class PseudoObservations:
    """It never changes.

    Attributes:
        prior: With the model's noise. The posteriors have none if that is the likelihood's.
        functions: The C latent functions, each with its Gaussian rows.
        log_evidence: Of the rows themselves, in internal units.
        likelihood: With its fitted parameters.
        is_gaussian: Whether the rows are, and none is censored.
        rows: The training rows, where `functions` do not hold them as they are. If the backend
            keeps no rows, they are a sample that is never saved; in order, if it has them all.
        sites: Of those rows, if the backend keeps rows. Otherwise they follow from the posteriors.
    """

    prior: Prior
    functions: list[Pooled]
    log_evidence: float
    likelihood: Likelihood = field(default_factory=Gaussian)
    is_gaussian: bool = True
    rows: Batch | None = None
    sites: Sites | None = None

    @classmethod
    def of(cls, pooled: Pooled) -> "PseudoObservations":
        """For Gaussian rows that stand for themselves."""
        return cls(pooled.posterior.prior, [pooled], pooled.log_evidence)

    @property
    def posterior(self) -> Posterior:
        """Of the first latent function, which but for three or more classes is the only one."""
        return self.functions[0].posterior

    @property
    def count(self) -> int:
        return self.functions[0].count

    @property
    def keeps_rows(self) -> bool:
        return self.functions[0].some_rows(1) is not None

    @property
    def sample(self) -> Batch | None:
        return None if self.keeps_rows else self.rows

    @property
    def kept_rows(self) -> Batch | None:
        """All the training rows or a sample of them, if it has any."""
        return self.rows or self.functions[0].training_rows

    def some_rows(self, count: int) -> Batch | None:
        """From `count` to twice as many of those, from all over; or all if they are fewer."""
        return self.rows.spread(count) if self.rows else self.functions[0].some_rows(count)

    def scaled(self, raw: Batch) -> Batch:
        """Complete rows in the user's units, in the form that it takes."""
        scaling = self.prior.scaling
        return scaling(raw) if self.is_gaussian else scaling.of_inputs(raw)

    def observed(self, rows: Batch) -> Batch:
        """Such rows, with y and the extras in the user's units."""
        if not self.is_gaussian:
            return rows
        target = self.prior.scaling.target
        noise_var = rows.noise_var * target.variance_unit
        return rows._replace(y=target.inverse(rows.y), noise_var=noise_var)

    def latent_marginals(self, X: Tensor) -> tuple[Tensor, Tensor]:
        """The means and variances (q, C) at X (q, d)."""
        return self.posterior.marginals_beside([f.posterior for f in self.functions[1:]], X)

    def _propagation(self, rows: Batch) -> Propagation:
        noise = float(self.prior.noise.in_user_units())
        ep = Propagation(rows, self.prior.scaling.target, self.likelihood, noise)
        if self.likelihood._conjugate:
            # A posterior whose rows counted by their local noise has none of its own.
            lacking = float(self.prior.noise() - self.posterior.prior.noise())
            ep.sites = ep.sites._replace(known_noise=ep.sites.known_noise + lacking)
        return ep

    def _recovered(self, rows: Batch) -> tuple[Sites, Normal]:
        """The sites and cavities of some training rows, for a backend that has only their sums."""
        if len(rows.y) > self.count:
            raise ValueError(NOT_TRAINING_ROWS)
        posteriors = [cast(WeightPosterior, function.posterior) for function in self.functions]
        ep = self._propagation(rows)
        cavities = ep.recover(posteriors)
        return ep.sites, cavities

    @torch.no_grad()
    def leave_one_out(self, rows: Batch | None) -> Normal:
        """The latent moments (n, C) at some training rows, each from all the others.

        None stands for `kept_rows`. The other rows' sites stay as they are.
        """
        left_out = rows or self.kept_rows
        assert left_out is not None
        if self.sites is None and self.is_gaussian:
            mean, variance = self.functions[0].leave_one_out(rows or self.rows)
            return _stacked([(mean, variance - self.prior.noise_of(left_out))])
        if self.sites is None:
            sites, cavities = self._recovered(left_out)
        else:
            assert self.rows is not None
            places = distinct_places_of(left_out, self.rows)
            sites, cavities = self.sites.take(places), self.sites.cavities(self.functions, places)
        noise = float(self.posterior.prior.noise()) + sites.known_noise[:, None]
        return Normal(cavities.mean, cavities.variance - noise)

    @torch.no_grad()
    def held_out(self, data: Batch, folds: Folds, predicted: np.ndarray) -> Normal:
        """The same with whole folds left out; the arguments are those of `Posterior.held_out`."""
        functions, sites = self.functions, self.sites
        if sites is None and not self.is_gaussian:
            sites, _ = self._recovered(data)
            # Sums of exactly these sites, or taking some out would not leave the others.
            functions = [f.given(rows) for f, rows in zip(functions, sites.rows(), strict=True)]
        pairs = zip(functions, [data] if sites is None else sites.rows(), strict=True)
        return _stacked([function.held_out(rows, folds, predicted) for function, rows in pairs])

    def with_rows(self, raw: Rows, is_censored: bool, may_pool: bool) -> "PseudoObservations":
        """Given more complete rows in the user's units, with the prior and the likelihood held."""
        pseudo = self._as_censored() if is_censored and self.is_gaussian else self
        rows = raw.mapped(pseudo.scaled)
        if pseudo.is_gaussian:
            grown = pseudo._with_gaussian_rows(rows, may_pool)
        elif pseudo.keeps_rows:
            grown = pseudo._propagated_again(rows.load())
        else:
            grown = pseudo
            for batch in rows.batches(KEPT_ROWS):
                grown = grown._with_sites_of(batch)
        if pseudo.sample is None:
            return grown
        return replace(grown, rows=merged_sample(pseudo.sample, self.count, rows, KEPT_ROWS))

    def _as_censored(self) -> "PseudoObservations":
        rows = self.kept_rows
        if rows is not None and rows.noise_share is not None:
            raise ValueError(WHOLE_WEIGHTS)
        return replace(self, is_gaussian=False, rows=rows and self.observed(rows), sites=None)

    def _with_gaussian_rows(self, rows: Rows, may_pool: bool) -> "PseudoObservations":
        (function,), pseudo = self.functions, self
        if self.sites is not None:
            # Beside rows that count by their local noise, the new ones have the overall noise.
            assert self.rows is not None
            new = rows.load()
            added = Sites.of_gaussian(new, np.full(len(new.y), float(self.prior.noise())))
            pseudo = replace(self, rows=self.rows.join(new), sites=self.sites.join(added))
            rows, may_pool = ArrayRows.of(*added.rows()), False
        grown = function.update(rows, may_pool)
        gain = grown.log_evidence - function.log_evidence
        return replace(pseudo, functions=[grown], log_evidence=self.log_evidence + gain)

    def _propagated_again(self, new: Batch) -> "PseudoObservations":
        """All the sites settle, as in a fit to all the rows."""
        assert self.rows is not None
        rows = self.rows.join(new)
        ep = self._propagation(rows)
        if self.sites is not None:
            ep.sites = self.sites.join(self._propagation(new).sites)
        condition = Conditioner(self.functions[0].given(ep.sites.rows()[0]))
        log_evidence = ep.settle(condition).history[-1]
        settled = replace(self, rows=rows, sites=ep.sites, log_evidence=log_evidence)
        return replace(settled, functions=condition(ep.sites, is_final=True))

    def _with_sites_of(self, new: Batch) -> "PseudoObservations":
        """Only the new sites settle, as the earlier ones have gone into sums."""
        ep = self._propagation(new)

        def condition(sites: Sites) -> list[Pooled]:
            pairs = zip(self.functions, sites.rows(), strict=True)
            return [function.update(ArrayRows.of(rows)) for function, rows in pairs]

        before = sum(function.log_evidence for function in self.functions)
        log_evidence = self.log_evidence + ep.settle(condition).history[-1] - before
        return replace(self, functions=condition(ep.sites), log_evidence=log_evidence)

    def state(self) -> State:
        """A backend that keeps no rows saves none."""
        rows = self.rows if self.keeps_rows else None
        return {
            "functions": {str(c): function.state() for c, function in enumerate(self.functions)},
            "noise": float(self.posterior.prior.noise.in_user_units()),
            "log_evidence": self.log_evidence,
            "is_gaussian": self.is_gaussian,
            "rows": rows and rows.tensors(),
            "sites": self.sites and dict(zip(Sites._fields[1:], self.sites[1:], strict=True)),
        }

    @classmethod
    def restore(
        cls, backend: Backend, prior: Prior, likelihood: Likelihood, state: State
    ) -> "PseudoObservations":
        rows = state["rows"] and Batch(**state["rows"])
        inner_prior = prior.with_noise(state["noise"])
        functions = [Pooled.restore(backend, inner_prior, f) for f in state["functions"].values()]
        return cls(
            prior,
            functions,
            state["log_evidence"] or functions[0].log_evidence,
            likelihood,
            is_gaussian=state["is_gaussian"],
            rows=rows,
            sites=state["sites"] and Sites(rows.X, **state["sites"]),
        )
