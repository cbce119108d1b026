"""The search for a classifier's kernel on a table, by regression on the classes' indicators.

All the indicators share one kernel and one noise, so one solve predicts them all. A candidate's
score is the log loss of a softmax of those predictions. Its rough fit takes a single target, the
number of each row's class, which changes at every boundary.

In many columns, the evidence is a poor guide to the length scales of such steps. It gains more by
predicting the inside of a class sharply than by placing its boundary well, and switches off columns
to do so. So the search starts from equal length scales, and moves them by the gradients of the
predictions (Radhakrishnan and others, 2024). Such a metric is held, also in the full fit. Its
scales are long, so that the variance alone says how fast the function changes. Length scales by the
evidence are one more candidate.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from scipy import special, stats
from scipy.optimize import minimize
from torch import Tensor

from scalegp._runtime.devices import on_host
from scalegp._runtime.progress import Tick
from scalegp._search import moves
from scalegp._search.loop import SHAPE_MOVES, Found, search
from scalegp._search.moves import Move, Proposal
from scalegp._search.starts import PILOT_ROWS
from scalegp._search.trials import NEIGHBOURS, Judge, Model, Trial
from scalegp._table.pools import Pools
from scalegp._table.rows import Batch
from scalegp.backends import Vecchia
from scalegp.backends._base import Backend
from scalegp.backends._exact import DensePosterior
from scalegp.backends._problem import Problem
from scalegp.backends._vecchia.kriging import weighted_sums
from scalegp.kernels import Matern
from scalegp.kernels._inspection import scaled

# With no more columns, the rows are dense enough for the evidence, and the usual search serves.
_FEW_COLUMNS = 3
# As a share of the target's variance. From next to none, no gradient could bring it back.
_LEAST_STARTING_NOISE = 0.01
# The gradients are those of a GP on the first of these many rows, at the second.
_GRADIENT_ROWS = 5 * PILOT_ROWS
_GRADIENT_POINTS = PILOT_ROWS
_LEAST_SHARE = 1e-8
# A held length scale, as a multiple of the rows' spread; and how often the gradients may move it.
_HELD_SCALE = 2.0
_ROUNDS = 3
# An indicator is rough where its latent function is smooth. The full fit starts from these.
_LATENT_SMOOTHNESS = 1.5
_LATENT_VARIANCE = 30.0


def _log_losses(labels: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """Under the best softmax of a multiple of `predicted` (q, C), plus a level for each class.

    The predictions are of about the size of indicators, and each stands for m `labels` (q, m).
    """
    rows = np.arange(len(labels))[:, None]
    shares = np.zeros(predicted.shape)
    np.add.at(shares, (rows, labels), 1 / labels.shape[1])

    def logs(numbers: np.ndarray) -> np.ndarray:
        return special.log_softmax(numbers[0] * predicted + numbers[1:], 1)

    def loss(numbers: np.ndarray) -> tuple[float, np.ndarray]:
        found = logs(numbers)
        by_logits = np.exp(found) - shares
        # A weak prior keeps the numbers finite when every row is right.
        pull = numbers * np.r_[0.01, np.ones(len(numbers) - 1)]
        slope = np.r_[np.vdot(by_logits, predicted), by_logits.sum(0)] + pull
        return pull @ numbers / 2 - np.vdot(shares, found), slope

    start = np.r_[5.0, np.zeros(predicted.shape[1])]
    best = minimize(loss, start, jac=True, method="L-BFGS-B", options={"ftol": 1e-6}).x
    return -logs(best)[rows, labels].mean(1)


@dataclass(frozen=True)
class _Held(Model):
    """Its main kernel has a held metric, after these `rounds` by column and in any direction."""

    rounds: tuple[int, int] = (0, 0)

    @property
    def form(self) -> tuple[Any, ...]:
        return *super().form, self.rounds


def _held(model: Model, rounds: tuple[int, int], **settings: Any) -> Model:
    main = model.changed_main(fixed="lengthscale", **settings)
    fields: dict[str, Any] = vars(model.with_main(main, n_hidden=0)) | {"rounds": rounds}
    return _Held(**fields)


def _released(model: Model, **settings: Any) -> Model:
    fields = vars(model.with_main(model.changed_main(fixed=(), **settings)))
    return Model(**{name: value for name, value in fields.items() if name != "rounds"})


def _lengthscales(problem: Problem, model: Model, weights: np.ndarray) -> np.ndarray:
    """Of the main kernel's columns, which count by these `weights` (d,) per standard deviation."""
    stds = problem.scaling.stds[list(model.columns)]
    return _HELD_SCALE * np.linalg.norm(weights) * stds / weights


class ClassJudge(Judge):
    """For rows whose y has one value for each class. It starts from equal length scales."""

    score_name = "log loss"

    def __init__(self, problem: Problem, simplest: Model, filters: bool, tick: Tick) -> None:
        """`filters` is ignored, as the indicators are solved exactly or by neighbours."""
        equal = _lengthscales(problem, simplest, np.ones(len(simplest.columns)))
        super().__init__(problem, _held(simplest, (0, 0), lengthscale=equal), False, tick)
        # Drop the blocks, and score the first trial again. They stand for the gaps of a map, and
        # would favour the metrics of the fewest axes.
        design = self.design
        names = np.concatenate([[kind.name] * len(kind.rows) for kind in design.kinds])
        design.kinds = [kind for kind in design.kinds if kind.name != "blocks"]
        design.folds = [fold for kind in design.kinds for fold in kind.folds]
        design.rows, self._scored = design.rows[names != "blocks"], self._scored[names != "blocks"]
        self.first = self._score(self.first)

    @cached_property
    def _labels(self) -> np.ndarray:
        return np.unique(self._y, return_inverse=True)[1]

    @cached_property
    def indicators(self) -> Tensor:
        """Of the problem's rows or pools (n, C), less the classes' overall shares."""
        pools = self._pools.labels if isinstance(self._pools, Pools) else np.arange(len(self._y))
        counts = np.zeros((pools.max() + 1, self._labels.max() + 1))
        np.add.at(counts, (pools, self._labels), 1)
        shares = counts / counts.sum(1, keepdims=True)
        return self.problem.data.y.new_tensor(shares - shares.mean(0))

    def _indicators_exactly(self, trial: Trial) -> np.ndarray:
        """As in `Judge._exactly`."""
        posterior = DensePosterior.condition(trial.prior, trial.problem.data)
        inverse, of_trend = map(on_host, posterior.precision_roots())
        precision, Y = inverse.T @ inverse - of_trend.T @ of_trend, on_host(self.indicators)
        weights, errors = precision @ Y, []
        for rows, excluded in self.design.folds:
            if excluded is None:
                errors.append(weights[rows] / precision.diagonal()[rows, None])
                continue
            held = np.flatnonzero(excluded)
            of_held = np.linalg.solve(precision[np.ix_(held, held)], weights[held])
            errors.append(of_held[held.searchsorted(rows)])
        return Y[self.design.rows] - np.concatenate(errors)

    def _indicators_by_neighbours(self, trial: Trial) -> np.ndarray:
        found = trial.search or Vecchia()._learner(trial.problem, self._tick).search(trial.prior)
        Y, by_fold = self.indicators[found.rows.order], self._kriged(trial, found, NEIGHBOURS)
        means = [weighted_sums(Y, neighbours, estimate.weights) for neighbours, estimate in by_fold]
        return on_host(torch.cat(means))

    @torch.no_grad()
    def _score(self, trial: Trial) -> Trial:
        predict = self._indicators_exactly if self.is_exact else self._indicators_by_neighbours
        scores = _log_losses(self._labels[self._scored], predict(trial))
        least = _LEAST_STARTING_NOISE * float(self._y.var())
        model = replace(trial.model, noise=max(trial.model.noise or 0.0, least))
        return replace(trial, model=model, scores=scores + 1e-12)


def _gradient_products(best: Trial, judge: ClassJudge, seen: np.ndarray) -> np.ndarray:
    """The summed outer products (d, d) of the indicators' gradients, given the rows `seen`."""
    metric, data = moves.metric_of(best), best.problem.data
    rows, Y = data.take(seen[:_GRADIENT_ROWS]), judge.indicators[seen[:_GRADIENT_ROWS]]
    means = DensePosterior.condition(best.prior, rows).means_for(rows, Y)
    with torch.enable_grad():
        X = data.X[seen[-_GRADIENT_POINTS:]].requires_grad_()
        (stretch,) = torch.autograd.grad(metric.selected(X).sum(), X)
        each = [torch.autograd.grad(total, X, retain_graph=True)[0] for total in means(X).sum(0)]
    gradients = on_host((torch.stack(each) / stretch).nan_to_num(0, 0, 0).flatten(0, 1))
    gradients = gradients[:, on_host(metric.inputs)]
    return gradients.T @ gradients


def _projection(best: Trial, products: np.ndarray) -> np.ndarray:
    """New axes, under which the rows have a spread of 1. They keep what the metric has found."""
    metric = moves.metric_of(best)
    mapping = on_host(metric.mapping())
    inverse = np.linalg.pinv(mapping)
    variances, axes = np.linalg.eigh(inverse @ products @ inverse.T)
    axes = mapping @ (axes * (variances / variances[-1]).clip(_LEAST_SHARE) ** 0.25)[:, ::-1]
    spread = np.linalg.norm((on_host(metric.selected(best.problem.sample.X)) @ axes).std(0))
    return axes.T / spread / moves.stds_of(best)


def metric_of_boundaries(by_column: bool, best: Trial, judge: Judge) -> Iterator[Proposal]:
    """As `moves.learned_metric`, from all the classes."""
    assert isinstance(judge, ClassJudge)
    model, design = best.model, judge.design
    of_columns, of_directions = model.rounds if isinstance(model, _Held) else (0, 0)
    rounds = of_columns + by_column, of_directions + (not by_column)
    if not moves.may_mix(best) or max(rounds) > _ROUNDS:
        return
    rows = np.random.default_rng(best.problem.seed).permutation(len(design.is_spare))
    unscored = rows[~np.isin(rows, design.rows)]
    are_enough = len(unscored) >= _GRADIENT_ROWS
    seen = unscored if are_enough else rows[~design.is_spare[rows]]
    if len(seen) < 2 or not (products := _gradient_products(best, judge, seen)).any():
        return
    settings: dict[str, Any] = {"nu": judge.first.model.main.nu, "variance": None}
    if by_column:
        weights = np.sqrt((products.diagonal() / products.max()).clip(_LEAST_SHARE))
        settings["lengthscale"] = _lengthscales(best.problem, model, weights)
    else:
        settings |= {"lengthscale": _HELD_SCALE, "projection": _projection(best, products)}
    change = f"{'length scales' if by_column else 'a metric'} from the boundaries"
    yield Proposal(change, _held(model, rounds, **settings), has_seen_y=not are_enough)


def scales_by_evidence(best: Trial, judge: Judge) -> Iterator[Proposal]:
    if isinstance(best.model, _Held):
        nu = max(best.model.main.nu, _LATENT_SMOOTHNESS)
        yield Proposal("length scales by the evidence", _released(best.model, nu=nu))


def _ranked_columns(best: Trial, judge: Judge) -> Iterator[Proposal]:
    """As good is enough, as the gradients that follow can make little of a skewed column."""
    return (one._replace(standing="simpler") for one in moves.ranked_columns(best, judge))


def _beside_held(move: Move, best: Trial, judge: Judge) -> Iterator[Proposal]:
    """A held metric stays so, unless the move starts the main kernel afresh."""
    model = best.model
    if not isinstance(model, _Held):
        yield from move(best, judge)
    elif move is not moves.smoothness:
        for proposal in move(replace(best, model=_released(model)), judge):
            main = proposal.model.main
            stays = isinstance(main, Matern) and main.lengthscale is not None
            yield (
                proposal._replace(model=_held(proposal.model, model.rounds)) if stays else proposal
            )


def _for_classes(steps: tuple[Move, ...]) -> tuple[Move, ...]:
    by_column, in_any_direction = (partial(metric_of_boundaries, flag) for flag in (True, False))
    scales: list[Move] = [by_column, scales_by_evidence, partial(_beside_held, moves.smoothness)]
    if steps == SHAPE_MOVES:
        return *scales, in_any_direction
    ranked, idle = (partial(_beside_held, move) for move in (_ranked_columns, moves.idle_columns))
    own: dict[Move, list[Move]] = {
        moves.ranked_columns: [ranked, *scales, idle],
        moves.rotation: [],
        moves.learned_metric: [in_any_direction],
    }
    return tuple(move for step in steps for move in own.get(step, [partial(_beside_held, step)]))


def _with_alike_classes_adjacent(problem: Problem) -> Problem:
    """The values of y, dealt out along the main axis of the classes' means and not by name."""
    X, y = map(on_host, problem.sample[:2])
    values, labels = np.unique(y, return_inverse=True)
    if len(values) < 3:
        return problem
    ranks = stats.rankdata(X, axis=0)
    means = np.array([ranks[labels == label].mean(0) for label in range(len(values))])
    along = np.linalg.svd(means - means.mean(0), full_matrices=False)[0][:, 0]
    # A class that the sample lacks keeps its own value.
    new_values = dict(zip(values[along.argsort()].tolist(), values.tolist(), strict=True))
    return replace(problem, rows=problem.rows.mapped(partial(_renumbered, new_values)))


def _renumbered(new_values: dict[float, float], rows: Batch) -> Batch:
    return rows._replace(y=rows.y.new_tensor([new_values.get(y, y) for y in rows.y.tolist()]))


def _without_known_noise(rows: Batch) -> Batch:
    return rows._replace(noise_var=0 * rows.noise_var)


def search_for_classes(
    problem: Problem, steps: tuple[Move, ...], backend: Backend | None, effort: float
) -> Found:
    """As `search`, for the rows of `VariationalModel.as_gaussian`: a y for each class."""
    problem = _with_alike_classes_adjacent(problem)
    if len(problem.columns) <= _FEW_COLUMNS or problem.scaling.geographic:
        return search(problem, steps, None, backend, effort)
    # Nothing but the rows can say how far the classes overlap.
    problem = replace(problem, rows=problem.rows.mapped(_without_known_noise), noise=None)
    found = search(problem, _for_classes(steps), None, backend, effort, ClassJudge)
    if not isinstance(model := found.model, _Held):
        return found
    factor = _LATENT_VARIANCE / model.main.variance
    model = replace(model, terms={name: scaled(term, factor) for name, term in model.terms.items()})
    main = model.changed_main(nu=max(model.main.nu, _LATENT_SMOOTHNESS))
    return replace(found, model=model.with_main(main))
