"""Which outputs are related, and how they mix.

Output i helps output j if, beyond what j's own GP explains, j goes with the mean of i's own GP, or
with i's measurements themselves. Each is the test of one more coefficient in j's trend, and the
first needs no row at which both were measured.

Then b related outputs follow the linear model of coregionalisation (Goulard and Voltz, 1992):

    z_j(x) = sum_q A[j, q] g_q(x) + e_j,      g_q ~ GP(0, k_q),      e ~ N(0, S) in each row

There is one function g_q for each output. Either all share one kernel (the intrinsic model), or
each starts from its own output's; outputs that are modelled apart are then the special case of a
diagonal A and S. A few hundred cells are learned from exactly. With more, the evidences of blocks
of near rows are added up. A row that has m exact copies is learned from once, with the noise S / m.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import stats
from torch import Tensor

from scalegp._model.fitted import FittedModel
from scalegp._numerics.grid import label_rows
from scalegp._numerics.linalg import (
    cholesky,
    invert_lower,
    lower_product,
    mirror_lower,
    solve_lower,
)
from scalegp._numerics.optimize import Trace, lbfgs
from scalegp._numerics.parameters import Parameter, ParameterVector, Positive, as_tensor
from scalegp._runtime.progress import Checkpoint
from scalegp._search.pooling import are_copies
from scalegp._table.pools import Pools
from scalegp._table.rows import ArrayRows, Batch
from scalegp.backends import FITC
from scalegp.backends._exact import ExactEvidence
from scalegp.backends._problem import LEAST_LEARNED_NOISE
from scalegp.kernels._covariance import Covariance

_TYPICAL_NOISE = 0.03
# On the entries of the root of the noises' correlation, which keeps that from reaching 1.
_LARGEST_ENTRY = 30.0
# A log p-value so low that the test the other way round is spared.
_BEYOND_DOUBT = -20.0
_TOP_UPS = (0, 1, 3, 10, 30, 100, 1000)
# Relations are tested on this many rows of an output, and an unrelated one joins a group
# with this chance. One with fewer rows than that joins without a test.
_RELATION_ROWS = 500
_RELATED_BY_CHANCE = 0.05
_TOO_FEW_TO_TELL = 15
# An output's mean is known where its variance is below this share of y's.
_KNOWN_SHARE = 0.1
# The work of a group grows as the cube of its size, or faster.
_MOST_IN_A_GROUP = 6
# Up to 600 cells are learned from at once. Beyond, the likelihood is summed over blocks, which are
# drawn in turn from these multiples of their number of near rows.
_CELLS_AT_ONCE = 600
_MOST_BLOCKS = 20
_CELLS_A_BLOCK = 360
_BLOCK_REACHES = (1, 1, 4, 1, 64)
# Up to this many cells several starts are tried. Learning ends when this many iterations
# gain less than this, in nats a cell.
_FEW_CELLS = 300
_MIXING_PATIENCE = 4
_MIXING_TOLERANCE = 1e-3
_MIXING_ITERATIONS = 300
# A kernel for each output has this many iterations to draw level with a shared one. On
# jura's training rows the shared one has 2 to 4% less error.
_TRIAL_ITERATIONS = 5


def _internal_rows(model: FittedModel, X: np.ndarray, y: np.ndarray, noise: float) -> Batch:
    """As if the model had this noise."""
    known = np.full(len(X), model.mean_noise_var + noise - model.noise)
    return model.scaling(ArrayRows(X, y, known).load())


def noise_for_exact_gp(model: FittedModel, X: np.ndarray, y: np.ndarray) -> float:
    """From some of its rows. FITC explains noise by what its basis misses, so has too little."""

    def evidence(noise: float) -> float:
        return ExactEvidence(model.prior, _internal_rows(model, X, y, noise)).value()

    if not isinstance(model.backend, FITC):
        return model.noise
    return max(((1 + multiple) * model.noise for multiple in _TOP_UPS), key=evidence)


@torch.no_grad()
def _log_chance(model: FittedModel, X: np.ndarray, y: np.ndarray, other: np.ndarray) -> float:
    """The log p-value of the partial correlation of `other` (n,) with this model's y (n,)."""
    prior = model.prior
    freedom = len(X) - prior.trend.size - 1
    if freedom < 1:
        return 0.0
    rows = _internal_rows(model, X, y, noise_for_exact_gp(model, X, y))
    factor = torch.as_tensor(ExactEvidence(prior, rows).factorise()[0])
    pair = torch.stack([rows.y, as_tensor(other - other.mean()).to(factor)], 1)
    whitened = solve_lower(factor, pair)
    trend, _ = torch.linalg.qr(solve_lower(factor, prior.trend(rows.X)))
    left = (whitened - trend @ (trend.T @ whitened)).cpu().numpy()
    left /= np.linalg.norm(left, axis=0) + 1e-300
    correlation = min(abs(left[:, 0] @ left[:, 1]), 1 - 1e-12)
    return np.log(2) + stats.t.logsf(correlation * np.sqrt(freedom / (1 - correlation**2)), freedom)


def _log_chance_of_help(
    helper: FittedModel, its_y: np.ndarray, model: FittedModel, X: np.ndarray, y: np.ndarray
) -> float:
    """The lesser of the two tests', at rows (n, D) where y (n,) was measured."""
    mean, variance = helper.uniform_latent(X)
    is_known = variance < _KNOWN_SHARE * helper.target.variance_unit
    is_measured = ~np.isnan(its_y)
    of_mean = _log_chance(model, X[is_known], y[is_known], mean[is_known])
    of_rest = _log_chance(model, X[is_measured], y[is_measured], its_y[is_measured])
    return np.log(2) + min(of_mean, of_rest)


def related_outputs(
    models: list[FittedModel], X: np.ndarray, Y: np.ndarray, seed: int
) -> list[list[int]]:
    """The outputs in groups, from each one's own model, the features (n, D) and transformed Y."""
    rng = np.random.default_rng([seed, 13])
    n_outputs = len(models)
    log_chances = np.zeros((n_outputs, n_outputs))
    is_sparse = np.zeros(n_outputs, bool)
    for output, model in enumerate(models):
        rows = rng.permutation(np.flatnonzero(~np.isnan(Y[:, output])))[:_RELATION_ROWS]
        for other, helper in enumerate(models):
            is_settled = other < output and log_chances[other, output] < _BEYOND_DOUBT
            if other != output and not is_settled:
                own = X[rows], Y[rows, output]
                log_chances[output, other] = _log_chance_of_help(
                    helper, Y[rows, other], model, *own
                )
        is_sparse[output] = len(rows) < _TOO_FEW_TO_TELL
    log_chances = np.minimum(log_chances, log_chances.T)

    groups = [[output] for output in range(n_outputs)]
    clear = np.log(_RELATED_BY_CHANCE / (n_outputs - 1))
    for pair in sorted(combinations(range(n_outputs), 2), key=lambda pair: log_chances[pair]):
        first, second = (next(group for group in groups if output in group) for output in pair)
        # An output with too few rows to tell joins its likeliest relative.
        is_in_need = any(is_sparse[group[0]] for group in (first, second) if len(group) == 1)
        is_wanted = log_chances[pair] < clear or is_in_need
        has_room = len(first) + len(second) <= _MOST_IN_A_GROUP
        if first is not second and is_wanted and has_room:
            first += second
            groups.remove(second)
    return [sorted(group) for group in groups]


class Cells(NamedTuple):
    """Rows in internal units, about each output's own trend.

    Attributes:
        X: (n, d).
        Z: (n, b), with NaN where an output was not measured.
        known: Noise variances (n, b).
        levels: (n, b, p). Each output's trend is uncertain by these times standard normal numbers.
    """

    X: Tensor
    Z: Tensor
    known: Tensor
    levels: Tensor

    def take(self, rows: np.ndarray) -> "Cells":
        return Cells(*(part[rows] for part in self))


def without_copies(cells: Cells) -> tuple[Cells, Tensor]:
    """Each row once if the repeats are copies, and its share (n,) of a row's noise."""
    Z = cells.Z.nan_to_num(torch.inf)
    pools = Pools(Batch(cells.X, cells.Z.nansum(1), cells.known[:, 0]), None)
    if not (pools.are_worth_it and are_copies(pools)):
        return cells, torch.ones_like(Z[:, 0])
    labels = label_rows(torch.column_stack([cells.X, Z, cells.known]).cpu().numpy())
    _, first, counts = np.unique(labels, return_index=True, return_counts=True)
    distinct, shares = cells.take(first), as_tensor(1 / counts).to(Z)
    return distinct._replace(known=distinct.known * shares[:, None]), shares


class Block:
    """Rows whose measured cells are taken as jointly normal, output after output."""

    def __init__(self, cells: Cells, shares: Tensor) -> None:
        self.X = cells.X
        self.noise_shares = shares.diag()
        z = cells.Z.T.flatten()
        (self.measured,) = torch.where(~z.isnan())
        self.is_complete = len(self.measured) == len(z)
        self.z = z[self.measured]
        of_levels = torch.block_diag(*(levels @ levels.T for levels in cells.levels.unbind(1)))
        self.fixed = self.among_measured(of_levels + cells.known.T.flatten().diag())

    def among_measured(self, matrix: Tensor) -> Tensor:
        return matrix if self.is_complete else matrix[self.measured][:, self.measured]

    def among_all(self, matrix: Tensor, size: int) -> Tensor:
        """The other way, with zeros for what was not measured."""
        if self.is_complete:
            return matrix
        rows = matrix.new_zeros(len(matrix), size).index_copy_(1, self.measured, matrix)
        return matrix.new_zeros(size, size).index_copy_(0, self.measured, rows)


@torch.no_grad()
def blocks_of(cells: Cells, shares: Tensor, metric: Covariance, seed: int) -> list[Block]:
    """Each holds the rows of every output that lie nearest one point; some are thinned out."""
    n_rows, n_outputs = cells.Z.shape
    if n_rows * n_outputs <= _CELLS_AT_ONCE:
        return [Block(cells, shares)]
    rng = np.random.default_rng([seed, 14])
    points = metric.coordinates(cells.X).cpu().numpy()
    rows_of = [np.flatnonzero(column) for column in ~cells.Z.isnan().cpu().numpy().T]
    size = _CELLS_A_BLOCK // n_outputs
    blocks = []
    for number in range(min(2 * n_rows // size, _MOST_BLOCKS)):
        centre = points[rng.choice(rows_of[number % n_outputs])]
        distances = np.square(points - centre).sum(1)
        # Some blocks reach further, and so show the long range.
        reach = size * _BLOCK_REACHES[number % len(_BLOCK_REACHES)]
        turns = np.full(n_rows, np.inf)
        priorities = rng.random(n_rows)
        for rows in rows_of:
            near = rows[distances[rows].argsort()[:reach]]
            near = near[priorities[near].argsort()] if reach > size else near
            turns[near] = np.minimum(turns[near], np.arange(len(near)))
        chosen = turns.argsort(kind="stable")[:size]
        blocks.append(Block(cells.take(chosen), shares[chosen]))
    return blocks


@dataclass(frozen=True)
class Mixing:
    """What was learned.

    Attributes:
        kernels: One for all the functions, or one for each.
        evidence: Of the blocks, up to a constant.
    """

    kernels: list[Any]
    loadings: np.ndarray
    noise: np.ndarray
    evidence: float
    converged: bool


class MixingLearner:
    """Of `blocks`, with one covariance or b. It starts from the outputs' own `noises` (b,)."""

    def __init__(
        self,
        blocks: list[Block],
        covariances: list[Covariance],
        noises: np.ndarray,
        learns_noise: bool,
    ) -> None:
        size = len(noises)
        self._covariances = covariances
        self._blocks = blocks
        self._n_cells = sum(len(block.z) for block in blocks)
        self._loadings = Parameter(as_tensor(np.eye(size)).requires_grad_(), spread=2.0)
        self._noises = Positive(
            noises.clip(LEAST_LEARNED_NOISE),
            lambda: np.full(size, _TYPICAL_NOISE),
            role="noise",
            free=learns_noise,
        )
        self._noises.lower = math.log(LEAST_LEARNED_NOISE)
        entries = as_tensor(np.zeros(math.comb(size, 2))).requires_grad_(learns_noise)
        self._entries = Parameter(entries, "other", -_LARGEST_ENTRY, _LARGEST_ENTRY, spread=1.0)
        of_kernels = [parameter for one in covariances for parameter in one.parameters()]
        own = [self._loadings, self._noises, self._entries]
        self.vector = ParameterVector([*of_kernels, *own], self._n_cells)

    def _noise(self) -> Tensor:
        """S."""
        size = len(self._loadings.value)
        below = tuple(map(torch.from_numpy, np.tril_indices(size, -1)))
        root = as_tensor(np.eye(size)).index_put(below, self._entries.value)
        root = root * (self._noises().sqrt() / root.norm(dim=1))[:, None]
        return root @ root.T

    def _block_evidence(self, block: Block, among_outputs: Tensor) -> tuple[float, np.ndarray]:
        """`among_outputs` (m + 1, b, b) multiplies each kernel's matrix, and then the noise's."""
        X = block.X
        of_kernels = [one.matrix(X, X) for one in self._covariances]
        among_rows = torch.stack([*of_kernels, block.noise_shares])
        size = among_outputs.shape[1] * len(X)
        with torch.no_grad():
            whole = torch.einsum("qij,qab->iajb", among_outputs, among_rows).reshape(size, size)
            factor, _ = cholesky(block.among_measured(whole).add_(block.fixed))
            inverse = invert_lower(factor)
            whitened = inverse @ block.z
            value = -float(whitened @ whitened / 2 + factor.diagonal().log().sum())
            weights = inverse.T @ whitened
            twice = mirror_lower(lower_product(inverse, inverse)).neg_().addr_(weights, weights)
            by_pairs = block.among_all(twice, size).view(-1, len(X), size // len(X), len(X))
            by_pairs = by_pairs.transpose(1, 2).reshape(-1, len(X) ** 2)
            by_rows = (among_outputs.flatten(1) / 2 @ by_pairs).view(among_rows.shape)
            by_outputs = (among_rows.flatten(1) @ by_pairs.T / 2).view(among_outputs.shape)
        return value, self.vector.gradient([among_rows, among_outputs], [by_rows, by_outputs])

    def evidence(self) -> tuple[float, np.ndarray]:
        """Up to a constant, with its gradient."""
        columns = self._loadings.value.T
        of_kernels = columns[:, :, None] * columns[:, None]
        if len(self._covariances) == 1:
            of_kernels = of_kernels.sum(0, keepdim=True)
        among_outputs = torch.cat([of_kernels, self._noise()[None]]).to(self._blocks[0].X)
        parts = [self._block_evidence(block, among_outputs) for block in self._blocks]
        values, gradients = zip(*parts, strict=True)
        return sum(values), np.sum(gradients, axis=0)

    def _objective(self) -> tuple[float, np.ndarray]:
        value, gradient = self.evidence()
        penalty, slope = self.vector.log_prior()
        return value + penalty, gradient + slope

    def _starts(self, correlation: np.ndarray) -> list[np.ndarray]:
        """Each output follows those before it as far as they are correlated, or stands apart."""
        vector = self.vector
        apart = vector.get()
        with torch.no_grad():
            self._loadings.value.copy_(as_tensor(np.linalg.cholesky(correlation)))
        following = vector.get()
        if self._n_cells > _FEW_CELLS or len(self._covariances) == 1:
            return [following]
        # An output with few rows has learned little by itself. What the first output leaves of it
        # is often smooth and all but free of noise, as between a cheap and a costly simulator.
        n_first = ParameterVector(self._covariances[0].parameters(), 1).size
        is_later = np.arange(vector.size) >= n_first
        smooth = np.where(is_later & (vector.roles == "lengthscale"), vector.centre + 1, following)
        smooth = np.where(is_later & (vector.roles == "variance"), vector.centre, smooth)
        is_noise = vector.roles == "noise"
        smooth[is_noise] = np.minimum(smooth, vector.centre - 3)[is_noise]
        return [following, smooth, apart]

    def learn(self, correlation: np.ndarray, checkpoint: Checkpoint, rival: float) -> Mixing:
        """`correlation` (b, b) is that of the outputs' values, the best measured first.

        A large problem is given up early if it stays below the evidence of a `rival`.
        """
        climb = partial(
            lbfgs,
            checkpoint.remembering("mixing", self._objective),
            self.vector,
            tolerance=_MIXING_TOLERANCE * self._n_cells,
            patience=_MIXING_PATIENCE,
        )
        needs_a_trial = rival > -np.inf and self._n_cells > _FEW_CELLS
        ends: list[tuple[Trace, np.ndarray]] = []
        for start in self._starts(correlation):
            self.vector.set(start)
            trace = climb(max_iter=_TRIAL_ITERATIONS) if needs_a_trial else None
            if trace is None or self._without_prior(trace) > rival:
                trace = climb(max_iter=_MIXING_ITERATIONS)
            ends.append((trace, self.vector.get()))
        trace, best = max(ends, key=lambda end: end[0].history[-1])
        self.vector.set(best)
        return Mixing(
            kernels=[covariance.describe() for covariance in self._covariances],
            loadings=self._loadings.value.detach().numpy().copy(),
            noise=self._noise().detach().numpy(),
            evidence=self._without_prior(trace),
            converged=trace.converged or trace.stalled,
        )

    def _without_prior(self, trace: Trace) -> float:
        return trace.history[-1] - self.vector.log_prior()[0]


def learn_mixing(
    cells: Cells,
    bound: Callable[[], list[Covariance]],
    noises: np.ndarray,
    correlation: np.ndarray,
    *,
    learns_noise: bool,
    may_share: bool,
    seed: int,
    checkpoint: Checkpoint,
) -> tuple[Mixing, float]:
    """The better model, and about what it gains in log evidence over the outputs apart.

    `bound` gives each output's own covariance afresh, and `noises` (b,) are their own too.
    """
    cells, shares = without_copies(cells)
    blocks = blocks_of(cells, shares, bound()[0], seed)
    n_cells = sum(len(block.z) for block in blocks)
    own = MixingLearner(blocks, bound(), noises, learns_noise)
    apart, _ = own.evidence()
    if not may_share:
        best = own.learn(correlation, checkpoint, -np.inf)
    else:
        shared = MixingLearner(blocks, bound()[:1], noises, learns_noise)
        best = shared.learn(correlation, checkpoint, -np.inf)
        # Schwarz's rule. With one kernel, a rotation of the loadings changes nothing.
        n_more = own.vector.size - shared.vector.size + math.comb(len(noises), 2)
        price = n_more * math.log(n_cells) / 2 if n_cells > _FEW_CELLS else 0.0
        rival = own.learn(correlation, checkpoint, best.evidence)
        best = rival if rival.evidence > best.evidence + price else best
    return best, (best.evidence - apart) * int((~cells.Z.isnan()).sum()) / n_cells
