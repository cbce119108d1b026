"""A table's checked numbers in a temporary Parquet file, which a model can read many times."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import pyarrow as pa

from scalegp._cli.table import Table
from scalegp._cli.writing import write_parquet
from scalegp._data.column_types import warn_of_categories
from scalegp._runtime.progress import Progress
from scalegp.sources import Parquet


@contextmanager
def staged(
    table: Table, columns: list[int], input_names: list[str], output_names: list[str]
) -> Iterator[Parquet]:
    """The `columns`, under these names. The outputs are the target and any known noise."""
    if len(set(columns)) < len(columns):
        raise ValueError("The inputs, the target and the noise must all be different columns.")
    names = input_names + output_names
    schema = pa.schema([(name, pa.float64()) for name in names])
    target = output_names[0]
    noise_var = output_names[1] if len(output_names) > 1 else None
    # The copy holds plain numbers, so the model could not tell.
    titles = [table.header[column] for column in columns[: len(input_names)]]
    warn_of_categories([title for title in titles if title in table.categories], str(table.path))

    with TemporaryDirectory() as folder, Progress("auto").stage("Reading", unit="row") as tick:

        def batches() -> Iterator[pa.RecordBatch]:
            for _, numbers in table.read(columns, ends_in_noise=noise_var is not None):
                tick(len(numbers))
                yield pa.record_batch(list(numbers.T), names)

        path = Path(folder, "rows.parquet")
        write_parquet(path, schema, batches())
        try:
            yield Parquet(path, target, input_names, noise_var=noise_var)
        except ValueError as error:
            # The user knows the table, not its temporary copy.
            raise ValueError(str(error).replace(str(path), str(table.path))) from error
