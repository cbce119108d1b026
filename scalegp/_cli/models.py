"""The commands that make, score and export a model. Their arguments are in `commands`."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from scalegp._cli import columns
from scalegp._cli.columns import (
    Data,
    Model,
    Observed,
    inputs_of,
    load_model,
    schema_of,
    staged,
    targets_of,
)
from scalegp._cli.outputs import check_model_name, check_output
from scalegp._cli.reading import open_table
from scalegp._cli.table import Dialect, note
from scalegp._estimator.arguments import check_error_bars, check_mean, check_transform
from scalegp._estimator.classifier import GPClassifier
from scalegp._estimator.regressor import GPRegressor
from scalegp._model.fitted import FittedModel
from scalegp._registry import resolve_backend, resolve_likelihood
from scalegp._runtime.files import replacing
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


def keeps_rows(gp: Model) -> bool:
    model = gp._record()
    alone = [model] if isinstance(model, FittedModel) else model.alone.values()
    return all(one.pseudo.kept_rows is not None for one in alone)


def _kernel(name: str | None) -> Any:
    if name is not None and name.casefold() not in _KERNELS:
        raise ValueError(f"--kernel must be one of {', '.join(_KERNELS)}, not {name!r}.")
    return name and _KERNELS[name.casefold()]()


def _transform(text: str) -> str | float:
    if text[:1].isdigit() or text.startswith("."):
        return float(text)
    return text.casefold()


def _regressor(
    observed: Observed, likelihood_name: str, transform: str | None, error_bars: str
) -> GPRegressor:
    likelihood = resolve_likelihood(likelihood_name)
    check_error_bars(error_bars, None, likelihood)
    likelihood._check_noise(None, "noise_var" in observed.extras)
    transforms = (
        [_transform(text) for text in columns.split_names(transform)] if transform else [None]
    )
    for one in transforms:
        check_transform(one, likelihood)
    chosen = transforms[0] if len(transforms) == 1 else transforms
    return GPRegressor(likelihood=likelihood_name, transform=chosen, error_bars=error_bars)


def _classifier(observed: Observed, *for_amounts: Any) -> GPClassifier:
    if any(for_amounts) or len(observed.names) > 1:
        raise ValueError(
            "--classify takes one target, and no --likelihood, --transform, --noise-var, "
            "--exposure, --censored or --error-bars."
        )
    return GPClassifier()


def fit(
    table: Path,
    target: str,
    output: Path,
    inputs: str | None,
    kernel: str | None,
    likelihood: str,
    transform: str | None,
    error_bars: str,
    trend: str | None,
    categorical: str | None,
    time: str | None,
    classify: bool,
    calibrate: bool,
    seed: int,
    dialect: Dialect,
    **settings: Any,
) -> None:
    """`settings` are the extras' columns, and arguments of both estimators."""
    extras = columns.take_extras(settings)
    check_output(output, table, settings["checkpoint"])
    check_output(settings["checkpoint"], table)
    check_model_name(output)
    resolve_backend(settings["backend"])
    check_mean(settings["mean"])
    if trend and settings["mean"] != "constant":
        raise ValueError("--trend gives the mean its slopes, so leave out --mean.")
    settings |= {"kernel": _kernel(kernel), "random_state": seed}

    asked, sloped, labelled = (
        columns.split_names(one or "") for one in (inputs, trend, categorical)
    )
    opened = open_table(table, asked + columns.split_names(target) + [*extras.values()], dialect)
    observed = Observed(columns.targets(opened, target), extras, classify)
    gp: GPRegressor | GPClassifier
    if classify:
        gp = _classifier(observed, likelihood != "gaussian", transform, error_bars != "auto")
    else:
        gp = _regressor(observed, likelihood, transform, error_bars)
    output_columns = [opened.find(name) for name in observed.names]
    named = [opened.find(name) for name in [*sloped, *labelled, *filter(None, [time])]]
    found = list(map(opened.find, asked)) or columns.default_inputs(opened, output_columns, named)
    # Columns that are named by other options are inputs too, and come after the others.
    input_columns = found + [column for column in dict.fromkeys(named) if column not in found]
    if settings["geographic"]:
        input_columns = columns.coordinates_first(opened, input_columns)

    # The model keeps the table's spelling of the names.
    input_names = [opened.header[column] for column in input_columns]
    output_names = [opened.header[column] for column in output_columns]
    if sloped:
        settings["mean"] = [opened.header[opened.find(name)] for name in sloped]
    gp.set_params(time=time and opened.header[opened.find(time)], **settings)
    categories = [opened.find(name) for name in labelled]
    uses = columns.uses_in_a_fit(opened, input_columns, categories)
    with staged(opened, uses, input_names, observed, output_names) as data:
        targets = output_names[: len(observed.targets)]
        note(f"Fitting {', '.join(targets)} from {', '.join(input_names)}.")
        gp.fit(data.X, data.y, **data.extras)

    if calibrate:
        gp.calibrate()
    gp.save(output)
    print(gp.summary())
    note(f"Wrote {output}.")


def summary(model: Path) -> None:
    print(load_model(model).summary())


def export(model: Path, output: Path) -> None:
    check_output(output, model)
    gp = load_model(model)
    if isinstance(gp, GPClassifier):
        raise ValueError("Only a regressor can be exported. Serve a classifier's own file.")
    gp.export(output)
    note(f"Wrote {output}.")


@contextmanager
def _rows(
    gp: Model, table: Path, target: str | None, inputs: str | None, dialect: Dialect, **named: Any
) -> Iterator[Data]:
    """The table's rows, with the inputs under the model's names. `named` is for the extras."""
    own_targets = targets_of(gp)
    if not (target or own_targets):
        raise ValueError("The model does not know its target's name. Give it with --target.")
    is_classifier = isinstance(gp, GPClassifier)
    if is_classifier and any(named.values()):
        raise ValueError("A classifier takes no --noise-var, --exposure or --censored.")
    named["exposure"] = named["exposure"] or schema_of(gp).exposure_name
    extras = columns.take_extras(named)
    input_names = columns.inputs_for(gp, inputs)
    wanted = input_names + (columns.split_names(target) if target else own_targets)
    opened = open_table(table, [*wanted, *extras.values()], dialect)
    targets = columns.targets(opened, target) if target else own_targets
    if (outputs := gp._output_names()) and len(targets) != len(outputs):
        raise ValueError(f"The model has {len(outputs)} targets. Name all in --target.")
    observed = Observed(targets, extras, is_classifier)
    uses = columns.uses_by(gp, opened, input_names)
    names = [*columns.in_own_spelling(targets, own_targets), *extras.values()]
    with staged(opened, uses, inputs_of(gp) or input_names, observed, names) as data:
        if isinstance(gp, GPClassifier):
            labels = {as_whole(str(label)): label for label in gp.classes_.tolist()}
            data = data._replace(y=data.y.map(lambda label: labels.get(str(label), label)))
        yield data


def _load_to_report(model: Path, table: Path | None, plot: Path | None) -> Model:
    """The model, once it is clear that any `plot` of its report can be drawn and written."""
    check_output(plot, model, table)
    if plot is not None and plot.suffix.lower() not in (".png", ".pdf", ".svg"):
        raise ValueError(f"Cannot write {plot}: end its name in .png, .pdf or .svg.")
    gp = load_model(model)
    if plot is not None and gp._output_names():
        raise ValueError("--plot draws the report of one target, and this model has several.")
    return gp


def _show(report: Any, as_json: bool, plot: Path | None) -> None:
    """`report` may be a mapping, with one for each output."""
    if isinstance(report, dict):
        values = {name: one.to_dict() for name, one in report.items()}
        text = "\n\n".join(f"{name}: {one}" for name, one in report.items())
    else:
        values, text = report.to_dict(), str(report)
    if plot is not None:
        from scalegp._plots import save_and_close

        with replacing(plot) as temporary:
            save_and_close(report.plot(), temporary)
    print(json.dumps(values, indent=2) if as_json else text)


def _hold_out(text: str | None) -> str | float | None:
    if text is None or text.casefold() in ("sites", "future"):
        return text and text.casefold()
    try:
        return float(text)
    except ValueError:
        raise ValueError(f"--hold-out takes sites, future or a distance, not {text!r}.") from None


def evaluate(model: Path, table: Path, as_json: bool, plot: Path | None, **reading: Any) -> None:
    """`reading` are the arguments of `_rows`."""
    gp = _load_to_report(model, table, plot)
    with _rows(gp, table, **reading) as data:
        _show(gp.evaluate(data.X, data.y, **data.extras), as_json, plot)


def validate(
    model: Path,
    table: Path | None,
    hold_out: str | None,
    as_json: bool,
    plot: Path | None,
    **reading: Any,
) -> None:
    """`reading` are the arguments of `_rows`."""
    held_out = _hold_out(hold_out)
    gp = _load_to_report(model, table, plot)
    if table is not None:
        with _rows(gp, table, **reading) as data:
            _show(gp.loo(data.X, data.y, hold_out=held_out, **data.extras), as_json, plot)
    elif keeps_rows(gp):
        _show(gp.loo(hold_out=held_out), as_json, plot)
    else:
        raise ValueError(f"{model} keeps no rows. Give the training table after it.")


def calibrate(
    model: Path, table: Path | None, output: Path, hold_out: str | None, **reading: Any
) -> None:
    """`reading` are the arguments of `_rows`."""
    # The output may be the model itself, which is then updated.
    check_output(output, table)
    check_model_name(output)
    held_out = _hold_out(hold_out)
    gp = load_model(model)
    if table is not None:
        with _rows(gp, table, **reading) as data:
            gp.calibrate(data.X, data.y, hold_out=held_out, **data.extras)
    elif keeps_rows(gp):
        gp.calibrate(hold_out=held_out)
    else:
        raise ValueError(
            f"{model} keeps no rows. Give a held-out table, or use `scalegp fit --calibrate`."
        )
    gp.save(output)
    note(f"Wrote {output}.")
