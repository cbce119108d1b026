"""`scalegp map` and `fill`. Their arguments are described in `commands`."""

from pathlib import Path
from typing import Any

import numpy as np

from scalegp import spatial
from scalegp._cli import columns
from scalegp._cli.outputs import check_output
from scalegp._cli.table import note
from scalegp._table.schema import Schema
from scalegp.spatial import _writing


def numbers_in(option: str, text: str | None) -> list[float] | None:
    if text is None:
        return None
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        raise ValueError(f"{option} takes numbers, with commas between, not {text!r}.") from None


def _one_or_all(values: list[Any] | None) -> Any:
    return values[0] if values and len(values) == 1 else values


def _held_input(setting: str, schema: Schema) -> tuple[int, Any]:
    """The input's position and its value, in a setting such as `depth=3` or `depth=depth.tif`."""
    names = schema.names or ()
    # Both a name and a file's path may hold an equals sign.
    starts = [own for own in names if setting.casefold().startswith(f"{own.casefold()}=")]
    cut = max(map(len, starts), default=setting.find("="))
    name, text = setting[:cut].strip(), setting[cut + 1 :].strip()
    if cut < 1 or not text:
        raise ValueError(f"--at takes COLUMN=NUMBER or COLUMN=FILE, not {setting!r}.")
    (key,) = columns.in_own_spelling([name], list(names))
    place = schema.position(int(key) if key.isdigit() and key not in names else key, "--at")
    column = schema.column(place)
    if text in column.levels:
        return place, text
    if Path(text).suffix[1:2].isalpha():
        return place, Path(text)
    if column.kind != "number":
        return place, _one_or_all(columns.split_names(text))
    values = numbers_in("--at", text) or []
    if not np.isfinite(values).all():
        raise ValueError(f"--at takes COLUMN=NUMBER or COLUMN=FILE, not {setting!r}.")
    return place, _one_or_all(values)


def held_inputs(at: list[str] | None, schema: Schema) -> dict[Any, Any]:
    """The values of `--at`, by the inputs' positions."""
    held = dict(_held_input(setting, schema) for setting in at or [])
    if len(held) < len(at or []):
        raise ValueError("--at names an input twice. For a map of each value, give COLUMN=A,B.")
    return held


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
    held = held_inputs(at, columns.schema_of(gp))
    check_output(output, *(value for value in held.values() if isinstance(value, Path)))
    if columns.schema_of(gp).exposure_name and settings["exposure"] is None:
        note("Mapping for an exposure of 1. For another, add --exposure.")
    spatial.predict_grid(
        gp,
        numbers_in("--bounds", bounds),
        numbers_in("--resolution", resolution),
        at=held,
        exceed=_one_or_all(numbers_in("--exceed", exceed)),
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
