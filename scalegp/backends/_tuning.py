"""The empirical numbers that steer learning. `_selection/thresholds.py` sets and explains them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class VecchiaTuning:
    rough_conditionals: int
    final_conditionals: int
    torch_thinning: int
    mild_kurtosis: float
    most_growth_for_tails: float
    most_searches: int
    distortion: float
    gap_ratio: float


@dataclass(frozen=True)
class LowRankTuning:
    minibatches_from: int
    polish_rows: int
    fewest_polishes: int
    warm_up_from: int
    warm_up_size: int
    warm_up_steps: int
    plateau: float
    trusted_batches: int
    batches_a_pass: int
    largest_batch: int
    float32_from: float
    compiled_from: float


@dataclass(frozen=True)
class Tuning:
    exact_is_quick_up_to: int
    wide_from: int
    lengthscale_tie: float
    wide_tolerance: float
    vecchia: VecchiaTuning
    low_rank: LowRankTuning
