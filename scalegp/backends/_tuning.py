"""The empirical settings that steer learning, each beside its evidence."""

from dataclasses import dataclass


@dataclass(frozen=True)
class VecchiaTuning:
    # Judgement. The error of a fitted number goes as one over the root of these.
    rough_conditionals: int = 8000
    final_conditionals: int = 50_000
    # On a CPU the torch route takes some fifty times as long for each.
    torch_thinning: int = 8
    # The variance of a fitted variance grows with the kurtosis, so beyond this the sample
    # does too. Sized on flights.
    mild_kurtosis: float = 10.0
    most_growth_for_tails: float = 2.0
    # Judgement. Neighbours are searched again when the log distances have changed unevenly
    # by this much, at most so many times.
    distortion: float = 0.1
    most_searches: int = 5
    # Among evenly scattered rows on a map, under 1% of points exceed this with 30 neighbours.
    gap_ratio: float = 0.4


@dataclass(frozen=True)
class LowRankTuning:
    # Judgement. Up to this many rows, L-BFGS on all of them is quicker than minibatches.
    minibatches_from: int = 5000
    # Judgement. L-BFGS then polishes for this many rows times iterations, if that allows so
    # many. The 6 that 100,000 flights would get lower VFE's RMSE by 0.8% and treble its time.
    polish_rows: int = 600_000
    fewest_polishes: int = 12
    # Judgement. A step on a quarter of the usual basis costs a 16th of the work.
    warm_up_from: int = 100_000
    warm_up_size: int = 128
    warm_up_steps: int = 40
    # Judgement, in nats a row for a window of steps. It is 0.3% of the predictive std.
    plateau: float = 0.003
    # The natural gradient remembers a few batches. Weights that took them for millions of
    # rows would be overconfident and overfit, so they stand for at most this many.
    trusted_batches: int = 10
    # With other likelihoods, batches grow until so many make a pass. Sized on flights.
    batches_a_pass: int = 120
    largest_batch: int = 8192
    # In multiply-adds a pass. Below the first, float64 takes some hundredths of a second.
    # From the second, the compiled pass saves the time that loading its code takes.
    float32_from: float = 2e9
    compiled_from: float = 3e10


@dataclass(frozen=True)
class Tuning:
    # Beyond twice a pilot's rows, one gradient costs as much as eight of the pilot's.
    exact_is_quick_up_to: int = 1000
    # From so many columns of a table, the logs of the length scales are drawn towards each other,
    # with this standard deviation. On ames's 82, free ones give an RMSE of 0.109, and tied ones
    # 0.105 to 0.106 for any std from 0.3 to 0.7.
    wide_from: int = 20
    lengthscale_tie: float = 0.5
    # Judgement, in nats a row. It is 0.1% of the predictive std.
    wide_tolerance: float = 1e-3
    vecchia: VecchiaTuning = VecchiaTuning()
    low_rank: LowRankTuning = LowRankTuning()


TUNING = Tuning()
