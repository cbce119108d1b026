"""Thompson sampling of a batch (Thompson, 1933), on pathwise draws (Wilson and others, 2020).

x_j = argmin f_j(x) over the candidates not yet chosen, where each f_j is a posterior draw.
"""

from typing import Any

import numpy as np

from scalegp._estimator.regressor import GPRegressor, fitted_model
from scalegp._runtime.arguments import check_count, draw_seed

_VALUES_AT_ONCE = 2**24


def thompson(
    gp: GPRegressor, candidates: Any, n: int = 1, *, maximize: bool = False, random_state: Any = 0
) -> np.ndarray:
    """The positions (n,) of distinct `candidates` (m, d), each the lowest of one posterior draw.

    The cost is linear in m, so 10^5 candidates are no trouble.
    """
    fitted_model(gp, "thompson")
    if check_count("n", n) > len(candidates):
        raise ValueError(f"There are {len(candidates)} candidates, too few for a batch of {n}.")
    rng = np.random.default_rng(draw_seed(random_state))
    draws_at_once = max(_VALUES_AT_ONCE // len(candidates), 1)
    chosen: list[int] = []
    while len(chosen) < n:
        paths = gp.sample_paths(min(n - len(chosen), draws_at_once), rng)
        for draw in paths(candidates).T:
            values = -draw if maximize else draw
            values[chosen] = np.inf
            chosen.append(int(values.argmin()))
    return np.array(chosen)
