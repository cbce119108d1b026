"""`scalegp map`, `fill` and `next`. Their arguments are described in `commands`."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from scalegp import spatial
from scalegp._cli import columns, outputs
from scalegp._cli.columns import held_inputs, numbers_in
from scalegp._cli.outputs import check_output
from scalegp._cli.reading import open_table
from scalegp._cli.table import Dialect, Use, note
from scalegp._design import choose_points
from scalegp._estimator.classifier import GPClassifier
from scalegp._table.schema import Encoded
from scalegp.spatial import _writing
from scalegp.spatial._inputs import MapInputs
from scalegp.spatial._layers import Layer
from scalegp.spatial._maps import Grid, Product


def draw_map(
    model: Path,
    output: Path,
    bounds: str | None,
    resolution: str | None,
    at: list[str] | None,
    exceed: str | None,
    **settings: Any,
) -> None:
    """`settings` are arguments of `predict_grid`."""
    check_output(output, model, settings["like"], settings["mask"])
    _writing.check_output(output, [model])
    gp = columns.load_model(model)
    held = held_inputs(gp, at)
    check_output(output, *(value for value in held.values() if isinstance(value, Path)))
    if columns.schema_of(gp).exposure_name and settings["exposure"] is None:
        note("Mapping for an exposure of 1. For another, add --exposure.")
    spatial.predict_grid(
        gp,
        numbers_in("--bounds", bounds),
        numbers_in("--resolution", resolution),
        at=held,
        exceed=columns.one_or_all(numbers_in("--exceed", exceed)),
        out=output,
        **settings,
    )
    note(f"Wrote {output}.")


def fill(raster: Path, output: Path) -> None:
    check_output(output, raster)
    _writing.check_output(output, [raster])
    filled = spatial.fill(raster)
    spatial.write_grid(filled, output)
    note(f"Wrote {output}, with {int((filled['std'] > 0).sum()):,} cells filled.")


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
    rows, cells = table.load(uses, are_observations=False)
    return rows, cells[:, : len(names)], cells[:, -1] if cost else None


def _picture(found: Any, sites: np.ndarray) -> Any:
    figure = spatial.plot_map(found[["std"]])
    box = {"boxstyle": "circle,pad=0.15", "facecolor": "cyan", "linewidth": 0.5}
    for number, (x, y) in enumerate(sites, 1):
        figure.axes[0].text(x, y, str(number), size=7, ha="center", va="center", bbox=box)
    return figure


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
    sources = model, candidates, of_map["like"], of_map["mask"]
    outputs.check_table_output(output, *sources)
    check_output(plot, *sources)
    if cost and candidates is None:
        raise ValueError("--cost names a column of --candidates. Give that table too.")
    gp = columns.load_model(model)
    schema = gp._fitted("next").schema
    if candidates is None or plot is not None:
        inputs = MapInputs.of(gp, held_inputs(gp, of_map["at"]), of_map["crs"])
        bounds, steps = (numbers_in(f"--{name}", of_map[name]) for name in ("bounds", "resolution"))
        found, X = _std_map(gp, Grid(inputs, bounds, steps, of_map["like"], of_map["mask"]))
    if candidates is None:
        design = choose_points(gp, Encoded(schema, X), count, None, None, threshold)
        cells = found["place"].to_series().dropna().reset_index().set_index("place")
        sites = cells.loc[design.positions, ["x", "y"]].to_numpy()
        rows = pa.table(list(sites.T), [schema.label(i) for i in inputs.columns])
    else:
        rows, cells, costs = _from_table(gp, candidates, cost, dialect)
        design = choose_points(gp, schema.encoded_part(cells), count, None, costs, threshold)
        rows = rows.take(design.positions)
        sites = cells[design.positions][:, inputs.columns if plot else []]
    if plot is not None:
        outputs.write_picture(plot, _picture(found, sites))
    rows = rows.append_column("variance_removed", pa.array(design.removed.round(4)))
    outputs.write_table(output, iter(rows.to_batches()), dialect.decimal_mark)
