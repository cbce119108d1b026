"""The commands and their help. Nothing heavy is imported until one runs."""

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
from typing import Annotated, Any

import typer
from typer import Argument, Option

from scalegp import __version__

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Model = Annotated[Path, Argument(metavar="MODEL", help="A file from `scalegp fit`.")]
Table = Annotated[Path, Argument(metavar="TABLE", help="A CSV, .csv.gz or .xlsx file, or Parquet.")]
Target = Annotated[
    str | None, Option(metavar="COL", help="The observed column, if not the one used in the fit.")
]
Inputs = Annotated[
    str | None,
    Option(metavar="A,B", help="The columns that stand for the model's inputs, in order."),
]
NoiseVar = Annotated[
    str | None, Option(metavar="COL", help="A column of known noise variances, one for each row.")
]
Exposure = Annotated[
    str | None, Option(metavar="COL", help="What multiplies each row's rate, or its trials.")
]
Censored = Annotated[
    str | None,
    Option(metavar="COL", help="-1 where the truth is at most the target, 1 at least, or else 0."),
]
HoldOut = Annotated[
    str | None,
    Option(metavar="WHAT", help="What is left out with each row: sites, future or a distance."),
]
AsJson = Annotated[bool, Option("--json", help="Print the report as JSON.")]
Plot = Annotated[Path | None, Option(metavar="PNG", help="Draw the calibration here.")]
Drop = Annotated[
    bool, Option("--drop-bad-rows", help="Skip and count rows with a missing or non-numeric cell.")
]
KeepGaps = Annotated[
    bool, Option("--keep-gaps", help="Model empty input cells, and do not stop at them.")
]
Comma = Annotated[bool, Option("--decimal-comma", help="Numbers in the CSV are written as 1,5.")]
Encoding = Annotated[str, Option(metavar="NAME", help="The CSV's encoding, such as cp1252.")]

Bounds = Annotated[
    str | None, Option(metavar="W,S,E,N", help="The map's edges. Default: the data's.")
]
Resolution = Annotated[
    str | None, Option(metavar="SIZE", help="A cell's size, or WIDTH,HEIGHT. Default: 400 cells.")
]
Like = Annotated[
    Path | None, Option(metavar="RASTER", help="Take the cells and the CRS from this file.")
]
Mask = Annotated[
    Path | None, Option(metavar="FILE", help="Map only within this GeoJSON or raster.")
]
Crs = Annotated[
    str | None,
    Option(
        "--crs", metavar="CODE", help="The system of the model's coordinates, as in EPSG:28992."
    ),
]
At = Annotated[
    list[str] | None,
    Option(
        metavar="COL=VALUE",
        help="Another input: one value, a raster file, or a list for a map of each. "
        "May be repeated.",
    ),
]


def _output(what: str) -> Any:
    return Option("--output", "-o", metavar="FILE", help=what)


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
    version: Annotated[
        bool, Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Gaussian-process predictions, with error bars, from tables of any size.

    \b
    scalegp fit samples.csv --target zinc --inputs x,y -o zinc.sgp
    scalegp predict zinc.sgp sites.csv -o predicted.csv
    scalegp map zinc.sgp --resolution 40 -o zinc.tif
    """


@app.command()
def fit(
    table: Table,
    target: Annotated[str, Option(metavar="COL", help="The column to predict, or several: A,B.")],
    output: Annotated[Path, _output("Where to save the model.")],
    inputs: Annotated[
        str | None,
        Option(metavar="A,B", help="The columns to predict from. Default: all other numeric ones."),
    ] = None,
    classify: Annotated[bool, Option("--classify", help="The target holds classes.")] = False,
    kernel: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="exponential, spherical, matern32, matern52 or rbf. Default: a search for one "
            "that suits the rows; auto searches longer, and matern only for the smoothness.",
        ),
    ] = None,
    transform: Annotated[
        str | None,
        Option(metavar="KIND", help="log, sqrt, logit, auto or none; or one for each target."),
    ] = None,
    trend: Annotated[
        str | None, Option(metavar="A,B", help="The inputs in which the mean is linear.")
    ] = None,
    categorical: Annotated[
        str | None, Option(metavar="A,B", help="The inputs whose numbers are labels.")
    ] = None,
    time: Annotated[
        str | None, Option(metavar="COL", help="The input that is the time. Default: any one date.")
    ] = None,
    backend: Annotated[
        str, Option(metavar="NAME", help="auto, exact, vecchia, svgp, vfe, fitc or rff.")
    ] = "auto",
    geographic: Annotated[
        bool, Option("--geographic", help="The first two inputs are longitude and latitude.")
    ] = False,
    mean: Annotated[str, Option(metavar="KIND", help="constant, linear or zero.")] = "constant",
    likelihood: Annotated[
        str,
        Option(
            metavar="KIND",
            help="gaussian, student_t, poisson, negative_binomial, binomial, gamma or tweedie.",
        ),
    ] = "gaussian",
    error_bars: Annotated[str, Option(metavar="KIND", help="auto, local or uniform.")] = "auto",
    noise_var: NoiseVar = None,
    exposure: Exposure = None,
    censored: Censored = None,
    calibrate: Annotated[
        bool, Option("--calibrate", help="Calibrate the model on leave-one-out errors.")
    ] = False,
    checkpoint: Annotated[
        Path | None, Option(metavar="FILE", help="Keep progress here, and resume from it.")
    ] = None,
    device: Annotated[str, Option(metavar="NAME", help="cpu or cuda.")] = "cpu",
    seed: Annotated[int, Option(metavar="N", help="Seeds every random choice.")] = 0,
    keep_gaps: KeepGaps = False,
    drop_bad_rows: Drop = False,
    decimal_comma: Comma = False,
    encoding: Encoding = "utf-8",
) -> None:
    """Fit a model to a table, save it, and say what it found."""
    _run("models.fit", locals())


@app.command()
def predict(
    model: Model,
    table: Table,
    output: Annotated[
        Path | None, _output("A .csv, .xlsx or .parquet file. Default: stdout.")
    ] = None,
    level: Annotated[float, Option(metavar="P", help="The level of the interval.")] = 0.95,
    exceed: Annotated[
        float | None, Option(metavar="Y", help="Add the chance of a value above this.")
    ] = None,
    latent: Annotated[
        bool, Option("--latent", help="Describe the function itself, without the noise.")
    ] = False,
    prefix: Annotated[str, Option(metavar="TEXT", help="Starts the new columns' names.")] = "",
    inputs: Inputs = None,
    noise_var: NoiseVar = None,
    exposure: Exposure = None,
    keep_gaps: KeepGaps = False,
    drop_bad_rows: Drop = False,
    decimal_comma: Comma = False,
    encoding: Encoding = "utf-8",
) -> None:
    """Copy a table, adding mean, std, lower and upper; or the class and its probabilities."""
    _run("predicting.predict", locals())


@app.command()
def summary(model: Model) -> None:
    """Say what a model found, and how much each input matters."""
    _run("models.summary", locals())


@app.command()
def export(model: Model, output: Annotated[Path, _output("A .onnx file.")]) -> None:
    """Write a model as ONNX, to predict without scalegp."""
    _run("models.export", locals())


@app.command()
def forecast(
    model: Model,
    horizon: Annotated[
        str, Option(metavar="H", help='A number of steps, or a duration such as 36h or "6 months".')
    ],
    at: Annotated[
        list[str] | None,
        Option(metavar="TABLE", help="The other inputs at each step; or COL=VALUE for each."),
    ] = None,
    output: Annotated[
        Path | None, _output("A .csv, .xlsx or .parquet table, or a .png. Default: stdout.")
    ] = None,
    level: Annotated[float, Option(metavar="P", help="The level of the interval.")] = 0.95,
    decimal_comma: Comma = False,
    encoding: Encoding = "utf-8",
) -> None:
    """Predict the steps after the last row: their mean, std, lower and upper."""
    _run("forecasting.forecast", locals())


@app.command()
def evaluate(
    model: Model,
    table: Table,
    as_json: AsJson = False,
    plot: Plot = None,
    target: Target = None,
    inputs: Inputs = None,
    noise_var: NoiseVar = None,
    exposure: Exposure = None,
    censored: Censored = None,
    keep_gaps: KeepGaps = False,
    drop_bad_rows: Drop = False,
    decimal_comma: Comma = False,
    encoding: Encoding = "utf-8",
) -> None:
    """Score a model and its error bars on held-out rows."""
    _run("models.evaluate", locals())


@app.command()
def validate(
    model: Model,
    table: Annotated[
        Path | None, Argument(metavar="[TABLE]", help="The training rows, if the model keeps none.")
    ] = None,
    hold_out: HoldOut = None,
    as_json: AsJson = False,
    plot: Plot = None,
    target: Target = None,
    inputs: Inputs = None,
    noise_var: NoiseVar = None,
    exposure: Exposure = None,
    keep_gaps: KeepGaps = False,
    drop_bad_rows: Drop = False,
    decimal_comma: Comma = False,
    encoding: Encoding = "utf-8",
) -> None:
    """Score a model on its own rows, each predicted without itself."""
    _run("models.validate", locals())


@app.command()
def calibrate(
    model: Model,
    output: Annotated[Path, _output("Where to save the calibrated model.")],
    table: Annotated[
        Path | None, Argument(metavar="[TABLE]", help="Held-out rows. Default: leave-one-out.")
    ] = None,
    hold_out: HoldOut = None,
    target: Target = None,
    inputs: Inputs = None,
    noise_var: NoiseVar = None,
    exposure: Exposure = None,
    keep_gaps: KeepGaps = False,
    drop_bad_rows: Drop = False,
    decimal_comma: Comma = False,
    encoding: Encoding = "utf-8",
) -> None:
    """Fit a model's intervals to its actual errors."""
    _run("models.calibrate", locals())


@app.command("map")
def draw_map(
    model: Model,
    output: Annotated[Path, _output("A .tif (GeoTIFF), .nc (NetCDF) or .png file.")],
    bounds: Bounds = None,
    resolution: Resolution = None,
    like: Like = None,
    mask: Mask = None,
    exceed: Annotated[
        str | None, Option(metavar="Y", help="Add the chance of a value above this.")
    ] = None,
    level: Annotated[
        float | None, Option(metavar="P", help="Add the bounds of an interval, such as 0.9.")
    ] = None,
    exposure: Annotated[
        float | None, Option(metavar="N", help="For counts, the exposure in each cell. Default: 1.")
    ] = None,
    crs: Crs = None,
    at: At = None,
) -> None:
    """Predict on a grid, and write its mean and std."""
    _run("mapping.draw_map", locals())


@app.command("next")
def next_points(
    model: Model,
    count: Annotated[int, Option("-n", metavar="N", help="How many points to choose.")] = 10,
    candidates: Annotated[
        Path | None, Option(metavar="TABLE", help="The points to choose from. Default: a grid.")
    ] = None,
    cost: Annotated[
        str | None, Option(metavar="COL", help="The candidates' column of costs.")
    ] = None,
    threshold: Annotated[
        float | None, Option(metavar="Y", help="Seek where the target crosses this value.")
    ] = None,
    output: Annotated[
        Path | None, _output("A .csv, .xlsx or .parquet file. Default: stdout.")
    ] = None,
    plot: Annotated[Path | None, Option(metavar="PNG", help="Draw them on the std map.")] = None,
    bounds: Bounds = None,
    resolution: Resolution = None,
    like: Like = None,
    mask: Mask = None,
    crs: Crs = None,
    at: At = None,
    decimal_comma: Comma = False,
    encoding: Encoding = "utf-8",
) -> None:
    """Print where to measure next, and the share of the variance that is removed so far."""
    _run("designing.next_points", locals())


@app.command()
def suggest(
    space: Annotated[Path, Argument(metavar="SPACE.toml", help="The parameters and objectives.")],
    results: Annotated[
        Path,
        Argument(metavar="RESULTS", help="The runs so far. An outcome may be empty or failed."),
    ],
    count: Annotated[int, Option("-n", metavar="N", help="How many runs to propose.")] = 1,
    fixed: Annotated[
        list[str] | None, Option(metavar="NAME=VALUE", help="Hold a setting. May be repeated.")
    ] = None,
    decimal_comma: Comma = False,
    encoding: Encoding = "utf-8",
) -> None:
    """Print the next experiments to run, as CSV."""
    _run("suggesting.suggest", locals())


@app.command()
def fill(
    raster: Annotated[Path, Argument(metavar="RASTER", help="A GeoTIFF with nodata cells.")],
    output: Annotated[Path, _output("A .tif (GeoTIFF), .nc (NetCDF) or .png file.")],
) -> None:
    """Fill a raster's holes, and write it with the std of each cell."""
    _run("mapping.fill", locals())
