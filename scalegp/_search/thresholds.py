"""Every empirical threshold that steers a fit's choices, beside its evidence.

The data sets named are those of the benchmarks. "Judgement" marks a value that was not tuned, and
the comment then says what it trades. Sizes of chunks, numerical tolerances and the fixed
proportions within one method decide between no alternatives, and stay beside their code.
"""

import math

# Choosing a backend

# A whole exact fit takes 5 s on 2,000 rows of kin40k, and the time grows as the cube.
EXACT_UP_TO = 3000
# Judgement. So many held-out rows measure a ratio of two mean errors to about 1%.
CONTEST_HELD_OUT = 10_000
# Judgement. The rows to which, and on which, untrained inducing points are tried.
TRIAL_ROWS = 30_000
TRIAL_HELD_OUT = 2000
# Judgement. Inducing points are trained only if, untrained, their error is within this many times
# Vecchia's. Trained, they have 1.2 times its RMSE on flights and 5 times on etopo, and 0.03 times
# on a million smooth noisy rows; so few cases are close.
WITHIN_REACH = 1.12
# Judgement. So many points take a tenth of the time of all to train. All are then trained only if
# these, or the untrained ones, come within this factor. On elevators neither does, and all 512 end
# at 1.06 after four times Vecchia's time.
FEW_POINTS = 128
FEW_POINTS_STEPS = 100
WORTH_TRAINING = 1.02
# Judgement. The few suffice if they miss this share of the variance that the noise leaves in doubt.
MISSED_A_POINT = 0.1

# The exact GP on so many rows takes 1.2 GB, and a few seconds to condition.
EXACT_GIVEN_UP_TO = 12_000
# It learns on as many as it would have had all of, so that one more row changes little.
SUBSET_ROWS = EXACT_UP_TO

# Pooling

# In squared standard errors of a cell's mean: how much of the function a doubling of the cells may
# average away. Chosen on a swell and a ripple under noise of std 1, at 10^5 and 10^6 rows.
CELL_EXCESS = 0.4
# By what share the variance within cells may clearly exceed that within finer ones. That swell and
# ripple add under 0.02. Hemlock's presence adds 0.08, and there cells cost 5% of the RMSE.
NOISE_INFLATION = 0.03
# Judgement. The finer cells need this share of the degrees of freedom, or heavy tails would decide.
SOUND_SCATTER = 0.1
# Judgement. Cells are tried from so many rows, in up to so many columns. They must hold so many
# rows on average, as until then more neighbours do as well; and fewer cells would save no time.
CELLS_FROM = 10_000
CELL_COLUMNS = 4
LEAST_ROWS_A_CELL = 4
FEWEST_CELLS = 1000
# Judgement. Rows in files are loaded up to so many, which take 1.5 GB in two columns. More are
# first tried in cells, of which the finest are about so many at most, as judged from a sample.
LOADED_UP_TO = 4_000_000
FINEST_CELLS = 2**21
CELL_SAMPLE = 100_000
# So many degrees of freedom measure the noise to 3%.
SCATTER_FOR_CELLS = 2000
# Judgement. A held kernel must be at least this correlated from a cell's centre to its corner.
CELL_CORRELATION = 0.9
# The scatter within cells is tested for correlation on so many rows, which measure it to 0.004.
SLAB_ROWS = 2**16
# Judgement. Axes are stretched by these factors to find rows that all but share them. The last
# brings together the stations of one hour, in a record of ten years.
STRETCHES = (8, 128, 2048, 32768)
# A cycle of four readings shows only at the second lag.
SCATTER_LAGS = (1, 2)
# The correlation may be this much, over the rows in a cell, plus so many standard errors. Noisy
# sines in 1 to 4 columns reach 0.25; faint short cycles give 0.9 or more, and noaa's rain 58.
HIDDEN_SIGNAL = 0.5
CLEAR_CORRELATION = 4.5

# Starting

# Judgement. An exact fit to so many rows takes a small part of a second.
PILOT_ROWS = 500
PILOT_ITERATIONS = 30
PILOT_TOLERANCE = 0.3  # nats
# Starts range in steps from the median distance down to a few times the spacing of adjacent rows,
# and at least to a tenth. All are shifts on the log scale.
SPACINGS_A_LENGTHSCALE = 3.0
SHORTENING_STEP = 1.2
LEAST_SHORTENING = -2.4
SPACING_ROWS = 5000
# From a noise of 3% of y's variance, to 50%.
NOISE_SHIFTS = (0.0, 2.8)
# Half the mean squared difference of adjacent rows is at least the noise. A fit to so many rows
# whose noise is this many times larger starts again, from this share of it. A yearly cycle read
# 13 times a year, on a steep trend, is otherwise taken for noise.
RETRY_FROM = 30
TOO_MUCH_NOISE = 1.5
RETRY_NOISE = 0.1
# The highest peak of a periodogram may be an overtone of the period, or an alias of it. Each is
# tried as a sine and as a spikier shape.
PERIOD_FACTORS = (1, 2, 3, 4, 1 / 2, 1 / 3)
SHAPE_SHIFTS = (0.0, -0.9)
# How far, on the log scale, a pilot may lead towards "this column or this kernel does not matter".
# The gradient vanishes out there, so the full fit could not come back.
LONGEST_AFTER_PILOT = 2.0
FAINTEST_AFTER_PILOT = -2.5
# Judgement. A pilot that took this share of y's variance for noise may have had too few rows.
MOSTLY_NOISE = 0.5

# Choosing the kernel

SMOOTHNESSES = (0.5, 1.5, 2.5, math.inf)
# Judgement. With fewer rows the evidence of one smoothness is as good as another's.
FEWEST_ROWS_TO_CHOOSE = 15
# In nats. Kass and Raftery (1995) call a Bayes factor above e positive, and above e^3 strong.
CLEAR_WIN = 2.0
# In nats, times the errors' overdispersion: the gain of nu=1.5 over 0.5 on a small map. It is at
# most 1.2 on ten real maps of 100 to 470 sites, where the roughest kernel's RMSE is then within 1%
# of the best Matérn's. On 20 to 120 noisy rows of a smooth function it is mostly from 2 to 19.
CLEARLY_SMOOTHER = 2.0
# Judgement, in nats a row. A pilot cannot see fine detail, so a smoother kernel must win by more.
CLEAR_WIN_FOR_BASIS = 0.008
# In nats a row, where the noise is under this share of y's variance. On 500 runs of the borehole
# function the smoothest kernel gains 0.5, and halves the error; on four real tables at most 0.03.
CLEAR_WIN_FOR_SMOOTHEST = 0.1
FREE_OF_NOISE = 1e-3
# Judgement, in nats a row. On very many rows any rotation passes Schwarz's rule, however useless.
LEAST_GAIN_OF_ROTATION = 0.002

# Holding rows out

# Judgement. So many rows measure a mean CRPS to 1 or 2%, and a paired difference far better.
HELD_OUT_ROWS = 4000
HELD_OUT_NEIGHBOURS = 60
# In rows. Without the two larger gaps heaton's RMSE is 2.61; with them it is 1.33.
GAPS = (1, 32, 256, 2048)
LARGEST_GAP_SHARE = 1 / 16
# Beyond three columns every point is far from the rows, and gaps are no separate matter.
MAP_COLUMNS = 3
NEIGHBOUR_COUNTS = (30, 60, 120, 240)
# Judgement. Twice the neighbours cost up to eight times the work, so they must lower the CRPS by
# this share.
WORTH_DOUBLING = 0.005
# Or they must lower the log of the latent variance by this much. Where noise swamps the function, a
# doubling lowers it by 0.3 to 0.7 while the CRPS hardly moves; on heaton and etopo by under 0.05.
FALL_AMONG_ROWS = 0.15
# In gaps there are no rows to score, and the CRPS goes as the root of the variance.
FALL_IN_GAPS = 2 * WORTH_DOUBLING
# Far rows lean on the kernel's long range, which real data bear out least. On heaton they lower the
# log variance by 0.014 and raise the RMSE by 4%. Between clusters and survey lines, where they
# lower it by 0.1 to 0.25, 30 such neighbours do about as well as 240 near ones.
FALL_BY_THINNING = 0.05
# Judgement. From so many terms the most neighbours are not tried, as each costs a kernel's work.
LONG_SUM = 4
# Judgement. Gaps are probed at so many points, in the rows' box grown by this share on each side.
GAP_POINTS = 200
BOX_MARGIN = 0.05
# The custom in cross-validation: a fifth of the groups is left out at a time.
N_FOLDS = 5
# Judgement. As quantiles of the time. Two of three years are then left to show a yearly cycle.
FORECAST_ORIGINS = (0.67, 0.84)

# Searching for structure

# Judgement. With fewer rows a sum of terms would fit chance.
SEARCH_FROM = 30
# Judgement. The rows, conditionals, searches for neighbours and held-out rows of each candidate.
# With these it takes a second or two, and some fifteen are tried.
SEARCH_ROWS = 50_000
SEARCH_CONDITIONALS = 3000
SEARCH_ROUNDS = 2
SEARCH_HELD_OUT = 1000
# Judgement. Thirty for each of the three terms that a sum usually has.
SEARCH_NEIGHBOURS = 90
# Judgement. Without sites, whole cells of a grid are left out, of which there are up to so many.
MOST_REGIONS = 80
# As shares of the CRPS. On made-up networks a true term gains 0.03 to 0.2, and a needless one moves
# the loss by up to 0.01 either way; so some are taken, and dropped again at the end.
WORTH_A_TERM = 0.005
# Judgement. A second scale can mimic any other term, and says less.
WORTH_A_SECOND_SCALE = 2 * WORTH_A_TERM
# Judgement, as a share of y's variance. No candidate starts from less noise.
LEAST_STARTING_NOISE = 0.003
# Times y's variance. Unbounded, an exponential kernel took 300 times that of noaa's temperatures,
# for the same error at stations and twice the CRPS in forecasts.
MOST_VARIANCE = 2.0
# Judgement. Places are sites if they have so many rows on average.
LEAST_ROWS_A_SITE = 4
# Judgement. A column of two values is a rare flag if one has less than this share of the rows.
RARE_FLAG = 0.02
# Judgement. From so many rows, a fit with one kernel looks for signs that it needs more.
SIGNS_FROM = 100

# Finding cycles

# A day, a week and a year.
MOST_CYCLES = 3
# Judgement. A series must have so many times, and show a cycle all but twice.
FEWEST_TIMES = 20
FEWEST_CYCLES = 1.75
# A peak must stand so many times above the running median. For noise, the chance of that is
# 2^-20 at each frequency.
PEAK_PROMINENCE = 20.0
# With so few cycles, and not of the calendar, it must stand higher. At 20, up to 45% of short draws
# of smooth Matérn GPs showed a cycle.
FEW_CYCLES = 5
SLOW_PROMINENCE = 50.0
# Judgement. A cycle with this share of y's variance is pointed out, and may differ by place.
CLEAR_CYCLE = 0.1
# Judgement. A period of the calendar is taken if it slips by under this share of a cycle over the
# whole series, and leaves at most so many times the variance.
CALENDAR_SLIP = 0.05
CALENDAR_MISFIT = 1.05
# From a spike with some ten harmonics, to what is all but a sine.
SEASON_LENGTHSCALES = (0.3, 2.0)
# Judgement. The share of a cycle's variance that differs between places: a fifth of its amplitude.
SEASON_BY_PLACE = 0.05

# Local error bars

# Judgement. The distinct rows from which they are tried, and those that they need if asked for.
LOCAL_FROM = 60
LOCAL_NEEDS = 20
# Judgement. Errors are averaged over about so many of the nearest rows.
ERROR_RANGES = (2, 6, 32)
# Judgement. Folds are a tenth of the places, enough for the fewest examples, up to the most.
ERROR_FOLDS = 10
FEWEST_ERROR_EXAMPLES = 1000
ERROR_EXAMPLES = 10_000
# Rounded or repeated targets have errors of exactly 0, which would draw the scale down without end.
# These floors are on the local mean of z^2 and of |z|, and on the scale.
LEAST_SIZES = (1e-4, 1e-2)
LEAST_SCALE = 0.01
# Below 3 degrees of freedom the std would be many times the typical error.
TAIL_DFS = (3.0, 200.0)
# Judgement. Of the prior on the weight of each standardised feature.
WEIGHT_PRECISION = 4.0
# Error bars start to fade beyond the isolation of this share of the rows, and are stationary after
# this part of the way from there to a point that is infinitely far.
USUAL_SHARE = 0.99
FADE_WIDTH = 0.6
# Judgement. They must lower the CRPS by this share, and gain so many nats for each weight.
WORTH_LOCAL = 0.01
NATS_A_WEIGHT = 2.0
MOST_NATS_PER_ROW = 3.0
# Judgement. Up to so many rows a noise for each is tried, which takes two more passes over them.
REWEIGHTED_UP_TO = 20_000

# Other likelihoods

# Judgement. Each sweep inverts a matrix, and a fit takes some thirty.
EXACT_SWEEPS_UP_TO = 1000
# Judgement. Hyperparameters are learned from so many rows; and beyond so many, sweeps take the
# fewest neighbours.
SWEPT_ROWS = 40_000
QUICK_SWEEPS_FROM = 100_000
# Judgement. Learning ends when two sweeps raise the leave-one-out score by under so many nats a
# row, or so many in all.
SWEEP_TOLERANCE = 5e-4
LEAST_SWEEP_GAIN = 0.2
MOST_LEARNING_SWEEPS = 40
# Judgement. The iterations after each sweep, for the kernel and for the likelihood's own
# parameters.
STEP_ITERATIONS = 6
# Judgement. A step is the mean of those of at most so many classes, which take turns.
CLASSES_A_STEP = 7
# Judgement. A step that goes on in the direction of the last is lengthened by so many times itself.
STEP_STRETCH = 1.5

# Transforms

# Judgement. This share of zeros is a pile.
PILE_SHARE = 0.01
# Judgement. From so many rows a transform is advised, if y has this skewness, which is between a
# half-normal's and an exponential's; or if it comes within so many stds of both 0 and 1.
ADVICE_FROM = 30
CLEAR_SKEW = 1.2
NEAR_BOUND = 0.25

# Tables

# Judgement. So many rows show a table's skews, its gaps and how its levels differ.
TABLE_SAMPLE = 20_000
# Judgement. A pilot of a table needs so many rows, and takes incomplete ones only to reach so many.
PILOT_FROM = 20
FEWEST_COMPLETE_ROWS = 50
# Judgement. So many rows measure what a column's gaps add to the noise.
GAP_ROWS = 100
# Judgement. The scatter of so many rows is known to about a third.
FEWEST_GAPS = 20
# Judgement. The prior of a code counts as at most so many times a typical level's rows.
MOST_SHRINKAGE = 10.0
# Judgement. A further code must stand so many times above the most that noise gives, as levels
# that differ only in their spread stand a little above; and must explain this share of its target.
BEYOND_CHANCE = 1.5
WORTH_A_CODE = 0.02
MOST_FURTHER_CODES = 4
# Judgement. Levels are compared in how y depends on at most so many columns.
INTERPLAY_COLUMNS = 8
# Judgement. A trend's cost grows as the square of its coefficients.
MOST_DUMMIES = 100
# In standard errors. Gaps at random pass this in 3 of 1,000 columns.
TELLING_GAP = 3.0
# Judgement. The same against the rows near the column's mean. A needless flag costs little, while
# filling a tenth of the inputs of a sine at its peak raised the error in those rows by 40%.
MISLEADING_FILL = 2.0
# Judgement. A column with so many values and a half-normal's skewness may be straightened. It
# stays linear below this quantile of its positive values.
FEWEST_AMOUNTS = 10
SKEWED_INPUT = 1.0
STRAIGHT_FROM = 0.02
# Judgement. From so many rows, labels that number this share of the rows are identifiers.
IDENTIFIERS_FROM = 20
IDENTIFIER_SHARE = 0.9
# Judgement. The search tries an effect of each level for so many of the largest categories, and a
# function for each level if there are at most so many categories.
MOST_LEVEL_EFFECTS = 3
MOST_FACTORS = 8
# Judgement. In a wide table, where each candidate is dear, an effect is tried from so many levels.
MANY_LEVELS = 50
# Judgement. There, terms in time alone are tried if adjacent rows' y has this correlation.
LASTING_CORRELATION = 0.1

# Several outputs

# Judgement. Beyond so many, complete outputs are not fitted one by one.
MOST_OUTPUTS_APART = 16
# Judgement. They count as complete while no more than this share of their values is missing.
MOST_MISSING_SHARE = 0.1
# Judgement. These principal components get a GP, until one of them is noise. Five fits keep the
# whole within ten times the cost of one.
FITTED_COMPONENTS = (0, 1, 3, 9, 27)
# Judgement. Relations are tested on so many rows of an output, and an unrelated one joins a group
# with this chance. One with fewer rows than that joins without a test.
RELATION_ROWS = 500
RELATED_BY_CHANCE = 0.05
TOO_FEW_TO_TELL = 15
# Judgement. An output's mean is known where its variance is below this share of y's.
KNOWN_SHARE = 0.1
# Judgement. The work of a group grows as the cube of its size, or faster.
MOST_IN_A_GROUP = 6
# So many cells are learned from at once; and beyond, at most so many blocks of so many. On jura,
# blocks halve the time at the same error. They are drawn in turn from this many times their number
# of near rows.
CELLS_AT_ONCE = 600
MOST_BLOCKS = 20
CELLS_A_BLOCK = 360
BLOCK_REACHES = (1, 1, 4, 1, 64)
# Judgement. Up to so many cells several starts are tried. Learning ends when so many iterations
# gain less than this, in nats a cell.
FEW_CELLS = 300
MIXING_PATIENCE = 4
MIXING_TOLERANCE = 1e-3
MIXING_ITERATIONS = 300
# Judgement. A kernel for each output has so many iterations to draw level with a shared one. On
# jura's training rows the shared one has 2 to 4% less error.
TRIAL_ITERATIONS = 5
# Judgement. At the start, at least this share of an output's variance is its own.
LEAST_OWN_SHARE = 0.02
# Judgement. The prior of an output's trend is so many of its own model's standard errors wide.
TREND_WIDENING = 3.0
# The exact GP conditions on so many cells in a second or two.
EXACT_CELLS = 6000
# Judgement.
NEIGHBOURS_AN_OUTPUT = 40
