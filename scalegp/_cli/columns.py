"""The options that name a model's inputs and targets, and those columns as the model takes them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from scalegp._cli.outputs import write_parquet
from scalegp._cli.table import Table, Use, is_text, note
from scalegp._estimator.classifier import GPClassifier
from scalegp._estimator.loading import load
from scalegp._estimator.regressor import GPRegressor
from scalegp._runtime.progress import Progress
from scalegp._table import columns
from scalegp._table.columns import (
    NO_LABEL,
    Column,
    as_series,
    as_whole,
    count_kinds,
    kind_of,
    labels_of,
)
from scalegp._table.scaling import LATITUDES, LONGITUDES
from scalegp._table.schema import Schema
from scalegp.sources import Parquet

_ON_GAPS = " To model the gap, add --keep-gaps."
_ON_LABELS = " If the column holds labels, list it in --categorical."
_ON_CLASSES = " For a target of classes, add --classify."
_ON_LIMITS = (
    "Write the limit itself there. Add a column with -1 below a limit, 1 above one and 0 "
    "elsewhere, and name it in --censored of `scalegp fit` or `scalegp evaluate`."
)
Model = GPRegressor | GPClassifier


def load_model(path: Path) -> Model:
    return load(path).set_params(verbose="auto")


def schema_of(gp: Model) -> Schema:
    return gp._record().schema


def targets_of(gp: Model) -> list[str]:
    """Empty if y had no names."""
    names = gp._output_names() or [schema_of(gp).target_name]
    return [name for name in names if isinstance(name, str)]


def split_names(text: str | None) -> list[str]:
    """The names in an option such as `--inputs x,y`."""
    return [name.strip() for name in (text or "").split(",") if name.strip()]


def numbers_in(option: str, text: str | None) -> list[float] | None:
    try:
        return None if text is None else [float(part) for part in text.split(",")]
    except ValueError:
        raise ValueError(f"{option} takes numbers, with commas between, not {text!r}.") from None


def one_or_all(values: list[Any] | None) -> Any:
    return values[0] if values and len(values) == 1 else values


def targets(table: Table, option: str) -> list[str]:
    """The names in `--target`. One column's own name may hold a comma."""
    return [option] if table.has(option) else split_names(option) or [option]


def in_own_spelling(names: list[str], own: list[str]) -> list[str]:
    """Each name as the model spells it, if that differs only in letter case."""
    spellings = {name.casefold(): name for name in own}
    return [name if name in own else spellings.get(name.casefold(), name) for name in names]


def inputs_for(gp: Model, option: str | None) -> list[str]:
    """The names of the columns that stand for a fitted model's inputs, given `--inputs`."""
    own = list(schema_of(gp).names or ())
    given = own if option is None else split_names(option)
    if len(given) != gp.n_features_in_:
        raise ValueError(
            f"Name the model's {gp.n_features_in_} input columns, in order, with --inputs."
        )
    # The model's own names in another order are matched by name, never by position.
    are_own = sorted(map(str.casefold, given)) == sorted(map(str.casefold, own))
    return own if are_own else given


def _held_input(setting: str, schema: Schema) -> tuple[int, Any]:
    """The input's position and its value, in a setting such as `depth=3` or `depth=depth.tif`."""
    malformed = f"--at takes COLUMN=NUMBER or COLUMN=FILE, not {setting!r}."
    names = schema.names or ()
    # Both a name and a file's path may hold an equals sign.
    starts = [own for own in names if setting.casefold().startswith(f"{own.casefold()}=")]
    cut = max(map(len, starts), default=setting.find("="))
    name, text = setting[:cut].strip(), setting[cut + 1 :].strip()
    if cut < 1 or not text:
        raise ValueError(malformed)
    (key,) = in_own_spelling([name], list(names))
    place = schema.position(int(key) if key.isdigit() and key not in names else key, "--at")
    column = schema.column(place)
    if text in column.levels:
        return place, text
    if Path(text).suffix[1:2].isalpha():
        return place, Path(text)
    if column.kind != "number":
        return place, one_or_all(split_names(text))
    values = numbers_in("--at", text) or []
    if not np.isfinite(values).all():
        raise ValueError(malformed)
    return place, one_or_all(values)


def held_inputs(gp: Model, at: list[str] | None) -> dict[Any, Any]:
    """The values of `--at`, by the inputs' positions."""
    held = dict(_held_input(setting, schema_of(gp)) for setting in at or [])
    if len(held) < len(at or []):
        raise ValueError("--at names an input twice. For a map of each value, give COLUMN=A,B.")
    return held


def _holds_numbers(cells: pa.Array) -> bool:
    counts = count_kinds(as_series(cells.drop_null()).astype(object))
    return counts["filled"] > 0 and kind_of(counts) == "number"


def default_inputs(table: Table, outputs: list[int], asked: list[int]) -> list[int]:
    """The positions of the columns that start with numbers, any keys, and those `asked` for."""
    assert table.first_rows is not None
    index, skipped, usable = [], [], []
    for column, name in enumerate(table.header):
        if column in outputs:
            continue
        if column in asked or name in table.keys:
            usable.append(name)
        elif name in table.index:
            index.append(name)
        elif name and _holds_numbers(table.first_rows.column(column)):
            usable.append(name)
        else:
            skipped.append(name)

    if index:
        note(f"Not using the index {index}. To use it, name it in --inputs.")
    if skipped:
        note(
            f"Not using {skipped}, which have no name or no numbers. To use text or dates, list "
            "them in --inputs."
        )
    if not usable:
        raise ValueError(f"{table.path} has no column of numbers to predict from.")
    return [table.find(name) for name in usable]


def coordinates_first(table: Table, inputs: list[int]) -> list[int]:
    """The inputs with longitude and latitude in front, if their names leave no doubt."""
    longitudes = [column for column in inputs if table.header[column].casefold() in LONGITUDES]
    latitudes = [column for column in inputs if table.header[column].casefold() in LATITUDES]
    if len(longitudes) != 1 or len(latitudes) != 1:
        return inputs
    coordinates = longitudes + latitudes
    return coordinates + [column for column in inputs if column not in coordinates]


def uses_in_a_fit(table: Table, inputs: list[int], labelled: list[int]) -> list[Use]:
    """How to read these inputs, of which the `labelled` ones are categories whatever they hold."""
    found = columns.survey(table.each_part, table.header, inputs, labelled)
    takes_gaps = bool(table.dialect.keep_gaps)
    if not takes_gaps:
        found = tuple(replace(one, levels=tuple(filter(None, one.levels))) for one in found)
    return [Use(i, found[i], takes_gaps, on_gaps=_ON_GAPS, on_text=_ON_LABELS) for i in inputs]


def uses_by(gp: Model, table: Table, names: Sequence[str | None]) -> list[Use]:
    """How to read the columns that stand for a model's inputs. One that had gaps takes them.

    An input whose name is None is passed over.
    """
    schema = schema_of(gp)
    has_empty_level = any(NO_LABEL in column.levels for column in schema.readers)
    takes_gaps = table.dialect.keep_gaps or any(schema.n_gaps) or has_empty_level
    uses = []
    for name, column in zip(names, schema.readers, strict=True):
        if name is None:
            continue
        position = table.find(name)
        # If the fit did not show which field is the day, this table must, and as a whole.
        if column.dates and column.dates.day_first is None and is_text(table.schema[position].type):
            found = columns.described(table.each_part, table.header, {position: "time"})
            own = found[position].dates or column.dates
            column = replace(column, dates=replace(column.dates, day_first=own.day_first))
        uses.append(Use(position, column, takes_gaps, on_gaps=_ON_GAPS))
    return uses


def take_extras(options: dict[str, Any]) -> dict[str, str]:
    """Remove the options that name a column for an argument of `fit`, and return those given."""
    given = {key: options.pop(key, None) for key in ("censored", "exposure", "noise_var")}
    return {argument: name for argument, name in given.items() if name}


@dataclass(frozen=True)
class Observed:
    """The names of the columns that are no inputs. The `targets` may hold classes."""

    targets: list[str]
    extras: dict[str, str]
    are_classes: bool = False

    @property
    def names(self) -> list[str]:
        return [*self.targets, *self.extras.values()]

    def uses(self, table: Table) -> list[Use]:
        """One of several targets may be missing from a row."""
        column = Column("category" if self.are_classes else "number")
        takes_gaps = len(self.targets) > 1
        uses = [
            Use(table.find(name), column, takes_gaps, on_text=_ON_CLASSES, on_limits=_ON_LIMITS)
            for name in self.targets
        ]
        extras = self.extras.items()
        return uses + [
            Use(table.find(name), is_variance=key == "noise_var") for key, name in extras
        ]


def _classes(labels: pd.Series) -> pd.Series:
    """Whole numbers stay numbers, so that they sort as such."""
    texts = labels.astype(str).map(as_whole)
    columns.require_one_spelling(labels.name, set(texts), "rename one")
    return texts.astype(int) if texts.str.fullmatch(r"0|-?[1-9]\d{0,17}").all() else texts


def _to_stage(rows: pa.RecordBatch, use: Use, values: np.ndarray) -> pa.Array:
    """Dates stay as they were written, so that the model remembers their style."""
    cells = rows.column(use.position)
    if use.column.kind == "category":
        places, labels = labels_of(as_series(cells))
        return pa.array(labels, pa.string()).take(places).dictionary_encode()
    return pa.array(values) if use.column.kind == "number" else cells


@contextmanager
def staged(
    table: Table, input_uses: list[Use], inputs: list[str], observed: Observed, outputs: list[str]
) -> Iterator[dict[str, Any]]:
    """The arguments of `fit` or `evaluate`: checked columns, named `inputs` and `outputs`.

    They wait in a temporary Parquet file, which a model can read many times.
    """
    uses = input_uses + observed.uses(table)
    if len({use.position for use in uses}) < len(uses):
        raise ValueError("The inputs, the target and the noise must all be different columns.")
    n_targets = len(observed.targets)
    extras = dict(zip(observed.extras, outputs[n_targets:], strict=True))

    def batches() -> Iterator[pa.RecordBatch]:
        with Progress("auto").stage("Reading", unit="row") as tick:
            for rows, values in table.read(uses):
                tick(len(rows))
                pairs = zip(uses, values.T, strict=True)
                yield pa.record_batch([_to_stage(rows, *pair) for pair in pairs], inputs + outputs)

    with TemporaryDirectory() as folder:
        path = Path(folder, "rows.parquet")
        write_parquet(path, batches())
        try:
            if n_targets == 1 and not observed.are_classes:
                yield {"X": Parquet(path, outputs[0], inputs, **extras)}
            else:
                frame = columns.from_arrow(pq.read_table(path))
                y = frame[outputs[:n_targets]] if n_targets > 1 else frame[outputs[0]]
                y = _classes(y) if observed.are_classes else y
                yield {"X": frame[inputs], "y": y} | {key: frame[extras[key]] for key in extras}
        except ValueError as error:
            # The user knows the table, not its temporary copy.
            raise ValueError(str(error).replace(str(path), str(table.path))) from error
