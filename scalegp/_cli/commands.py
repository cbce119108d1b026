"""The commands and their help. Nothing heavy is imported until one runs."""

# ruff: noqa: B008  (Typer takes an option's description from its default value)

import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from importlib import import_module
from pathlib import Path
from typing import Any

import typer

from scalegp import __version__

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _argument(metavar: str, what: str, default: Any = ...) -> Any:
    return typer.Argument(default, metavar=metavar, help=what)


def _value(metavar: str, what: str, default: Any = None, *names: str) -> Any:
    """An option that takes a value. It must be given if its default is `...`."""
    return typer.Option(default, *names, metavar=metavar, help=what)


def _flag(name: str, what: str) -> Any:
    return typer.Option(False, name, help=what)


def _output(what: str, default: Any = ...) -> Any:
    return _value("FILE", what, default, "--output", "-o")


MODEL = _argument("MODEL", "A file from `scalegp fit`.")
TABLE = _argument("TABLE", "A CSV, .csv.gz or .xlsx file, or Parquet.")
TABLE_OUTPUT = _output("A .csv, .xlsx or .parquet file. Default: stdout.", None)
MAP_OUTPUT = _output("A .tif (GeoTIFF), .nc (NetCDF) or .png file.")

TARGET = _value("COL", "The observed column, if not the one used in the fit.")
INPUTS = _value("A,B", "The columns that stand for the model's inputs, in order.")
NOISE_VAR = _value("COL", "A column of known noise variances, one for each row.")
EXPOSURE = _value("COL", "What multiplies each row's rate, or its trials.")
CENSORED = _value("COL", "-1 where the truth is at most the target, 1 at least, or else 0.")
HOLD_OUT = _value("WHAT", "What is left out with each row: sites, future or a distance.")
LEVEL = _value("P", "The level of the interval.", 0.95)
EXCEED = _value("Y", "Add the chance of a value above this.")
AS_JSON = _flag("--json", "Print the report as JSON.")
PLOT = _value("PNG", "Draw the calibration here.")

KEEP_GAPS = _flag("--keep-gaps", "Model empty input cells, and do not stop at them.")
DROP = _flag("--drop-bad-rows", "Skip and count rows with a missing or non-numeric cell.")
COMMA = _flag("--decimal-comma", "Numbers in the CSV are written as 1,5.")
ENCODING = _value("NAME", "The CSV's encoding, such as cp1252.", "utf-8")

BOUNDS = _value("W,S,E,N", "The map's edges. Default: the data's.")
RESOLUTION = _value("SIZE", "A cell's size, or WIDTH,HEIGHT. Default: 400 cells.")
LIKE = _value("RASTER", "Take the cells and the CRS from this file.")
MASK = _value("FILE", "Map only within this GeoJSON or raster.")
CRS = _value("CODE", "The system of the model's coordinates, as in EPSG:28992.")
AT = _value(
    "COL=VALUE",
    "Another input: one value, a raster file, or a list for a map of each. May be repeated.",
)


def _say(kind: str, message: object) -> None:
    one_line = " ".join(str(message).split())
    print(f"{kind}: {one_line}", file=sys.stderr)


@contextmanager
def _tidy_when_terminated() -> Iterator[None]:
    """A plain exit removes temporary files, which the signal's own action would leave."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _run(action: str, arguments: dict[str, Any]) -> None:
    """Call a function of this package, such as "models.fit", with a command's own arguments.

    Each warning or error becomes one line on stderr.
    """
    from scalegp._cli.table import Dialect

    if options := [field.name for field in fields(Dialect) if field.name in arguments]:
        arguments["dialect"] = Dialect(**{name: arguments.pop(name) for name in options})
    module, name = action.split(".")
    function = getattr(import_module(f"scalegp._cli.{module}"), name)
    with warnings.catch_warnings(), _tidy_when_terminated():
        warnings.showwarning = lambda message, *_, **__: _say("Warning", message)
        try:
            function(**arguments)
        except BrokenPipeError:
            # The reader has all it wants, as with `| head`.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        except (ValueError, OSError, MemoryError, ModuleNotFoundError) as error:
            _say("Error", error)
            raise typer.Exit(1) from None


def _show_version(asked: bool) -> None:
    if asked:
        print(f"scalegp {__version__}")
        raise typer.Exit


@app.callback()
def main(
    version: bool = typer.Option(
        False, "--version", callback=_show_version, is_eager=True, help="Show the version."
    ),
) -> None:
    """Gaussian-process predictions, with error bars, from tables of any size.

    \b
    scalegp fit samples.csv --target zinc --inputs x,y -o zinc.sgp
    scalegp predict zinc.sgp sites.csv -o predicted.csv
    scalegp map zinc.sgp --resolution 40 -o zinc.tif
    """


@app.command()
def fit(
    table: Path = TABLE,
    target: str = _value("COL", "The column to predict, or several: A,B.", ...),
    output: Path = _output("Where to save the model."),
    inputs: str | None = _value(
        "A,B", "The columns to predict from. Default: all other numeric ones."
    ),
    classify: bool = _flag("--classify", "The target holds classes."),
    kernel: str | None = _value(
        "NAME",
        "exponential, spherical, matern32, matern52 or rbf. Default: a search for one that suits "
        "the rows; auto searches longer, and matern only for the smoothness.",
    ),
    transform: str | None = _value(
        "KIND", "log, sqrt, logit, auto or none; or one for each target."
    ),
    trend: str | None = _value("A,B", "The inputs in which the mean is linear."),
    categorical: str | None = _value("A,B", "The inputs whose numbers are labels."),
    time: str | None = _value("COL", "The input that is the time. Default: any one date."),
    backend: str = _value("NAME", "auto, exact, vecchia, svgp, vfe, fitc or rff.", "auto"),
    geographic: bool = _flag("--geographic", "The first two inputs are longitude and latitude."),
    mean: str = _value("KIND", "constant, linear or zero.", "constant"),
    likelihood: str = _value(
        "KIND",
        "gaussian, student_t, poisson, negative_binomial, binomial, gamma or tweedie.",
        "gaussian",
    ),
    error_bars: str = _value("KIND", "auto, local or uniform.", "auto"),
    noise_var: str | None = NOISE_VAR,
    exposure: str | None = EXPOSURE,
    censored: str | None = CENSORED,
    calibrate: bool = _flag("--calibrate", "Calibrate the model on leave-one-out errors."),
    checkpoint: Path | None = _value("FILE", "Keep progress here, and resume from it."),
    device: str = _value("NAME", "cpu or cuda.", "cpu"),
    seed: int = _value("N", "Seeds every random choice.", 0),
    keep_gaps: bool = KEEP_GAPS,
    drop_bad_rows: bool = DROP,
    decimal_comma: bool = COMMA,
    encoding: str = ENCODING,
) -> None:
    """Fit a model to a table, save it, and say what it found."""
    _run("models.fit", locals())


@app.command()
def predict(
    model: Path = MODEL,
    table: Path = TABLE,
    output: Path | None = TABLE_OUTPUT,
    level: float = LEVEL,
    exceed: float | None = EXCEED,
    latent: bool = _flag("--latent", "Describe the function itself, without the noise."),
    prefix: str = _value("TEXT", "Starts the new columns' names.", ""),
    inputs: str | None = INPUTS,
    noise_var: str | None = NOISE_VAR,
    exposure: str | None = EXPOSURE,
    keep_gaps: bool = KEEP_GAPS,
    drop_bad_rows: bool = DROP,
    decimal_comma: bool = COMMA,
    encoding: str = ENCODING,
) -> None:
    """Copy a table, adding mean, std, lower and upper; or the class and its probabilities."""
    _run("predicting.predict", locals())


@app.command()
def summary(model: Path = MODEL) -> None:
    """Say what a model found, and how much each input matters."""
    _run("models.summary", locals())


@app.command()
def export(model: Path = MODEL, output: Path = _output("A .onnx file.")) -> None:
    """Write a model as ONNX, to predict without scalegp."""
    _run("models.export", locals())


@app.command()
def forecast(
    model: Path = MODEL,
    horizon: str = _value("H", 'A number of steps, or a duration such as 36h or "6 months".', ...),
    at: list[str] | None = _value("TABLE", "The other inputs at each step; or COL=VALUE for each."),
    output: Path | None = _output(
        "A .csv, .xlsx or .parquet table, or a .png. Default: stdout.", None
    ),
    level: float = LEVEL,
    decimal_comma: bool = COMMA,
    encoding: str = ENCODING,
) -> None:
    """Predict the steps after the last row: their mean, std, lower and upper."""
    _run("predicting.forecast", locals())


@app.command()
def evaluate(
    model: Path = MODEL,
    table: Path = TABLE,
    as_json: bool = AS_JSON,
    plot: Path | None = PLOT,
    target: str | None = TARGET,
    inputs: str | None = INPUTS,
    noise_var: str | None = NOISE_VAR,
    exposure: str | None = EXPOSURE,
    censored: str | None = CENSORED,
    keep_gaps: bool = KEEP_GAPS,
    drop_bad_rows: bool = DROP,
    decimal_comma: bool = COMMA,
    encoding: str = ENCODING,
) -> None:
    """Score a model and its error bars on held-out rows."""
    _run("models.evaluate", locals())


@app.command()
def validate(
    model: Path = MODEL,
    table: Path | None = _argument("[TABLE]", "The training rows, if the model keeps none.", None),
    hold_out: str | None = HOLD_OUT,
    as_json: bool = AS_JSON,
    plot: Path | None = PLOT,
    target: str | None = TARGET,
    inputs: str | None = INPUTS,
    noise_var: str | None = NOISE_VAR,
    exposure: str | None = EXPOSURE,
    keep_gaps: bool = KEEP_GAPS,
    drop_bad_rows: bool = DROP,
    decimal_comma: bool = COMMA,
    encoding: str = ENCODING,
) -> None:
    """Score a model on its own rows, each predicted without itself."""
    _run("models.validate", locals())


@app.command()
def calibrate(
    model: Path = MODEL,
    output: Path = _output("Where to save the calibrated model."),
    table: Path | None = _argument("[TABLE]", "Held-out rows. Default: leave-one-out.", None),
    hold_out: str | None = HOLD_OUT,
    target: str | None = TARGET,
    inputs: str | None = INPUTS,
    noise_var: str | None = NOISE_VAR,
    exposure: str | None = EXPOSURE,
    keep_gaps: bool = KEEP_GAPS,
    drop_bad_rows: bool = DROP,
    decimal_comma: bool = COMMA,
    encoding: str = ENCODING,
) -> None:
    """Fit a model's intervals to its actual errors."""
    _run("models.calibrate", locals())


@app.command("map")
def draw_map(
    model: Path = MODEL,
    output: Path = MAP_OUTPUT,
    bounds: str | None = BOUNDS,
    resolution: str | None = RESOLUTION,
    like: Path | None = LIKE,
    mask: Path | None = MASK,
    exceed: str | None = EXCEED,
    level: float | None = _value("P", "Add the bounds of an interval, such as 0.9."),
    exposure: float | None = _value("N", "For counts, the exposure in each cell. Default: 1."),
    crs: str | None = CRS,
    at: list[str] | None = AT,
) -> None:
    """Predict on a grid, and write its mean and std."""
    _run("mapping.draw_map", locals())


@app.command("next")
def next_points(
    model: Path = MODEL,
    count: int = _value("N", "How many points to choose.", 10, "-n"),
    candidates: Path | None = _value("TABLE", "The points to choose from. Default: a grid."),
    cost: str | None = _value("COL", "The candidates' column of costs."),
    threshold: float | None = _value("Y", "Seek where the target crosses this value."),
    output: Path | None = TABLE_OUTPUT,
    plot: Path | None = _value("PNG", "Draw them on the std map."),
    bounds: str | None = BOUNDS,
    resolution: str | None = RESOLUTION,
    like: Path | None = LIKE,
    mask: Path | None = MASK,
    crs: str | None = CRS,
    at: list[str] | None = AT,
    decimal_comma: bool = COMMA,
    encoding: str = ENCODING,
) -> None:
    """Print where to measure next, and the share of the variance that is removed so far."""
    _run("mapping.next_points", locals())


@app.command()
def suggest(
    space: Path = _argument("SPACE.toml", "The parameters and objectives."),
    results: Path = _argument("RESULTS", "The runs so far. An outcome may be empty or failed."),
    count: int = _value("N", "How many runs to propose.", 1, "-n"),
    fixed: list[str] | None = _value("NAME=VALUE", "Fix a setting. May be repeated."),
    decimal_comma: bool = COMMA,
    encoding: str = ENCODING,
) -> None:
    """Print the next experiments to run, as CSV."""
    _run("suggesting.suggest", locals())


@app.command()
def fill(
    raster: Path = _argument("RASTER", "A GeoTIFF with nodata cells."), output: Path = MAP_OUTPUT
) -> None:
    """Fill a raster's holes, and write it with the std of each cell."""
    _run("mapping.fill", locals())
