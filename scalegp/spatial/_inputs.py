"""A model's inputs at places on a map: two coordinates, and a value in `at` for every other.

A mask says at which places they are wanted.
"""

import warnings
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from scalegp._estimator.base import GPModel
from scalegp._model.fitted import FittedModel
from scalegp._outputs.model import SeveralOutputs
from scalegp._table.columns import Column as Reader
from scalegp._table.scaling import named_north_first
from scalegp._table.schema import Encoded, Schema
from scalegp.spatial._cells import Bounds, Column, Labels, Lattice, checked_wkt, geo, transformed
from scalegp.spatial._layers import label_of
from scalegp.spatial._polygons import are_polygons, cells_within, placed, read_polygons
from scalegp.spatial._rasters import BAND_NAME, Choice, Raster, is_path, open_raster

if TYPE_CHECKING:
    from xarray import DataArray


class Places(NamedTuple):
    """Coordinates in a lattice's system, which broadcast; and which of its `rows` they are."""

    east: np.ndarray
    north: np.ndarray
    rows: slice | None = None


# Gives one value, or one for each place. NaN is where it is missing.
Covariate = Callable[[Places], np.ndarray]


def _as_inputs(value: Any, column: Reader, what: str) -> np.ndarray:
    """Numbers, labels or times, as the model reads them, with NaN in place of what is masked."""
    if column.kind != "number":
        given = np.ma.asarray(value)
        cells = pd.Series(given.data.ravel(), name=what).mask(np.ma.getmaskarray(given).ravel())
        return np.where(cells.isna(), np.nan, column.read(cells)).reshape(given.shape)
    try:
        return np.ma.filled(np.ma.asarray(value).astype(float), np.nan)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{what} must be a number, an array of numbers, a raster file or a DataArray, but this "
            f"{type(value).__name__} is none of them."
        ) from error


def _finite(values: np.ndarray, what: str) -> np.ndarray:
    if np.isinf(values).any():
        raise ValueError(f"{what} has infinite values. Set them to NaN to leave those cells blank.")
    return values


def _check_levels(values: np.ndarray, column: Reader, what: str) -> None:
    """A raster's codes must be the table's labels."""
    is_new = _as_inputs(values, column, what) < 0
    if not is_new.any():
        return
    new = ", ".join(
        f"{one:g}" if isinstance(one, float) else str(one) for one in values[is_new][:8]
    )
    if is_new.all():
        raise ValueError(
            f"{what} holds {new}, but the model's levels are {', '.join(column.levels[:8])}. Use "
            "the same labels in the table as in the raster."
        )
    warnings.warn(f"{what} has new levels, whose cells get a wider std: {new}.", stacklevel=2)


def _is_file(value: Any, column: Reader) -> bool:
    """Text may also be a label, a date or a number."""
    if not isinstance(value, str):
        return is_path(value)
    has_ending = Path(value).suffix[1:2].isalpha()
    return value not in column.levels and (has_ending or Path(value).is_file())


def _of_value(value: Any, column: Reader, what: str) -> Covariate:
    number = _as_inputs(value, column, what)
    if not np.isfinite(number):
        raise ValueError(f"{what} is {value}. Give a finite number.")
    if column.kind == "category" and number < 0:
        warnings.warn(f"{what} is {value!r}, a new level, so the std is wider.", stacklevel=2)
    return lambda places: number


def _of_raster(raster: Raster, column: Reader, lattice: Lattice) -> Covariate:
    what = raster.what
    if column.kind == "category":
        _check_levels(raster.distinct_values(), column, what)

    def covariate(places: Places) -> np.ndarray:
        values = raster.at(places.east, places.north, lattice)
        return _finite(_as_inputs(values, column, what), what)

    return covariate


def _named(layers: "DataArray", names: Collection[str]) -> "DataArray":
    """The bands of a file that have one of these names, if any has."""
    if BAND_NAME not in layers.coords:
        return layers
    matches = layers[BAND_NAME].isin(list(names)).to_numpy()
    return layers[matches] if matches.any() else layers


def mask_of(mask: Any, lattice: Lattice) -> Callable[[slice], np.ndarray]:
    """A function that marks the wanted cells (rows, columns) in a run of the map's rows."""

    def is_inside(values: np.ndarray) -> np.ndarray:
        return ~pd.isna(values) & (values != 0)

    if mask is None:
        return lambda rows: np.ones(lattice.rows(rows).shape, bool)
    listed = mask if isinstance(mask, list | tuple) else [mask]
    if listed and all(map(are_polygons, listed)):
        given = [polygon for one in listed for _, polygon in read_polygons(one, "mask")]
        polygons = placed(given, lattice, "mask", clip=True)
        return lambda rows: cells_within(polygons, lattice.rows(rows))
    raster = open_raster(mask, lattice, "mask", partial(_named, names=["mean"]))
    if raster is not None:
        return lambda rows: is_inside(raster.at(*lattice.rows(rows).places(), lattice))
    if isinstance(mask, Mapping) or np.asarray(mask).dtype.kind not in "biuf":
        raise ValueError("mask must be a GeoJSON file, polygons, a raster, or an array of numbers.")
    cells = lattice.from_stored(np.ma.filled(np.ma.asarray(mask), 0), "mask")
    return lambda rows: is_inside(cells[rows])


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

    model: FittedModel | SeveralOutputs
    schema: Schema
    columns: list[int]
    extent: Bounds
    wkt: str | None
    values: dict[int, Any]
    series: Series | None

    @classmethod
    def of(cls, gp: Any, at: Mapping[Column, Any] | None, crs: Any) -> "MapInputs":
        geo("xarray")  # fails now, not after the predictions
        if not isinstance(gp, GPModel):
            raise TypeError(
                f"A map needs a fitted GPRegressor or GPClassifier, not a {type(gp).__name__}."
            )
        model = gp._record()
        schema = model.schema
        values = {schema.position(key, "at"): one for key, one in (at or {}).items()}
        columns = _map_columns(schema, values)
        extent = Bounds.around(*model.extent.map_ranges(schema.geographic)[columns])
        wkt = checked_wkt(crs, schema.geographic)
        return cls(model, schema, columns, extent, wkt, values, _series(schema, values))

    @property
    def labels(self) -> Labels:
        """Of the two coordinates."""
        names = self.schema.names
        return (names[self.columns[0]], names[self.columns[1]]) if names else ("x", "y")

    @property
    def held(self) -> dict[int, Any]:
        """The inputs that have one value in all cells and all maps."""
        return {
            column: value
            for column, value in self.values.items()
            if not isinstance(value, Mapping)
            and np.ndim(value) == 0
            and not _is_file(value, self.schema.column(column))
        }

    def _layer_at(self, held: dict[int, Any], name: str, layers: "DataArray") -> "DataArray":
        """Of the raster for the input `name`, the layers that go with the values that are held."""
        for place, value in held.items():
            column, label = self.schema.column(place), self.schema.label(place)
            is_time = column.kind == "time" or place == self.schema.time_column
            is_listed = self.series is not None and place == self.series.column
            for key, labels in layers.coords.items():
                has_dates = labels.dtype.kind == "M" and column.kind == "time"
                is_its_own = key == label or (is_time and key == "time") or has_dates
                if not is_its_own or labels.ndim != 1 or (labels.size == 1 and not is_listed):
                    continue
                found = _as_inputs(labels.to_numpy(), column, label)
                wanted = _as_inputs(value, column, label)
                if labels.dtype == np.float32:
                    wanted = wanted.astype(np.float32)
                if not (found == wanted).any():
                    raise ValueError(f"at[{name!r}] has no layer for {label_of(value)}. Add one.")
                layers = layers.isel({labels.dims[0]: found == wanted})
                break
        texts = [label_of(value) for value in held.values()]
        return _named(layers, [name, "mean", *texts, *(f"mean_{text}" for text in texts)])

    def _covariate(self, place: int, held: dict[int, Any], lattice: Lattice) -> Covariate:
        column, name = self.schema.column(place), self.schema.label(place)
        what = f"at[{name!r}]"
        if place in held:
            return _of_value(held[place], column, what)
        choose: Choice = partial(self._layer_at, held, name)
        if raster := open_raster(self.values[place], lattice, what, choose):
            return _of_raster(raster, column, lattice)
        numbers = _finite(_as_inputs(self.values[place], column, what), what)
        cells = lattice.from_stored(numbers, what)
        return lambda places: cells[places.rows]

    def covariates(self, lattice: Lattice) -> list[dict[int, Covariate]]:
        """For each map of the series, opened and checked for the lattice's area and system."""
        series, held = self.series, self.held
        steps = [held | {series.column: one} for one in series.values] if series else [held]
        return [
            {place: self._covariate(place, step, lattice) for place in self.values}
            for step in steps
        ]

    def features(
        self, covariates: dict[int, Covariate], places: Places, wkt: str | None, wanted: Any = True
    ) -> tuple[np.ndarray, Encoded | None]:
        """Which of the `wanted` places, in the system `wkt`, have every input; and those inputs."""
        coordinates = transformed(places.east, places.north, wkt, self.wkt)
        columns = dict(zip(self.columns, coordinates, strict=True))
        columns |= {column: covariate(places) for column, covariate in covariates.items()}
        cells = np.stack(np.broadcast_arrays(*(columns[place] for place in sorted(columns))), -1)
        is_complete = wanted & ~np.isnan(cells).any(-1)
        X = self.schema.encoded_part(cells[is_complete]) if is_complete.any() else None
        return is_complete, X
