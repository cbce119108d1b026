"""What to warn about after a fit."""

import torch

from scalegp._data.rows import Batch
from scalegp.backends._backend import Posterior

_PROBE_ROWS = 200
_FEWEST_ROWS = 10
_FLAT = 0.02


def jitter_caution(posterior: Posterior) -> str:
    variance = posterior.jitter * posterior.model.scaling.y_scale**2
    return (
        f"A jitter of {variance:.3g} was added to the noise variance, because duplicate or very "
        "close rows make the covariance singular at this noise. If such rows disagree, the error "
        "bars there are too narrow: use noise=None, or a larger noise."
    )


@torch.no_grad()
def flat_fit_cautions(posterior: Posterior, sample: Batch) -> list[str]:
    """A caution if the mean is constant halfway between neighbouring rows, although y varies."""
    X, y, _ = sample.take(slice(_PROBE_ROWS))
    if len(y) < _FEWEST_ROWS or y.min() == y.max():
        return []
    distances = torch.cdist(X, X, compute_mode="donot_use_mm_for_euclid_dist")
    between = (X + X[distances.masked_fill_(distances == 0, torch.inf).argmin(1)]) / 2
    # Quartiles, so that neither outliers in y nor a few spikes in the mean decide.
    quartiles = y.new_tensor([0.25, 0.75])
    mean = posterior.mean(posterior.model.scaling.project(between))
    if mean.quantile(quartiles).diff() > _FLAT * y.quantile(quartiles).diff():
        return []
    if y.quantile(quartiles).diff() == 0 and mean.std() > _FLAT * y.std():
        return []
    return [
        "The fit is flat: between the training rows it predicts nearly the same value everywhere. "
        "Either the inputs say little about y, or the kernel's length scales or variance are far "
        "off. Check their units, or leave them as None."
    ]
