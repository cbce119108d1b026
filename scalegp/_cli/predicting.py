"""`scalegp predict`. Its arguments are described in `commands`."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from scalegp._cli import cells, columns, formats, models
from scalegp._cli.outputs import check_output, check_table_name
from scalegp._cli.reading import open_table
from scalegp._cli.table import Dialect, Table, Use, note
from scalegp._cli.writing import write_table
from scalegp._data.parquet_files import PARQUET_ENDINGS
from scalegp._runtime.progress import Progress

# Without a leading zero or too many digits, a spreadsheet shows a number as it was written.
_PLAIN_NUMBER = r"^(-?(0|[1-9]\d{{0,10}})([{mark}]\d+)?)?$"


def _check_names_are_free(table: Table, added: list[str]) -> None:
    folded = {name.casefold() for name in added}
    for name in table.header:
        if name.casefold() in folded:
            raise ValueError(f"{table.path} already has a column {name!r}. Add --prefix gp_, say.")


def _for_a_sheet(texts: pa.Array, mark: str) -> pa.Array:
    """A CSV file's column of plain numbers becomes numbers. Anything else stays text."""
    if not cells.matching(texts, _PLAIN_NUMBER.format(mark=mark)).all():
        return texts
    return pa.array(cells.to_numbers(texts, mark), from_pandas=True)


def predict(
    model: Path,
    table: Path,
    output: Path | None,
    level: float,
    exceed: float | None,
    prefix: str,
    inputs: str | None,
    noise_var: str | None,
    exposure: str | None,
    dialect: Dialect,
) -> None:
    check_output(output, model, table)
    check_table_name(output)
    gp = models.load_model(model)
    question = models.Question(gp, level, exceed)
    extras = {"exposure": exposure, "noise_var": noise_var}
    extras = {argument: name for argument, name in extras.items() if name}
    if models.schema_of(gp).exposure_name and not exposure:
        note("Predicting for an exposure of 1. For each row's own, add --exposure.")
    input_names = columns.inputs_for(gp, inputs)
    added = [field.with_name(prefix + field.name) for field in question.fields]
    ending = output and formats.ending(output)

    with open_table(table, [*input_names, *filter(None, extras.values())], dialect) as opened:
        _check_names_are_free(opened, [field.name for field in added])
        uses = columns.uses_by(gp, opened, input_names, dialect.keep_gaps)
        uses += [Use(opened.find(name)) for name in extras.values() if name]
        # In a format that has types, the columns that were read as numbers are stored so.
        has_types = ending in (*PARQUET_ENDINGS, formats.EXCEL_ENDING)
        converted = {
            use.position: place
            for place, use in enumerate(uses)
            if has_types and use.kind == "number" and cells.is_text(opened.schema[use.position])
        }
        fields = list(opened.schema)
        for column in converted:
            fields[column] = fields[column].with_type(pa.float64())
        schema = pa.schema(fields + added)

        def batches() -> Iterator[pa.RecordBatch]:
            with Progress("auto").stage("Predicting", unit="row") as tick:
                for batch, typed in opened.read(uses, ends_in_noise=bool(noise_var)):
                    known = dict(zip(extras, map(np.array, typed[len(input_names) :]), strict=True))
                    answers = question.answers(typed[: len(input_names)], known)
                    copied = list(batch.columns)
                    if ending == formats.EXCEL_ENDING and opened.is_text:
                        copied = [_for_a_sheet(texts, dialect.decimal_mark) for texts in copied]
                    for column, place in converted.items():
                        copied[column] = typed[place]
                    yield pa.record_batch([*copied, *answers], schema.names)
                    tick(len(batch))

        write_table(output, schema, batches(), dialect.decimal_comma)
