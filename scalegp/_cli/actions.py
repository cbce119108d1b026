"""What the commands do."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow as pa

from scalegp import spatial
from scalegp._cli.outputs import check_model_name, check_output, check_table_name
from scalegp._cli.reading import open_table
from scalegp._cli.table import Dialect, Table, note
from scalegp._cli.writing import write_parquet, write_table
from scalegp._data.extent import LATITUDES, LONGITUDES
from scalegp._data.parquet_files import PARQUET_ENDINGS
from scalegp._estimator import validation
from scalegp._estimator.loading import load
from scalegp._estimator.regressor import GPRegressor
from scalegp._files import replacing
from scalegp._numerics.progress import Progress
from scalegp.backends._auto import check_backend
from scalegp.sources import Parquet
from scalegp.spatial._rasters import writer_for

_RESULTS = ("mean", "std", "lower", "upper")


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _numbers(option: str, text: str | None) -> list[float] | None:
    try:
        return None if text is None else [float(part) for part in text.split(",")]
    except ValueError:
        raise ValueError(f"{option} takes numbers, with commas between, not {text!r}.") from None


def _load(path: Path) -> GPRegressor:
    if not isinstance(gp := load(path), GPRegressor):
        raise ValueError(f"{path} holds a classifier. Use it from Python, with scalegp.load.")
    return gp.set_params(verbose="auto")


def _input_names(gp: GPRegressor, inputs: str | None) -> list[str]:
    """The table's columns that stand for the model's inputs."""
    names = list(gp._scaling.names or ()) if inputs is None else _names(inputs)
    if len(names) != gp.n_features_in_:
        raise ValueError(
            f"Name the model's {gp.n_features_in_} input columns, in order, with --inputs."
        )
    own = [name.casefold() for name in gp._scaling.names or ()]
    given = [name.casefold() for name in names]
    # The model's own names in another order are matched by name, never by position.
    return list(gp._scaling.names or ()) if sorted(given) == sorted(own) else names


def _default_inputs(table: Table, taken: list[int]) -> list[int]:
    others = [column for column in range(len(table.header)) if column not in taken]
    if index := [table.header[column] for column in others if table.header[column] in table.index]:
        note(f"Not using the index {index}. To use it, name it in --inputs.")
    others = [column for column in others if table.header[column] not in table.index]
    usable = [column for column in others if table.header[column] and table.has_numbers(column)]
    if skipped := [table.header[column] for column in others if column not in usable]:
        note(f"Not using {skipped}, which have no name or no numbers.")
    for title in (table.header[column] for column in usable):
        if re.search(r"(^|[ _.])(id|fid|index|row)$", title, re.IGNORECASE):
            note(f"Warning: {title!r} looks like an identifier. Leave it out with --inputs.")
    if not usable:
        raise ValueError(f"{table.path} has no column of numbers to predict from.")
    return [table.find(table.header[column]) for column in usable]


def _positions_first(table: Table, columns: list[int]) -> list[int]:
    found = [
        [c for c in columns if table.header[c].casefold() in n] for n in (LONGITUDES, LATITUDES)
    ]
    first = [matches[0] for matches in found] if all(len(m) == 1 for m in found) else []
    return first + [column for column in columns if column not in first]


@contextmanager
def _staged(table: Table, columns: list[int], names: list[str], noisy: bool) -> Iterator[Parquet]:
    """The checked numbers as a source on disk. `names` end with the target's, and any noise's."""
    if len(set(columns)) < len(columns):
        raise ValueError("The inputs, the target and the noise must all be different columns.")
    with TemporaryDirectory() as folder, Progress("auto").stage("Reading", unit="row") as tick:

        def parts() -> Iterator[pa.RecordBatch]:
            for _, numbers in table.read(columns):
                tick(len(numbers))
                yield pa.record_batch(list(numbers.T), names)

        schema = pa.schema([(name, pa.float64()) for name in names])
        write_parquet(path := Path(folder, "rows.parquet"), schema, parts())
        try:
            count = len(names) - 1 - noisy
            yield Parquet(path, names[count], names[:count], noise_var=names[-1] if noisy else None)
        except ValueError as error:
            raise ValueError(str(error).replace(str(path), str(table.path))) from error


@contextmanager
def _held_out(
    gp: GPRegressor,
    table: Path,
    target: str | None,
    inputs: str | None,
    noise_var: str | None,
    dialect: Dialect,
) -> Iterator[Parquet]:
    if (target := target or gp._target_name) is None:
        raise ValueError("The model does not know its target's name. Give it with --target.")
    outputs, own = [target, *filter(None, [noise_var])], _input_names(gp, inputs)
    with open_table(table, own + outputs, dialect) as opened:
        columns, names = (
            [opened.find(n) for n in own + outputs],
            [*(gp._scaling.names or own), *outputs],
        )
        with _staged(opened, columns, names, bool(noise_var)) as source:
            yield source


def fit(
    table: Path,
    target: str,
    output: Path,
    inputs: str | None,
    noise_var: str | None,
    calibrate: bool,
    seed: int,
    dialect: Dialect,
    **settings: Any,
) -> None:
    check_output(output, table, settings["checkpoint"])
    check_output(settings["checkpoint"], table)
    check_model_name(output)
    check_backend(settings["backend"])
    validation.check_mean(settings["mean"])
    validation.check_likelihood(settings["likelihood"], None, bool(noise_var))
    if calibrate and settings["likelihood"] != "gaussian":
        raise ValueError(
            "--calibrate needs Gaussian noise. Use `scalegp calibrate` on held-out rows."
        )
    gp, outputs = GPRegressor(random_state=seed, **settings), [target, *filter(None, [noise_var])]
    with open_table(table, _names(inputs or "") + outputs, dialect) as opened:
        taken = [opened.find(name) for name in outputs]
        columns = [opened.find(name) for name in _names(inputs or "")]
        columns = columns or _default_inputs(opened, taken)
        columns = _positions_first(opened, columns) if gp.geographic else columns
        names = [opened.header[column] for column in columns + taken]
        with _staged(opened, columns + taken, names, bool(noise_var)) as source:
            note(f"Fitting {source.target} from {', '.join(names[: len(columns)])}.")
            gp.fit(source)
    (gp.calibrate() if calibrate else gp).save(output)
    print(gp.summary())
    note(f"Wrote {output}.")


def predict(
    model: Path,
    table: Path,
    output: Path | None,
    level: float,
    prefix: str,
    inputs: str | None,
    noise_var: str | None,
    dialect: Dialect,
) -> None:
    check_output(output, model, table)
    check_table_name(output)
    gp, level = _load(model), validation.check_level(level)
    wanted, added = (
        [*_input_names(gp, inputs), *filter(None, [noise_var])],
        [prefix + n for n in _RESULTS],
    )
    predictor, typed = (
        gp._predictor,
        output is not None and output.suffix.lower() in PARQUET_ENDINGS,
    )

    def parts(opened: Table) -> Iterator[pa.RecordBatch]:
        columns = [opened.find(name) for name in wanted]
        with Progress("auto").stage("Predicting", unit="row") as tick:
            for part, numbers in opened.read(columns):
                X = numbers[:, : gp.n_features_in_]
                if gp._scaling.geographic:
                    validation.check_angles(X, located=False)
                known = gp._known_noise(numbers[:, -1] if noise_var else None, len(X))
                observed = predictor.observed(*predictor.latent(X), known)
                cells = list(part.columns)
                for column, values in zip(columns, numbers.T, strict=True):
                    if typed and pa.types.is_string(opened.schema.field(column).type):
                        cells[column] = pa.array(values)
                results = observed.mean, observed.std, *predictor.interval(X, observed, level)
                yield pa.record_batch([*cells, *results], opened.header + added)
                tick(len(X))

    with open_table(table, wanted, dialect) as opened:
        if clashes := [n for n in opened.header if n.casefold() in map(str.casefold, added)]:
            raise ValueError(f"{table} already has a column {clashes[0]!r}. Add --prefix gp_, say.")
        fields = list(opened.schema)
        for column in map(opened.find, wanted):
            if pa.types.is_string(fields[column].type):
                fields[column] = fields[column].with_type(pa.float64())
        schema = pa.schema([*fields, *((name, pa.float64()) for name in added)])
        write_table(output, schema, parts(opened), dialect.decimal_comma)


def evaluate(model: Path, table: Path, as_json: bool, plot: Path | None, **reading: Any) -> None:
    check_output(plot, model, table)
    if plot is not None and plot.suffix.lower() not in (".png", ".pdf", ".svg"):
        raise ValueError(f"Cannot write {plot}: end its name in .png, .pdf or .svg.")
    with _held_out(gp := _load(model), table, **reading) as source:
        report = gp.evaluate(source)
    if plot is not None:
        from scalegp._plots.figures import save_and_close

        with replacing(plot) as temporary:
            save_and_close(report.plot(), temporary)
    print(json.dumps(report.to_dict(), indent=2) if as_json else report)


def calibrate(model: Path, table: Path | None, output: Path, **reading: Any) -> None:
    # The output may be the model itself, which is then updated.
    check_output(output, table)
    check_model_name(output)
    gp = _load(model)
    if table is not None:
        with _held_out(gp, table, **reading) as source:
            gp.calibrate(source)
    elif gp._posterior.training_rows is None:
        raise ValueError(
            f"{model} keeps no rows. Give a held-out table, or use `scalegp fit --calibrate`."
        )
    else:
        gp.calibrate()
    gp.save(output)
    note(f"Wrote {output}.")


def draw_map(
    model: Path,
    output: Path,
    bounds: str | None,
    resolution: str | None,
    crs: str | None,
    at: list[str] | None,
) -> None:
    check_output(output, model)
    writer_for(output)
    gp, held = _load(model), {}
    names = {name.casefold(): name for name in gp._scaling.names or ()}
    for setting in at or []:
        name, _, text = (part.strip() for part in setting.rpartition("="))
        if (
            not name
            or len(values := _numbers("--at", text) or []) != 1
            or not np.isfinite(values).all()
        ):
            raise ValueError(f"--at takes COLUMN=NUMBER, not {setting!r}.")
        known = name if name in names.values() else names.get(name.casefold())
        held[known or (int(name) if name.isdigit() else name)] = values[0]
    sizes = _numbers("--bounds", bounds), _numbers("--resolution", resolution)
    grid = spatial.predict_grid(gp, *sizes, at=held, crs=crs)
    spatial.write_grid(grid, output)
    note(f"Wrote {output}, with {grid.sizes['x']:,} x {grid.sizes['y']:,} cells.")
