"""Delimited text tables.

`_parse_cells` tokenises event, truth, spectrum and envelope tables into strings indexed by line number, and callers
convert the columns that they use. Strain has millions of rows, so `split_header` and `parse_rows` stream it instead.
"""

import gzip
import io
import itertools
import logging
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from chirpsift.errors import InputError

_SEPARATORS = str.maketrans(',;"', "   ")
_NUMBER = r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?"
_ROW = re.compile(rf"\s*({_NUMBER}|nan)(\s+({_NUMBER}|[-+]?nan|[-+]?inf\w*))*\s*(#.*)?$", re.IGNORECASE | re.DOTALL)
_NUMERIC_FIELD = re.compile(rf"{_NUMBER}|[-+]?(nan|inf|infinity)", re.IGNORECASE)
_SPREADSHEET_ERROR = re.compile(r"#([A-Z/0]+[!?]|N/?[AV]\b|##+[,;])")
_NUMERIC_COMMENT = re.compile(rf"(?!{_SPREADSHEET_ERROR.pattern})#.*")
_BLANK_CHARACTERS = ' \t,;"'
_DETECTOR_ALIASES = {"HANFORD": "H1", "LHO": "H1", "LIVINGSTON": "L1", "LLO": "L1", "VIRGO": "V1", "KAGRA": "K1"}
_DETECTOR_NAME = re.compile(r"(?<![A-Z\d])[GHKLV]1(?!\d)|HANFORD|LIVINGSTON|VIRGO|KAGRA|(?<![A-Z])L[HL]O(?![A-Z])")

logger = logging.getLogger(__name__)


@contextmanager
def open_text(path: str | Path) -> Iterator[TextIO]:
    """A UTF-8 file, decompressed if its name ends in .gz."""
    try:
        with (gzip.open if str(path).lower().endswith(".gz") else open)(path, "rt", encoding="utf-8-sig") as file:
            yield file
    except FileNotFoundError:
        raise InputError(f"{path}: no such file.") from None
    except (OSError, EOFError, zlib.error, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not a complete UTF-8 text file ({error}). Download or save it again.") from None


def read_text(path: str | Path) -> str:
    with open_text(path) as file:
        return file.read()


def split_header(lines: Iterable[str], origin: str) -> tuple[list[str], Iterator[str]]:
    """The lines above the first row of numbers, and the rest. Delimiters are replaced by spaces."""
    header: list[str] = []
    rows = (line.translate(_SEPARATORS) for line in lines)
    for line in rows:
        if _ROW.match(line):
            return header, itertools.chain([line], rows)
        header += [line.strip()] if line.strip() else []
    raise InputError(f"{origin} has no rows of numbers.")


def parse_rows(rows: Iterable[str], origin: str) -> NDArray[np.float64]:
    try:
        return np.loadtxt(rows, ndmin=2)
    except UnicodeDecodeError:
        raise
    except ValueError as error:
        cause = str(error).partition("; use")[0].rstrip(".")
        raise InputError(f"{origin} is not a table of numbers with decimal points: {cause}.") from None


@dataclass(frozen=True)
class Table:
    """Cells as strings, indexed by their line number in the file."""

    cells: pd.DataFrame
    origin: str  # the file's name in messages
    header: Sequence[str] = ()  # numeric tables only: the lines above the first row

    def get_floats(self, column: str) -> NDArray[np.float64]:
        """Convert a column exactly, which `pd.to_numeric` does not. An empty or non-numeric cell is an InputError."""
        values = np.empty(len(self.cells))
        for index, cell in enumerate(self.cells[column].tolist()):
            try:
                values[index] = float(cell)
            except ValueError:
                problem = f"{cell[:80]!r}, not a number with a decimal point" if cell else "empty"
                raise InputError(f"{self.origin}, line {self.cells.index[index]}: {column} is {problem}.") from None
        return values

    def report_ignored_columns(self, used_columns: Iterable[str]) -> None:
        used = set(used_columns)
        if ignored := [name for name in self.cells if name not in used]:
            logger.warning("%s: ignored columns: %s.", self.origin, _abbreviate_list(list(map(repr, ignored))))

    def check_detector(self, detector: str) -> None:
        """Raise InputError if the last header line that names detectors omits `detector`."""
        named = next(filter(None, map(find_detectors, reversed(self.header))), [detector])
        if detector not in named:
            raise InputError(
                f"{self.origin} was given for {detector}, but its header names {', '.join(dict.fromkeys(named))}. "
                f"Give {detector}'s file, or correct the header."
            )


def find_detectors(text: str) -> list[str]:
    """The prefixes of the detectors that `text` names, in order."""
    return [_DETECTOR_ALIASES.get(name, name) for name in _DETECTOR_NAME.findall(text.upper())]


def read_named_table(path: str | Path, known_columns: Iterable[str], aliases: Mapping[str, str] | None = None) -> Table:
    """Read a table with a header row, which may be commented as `np.savetxt` writes it.

    Columns that match `known_columns` or `aliases`, up to case, spaces, hyphens and underscores, get the known name.
    """
    known = {name: name for name in known_columns} | dict(aliases or {})
    known = {_normalise_name(name): canonical for name, canonical in known.items()}
    origin, lines = str(path), _split_lines(read_text(path), str(path))
    header_index, header = _find_header(lines, set(known), origin)
    delimiter = _find_delimiter(header)
    rows = [header, *lines[header_index + 1 :]]
    has_columns = len(_split_fields(header, delimiter)) > 1
    # "#1,..." and "#DIV/0!,..." are rows. Only "# ..." or a line without a delimiter is a comment.
    comment_indices = [
        index
        for index, row in enumerate(rows)
        if re.match(r" *#( |$)", row) or (has_columns and row.lstrip().startswith("#") and delimiter not in row)
    ]
    for index in comment_indices:
        rows[index] = ""
    cells = _parse_cells(rows, header_index + 1, delimiter, origin)
    names = [known.get(_normalise_name(name), name) for name in cells.iloc[0]]
    if duplicates := [name for name in dict.fromkeys(known.values()) if names.count(name) > 1]:
        raise InputError(f"{path}, line {header_index + 1}: the column {duplicates[0]} appears more than once.")
    if len(cells) < 2:
        raise InputError(f"{path} has no rows below its column names.")
    if comment_indices:
        numbers = [str(header_index + 1 + index) for index in comment_indices]
        logger.warning("%s: skipped comment lines: %s.", path, _abbreviate_list(numbers))
    return Table(_name_columns(cells.iloc[1:], names), origin)


def parse_numeric_table(text: str, origin: str) -> Table:
    """Parse rows that start with two numbers, below any header. Unnamed columns are "column 1", "column 2", ..."""
    lines = _split_lines(text, origin)
    rows = [_NUMERIC_COMMENT.sub("", line) if "#" in line else line for line in lines]
    first_index = next((index for index, row in enumerate(rows) if _starts_with_numbers(row)), None)
    if first_index is None:
        raise InputError(f"{origin} has no rows of two or more numbers.")
    delimiter = _find_delimiter(rows[first_index])
    if delimiter == "\t" and len({row.count("\t") for row in rows[first_index:] if row.strip()}) > 1:
        delimiter = " "  # the tabs align the columns, and do not count them
    previous = next((index for index in reversed(range(first_index)) if rows[index].strip(_BLANK_CHARACTERS)), None)
    if previous is not None and _is_malformed_row(rows[previous], rows[first_index], delimiter):
        raise InputError(
            f"{origin}, line {previous + 1}: {lines[previous][:80]!r} has a non-numeric cell. "
            "Correct it, or start the line with '# ' if it is not a row."
        )
    header = [line.strip().lstrip("#% ") for line in lines[:first_index] if line.strip(_BLANK_CHARACTERS + "#")]
    # A row of empty strings fixes the column count, which the first row understates if it ends in empty cells.
    column_count = len(_split_fields(rows[first_index], delimiter))
    rows = [delimiter.join(['""'] * column_count), *rows[first_index:]]
    cells = _parse_cells(rows, first_index, delimiter, origin)
    candidates = (_split_fields(line, candidate) for line in reversed(header) for candidate in (delimiter, " "))
    names = next((fields for fields in candidates if len(fields) == column_count), [""] * column_count)
    return Table(_name_columns(cells, names), origin, header)


def _split_lines(text: str, origin: str) -> list[str]:
    if "\0" in text:  # pandas would truncate the cell there
        line_number = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(f"{origin}, line {line_number}: contains a NUL character. Save the file as UTF-8 text.")
    return text.split("\n")


def _normalise_name(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.casefold())


def _find_delimiter(line: str) -> str:
    """A space stands for any run of white space."""
    unquoted = re.sub(r'"[^"]*"', '""', line).strip()
    if re.search(r"[^,;\t]\t", unquoted):  # a tab after another delimiter is only padding
        return "\t"
    return next((candidate for candidate in ";," if candidate in unquoted), " ")


def _split_fields(line: str, delimiter: str) -> list[str]:
    """Split a single line, to classify it before the table is parsed."""
    if delimiter == " ":
        return [field.strip('"') for field in re.findall(r'"[^"]*"|\S+', line)]
    return [
        field.strip(' \t"')
        for field in re.sub(r'"[^"]*"', lambda m: m[0].replace(delimiter, " "), line).split(delimiter)
    ]


def _find_header(lines: list[str], known_names: set[str], origin: str) -> tuple[int, str]:
    """The first uncommented line if it names a known column, or else the last comment above it that does."""
    candidates = []
    for index, line in enumerate(lines):
        if line.strip(_BLANK_CHARACTERS) and not line.lstrip('"').startswith("sep="):
            candidates.append((index, re.sub(r"^\s*#+ *", "", line)))
            if not line.lstrip().startswith("#"):
                break
    if not candidates:
        raise InputError(f"{origin} is empty. It needs a row of column names, and at least one row below it.")
    for index, line in reversed(candidates):
        if known_names & set(map(_normalise_name, _split_fields(line, _find_delimiter(line)))):
            return index, line
    index, line = candidates[-1]
    raise InputError(
        f"{origin}, line {index + 1}: {line[:80]!r} names no known column. "
        "The first row must name the columns: start any title line above it with #."
    )


def _starts_with_numbers(line: str) -> bool:
    fields = line.translate(_SEPARATORS).split()[:2]
    return len(fields) == 2 and all(map(_NUMERIC_FIELD.fullmatch, fields))


def _is_malformed_row(line: str, next_row: str, delimiter: str) -> bool:
    """Whether the line above the first numeric row is a data row with a bad cell, rather than a header."""
    fields = _split_fields(line, delimiter)
    has_number = any(_NUMERIC_FIELD.fullmatch(field) for field in fields)
    same_width = len(fields) == len(_split_fields(next_row, delimiter))
    starts_with_number = bool(fields and _NUMERIC_FIELD.fullmatch(fields[0]))
    return (
        bool(_SPREADSHEET_ERROR.search(line))
        or (has_number and same_width)
        or (starts_with_number and len(fields) == 1)
    )


def _parse_cells(rows: list[str], first_line_number: int, delimiter: str, origin: str) -> pd.DataFrame:
    """Tokenise `rows`, of which the first sets the column count. Rows without any value are dropped."""
    padding = "\n" * max(first_line_number - 1, 0)  # so that pandas reports the file's line numbers
    trimmed = [row.rstrip(delimiter + " ") if delimiter != " " else row.strip() for row in rows]
    try:
        cells = pd.read_csv(
            io.StringIO(padding + "\n".join(trimmed) + "\n"),
            sep=r"\s+" if delimiter == " " else delimiter,
            header=None,
            skiprows=len(padding),
            dtype=object,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        )
    except pd.errors.ParserError as error:
        cause = str(error).rpartition("error: ")[2].strip()
        raise InputError(f"{origin}: {cause}. Check the delimiters and quotes, and use decimal points.") from None
    line_counts = np.ones(len(cells), int)
    if len(cells) < len(rows):  # quoted cells contain line breaks
        line_counts += [sum(cell.count("\n") for cell in record) for record in cells.to_numpy()]
    offsets = line_counts.cumsum() - line_counts
    cells.index = first_line_number + offsets
    for line_number, record in cells[line_counts > 1].iterrows():
        if any("\n" in cell and len(cell.split(delimiter)) >= len(record) for cell in record):
            raise InputError(f"{origin}, line {line_number}: an unmatched quote joins this row to the next.")
    cells = cells.map(str.strip)
    has_value = (cells.to_numpy() != "").any(axis=1)
    _check_short_rows(cells[has_value & (line_counts == 1)], rows, first_line_number, delimiter, origin)
    return cells[has_value]


def _check_short_rows(
    cells: pd.DataFrame, rows: list[str], first_line_number: int, delimiter: str, origin: str
) -> None:
    """pandas pads a short row on the right, which shifts its cells if the missing one is not the last."""
    short = [
        str(line_number)
        for line_number in cells.index[cells.iloc[:, -1] == ""]
        if len(_split_fields(rows[line_number - first_line_number], delimiter)) < cells.shape[1]
    ]
    if short and delimiter == " ":
        raise InputError(f"{origin}, line {short[0]}: fewer than {cells.shape[1]} cells. Fill in the missing cell.")
    if short:
        logger.warning(
            "%s: trailing cells are missing, and read as empty, in lines: %s.", origin, _abbreviate_list(short)
        )


def _name_columns(cells: pd.DataFrame, names: Sequence[str]) -> pd.DataFrame:
    """Label the columns uniquely, and drop those that have neither a name nor a value."""
    labels: dict[str, int] = {}
    for index, name in enumerate(names):
        if name or (cells[index] != "").any():
            labels[name if name and name not in labels else f"{name} column {index + 1}".strip()] = index
    return cells[list(labels.values())].set_axis(list(labels), axis=1)


def _abbreviate_list(items: list[str], limit: int = 12) -> str:
    return ", ".join(items[:limit]) + (f" and {len(items) - limit} more" if len(items) > limit else "")
