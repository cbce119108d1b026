"""The law of an observation given the latent function, for `GPRegressor(likelihood=...)`."""

from scalegp.likelihoods._gaussian import Gaussian
from scalegp.likelihoods._poisson import Poisson
from scalegp.likelihoods._student_t import StudentT

__all__ = ["Gaussian", "Poisson", "StudentT"]
