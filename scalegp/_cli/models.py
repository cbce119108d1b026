"""The commands that make, score and export a model. Their arguments are in `commands`."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from scalegp._cli import columns, outputs
from scalegp._cli.columns import Model, Observed, load_model, schema_of, split_names, staged
from scalegp._cli.reading import open_table
from scalegp._cli.table import Dialect, note
from scalegp._estimator.arguments import check_error_bars, check_mean, check_transform
from scalegp._estimator.classifier import GPClassifier
from scalegp._estimator.regressor import GPRegressor
from scalegp._model.fitted import FittedModel
from scalegp._registry import resolve_backend, resolve_likelihood
from scalegp._table.columns import as_whole
from scalegp.kernels import RBF, Matern, Spherical

_KERNELS = {
    "auto": lambda: "auto",
    "matern": lambda: "matern",
    "exponential": lambda: Matern(0.5),
    "spherical": Spherical,
    "matern32": lambda: Matern(1.5),
    "matern52": lambda: Matern(2.5),
    "rbf": RBF,
}


def _unfitted(
    observed: Observed,
    kernel: str | None,
    likelihood: str,
    transform: str | None,
    error_bars: str,
    seed: int,
    **settings: Any,
) -> Model:
    """With its arguments checked now, and not after a long table has been read."""
    if kernel is not None and kernel.casefold() not in _KERNELS:
        raise ValueError(f"--kernel must be one of {', '.join(_KERNELS)}, not {kernel!r}.")
    resolve_backend(settings["backend"])
    check_mean(settings["mean"])
    settings |= {"kernel": kernel and _KERNELS[kernel.casefold()](), "random_state": seed}
    if observed.are_classes:
        if likelihood != "gaussian" or transform or error_bars != "auto" or len(observed.names) > 1:
            raise ValueError(
                "--classify takes one target, and no --likelihood, --transform, --noise-var, "
                "--exposure, --censored or --error-bars."
            )
        return GPClassifier(**settings)

    resolved = resolve_likelihood(likelihood)
    check_error_bars(error_bars, None, resolved)
    resolved._check_noise(None, "noise_var" in observed.extras)
    transforms = [
        float(text) if text[0] in ".0123456789" else text.casefold()
        for text in split_names(transform)
    ]
    for one in transforms:
        check_transform(one, resolved)
    chosen = columns.one_or_all(transforms or None)
    return GPRegressor(likelihood=likelihood, transform=chosen, error_bars=error_bars, **settings)


def fit(
    table: Path,
    target: str,
    output: Path,
    inputs: str | None,
    trend: str | None,
    categorical: str | None,
    time: str | None,
    classify: bool,
    calibrate: bool,
    dialect: Dialect,
    **settings: Any,
) -> None:
    """`settings` are the extras' columns, and the arguments of `_unfitted`."""
    extras = columns.take_extras(settings)
    outputs.check_model_output(output, table, settings["checkpoint"])
    outputs.check_output(settings["checkpoint"], table)
    if trend and settings["mean"] != "constant":
        raise ValueError("--trend gives the mean its slopes, so leave out --mean.")
    wanted = [*split_names(inputs), *split_names(target), *extras.values()]
    opened = open_table(table, wanted, dialect)
    observed = Observed(columns.targets(opened, target), extras, classify)
    gp = _unfitted(observed, **settings)

    asked, sloped, labelled = (
        [opened.find(name) for name in split_names(one)] for one in (inputs, trend, categorical)
    )
    timed = [opened.find(time)] if time else []
    output_columns = [opened.find(name) for name in observed.names]
    named = sloped + labelled + timed
    found = asked or columns.default_inputs(opened, output_columns, named)
    # Columns that are named by other options are inputs too, and come after the others.
    input_columns = found + [column for column in dict.fromkeys(named) if column not in found]
    if settings["geographic"]:
        input_columns = columns.coordinates_first(opened, input_columns)

    # The model keeps the table's spelling of the names.
    input_names, output_names, trend_names = (
        [opened.header[place] for place in places]
        for places in (input_columns, output_columns, sloped)
    )
    gp.set_params(mean=trend_names or gp.mean, time=opened.header[timed[0]] if timed else None)
    uses = columns.uses_in_a_fit(opened, input_columns, labelled)
    with staged(opened, uses, input_names, observed, output_names) as rows:
        targets = output_names[: len(observed.targets)]
        note(f"Fitting {', '.join(targets)} from {', '.join(input_names)}.")
        gp.fit(**rows)
    if calibrate:
        gp.calibrate()
    gp.save(output)
    print(gp.summary())
    note(f"Wrote {output}.")


def summary(model: Path) -> None:
    print(load_model(model).summary())


def export(model: Path, output: Path) -> None:
    outputs.check_output(output, model)
    gp = load_model(model)
    if isinstance(gp, GPClassifier):
        raise ValueError("Only a regressor can be exported. Serve a classifier's own file.")
    gp.export(output)
    note(f"Wrote {output}.")


@contextmanager
def _rows(
    gp: Model,
    table: Path | None,
    target: str | None,
    inputs: str | None,
    dialect: Dialect,
    **named: Any,
) -> Iterator[dict[str, Any]]:
    """Any table's rows as arguments, under the model's names. `named` is for the extras."""
    if table is None:
        yield {}
        return
    own_targets = columns.targets_of(gp)
    if not (target or own_targets):
        raise ValueError("The model does not know its target's name. Give it with --target.")
    is_classifier = isinstance(gp, GPClassifier)
    if is_classifier and any(named.values()):
        raise ValueError("A classifier takes no --noise-var, --exposure or --censored.")
    named["exposure"] = named["exposure"] or schema_of(gp).exposure_name
    extras = columns.take_extras(named)
    input_names = columns.inputs_for(gp, inputs)
    wanted = [*input_names, *(split_names(target) or own_targets), *extras.values()]
    opened = open_table(table, wanted, dialect)
    targets = columns.targets(opened, target) if target else own_targets
    if (several := gp._output_names()) and len(targets) != len(several):
        raise ValueError(f"The model has {len(several)} targets. Name all in --target.")
    observed = Observed(targets, extras, is_classifier)
    uses = columns.uses_by(gp, opened, input_names)
    names = [*columns.in_own_spelling(targets, own_targets), *extras.values()]
    with staged(opened, uses, list(schema_of(gp).names or input_names), observed, names) as rows:
        if isinstance(gp, GPClassifier):
            labels = {as_whole(str(label)): label for label in gp.classes_.tolist()}
            rows["y"] = rows["y"].map(lambda label: labels.get(str(label), label))
        yield rows


def _load(model: Path, table: Path | None, plot: Path | None = None, remedy: str = "") -> Model:
    """The model, if it has rows to be scored on, and any `plot` of its report can be written."""
    outputs.check_picture_output(plot, model, table)
    gp = load_model(model)
    if plot is not None and gp._output_names():
        raise ValueError("--plot draws the report of one target, and this model has several.")
    record = gp._record()
    alone = [record] if isinstance(record, FittedModel) else record.alone.values()
    if table is None and any(one.pseudo.kept_rows is None for one in alone):
        raise ValueError(f"{model} keeps no rows. {remedy}")
    return gp


def _show(report: Any, as_json: bool, plot: Path | None) -> None:
    """`report` may be a mapping, with one for each output."""
    if isinstance(report, dict):
        values = {name: one.to_dict() for name, one in report.items()}
        text = "\n\n".join(f"{name}: {one}" for name, one in report.items())
    else:
        values, text = report.to_dict(), str(report)
    if plot is not None:
        outputs.write_picture(plot, report.plot())
    print(json.dumps(values, indent=2) if as_json else text)


def _hold_out(text: str | None) -> str | float | None:
    if text is None or text.casefold() in ("sites", "future"):
        return text and text.casefold()
    try:
        return float(text)
    except ValueError:
        raise ValueError(f"--hold-out takes sites, future or a distance, not {text!r}.") from None


def evaluate(model: Path, table: Path, as_json: bool, plot: Path | None, **reading: Any) -> None:
    """Here and below, `reading` are the arguments of `_rows`."""
    gp = _load(model, table, plot)
    with _rows(gp, table, **reading) as rows:
        _show(gp.evaluate(**rows), as_json, plot)


def validate(
    model: Path, table: Path | None, as_json: bool, plot: Path | None, **reading: Any
) -> None:
    hold_out = _hold_out(reading.pop("hold_out"))
    gp = _load(model, table, plot, "Give the training table after it.")
    with _rows(gp, table, **reading) as rows:
        _show(gp.loo(**rows, hold_out=hold_out), as_json, plot)


def calibrate(model: Path, table: Path | None, output: Path, **reading: Any) -> None:
    # The output may be the model itself, which is then updated.
    outputs.check_model_output(output, table)
    hold_out = _hold_out(reading.pop("hold_out"))
    gp = _load(model, table, remedy="Give a held-out table, or use `scalegp fit --calibrate`.")
    with _rows(gp, table, **reading) as rows:
        gp.calibrate(**rows, hold_out=hold_out)
    gp.save(output)
    note(f"Wrote {output}.")
