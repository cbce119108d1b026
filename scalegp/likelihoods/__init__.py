"""The distribution of y given the latent function, for `GPRegressor(likelihood=...)`."""

from scalegp.likelihoods._additive import Gaussian, StudentT
from scalegp.likelihoods._families import Binomial, Gamma, NegativeBinomial, Poisson, Tweedie

__all__ = ["Binomial", "Gamma", "Gaussian", "NegativeBinomial", "Poisson", "StudentT", "Tweedie"]
