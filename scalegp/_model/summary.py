"""A fitted model in words: what it found, how it read each column, and how much each matters."""

import textwrap

import numpy as np

from scalegp._model.fitted import FittedModel
from scalegp._table.columns import NO_LABEL
from scalegp._table.schema import Schema
from scalegp._validation.calibration import Calibration
from scalegp.backends._base import Backend
from scalegp.kernels._inspection import in_one_line, short

# So many predictions are made in all, from at least and at most so many rows.
_PREDICTIONS = 6000
_ROWS = (100, 500)
_KINDS = {"number": "a number", "duration": "a duration, in days", "time": "a time, in days"}
_LABEL_WIDTH = 14
_MOST_LISTED = 12


def importance(model: FittedModel) -> np.ndarray | None:
    """For each column (d,), the share of the latent mean's variance that it takes part in.

    This is Sobol's total index, by Jansen's (1999) estimate on shuffled training rows. With
    interactions or correlated columns, the shares need not add up to 1. It is None for a plain
    array, and for a model that has neither rows nor a record of it.
    """
    schema, rows = model.schema, model.pseudo.kept_rows
    if rows is None or not (schema.names or schema.encoding):
        return model.record.importance
    n_rows = int(np.clip(_PREDICTIONS // schema.n_columns, *_ROWS))
    chosen = np.random.default_rng(0).permutation(len(rows.y))[:n_rows]
    X = model.scaling.exactly_decoded(rows.X[chosen]).cpu().numpy()
    others = np.roll(X, 1, axis=0)
    owners = np.array([feature.column for feature in schema.features])

    def means(X: np.ndarray) -> np.ndarray:
        if schema.classes is None:
            return model.latent_mean(X)
        return model.in_chunks(lambda points: model.pseudo.latent_marginals(points)[0], X)

    unshuffled = means(X)
    # Shuffling every column at once moves the means by this much, which is twice their variance.
    total = np.square(unshuffled - np.roll(unshuffled, 1, axis=0)).sum()
    moves = [
        np.square(means(np.where(owners == column, others, X)) - unshuffled).sum()
        for column in range(schema.n_columns)
    ]
    # Shuffling one of two related columns leads away from the rows, where the mean may vary more.
    total = max(total, *moves)
    return np.array(moves) / total if total > 0 else np.zeros(len(moves))


def _reading(schema: Schema, place: int) -> str:
    column = schema.column(place)
    if column.kind != "category":
        words = [_KINDS[column.kind]]
    else:
        words = [f"a category of {len(column.levels):,} levels"]
        if NO_LABEL in column.levels:
            words.append("one of them for missing cells")
    if place == schema.time_column:
        words.append("the model's time")
    roles = {feature.role for feature in schema.features if feature.column == place}
    if "straight" in roles:
        words.append("straightened")
    if schema.n_gaps[place]:
        telling = ", which are flagged" if "gap" in roles else ""
        words.append(f"missing in {schema.n_gaps[place]:,} rows{telling}")
    return ", ".join(words)


def describe_columns(schema: Schema, shares: np.ndarray | None) -> list[str]:
    """A line for each column of a table, from the one that matters most."""
    if not (schema.names or schema.encoding):
        return []
    places = range(schema.n_columns)
    lines = [f"{schema.label(place)}: {_reading(schema, place)}" for place in places]
    if shares is None:
        return lines
    order = np.argsort(-shares.round(6), kind="stable")
    return [f"{lines[place]}; importance {shares[place]:.1%}" for place in order]


def _data(model: FittedModel) -> str:
    size = f"{model.count:,} rows x {model.schema.n_columns} inputs"
    names = model.schema.names or ()
    return f"{size}: {', '.join(names)}" if 0 < len(names) <= _MOST_LISTED else size


def describe_backend(backend: Backend) -> str:
    settings = backend.get_params()
    sizes = [f"{name}={value}" for name, value in settings.items() if name.startswith("n_")]
    return ", ".join([backend.name, *sizes])


def _calibration(calibration: Calibration) -> str:
    if calibration.excluded is not None:
        return f"calibrated on the errors of each row held out with {calibration.excluded}"
    source = "held-out" if calibration.held_out else "leave-one-out"
    return f"calibrated on {source} errors"


def _mean(model: FittedModel, mean: object) -> str:
    if len(model.trend) == 1:
        return f"{mean}: {short(model.trend[0])}"
    estimates = zip(model.trend_names, model.trend, model.trend_std, strict=True)
    return "linear: " + ", ".join(f"{name} {b:.4g} ± {std:.2g}" for name, b, std in estimates)


def _observations(model: FittedModel, mean: object) -> list[tuple[str, str]]:
    if model.schema.classes is not None:
        return [("Classes", ", ".join(map(str, model.schema.classes)))]
    lines = [
        ("Noise", model.likelihood._in_words(model.noise)),
        ("Mean", _mean(model, mean)),
    ]
    if model.warp is not None:
        lines.append(("Transform", f"{model.warp.kind}, in whose units the numbers above are"))
    if model.calibration is not None:
        lines.append(("Intervals", _calibration(model.calibration)))
    if model.jitter:
        lines.append(("Jitter", f"{model.jitter:.3g}"))
    return lines


def summarise(model: FittedModel, mean: object) -> str:
    """`mean` is the estimator's argument."""
    lines = [
        ("Data", _data(model)),
        *(("Column", line) for line in describe_columns(model.schema, importance(model))),
        ("Backend", describe_backend(model.backend)),
        ("Kernel", in_one_line(model.kernel)),
        *_observations(model, mean),
        ("Log evidence", f"{model.log_evidence:,.2f}"),
        ("Converged", "yes" if model.record.converged else "no"),
        *(("" if place else "Search", line) for place, line in enumerate(model.record.search)),
        *(("Chosen", choice) for choice in model.record.choices),
    ]
    if model.record.advice is not None:
        lines.append(("Advice", model.record.advice))
    return laid_out(lines)


def laid_out(lines: list[tuple[str, str]]) -> str:
    """Each text under its label."""
    indent = " " * _LABEL_WIDTH
    return "\n".join(
        textwrap.fill(text, 100, initial_indent=label.ljust(_LABEL_WIDTH), subsequent_indent=indent)
        for label, text in lines
    )
