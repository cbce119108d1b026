"""What the commands do. Their arguments are described in `commands`."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from scalegp import spatial
from scalegp._cli import columns, formats, models
from scalegp._cli.outputs import check_model_name, check_output, check_table_name
from scalegp._cli.reading import open_table
from scalegp._cli.staging import staged
from scalegp._cli.table import Dialect, Table, Use, note
from scalegp._cli.writing import write_table
from scalegp._data.parquet_files import PARQUET_ENDINGS
from scalegp._data.schema import Schema
from scalegp._estimator.arguments import check_mean
from scalegp._estimator.regressor import GPRegressor
from scalegp._registry import resolve_backend, resolve_likelihood
from scalegp._runtime import arguments
from scalegp._runtime.files import replacing
from scalegp._runtime.progress import Progress
from scalegp.sources import Parquet
from scalegp.spatial._rasters import writer_for


def _with_noise(names: list[str], noise_var: str | None) -> list[str]:
    return [*names, noise_var] if noise_var else names


def fit(
    table: Path,
    target: str,
    output: Path,
    inputs: str | None,
    noise_var: str | None,
    calibrate: bool,
    seed: int,
    categorical: str | None,
    time: str | None,
    dialect: Dialect,
    **settings: Any,
) -> None:
    """`settings` are arguments of `GPRegressor`."""
    check_output(output, table, settings["checkpoint"])
    check_output(settings["checkpoint"], table)
    check_model_name(output)
    resolve_backend(settings["backend"])
    check_mean(settings["mean"])
    likelihood = resolve_likelihood(settings["likelihood"])
    likelihood._check_noise(None, bool(noise_var))
    if calibrate and not likelihood._conjugate:
        raise ValueError(
            "--calibrate needs Gaussian noise. Use `scalegp calibrate` on held-out rows."
        )

    gp = GPRegressor(random_state=seed, **settings)
    asked_inputs = columns.split_names(inputs or "")
    asked_outputs = _with_noise([target], noise_var)
    with open_table(table, asked_inputs + asked_outputs, dialect) as opened:
        output_columns = [opened.find(name) for name in asked_outputs]
        input_columns = [opened.find(name) for name in asked_inputs]
        if not input_columns:
            input_columns = columns.default_inputs(opened, output_columns)
        if gp.geographic:
            input_columns = columns.coordinates_first(opened, input_columns)

        # The model keeps the table's spelling of the names.
        input_names = [opened.header[column] for column in input_columns]
        output_names = [opened.header[column] for column in output_columns]
        labelled = [opened.find(name) for name in columns.split_names(categorical or "")]
        uses = columns.uses_in_a_fit(opened, input_columns, labelled, dialect.keep_gaps)
        gp.set_params(time=time and opened.header[opened.find(time)])
        with staged(
            opened, uses + list(map(Use, output_columns)), input_names, output_names
        ) as source:
            note(f"Fitting {source.target} from {', '.join(input_names)}.")
            gp.fit(source)

    if calibrate:
        gp.calibrate()
    gp.save(output)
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
    gp = models.load_regressor(model)
    level = arguments.check_level(level)
    wanted = _with_noise(columns.inputs_for(gp, inputs), noise_var)
    added = [prefix + name for name in models.Prediction._fields]

    with open_table(table, wanted, dialect) as opened:
        _check_names_are_free(opened, added)
        n_inputs = gp.n_features_in_
        uses = columns.uses_by(gp, opened, wanted[:n_inputs], dialect.keep_gaps)
        uses += [Use(opened.find(name)) for name in wanted[n_inputs:]]
        used = [use.position for use in uses]
        # In Parquet, the columns that were read as numbers are stored as numbers.
        converted = []
        if output is not None and formats.ending(output) in PARQUET_ENDINGS:
            numeric = [use.position for use in uses if use.kind == "number"]
            converted = [c for c in numeric if pa.types.is_string(opened.schema.field(c).type)]
        fields = list(opened.schema)
        for column in converted:
            fields[column] = fields[column].with_type(pa.float64())
        schema = pa.schema(fields + [pa.field(name, pa.float64()) for name in added])

        def batches() -> Iterator[pa.RecordBatch]:
            with Progress("auto").stage("Predicting", unit="row") as tick:
                for batch, typed in opened.read(uses, ends_in_noise=bool(noise_var)):
                    known_noise = typed[-1].to_numpy() if noise_var else None
                    prediction = models.predict(gp, typed[:n_inputs], known_noise, level)
                    cells = list(batch.columns)
                    for column in converted:
                        cells[column] = typed[used.index(column)]
                    yield pa.record_batch([*cells, *prediction], schema.names)
                    tick(len(batch))

        write_table(output, schema, batches(), dialect.decimal_comma)


def _check_names_are_free(table: Table, added: list[str]) -> None:
    folded = {name.casefold() for name in added}
    for name in table.header:
        if name.casefold() in folded:
            raise ValueError(f"{table.path} already has a column {name!r}. Add --prefix gp_, say.")


@contextmanager
def _held_out(
    gp: GPRegressor,
    table: Path,
    target: str | None,
    inputs: str | None,
    noise_var: str | None,
    dialect: Dialect,
) -> Iterator[Parquet]:
    """The table's rows, with the inputs under the model's names."""
    target = target or models.target_name(gp)
    if target is None:
        raise ValueError("The model does not know its target's name. Give it with --target.")
    input_names = columns.inputs_for(gp, inputs)
    output_names = _with_noise([target], noise_var)
    wanted = input_names + output_names
    with open_table(table, wanted, dialect) as opened:
        uses = columns.uses_by(gp, opened, input_names, dialect.keep_gaps)
        uses += [Use(opened.find(name)) for name in output_names]
        with staged(opened, uses, models.input_names(gp) or input_names, output_names) as source:
            yield source


def evaluate(model: Path, table: Path, as_json: bool, plot: Path | None, **reading: Any) -> None:
    """`reading` are the arguments of `_held_out`."""
    check_output(plot, model, table)
    if plot is not None and formats.ending(plot) not in (".png", ".pdf", ".svg"):
        raise ValueError(f"Cannot write {plot}: end its name in .png, .pdf or .svg.")
    gp = models.load_regressor(model)
    with _held_out(gp, table, **reading) as source:
        report = gp.evaluate(source)
    if plot is not None:
        from scalegp._plots.figures import save_and_close

        with replacing(plot) as temporary:
            save_and_close(report.plot(), temporary)
    print(json.dumps(report.to_dict(), indent=2) if as_json else report)


def calibrate(model: Path, table: Path | None, output: Path, **reading: Any) -> None:
    """`reading` are the arguments of `_held_out`."""
    # The output may be the model itself, which is then updated.
    check_output(output, table)
    check_model_name(output)
    gp = models.load_regressor(model)
    if table is not None:
        with _held_out(gp, table, **reading) as source:
            gp.calibrate(source)
    elif models.keeps_rows(gp):
        gp.calibrate()
    else:
        raise ValueError(
            f"{model} keeps no rows. Give a held-out table, or use `scalegp fit --calibrate`."
        )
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
    # This refuses an unknown ending before the work is done.
    writer_for(output)
    gp = models.load_regressor(model)
    held = dict(_held_input(setting, models.schema_of(gp)) for setting in at or [])
    edges = _numbers("--bounds", bounds)
    cell_size = _numbers("--resolution", resolution)
    grid = spatial.predict_grid(gp, edges, cell_size, at=held, crs=crs)
    spatial.write_grid(grid, output)
    note(f"Wrote {output}, with {grid.sizes['x']:,} x {grid.sizes['y']:,} cells.")


def _numbers(option: str, text: str | None) -> list[float] | None:
    if text is None:
        return None
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        raise ValueError(f"{option} takes numbers, with commas between, not {text!r}.") from None


def _held_input(setting: str, schema: Schema) -> tuple[str | int, float | str]:
    """The input, by name or position, and its value in a setting such as `depth=3`."""
    name, _, text = (part.strip() for part in setting.rpartition("="))
    names = schema.names or ()
    spellings = [own for own in names if own.casefold() == name.casefold()]
    key: str | int = name
    if name not in names and (spellings or name.isdigit()):
        key = spellings[0] if spellings else int(name)
    if schema.columns and text and schema.column(schema.position(key, "--at")).kind != "number":
        return key, text
    values = _numbers("--at", text) if name else None
    if values is None or len(values) != 1 or not np.isfinite(values[0]):
        raise ValueError(f"--at takes COLUMN=NUMBER, not {setting!r}.")
    return key, values[0]
