"""A fitted model in words: what it found, how it read each column, and how much each matters."""

import textwrap

import numpy as np

from scalegp._model.explaining import importances
from scalegp._model.fitted import FitRecord, FittedModel
from scalegp._table.columns import NO_LABEL
from scalegp._table.schema import Schema
from scalegp._validation.calibration import Calibration
from scalegp.backends._base import Backend
from scalegp.kernels._inspection import in_one_line, short

_KINDS = {"number": "a number", "duration": "a duration, in days", "time": "a time, in days"}
_LABEL_WIDTH = 14
_MOST_LISTED = 12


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
    is_table = model.schema.names or model.schema.encoding
    shares = importances(model) if is_table and model.background is not None else None
    lines = [
        ("Data", _data(model)),
        *(("Column", line) for line in describe_columns(model.schema, shares)),
        ("Backend", describe_backend(model.backend)),
        ("Kernel", in_one_line(model.kernel)),
        *_observations(model, mean),
    ]
    return laid_out(lines, model.log_evidence, model.record)


def laid_out(lines: list[tuple[str, str]], log_evidence: float, record: FitRecord) -> str:
    """Each text under its label, and then how the fit went."""
    lines = [
        *lines,
        ("Log evidence", f"{log_evidence:,.2f}"),
        ("Converged", "yes" if record.converged else "no"),
        *(("" if place else "Search", line) for place, line in enumerate(record.search)),
        *(("Chosen", choice) for choice in record.choices),
        *([("Advice", record.advice)] if record.advice else []),
    ]
    indent = " " * _LABEL_WIDTH
    return "\n".join(
        textwrap.fill(text, 100, initial_indent=label.ljust(_LABEL_WIDTH), subsequent_indent=indent)
        for label, text in lines
    )
