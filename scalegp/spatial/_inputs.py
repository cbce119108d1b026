"""A model's inputs at places on a map: two coordinates, and a value in `at` for every other."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from scalegp._data.extent import named_north_first
from scalegp._data.schema import Encoded, Schema
from scalegp._estimator.base import GPModel
from scalegp._runtime.extras import needing
from scalegp.spatial._cells import Bounds, Lattice
from scalegp.spatial._covariates import Covariate, Places, covariate_of
from scalegp.spatial._crs import checked_wkt, transformed
from scalegp.spatial._labelled import is_labelled
from scalegp.spatial._positions import Column, column_index


def _map_columns(schema: Schema, held: Collection[int]) -> list[int]:
    """The two inputs that are not `held`: the one that runs east, then the one that runs north."""
    columns = [column for column in range(schema.n_columns) if column not in held]
    labels = [schema.names[column] if schema.names else str(column) for column in columns]
    holds_the_position = schema.geographic and columns != [0, 1]
    if len(columns) != 2 or holds_the_position:
        raise ValueError(
            f"A map runs over two inputs, but this one would run over {labels}. Give a value "
            "to every input but the two coordinates, with at={column: value} or, on the "
            "command line, --at COLUMN=VALUE. Or fit again without the others (--inputs)."
        )
    if labelled := set(columns) & set(schema.of_kind("category")):
        name = schema.label(labelled.pop())
        raise ValueError(f"A map cannot run over the category {name!r}. Give it a level in at=.")
    return columns[::-1] if named_north_first(*labels) else columns


@dataclass(frozen=True)
class Series:
    """The values of one input, for each of which there is a map; and their dimension's name."""

    column: int
    dimension: str
    values: np.ndarray


def _series(schema: Schema, values: dict[int, Any]) -> Series | None:
    listed = [
        column
        for column, value in values.items()
        if not isinstance(value, str | Mapping) and np.ndim(value) == 1
    ]
    if not listed:
        return None
    column, *others = listed
    label = schema.label(column)
    if others:
        raise ValueError(
            f"at= has a list for both {label!r} and {schema.label(others[0])!r}. One input may "
            "have a list; give each other a value, or a raster with two dimensions."
        )
    steps = pd.Index(values[column])
    if steps.empty or steps.has_duplicates:
        raise ValueError(f"at[{label!r}] must list different values, and at least one.")
    is_date = schema.column(column).kind == "time"
    if is_date and steps.inferred_type not in ("integer", "floating"):
        steps = pd.to_datetime(steps, utc=True, format="ISO8601").tz_localize(None)
    is_time = is_date or column == schema.time_column
    return Series(column, "time" if is_time else label, np.asarray(steps))


@dataclass(frozen=True)
class MapInputs:
    """Of one model.

    Attributes:
        columns: The positions of the inputs that run east and north.
        extent: That of the training rows.
        wkt: The system of the model's coordinates, if it is known.
        values: What `at` gives for each other input, by position.
    """

    schema: Schema
    columns: list[int]
    extent: Bounds
    wkt: str | None
    values: dict[int, Any]
    series: Series | None

    @classmethod
    def of(cls, gp: Any, at: Mapping[Column, Any] | None, crs: Any) -> "MapInputs":
        with needing("geo"):
            import xarray  # noqa: F401  (fails now, not after the predictions)
        if not isinstance(gp, GPModel):
            raise TypeError(
                f"A map needs a fitted GPRegressor or GPClassifier, not a {type(gp).__name__}."
            )
        model = gp._record()
        schema = model.schema
        names = schema.names or ()
        values = {
            column_index(key, names, schema.n_columns): one for key, one in (at or {}).items()
        }
        columns = _map_columns(schema, values)
        extent = Bounds.around(*model.extent.map_ranges(schema.geographic)[columns])
        wkt = checked_wkt(crs, schema.geographic)
        return cls(schema, columns, extent, wkt, values, _series(schema, values))

    @property
    def labels(self) -> tuple[str, str]:
        """Of the two coordinates."""
        names = self.schema.names
        return (names[self.columns[0]], names[self.columns[1]]) if names else ("x", "y")

    def one_by_one(self) -> list["MapInputs"]:
        """For each value of the series. A DataArray that runs over it gives its layer there."""
        series = self.series
        if series is None:
            return [self]
        dimensions = {series.dimension, self.schema.label(series.column)}

        def at_step(column: int, value: Any, step: Any) -> Any:
            if column == series.column:
                return step
            shared = dimensions & set(getattr(value, "dims", ())) if is_labelled(value) else set()
            try:
                return value.sel(dict.fromkeys(shared, step)) if shared else value
            except KeyError:
                label = self.schema.label(column)
                raise ValueError(f"at[{label!r}] has no layer for {step}. Add one.") from None

        steps = [
            {column: at_step(column, value, step) for column, value in self.values.items()}
            for step in series.values
        ]
        return [replace(self, values=values, series=None) for values in steps]

    def covariates(self, lattice: Lattice) -> dict[int, Covariate]:
        """Opened and checked for places in the lattice's area and system."""
        schema = self.schema
        return {
            column: covariate_of(
                value, schema.column(column), lattice, f"at[{schema.label(column)!r}]"
            )
            for column, value in self.values.items()
        }

    def features(
        self, covariates: dict[int, Covariate], places: Places, wkt: str | None, wanted: Any = True
    ) -> tuple[np.ndarray, Encoded | None]:
        """Which of the `wanted` places, in the system `wkt`, have every input; and those inputs."""
        coordinates = transformed(places.east, places.north, wkt, self.wkt)
        columns = dict(zip(self.columns, coordinates, strict=True))
        columns |= {column: covariate(places) for column, covariate in covariates.items()}
        cells = np.stack(np.broadcast_arrays(*(columns[place] for place in sorted(columns))), -1)
        is_complete = wanted & ~np.isnan(cells).any(-1)
        if not is_complete.any():
            return is_complete, None
        cells = cells[is_complete]
        self.schema.check_part(cells)
        return is_complete, Encoded(self.schema, self.schema.encode(cells))
