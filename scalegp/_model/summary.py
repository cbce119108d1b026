"""A fitted model in words."""

import textwrap

from scalegp._evaluation.calibration import Calibration
from scalegp._model.columns import describe_columns, importance
from scalegp._model.fitted import FittedModel
from scalegp.backends._base import Backend
from scalegp.kernels._inspection import in_one_line, short

_LABEL_WIDTH = 14
_MOST_LISTED = 12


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
