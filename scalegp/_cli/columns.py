"""Which of a table's columns are the inputs."""

from scalegp._cli import models
from scalegp._cli.table import Table, Use, folded, note
from scalegp._data.column_types import warn_of_categories
from scalegp._data.columns import NO_LABEL, Kind
from scalegp._data.extent import LATITUDES, LONGITUDES

_ON_GAPS = " To model the gap, add --keep-gaps."


def split_names(text: str) -> list[str]:
    """The names in an option such as `--inputs x,y`."""
    return [name.strip() for name in text.split(",") if name.strip()]


def targets(table: Table, option: str) -> list[str]:
    """The names in `--target`. One column's own name may hold a comma."""
    return [option] if folded([option]) <= folded(table.header) else split_names(option) or [option]


def in_own_spelling(names: list[str], own: list[str]) -> list[str]:
    """Each name as the model spells it, if that differs only in letter case."""
    spellings = {name.casefold(): name for name in own}
    return [name if name in own else spellings.get(name.casefold(), name) for name in names]


def inputs_for(gp: models.Model, option: str | None) -> list[str]:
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


def default_inputs(table: Table, outputs: list[int], asked: list[int]) -> list[int]:
    """The positions of the columns of numbers and those `asked` for, less outputs and any index."""
    index = []
    skipped = []
    usable = []
    for column, name in enumerate(table.header):
        if column in outputs:
            continue
        if column in asked:
            usable.append(name)
        elif name in table.index:
            index.append(name)
        elif name and table.has_numbers(column):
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


def uses_in_a_fit(
    table: Table, inputs: list[int], labelled: list[int], keep_gaps: bool
) -> list[Use]:
    """How to read these inputs, of which the `labelled` ones are categories whatever they hold."""
    kinds: list[Kind] = ["category" if i in labelled else table.kind_of(i) for i in inputs]
    return [
        Use(column, kind, keep_gaps, _ON_GAPS) for column, kind in zip(inputs, kinds, strict=True)
    ]


def uses_by(gp: models.Model, table: Table, names: list[str], keep_gaps: bool) -> list[Use]:
    """How to read the columns that stand for a model's inputs. One that had gaps takes them."""
    schema = models.schema_of(gp)
    positions = [table.find(name) for name in names]
    numeric = [table.header[positions[place]] for place in schema.of_kind("number")]
    warn_of_categories([name for name in numeric if name in table.categories], str(table.path))
    has_empty_level = any(NO_LABEL in column.levels for column in schema.columns or ())
    takes_gaps = keep_gaps or any(schema.n_gaps) or has_empty_level
    return [
        Use(position, schema.column(place).kind, takes_gaps, _ON_GAPS)
        for place, position in enumerate(positions)
    ]
