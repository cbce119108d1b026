"""The numbers in a table's cells, and what to say about a cell that holds none."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

# In these patterns, {mark} is the decimal mark and {other} is the other one of "." and ",".
_NUMBER = r"^[+-]?(\d+[{mark}]?\d*|[{mark}]\d+)([eE][+-]?\d+)?$"
# Inner groups have two digits in India. Spaces and apostrophes set off thousands too.
_THOUSANDS = r"^[+-]?[1-9]\d?\d?([{other}{gaps}]\d\d\d?)*[{other}{gaps}]\d\d\d([{mark}]\d*)?$"
_GAPS = " '\u2019\u00a0\u202f"
_OTHER_MARK = {".": ",", ",": "."}


def is_text(cells: pa.Array | pa.Field) -> bool:
    return pa.types.is_string(cells.type) or pa.types.is_large_string(cells.type)


def matching(cells: pa.Array, pattern: str) -> np.ndarray:
    found = pc.match_substring_regex(pc.utf8_trim_whitespace(cells), pattern)
    return found.fill_null(False).to_numpy(zero_copy_only=False)


def written_as_number(cells: pa.Array, marks: str = ".,") -> np.ndarray:
    """Which cells of text (n,) are plain numbers with one of these decimal marks, or none."""
    return matching(cells, _NUMBER.format(mark=marks))


def _has_thousands(cells: pa.Array, mark: str) -> np.ndarray:
    return matching(cells, _THOUSANDS.format(mark=mark, other=_OTHER_MARK[mark], gaps=_GAPS))


def is_filled(cells: pa.Array) -> np.ndarray:
    """Which cells of text (n,) hold more than white space."""
    lengths = pc.utf8_length(pc.utf8_trim_whitespace(cells)).fill_null(0)
    return lengths.to_numpy(zero_copy_only=False) > 0


def to_numbers(cells: pa.Array, mark: str) -> np.ndarray:
    """Float64 (n,), with NaN where a cell holds no number. `mark` is the decimal mark in text."""
    if is_text(cells):
        valid = written_as_number(cells, mark)
        cells = pc.if_else(valid, pc.utf8_trim_whitespace(cells), None)
        cells = pc.replace_substring(cells, ",", ".")
    try:
        return cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    except pa.ArrowException:
        return np.full(len(cells), np.nan)


def in_another_style(cells: pa.Array, mark: str) -> np.ndarray:
    """Which cells (n,) are numbers, but with the other decimal mark or with thousands set off."""
    if not is_text(cells):
        return np.zeros(len(cells), bool)
    other = _OTHER_MARK[mark]
    is_number = written_as_number(cells) | _has_thousands(cells, mark)
    is_number |= _has_thousands(cells, other)
    return is_number & ~written_as_number(cells, mark)


def _proves_decimal_mark(cells: pa.Array, mark: str) -> np.ndarray:
    """Which cells can be read only with this decimal mark: `1,5` for a comma, but not `1,022`."""
    other = _OTHER_MARK[mark]
    reads_with_mark = written_as_number(cells, mark) | _has_thousands(cells, mark)
    reads_with_other = written_as_number(cells, other) | _has_thousands(cells, other)
    return reads_with_mark & ~reads_with_other


def style_advice(text: str, neighbours: list[pa.Array], mark: str) -> str:
    """What to do about a number in another style. The `neighbours` show the table's own style."""
    other = _OTHER_MARK[mark]
    cell = pa.array([text])
    columns = list(filter(is_text, neighbours))
    table_uses_mark = any(_proves_decimal_mark(cells, mark).any() for cells in columns)
    table_uses_other = any(_proves_decimal_mark(cells, other).any() for cells in columns)
    if table_uses_other and not table_uses_mark:
        switch = "Add" if other == "," else "Leave out"
        return (
            f"{text!r} is not a number as written, and the table's decimal mark seems to be "
            f"{other!r}. {switch} --decimal-comma, and remove any thousands separators."
        )
    if not _has_thousands(cell, mark)[0]:
        return f"{text!r} is written unlike the other numbers. Use {mark!r} as the decimal mark."
    plain = "".join(sign for sign in text if sign.isdigit() or sign in f"+-{mark}")
    advice = f"{text!r} seems to have a thousands separator. Save such numbers plainly, as {plain}"
    if written_as_number(cell, other)[0] and not table_uses_mark:
        return f"{advice}, or as {text.replace(other, mark)} if that is what is meant."
    return f"{advice}."
