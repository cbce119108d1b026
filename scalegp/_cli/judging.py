"""`scalegp evaluate`, `validate` and `calibrate`. Their arguments are described in `commands`."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from scalegp._cli import columns, models
from scalegp._cli.columns import Data, Observed, staged
from scalegp._cli.outputs import check_model_name, check_output
from scalegp._cli.reading import open_table
from scalegp._cli.table import Dialect, note
from scalegp._data.columns import as_whole
from scalegp._estimator.classifier import GPClassifier
from scalegp._runtime.files import replacing


@contextmanager
def _rows(
    gp: models.Model,
    table: Path,
    target: str | None,
    inputs: str | None,
    noise_var: str | None,
    exposure: str | None,
    dialect: Dialect,
    censored: str | None = None,
) -> Iterator[Data]:
    """The table's rows, with the inputs under the model's names."""
    own_targets = models.target_names(gp)
    if not (target or own_targets):
        raise ValueError("The model does not know its target's name. Give it with --target.")
    is_classifier = isinstance(gp, GPClassifier)
    if is_classifier and (noise_var or exposure or censored):
        raise ValueError("A classifier takes no --noise-var, --exposure or --censored.")
    exposure = exposure or models.schema_of(gp).exposure_name
    input_names = columns.inputs_for(gp, inputs)
    extras = [name for name in (censored, exposure, noise_var) if name]
    wanted = input_names + (columns.split_names(target) if target else own_targets) + extras
    opened = open_table(table, wanted, dialect)
    targets = columns.targets(opened, target) if target else own_targets
    if (outputs := gp._output_names()) and len(targets) != len(outputs):
        raise ValueError(f"The model has {len(outputs)} targets. Name all in --target.")
    observed = Observed(targets, is_classifier, censored, exposure, noise_var)
    uses = columns.uses_by(gp, opened, input_names)
    names = columns.in_own_spelling(targets, own_targets) + extras
    with staged(opened, uses, models.input_names(gp) or input_names, observed, names) as data:
        if isinstance(gp, GPClassifier):
            labels = {as_whole(str(label)): label for label in gp.classes_.tolist()}
            data = data._replace(y=data.y.map(lambda label: labels.get(str(label), label)))
        yield data


def _check_plot(plot: Path | None, *sources: Path | None) -> None:
    check_output(plot, *sources)
    if plot is not None and plot.suffix.lower() not in (".png", ".pdf", ".svg"):
        raise ValueError(f"Cannot write {plot}: end its name in .png, .pdf or .svg.")


def _require_one_target(gp: models.Model, plot: Path | None) -> None:
    if plot is not None and gp._output_names():
        raise ValueError("--plot draws the report of one target, and this model has several.")


def _show(report: Any, as_json: bool, plot: Path | None) -> None:
    """`report` may be a mapping, with one for each output."""
    if isinstance(report, dict):
        values = {name: one.to_dict() for name, one in report.items()}
        text = "\n\n".join(f"{name}: {one}" for name, one in report.items())
    else:
        values, text = report.to_dict(), str(report)
    if plot is not None:
        from scalegp._plots.figures import save_and_close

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
    _check_plot(plot, model, table)
    gp = models.load_model(model)
    _require_one_target(gp, plot)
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
    _check_plot(plot, model, table)
    held_out = _hold_out(hold_out)
    gp = models.load_model(model)
    _require_one_target(gp, plot)
    if table is not None:
        with _rows(gp, table, **reading) as data:
            _show(gp.loo(data.X, data.y, hold_out=held_out, **data.extras), as_json, plot)
    elif models.keeps_rows(gp):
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
    gp = models.load_model(model)
    if table is not None:
        with _rows(gp, table, **reading) as data:
            gp.calibrate(data.X, data.y, hold_out=held_out, **data.extras)
    elif models.keeps_rows(gp):
        gp.calibrate(hold_out=held_out)
    else:
        raise ValueError(
            f"{model} keeps no rows. Give a held-out table, or use `scalegp fit --calibrate`."
        )
    gp.save(output)
    note(f"Wrote {output}.")
