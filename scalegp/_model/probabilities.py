"""The probabilities of classes, from a fitted model's latent moments.

They are tempered twice: by the fit, if it chose the kernel, and by any calibration.
"""

import numpy as np
import torch

from scalegp._model.fitted import FittedModel
from scalegp._numerics.parameters import as_tensor
from scalegp._validation.temperature import best_temperature, tempered
from scalegp.backends._pseudo_observations import PseudoObservations
from scalegp.likelihoods._classes import class_probabilities

# This many rows measure a temperature to some 5%, if one in twenty is misclassified.
_TEMPERED_ROWS = 2500


def averaged(mean: np.ndarray, variance: np.ndarray, temperature: float) -> np.ndarray:
    """(n, classes), from latent moments (n, C)."""
    return tempered(class_probabilities(as_tensor(mean), as_tensor(variance)).numpy(), temperature)


def temperature_of_fit(pseudo: PseudoObservations, seed: int) -> float:
    """By leave-one-out. Classes that hardly overlap leave the GP's own probabilities too flat."""
    rows = pseudo.kept_rows
    assert rows is not None
    rows = rows.take(np.random.default_rng([seed, 13]).permutation(len(rows.y))[:_TEMPERED_ROWS])
    mean, variance = pseudo.leave_one_out(rows)
    return best_temperature(rows.y.cpu().numpy().astype(int), averaged(mean, variance.clip(0), 1))


def uncalibrated(model: FittedModel, X: np.ndarray, verbose: bool | str) -> np.ndarray:
    """(q, classes) at features (q, D)."""
    latent, temperature = model.pseudo.latent_marginals, model.backend.stretch
    if not model.has_gaps(X):
        plain = model.in_chunks(lambda points: class_probabilities(*latent(points)), X, verbose)
        return tempered(plain, temperature)

    def moments(X: np.ndarray) -> np.ndarray:
        return model.in_chunks(lambda points: torch.stack(latent(points), 1), X)

    mean, variance = moments(X).transpose(1, 0, 2)
    added = model.imputation_variance(X, mean, lambda filled: moments(filled)[:, 0])
    return averaged(mean, variance + added, temperature)


def calibrated(model: FittedModel, probabilities: np.ndarray) -> np.ndarray:
    return tempered(probabilities, model.calibration.stretch if model.calibration else 1)
