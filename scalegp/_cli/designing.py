"""`scalegp next`. Its arguments are described in `commands`."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from scalegp._cli import columns
from scalegp._cli.mapping import held_inputs, numbers_in
from scalegp._cli.outputs import check_output, check_table_name, write_table
from scalegp._cli.reading import open_table
from scalegp._cli.table import Dialect, Use
from scalegp._design import Design, choose_points
from scalegp._estimator.classifier import GPClassifier
from scalegp._runtime.files import replacing
from scalegp._table.schema import Encoded
from scalegp.spatial._inputs import MapInputs
from scalegp.spatial._layers import Layer, plot_map
from scalegp.spatial._maps import Grid, Product

_SHARE = "variance_removed"


def _std_map(gp: columns.Model, grid: Grid) -> tuple[Any, np.ndarray]:
    """With the layers "std" and "place", which is each cell's among the features (n, D)."""
    parts: list[np.ndarray] = []

    def values(cells: Encoded) -> list[np.ndarray]:
        places = sum(map(len, parts)) + np.arange(len(cells.X))
        parts.append(cells.X)
        if isinstance(gp, GPClassifier):
            return [1 - gp.predict_proba(cells).max(1), places]  # type: ignore[arg-type]
        return [gp.predict(cells, True, latent=True)[1], places]  # type: ignore[arg-type]

    target = columns.schema_of(gp).target_name or "y"
    title = "Chance of another class" if isinstance(gp, GPClassifier) else f"Std of {target}"
    found = grid.whole(Product([Layer("std", title), Layer("place", "")], values), False)
    if found["std"].ndim > 2:
        raise ValueError("Give --at one value for each column, as the sites are chosen on one map.")
    if not parts:
        raise ValueError("The map has no cells. Check --mask and --at.")
    return found, np.vstack(parts)


def _from_table(
    gp: columns.Model, path: Path, cost: str | None, dialect: Dialect
) -> tuple[pa.Table, np.ndarray, np.ndarray | None]:
    """The rows as they were written, their cells (n, d), and any costs (n,)."""
    names = columns.inputs_for(gp, None)
    table = open_table(path, [*names, *filter(None, [cost])], dialect)
    uses = columns.uses_by(gp, table, names) + ([Use(table.find(cost))] if cost else [])
    batches, values = zip(*table.read(uses, are_observations=False), strict=True)
    cells = np.vstack(values)
    return pa.Table.from_batches(batches), cells[:, : len(names)], cells[:, -1] if cost else None


def _draw(found: Any, sites: pd.DataFrame, path: Path) -> None:
    from scalegp._plots import save_and_close

    figure = plot_map(found[["std"]])
    for number, (x, y) in enumerate(sites.to_numpy(), 1):
        box = {"boxstyle": "circle,pad=0.15", "facecolor": "cyan", "linewidth": 0.5}
        figure.axes[0].text(x, y, str(number), size=7, ha="center", va="center", bbox=box)
    with replacing(path) as temporary:
        save_and_close(figure, temporary)


def next_points(
    model: Path,
    count: int,
    candidates: Path | None,
    cost: str | None,
    threshold: float | None,
    output: Path | None,
    plot: Path | None,
    dialect: Dialect,
    **of_map: Any,
) -> None:
    for path in (output, plot):
        check_output(path, model, candidates, of_map["like"], of_map["mask"])
    check_table_name(output)
    if cost and candidates is None:
        raise ValueError("--cost names a column of --candidates. Give that table too.")
    gp = columns.load_model(model)
    schema = gp._fitted("next").schema
    if candidates is None or plot is not None:
        inputs = MapInputs.of(gp, held_inputs(of_map["at"], schema), of_map["crs"])
        sizes = (numbers_in(f"--{name}", of_map[name]) for name in ("bounds", "resolution"))
        found, X = _std_map(gp, Grid(inputs, *sizes, of_map["like"], of_map["mask"]))  # type: ignore[call-arg]
    design: Design
    if candidates is None:
        design = choose_points(gp, Encoded(schema, X), count, None, None, threshold)
        cells = found["place"].to_series().dropna().reset_index().set_index("place")
        sites = cells.loc[design.positions, ["x", "y"]]
        rows = pa.table(list(sites.to_numpy().T), [schema.label(i) for i in inputs.columns])
    else:
        rows, cells, costs = _from_table(gp, candidates, cost, dialect)
        design = choose_points(gp, schema.encoded_part(cells), count, None, costs, threshold)
        rows = rows.take(design.positions)
        sites = pd.DataFrame(cells[design.positions][:, inputs.columns]) if plot else None
    if plot is not None:
        _draw(found, sites, plot)
    rows = rows.append_column(_SHARE, pa.array(design.removed.round(4)))
    write_table(output, rows.schema, iter(rows.to_batches()), dialect.decimal_mark)
