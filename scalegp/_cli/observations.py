"""A table's inputs with what was observed, in the form that a model's methods take."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import pandas as pd
import pyarrow as pa

from scalegp._cli.kinds import TYPES
from scalegp._cli.table import Table, Use
from scalegp._cli.writing import write_parquet
from scalegp._data.columns import Kind
from scalegp._runtime.progress import Progress
from scalegp.sources import Parquet


@dataclass(frozen=True)
class Observed:
    """The names of the columns that are no inputs. The `targets` may hold classes."""

    targets: list[str]
    are_classes: bool = False
    censored: str | None = None
    exposure: str | None = None
    noise_var: str | None = None

    @property
    def extras(self) -> dict[str, str]:
        """By the arguments of `fit`. The known noise comes last."""
        given = {"censored": self.censored, "exposure": self.exposure, "noise_var": self.noise_var}
        return {argument: name for argument, name in given.items() if name}

    @property
    def names(self) -> list[str]:
        return [*self.targets, *self.extras.values()]

    @property
    def can_stream(self) -> bool:
        return len(self.targets) == 1 and not (self.are_classes or self.censored or self.exposure)

    def uses(self, table: Table) -> list[Use]:
        """One of several targets may be missing from a row."""
        kind: Kind = "category" if self.are_classes else "number"
        targets = [Use(table.find(name), kind, len(self.targets) > 1) for name in self.targets]
        return targets + [Use(table.find(name)) for name in self.extras.values()]


class Data(NamedTuple):
    """The arguments of `fit`, `evaluate` or `calibrate`."""

    X: Any
    y: Any
    extras: dict[str, Any]


def _classes(labels: pd.Series) -> pd.Series:
    """Whole numbers stay numbers, so that they sort as such."""
    texts = labels.astype(str)
    return texts.astype(int) if texts.str.fullmatch(r"0|-?[1-9]\d{0,15}").all() else texts


def _in_memory(path: Path, inputs: list[str], outputs: list[str], observed: Observed) -> Data:
    rows = pd.read_parquet(path)
    n_targets = len(observed.targets)
    y = rows[outputs[:n_targets]] if n_targets > 1 else rows[outputs[0]]
    extras = zip(observed.extras, outputs[n_targets:], strict=True)
    return Data(
        rows[inputs],
        _classes(y) if observed.are_classes else y,
        {argument: rows[name] for argument, name in extras},
    )


@contextmanager
def staged(
    table: Table, input_uses: list[Use], inputs: list[str], observed: Observed, outputs: list[str]
) -> Iterator[Data]:
    """The checked columns under the names `inputs` and `outputs`.

    They wait in a temporary Parquet file, which a model can read many times.
    """
    uses = input_uses + observed.uses(table)
    if len({use.position for use in uses}) < len(uses):
        raise ValueError("The inputs, the target and the noise must all be different columns.")
    names = inputs + outputs
    schema = pa.schema([(name, TYPES[use.kind]) for name, use in zip(names, uses, strict=True)])

    with TemporaryDirectory() as folder:
        path = Path(folder, "rows.parquet")
        with Progress("auto").stage("Reading", unit="row") as tick:

            def batches() -> Iterator[pa.RecordBatch]:
                for rows, typed in table.read(uses, ends_in_noise=bool(observed.noise_var)):
                    tick(len(rows))
                    yield pa.record_batch(typed, names)

            write_parquet(path, schema, batches())
        try:
            if observed.can_stream:
                noise_var = outputs[-1] if observed.noise_var else None
                yield Data(Parquet(path, outputs[0], inputs, noise_var=noise_var), None, {})
            else:
                yield _in_memory(path, inputs, outputs, observed)
        except ValueError as error:
            # The user knows the table, not its temporary copy.
            raise ValueError(str(error).replace(str(path), str(table.path))) from error
