"""Tables that stay on disk while a model is fitted to them."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from scalegp._runtime.files import PathLike

__all__ = ["Parquet"]


@dataclass(frozen=True)
class Parquet:
    """Rows in Parquet files, passed alone to `fit`, `partial_fit`, `evaluate` or `calibrate`.

    Args:
        path: A file, a folder, or a pattern such as `"flights/2001-*.parquet"`. The keys of a
            partitioned folder, such as `year=2001`, are columns.
        target: The column to predict.
        inputs: The columns to predict from. By default a fit takes all the others except a
            pandas index, and a fitted model takes its own.
        noise_var: A column of known noise variances, if there is one.
        exposure, censored: Likewise, the columns for those arguments of `fit`.
    """

    path: PathLike
    target: str
    inputs: Sequence[str] | None = None
    _: KW_ONLY
    noise_var: str | None = None
    exposure: str | None = None
    censored: str | None = None
