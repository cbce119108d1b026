"""Which of a table's columns are the inputs."""

import re

from scalegp._cli import models
from scalegp._cli.table import Table, note
from scalegp._data.extent import LATITUDES, LONGITUDES
from scalegp._estimator.regressor import GPRegressor

_IDENTIFIER = re.compile(r"(^|[ _.])(id|fid|index|row)$", re.IGNORECASE)


def split_names(text: str) -> list[str]:
    """The names in an option such as `--inputs x,y`."""
    return [name.strip() for name in text.split(",") if name.strip()]


def inputs_for(gp: GPRegressor, option: str | None) -> list[str]:
    """The names of the columns that stand for a fitted model's inputs, given `--inputs`."""
    own = models.input_names(gp)
    given = own if option is None else split_names(option)
    if len(given) != gp.n_features_in_:
        raise ValueError(
            f"Name the model's {gp.n_features_in_} input columns, in order, with --inputs."
        )
    # The model's own names in another order are matched by name, never by position.
    are_own = sorted(map(str.casefold, given)) == sorted(map(str.casefold, own))
    return own if are_own else given


def default_inputs(table: Table, outputs: list[int]) -> list[int]:
    """The positions of the named columns of numbers, besides the outputs and any index."""
    index = []
    skipped = []
    usable = []
    for column, name in enumerate(table.header):
        if column in outputs:
            continue
        if name in table.index:
            index.append(name)
        elif name and table.has_numbers(column):
            usable.append(name)
        else:
            skipped.append(name)

    if index:
        note(f"Not using the index {index}. To use it, name it in --inputs.")
    if skipped:
        note(f"Not using {skipped}, which have no name or no numbers.")
    for name in filter(_IDENTIFIER.search, usable):
        note(f"Warning: {name!r} looks like an identifier. Leave it out with --inputs.")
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
