"""`scalegp predict`. Its arguments are described in `commands`."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from scalegp._cli import columns
from scalegp._cli.outputs import TYPED_ENDINGS, check_output, check_table_name, write_table
from scalegp._cli.reading import open_table
from scalegp._cli.table import Dialect, Table, Use, is_text, note
from scalegp._estimator.classifier import GPClassifier
from scalegp._estimator.regressor import GPRegressor
from scalegp._estimator.statistics import Statistics
from scalegp._runtime.progress import Progress
from scalegp._table.columns import Column, as_series, matching
from scalegp._table.schema import Encoded

# Without a leading zero or too many digits, a spreadsheet shows a number as it was written.
_PLAIN_NUMBER = r"^(-?(0|[1-9]\d{{0,10}})([{mark}]\d+)?)?$"


@dataclass(frozen=True)
class Question:
    """What `predict` adds to a table."""

    gp: columns.Model
    level: float
    exceed: float | None

    def _statistics(self) -> Statistics:
        assert isinstance(self.gp, GPRegressor)
        return Statistics(self.gp, level=self.level, exceed=self.exceed)

    @property
    def fields(self) -> list[pa.Field]:
        if isinstance(self.gp, GPClassifier):
            if self.exceed is not None:
                raise ValueError("A classifier gives probabilities, so takes no --exceed.")
            chances = [f"probability_{label}" for label in self.gp.classes_]
            label = pa.field("class", pa.array(self.gp.classes_).type)
            return [label, *(pa.field(name, pa.float64()) for name in chances)]
        names = self._statistics().names
        if outputs := self.gp._output_names():
            names = [f"{name}_{output}" for output in outputs for name in names]
        return [pa.field(name, pa.float64()) for name in names]

    def answers(self, cells: np.ndarray, extras: dict[str, np.ndarray]) -> list[np.ndarray]:
        """At the cells (n, d) of a part of a table, with any `noise_var` or `exposure` (n,)."""
        schema = columns.schema_of(self.gp)
        schema.check_part(cells)
        X: Any = Encoded(schema, schema.encode(cells))
        if isinstance(self.gp, GPRegressor):
            values = np.stack(self._statistics().at(X, **extras), -1)
            return list(values.reshape(len(cells), -1).T.copy())
        if extras:
            raise ValueError("A classifier takes no --noise-var or --exposure.")
        chances = self.gp.predict_proba(X)
        return [self.gp.classes_[chances.argmax(1)], *chances.T.copy()]


def _check_names_are_free(table: Table, added: list[str]) -> None:
    folded = {name.casefold() for name in added}
    for name in table.header:
        if name.casefold() in folded:
            raise ValueError(f"{table.path} already has a column {name!r}. Add --prefix gp_, say.")


def _for_a_sheet(texts: pa.Array, mark: str) -> pa.Array:
    """A CSV file's column of plain numbers becomes numbers. Anything else stays text."""
    if not matching(texts, _PLAIN_NUMBER.format(mark=mark)).all():
        return texts
    return pa.array(Column().parse(as_series(texts), mark)[0], from_pandas=True)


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
    gp = columns.load_model(model)
    question = Question(gp, level, exceed)
    extras = {"exposure": exposure, "noise_var": noise_var}
    extras = {argument: name for argument, name in extras.items() if name}
    if columns.schema_of(gp).exposure_name and not exposure:
        note("Predicting for an exposure of 1. For each row's own, add --exposure.")
    input_names = columns.inputs_for(gp, inputs)
    added = [field.with_name(prefix + field.name) for field in question.fields]
    ending = output and output.suffix.lower()

    opened = open_table(table, [*input_names, *filter(None, extras.values())], dialect)
    _check_names_are_free(opened, [field.name for field in added])
    inputs_used = columns.uses_by(gp, opened, input_names)
    uses = inputs_used + [
        Use(opened.find(str(name)), is_variance=key == "noise_var") for key, name in extras.items()
    ]
    fields = list(opened.schema)
    # In a format that has types, the columns that were read as numbers are stored so.
    converted = {
        use.position: place
        for place, use in enumerate(uses)
        if ending in TYPED_ENDINGS
        and use.column.kind == "number"
        and is_text(fields[use.position].type)
    }
    for column in converted:
        fields[column] = fields[column].with_type(pa.float64())
    schema = pa.schema(fields + added)

    def batches() -> Iterator[pa.RecordBatch]:
        with Progress("auto").stage("Predicting", unit="row") as tick:
            for batch, values in opened.read(uses, are_observations=False):
                cells, known = np.hsplit(values, [len(inputs_used)])
                for use, read in zip(inputs_used, cells.T, strict=True):
                    given = as_series(batch.column(use.position), opened.header[use.position])
                    use.column.warn_of_surprises(given, read)
                answers = question.answers(cells, dict(zip(extras, known.T, strict=True)))
                copied = list(batch.columns)
                if ending == ".xlsx" and opened.separator:
                    copied = [_for_a_sheet(texts, dialect.decimal_mark) for texts in copied]
                for column, place in converted.items():
                    copied[column] = pa.array(values[:, place], from_pandas=True)
                yield pa.record_batch([*copied, *answers], schema.names)
                tick(len(batch))

    write_table(output, schema, batches(), dialect.decimal_mark)
