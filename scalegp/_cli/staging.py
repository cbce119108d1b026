"""A table's checked cells in a temporary Parquet file, which a model can read many times."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import pyarrow as pa

from scalegp._cli.kinds import TYPES
from scalegp._cli.table import Table, Use
from scalegp._cli.writing import write_parquet
from scalegp._runtime.progress import Progress
from scalegp.sources import Parquet


@contextmanager
def staged(
    table: Table, uses: list[Use], input_names: list[str], output_names: list[str]
) -> Iterator[Parquet]:
    """The columns in use, under these names. The outputs are the target and any known noise."""
    if len({use.position for use in uses}) < len(uses):
        raise ValueError("The inputs, the target and the noise must all be different columns.")
    names = input_names + output_names
    schema = pa.schema([(name, TYPES[use.kind]) for name, use in zip(names, uses, strict=True)])
    target = output_names[0]
    noise_var = output_names[1] if len(output_names) > 1 else None

    with TemporaryDirectory() as folder, Progress("auto").stage("Reading", unit="row") as tick:

        def batches() -> Iterator[pa.RecordBatch]:
            for rows, typed in table.read(uses, ends_in_noise=noise_var is not None):
                tick(len(rows))
                yield pa.record_batch(typed, names)

        path = Path(folder, "rows.parquet")
        write_parquet(path, schema, batches())
        try:
            yield Parquet(path, target, input_names, noise_var=noise_var)
        except ValueError as error:
            # The user knows the table, not its temporary copy.
            raise ValueError(str(error).replace(str(path), str(table.path))) from error
