"""The law of an observation given the latent function, for `GPRegressor(likelihood=...)`."""

from scalegp.likelihoods._binomial import Binomial
from scalegp.likelihoods._gamma import Gamma
from scalegp.likelihoods._gaussian import Gaussian
from scalegp.likelihoods._negative_binomial import NegativeBinomial
from scalegp.likelihoods._poisson import Poisson
from scalegp.likelihoods._student_t import StudentT
from scalegp.likelihoods._tweedie import Tweedie

__all__ = ["Binomial", "Gamma", "Gaussian", "NegativeBinomial", "Poisson", "StudentT", "Tweedie"]
