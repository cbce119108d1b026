"""`scalegp fit`. Its arguments are described in `commands`."""

from pathlib import Path
from typing import Any

from scalegp._cli import columns
from scalegp._cli.columns import Observed, staged
from scalegp._cli.outputs import check_model_name, check_output
from scalegp._cli.reading import open_table
from scalegp._cli.table import Dialect, Table, note
from scalegp._estimator.arguments import check_mean, check_transform
from scalegp._estimator.classifier import GPClassifier
from scalegp._estimator.regressor import GPRegressor
from scalegp._registry import resolve_backend, resolve_likelihood
from scalegp.kernels import RBF, Matern, Spherical

_KERNELS = {
    "auto": lambda: "auto",
    "exponential": lambda: Matern(0.5),
    "spherical": Spherical,
    "matern32": lambda: Matern(1.5),
    "matern52": lambda: Matern(2.5),
    "rbf": RBF,
}


def _kernel(name: str | None) -> Any:
    if name is not None and name.casefold() not in _KERNELS:
        raise ValueError(f"--kernel must be one of {', '.join(_KERNELS)}, not {name!r}.")
    return name and _KERNELS[name.casefold()]()


def _transform(text: str) -> str | float | None:
    if text[:1].isdigit() or text.startswith("."):
        return float(text)
    return None if text.casefold() == "none" else text


def _regressor(observed: Observed, likelihood_name: str, transform: str | None) -> GPRegressor:
    likelihood = resolve_likelihood(likelihood_name)
    likelihood._check_noise(None, bool(observed.noise_var))
    transforms = [_transform(text) for text in columns.split_names(transform or "none")]
    for one in transforms:
        check_transform(one, likelihood)
    chosen = transforms[0] if len(transforms) == 1 else transforms
    return GPRegressor(likelihood=likelihood_name, transform=chosen)


def _classifier(observed: Observed, *for_amounts: Any) -> GPClassifier:
    if any(for_amounts) or len(observed.names) > 1:
        raise ValueError(
            "--classify takes one target, and no --likelihood, --transform, --noise-var, "
            "--exposure or --censored."
        )
    return GPClassifier()


def _input_columns(
    table: Table, asked: list[str], named: list[int], outputs: list[int]
) -> list[int]:
    """Columns that are `named` by other options are inputs too, and come after the others."""
    found = [table.find(name) for name in asked]
    if not found:
        found = columns.default_inputs(table, outputs, named)
    return found + [column for column in dict.fromkeys(named) if column not in found]


def fit(
    table: Path,
    target: str,
    output: Path,
    inputs: str | None,
    kernel: str | None,
    likelihood: str,
    transform: str | None,
    trend: str | None,
    categorical: str | None,
    time: str | None,
    noise_var: str | None,
    exposure: str | None,
    censored: str | None,
    classify: bool,
    calibrate: bool,
    seed: int,
    dialect: Dialect,
    **settings: Any,
) -> None:
    """`settings` are arguments of both estimators."""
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
    extras = [name for name in (censored, exposure, noise_var) if name]
    opened = open_table(table, asked + columns.split_names(target) + extras, dialect)
    observed = Observed(columns.targets(opened, target), classify, censored, exposure, noise_var)
    gp: GPRegressor | GPClassifier
    if classify:
        gp = _classifier(observed, likelihood != "gaussian", transform)
    else:
        gp = _regressor(observed, likelihood, transform)
    output_columns = [opened.find(name) for name in observed.names]
    named = [opened.find(name) for name in [*sloped, *labelled, *filter(None, [time])]]
    input_columns = _input_columns(opened, asked, named, output_columns)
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
