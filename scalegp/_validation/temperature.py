"""Temperature scaling of probabilities (Guo and others, 2017). The classes keep their order."""

import numpy as np
from scipy import special

from scalegp._validation.calibration import best_stretch


def log_tempered(probabilities: np.ndarray, temperature: float) -> np.ndarray:
    return special.log_softmax(np.log(probabilities.clip(1e-300)) / temperature, axis=1)


def tempered(probabilities: np.ndarray, temperature: float) -> np.ndarray:
    return probabilities if temperature == 1 else np.exp(log_tempered(probabilities, temperature))


def best_temperature(truth: np.ndarray, probabilities: np.ndarray) -> float:
    """Rows that are all right would send it to 0, so its log has a standard normal prior."""

    def log_posterior(temperature: float) -> float:
        logs = log_tempered(probabilities, temperature)[np.arange(len(truth)), truth]
        return float(logs.sum() - np.log(temperature) ** 2 / 2)

    return best_stretch(log_posterior)
