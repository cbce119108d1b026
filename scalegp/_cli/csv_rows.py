"""The rows under a CSV file's header, with each cell under the name that it belongs to."""

import csv
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TextIO

import numpy as np
import pyarrow as pa

from scalegp._cli import cells
from scalegp._cli.table import CHUNK_ROWS, Chunk

# Few rows are Python lists at any time, or the garbage collector would dominate the reading.
_ROWS_AT_ONCE = 512


@dataclass(frozen=True)
class _Layout:
    """What the first rows show about the end of a row.

    Attributes:
        n_cells: How many cells a row usually has, with those that trailing separators leave.
        notes_from: The position from which the columns hold only text or nothing.
    """

    n_cells: int
    notes_from: int


def _column(rows: pa.ListArray, position: int) -> pa.Array:
    """The cell at this position in each row, or an empty one where the row has ended."""
    offsets = rows.offsets.to_numpy()
    places = offsets[:-1] + position
    ended = places >= offsets[1:]
    if not ended.any():
        return rows.values.take(places)
    return rows.values.take(pa.array(places, mask=ended)).fill_null("")


def _filled_lengths(rows: pa.ListArray) -> np.ndarray:
    """The length (n,) of each row without the empty cells at its end."""
    offsets = rows.offsets.to_numpy()
    lengths = np.diff(offsets)
    unsettled = np.flatnonzero(lengths)
    while len(unsettled):
        last_cells = rows.values.take(offsets[unsettled] + lengths[unsettled] - 1)
        unsettled = unsettled[~cells.is_filled(last_cells)]
        lengths[unsettled] -= 1
        unsettled = unsettled[lengths[unsettled] > 0]
    return lengths


def _layout(columns: list[pa.Array], lengths: np.ndarray) -> _Layout:
    width = len(columns)
    complete = lengths[lengths >= width]
    if not len(complete):
        return _Layout(n_cells=width, notes_from=width)
    n_cells = int(np.bincount(complete).argmax())
    usual = lengths == n_cells
    for position in reversed(range(width)):
        if cells.written_as_number(columns[position])[usual].any():
            return _Layout(n_cells, notes_from=position + 1)
    return _Layout(n_cells, notes_from=width)


class CsvRows:
    """The header and rows of an open file, which stands at the start of its header.

    Attributes:
        header: The names, without the empty ones that trailing separators leave.
    """

    def __init__(
        self, path: Path, file: TextIO, separator: str, lines_above: int, n_used: int
    ) -> None:
        """`n_used` is how many columns are known to hold numbers."""
        self._path = path
        self._separator = separator
        self._lines_above = lines_above
        self._n_used = max(n_used, 1)
        self._reader = csv.reader(file, delimiter=separator)
        names = next(self._reader)
        self.header = [name.strip() for name in names]
        while not self.header[-1]:
            self.header.pop()
        if any(map(self._looks_like_a_row, self._lines_of(names)[1:])):
            raise self._stray_quote(lines_above + 1)

    def chunks(self) -> Iterator[Chunk]:
        """Every row that is not blank, as text."""
        width = len(self.header)
        start = 0
        layout = None
        for rows, lines in self._parsed():
            filled_lengths = _filled_lengths(rows)
            kept = filled_lengths > 0
            if not kept.any():
                continue
            if not kept.all():
                rows = rows.filter(pa.array(kept))
            filled_lengths = filled_lengths[kept]
            lengths = rows.value_lengths().to_numpy()
            columns = [_column(rows, position) for position in range(width)]
            layout = layout or _layout(columns, lengths)

            short = lengths < width
            if short.any():
                # Spreadsheets may leave off empty notes. With its last number in place, nothing
                # in such a row can have shifted.
                ends_in_number = cells.written_as_number(columns[layout.notes_from - 1])
                short &= ~(ends_in_number & (filled_lengths == layout.notes_from))
            chunk = Chunk(pa.record_batch(columns, self.header), start, lines[kept], short)

            long = filled_lengths > width
            extended = lengths > layout.n_cells
            if extended.any() and layout.notes_from < width:
                # An unquoted 1,022 pushes a number into the notes, and an empty note off the end.
                long |= extended & cells.written_as_number(columns[layout.notes_from])
            if long.any():
                raise ValueError(
                    f"{self._path}, {chunk.place(int(np.argmax(long)))}: it has more cells than "
                    "the header has names. Name every column, quote text that holds the "
                    "separator, and write numbers without it."
                )
            yield chunk
            start += len(chunk)

    def _parsed(self) -> Iterator[tuple[pa.ListArray, np.ndarray]]:
        """Rows as lists of cells, with the line (n,) on which each starts."""
        pieces = iter(self._next_rows, None)
        while group := list(islice(pieces, CHUNK_ROWS // _ROWS_AT_ONCE)):
            rows, lines = zip(*group, strict=True)
            yield pa.concat_arrays(rows), np.concatenate(lines)

    def _next_rows(self) -> tuple[pa.ListArray, np.ndarray] | None:
        first_line = self._lines_above + self._reader.line_num + 1
        rows: list[list[str]] = []
        try:
            rows.extend(islice(self._reader, _ROWS_AT_ONCE))
        except csv.Error as error:
            line = first_line + sum(len(self._lines_of(row)) for row in rows)
            raise self._stray_quote(line) from error
        if not rows:
            return None
        last_line = self._lines_above + self._reader.line_num
        lines = np.arange(first_line, last_line + 1)
        if len(lines) > len(rows):
            lines = self._lines_despite_breaks(rows, first_line)
        return pa.array(rows, pa.list_(pa.string())), lines

    def _lines_of(self, row: list[str]) -> list[str]:
        return self._separator.join(row).split("\n")

    def _lines_despite_breaks(self, rows: list[list[str]], first_line: int) -> np.ndarray:
        """The line (n,) on which each row starts, when some cells hold line breaks.

        Two stray quotes make valid CSV: one cell that swallows all the rows between them. Unlike
        a note of several lines, it leaves more than one line that is a whole row by itself.
        """
        starts = []
        line = first_line
        for row in rows:
            lines = self._lines_of(row)
            if len(lines) > 1:
                whole_rows = filter(self._looks_like_a_row, lines)
                if len(list(islice(whole_rows, 2))) == 2:
                    raise self._stray_quote(line)
            starts.append(line)
            line += len(lines)
        return np.array(starts)

    def _looks_like_a_row(self, line: str) -> bool:
        parts = line.split(self._separator)
        if len(parts) < len(self.header):
            return False
        unquoted = pa.array([part.strip('"') for part in parts])
        return bool(cells.written_as_number(unquoted).sum() >= self._n_used)

    def _stray_quote(self, line: int) -> ValueError:
        return ValueError(
            f'{self._path}, line {line}: a quote (") opens a cell that takes in the rows below. '
            'Remove it, or write a cell that is just a quote as """". If the cell is meant to '
            "hold those lines, put them on one."
        )
