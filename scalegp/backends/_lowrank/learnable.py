"""A linear model whose basis follows the parameters that are being learned."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from scalegp._bases.basis import Basis
from scalegp._data.rows import Batch
from scalegp._numerics.parameters import Parameter, ParameterVector
from scalegp.backends._lowrank.precision import float32_is_safe
from scalegp.backends._lowrank.weights import LinearModel
from scalegp.backends._prior import Prior
from scalegp.backends._problem import Problem


@dataclass(frozen=True)
class Learnable:
    """`make_basis` gives the basis at the current parameters, for features of some precision.

    `basis_parameters` are its own, such as inducing points. `absorbs` is as for `LinearModel`.
    """

    prior: Prior
    make_basis: Callable[[torch.dtype], Basis]
    absorbs: bool
    basis_parameters: list[Parameter] = field(default_factory=list)

    def at(self, dtype: torch.dtype) -> LinearModel:
        """The model at the current parameters."""
        return LinearModel(self.prior, self.make_basis(dtype), self.absorbs)

    def vector(self, problem: Problem) -> ParameterVector:
        """All that there is to learn: the prior, the likelihood's numbers and the basis."""
        of_likelihood = problem.observations.parameters()
        return self.prior.vector(problem.rows.count, *of_likelihood, *self.basis_parameters)

    def noise_follows_from_sums(self, problem: Problem) -> bool:
        """Whether a free noise is the same in every row, so that one pass gives the best one."""
        return self.prior.noise.free and not self.absorbs and not problem.has_known_noise

    @torch.no_grad()
    def safe_dtype(self, precision: str, problem: Problem, sample: Batch) -> torch.dtype:
        """Float32 if the job is large, and a `sample` shows that its errors would not matter."""
        if precision == "float64":
            return torch.float64
        linear = self.at(torch.float32)
        n_rows = problem.rows.count
        is_large = n_rows * linear.basis.size**2 >= problem.tuning.low_rank.float32_from
        return (
            torch.float32 if is_large and float32_is_safe(linear, sample, n_rows) else torch.float64
        )
