"""`scalegp forecast`. Its arguments are described in `commands`."""

import re
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from scalegp import series
from scalegp._cli import columns
from scalegp._cli.mapping import held_inputs
from scalegp._cli.outputs import check_output, check_table_name, write_table
from scalegp._cli.reading import open_table
from scalegp._cli.table import Dialect, folded
from scalegp._estimator.regressor import GPRegressor, fitted_model
from scalegp._runtime.files import replacing
from scalegp._table.columns import as_series
from scalegp.series._timeline import Timeline

_PICTURES = (".png", ".svg", ".pdf")


def _as_horizon(text: str) -> int | float | str:
    if re.fullmatch(r"[+-]?\d+", text.strip()):
        return int(text)
    return float(text) if re.fullmatch(r"[+-]?\d*\.\d*\d", text.strip()) else text


def _other_columns(gp: GPRegressor, path: Path, dialect: Dialect) -> pd.DataFrame:
    """The table's cells for the model's columns, among which the time may be missing."""
    timeline = Timeline.of(fitted_model(gp, "forecast"), "forecast")
    names = columns.inputs_for(gp, None)
    time = names[timeline.place]
    table = open_table(path, [name for name in names if name != time] or names, dialect)
    has_time = folded([time]) <= folded(table.header)
    found = [name if has_time or name != time else None for name in names]
    uses, parts = columns.uses_by(gp, table, found), []
    for batch, values in table.read(uses, are_observations=False):
        part: dict[str, Any] = {}
        for name, use, read in zip(filter(None, found), uses, values.T, strict=True):
            part[name] = (
                read if use.column.kind == "number" else as_series(batch.column(use.position))
            )
            if name == time:
                part[name] = timeline.shown(read)
        parts.append(pd.DataFrame(part))
    return pd.concat(parts, ignore_index=True)


def forecast(
    model: Path,
    horizon: str,
    at: list[str] | None,
    output: Path | None,
    level: float,
    dialect: Dialect,
) -> None:
    tables = [Path(one) for one in at or [] if "=" not in one or Path(one).exists()]
    if tables and len(at or []) > 1:
        raise ValueError("--at takes one table, or else COLUMN=VALUE for each column.")
    check_output(output, model, *tables)
    is_picture = output is not None and output.suffix.lower() in _PICTURES
    check_table_name(None if is_picture else output)
    gp = columns.load_model(model)
    if not isinstance(gp, GPRegressor):
        raise ValueError("A classifier has no forecast. Give the times to `scalegp predict`.")
    schema = columns.schema_of(gp)
    others: Any = None
    if tables:
        others = _other_columns(gp, tables[0], dialect)
    elif at:
        held = held_inputs(at, schema)
        others = {schema.names[i] if schema.names else i: value for i, value in held.items()}
    table = series.forecast(gp, _as_horizon(horizon), at=others, level=level)
    if output is not None and is_picture:
        from scalegp._plots import save_and_close

        with replacing(output) as temporary:
            save_and_close(series.plot(gp, _as_horizon(horizon), at=others), temporary)
        return
    if table.index.name in table.columns:
        table = table.add_prefix("forecast_")
    batch = pa.RecordBatch.from_pandas(table.reset_index(), preserve_index=False)
    write_table(output, batch.schema, iter([batch]), dialect.decimal_mark)
