"""The CSV writer. Text that a spreadsheet would evaluate as a formula is prefixed with an apostrophe."""

import re
from typing import Any

import pandas as pd

# Leading apostrophes are matched too, which makes the escape reversible.
_FORMULA_PATTERN = re.compile(r"'*\s*[=+\-@]|'*\t")
_NUMBER_PATTERN = re.compile(r"[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf)", re.IGNORECASE)


def format_csv(table: pd.DataFrame) -> str:
    """The table as CSV, without its index. Numbers, and text that is a number, are written unchanged."""
    escaped = table.copy(deep=False)
    for index, dtype in enumerate(table.dtypes):
        if not pd.api.types.is_numeric_dtype(dtype):
            escaped.isetitem(index, pd.Series(map(_escape_cell, table.iloc[:, index]), table.index, dtype=object))
    return escaped.rename(columns=_escape_cell).to_csv(index=False, lineterminator="\n")


def unescape_cell(text: str) -> str:
    """The text that `format_csv` wrote as the cell `text`."""
    return text[1:] if text.startswith("'") and _is_formula(text[1:]) else text


def _is_formula(text: str) -> bool:
    return bool(_FORMULA_PATTERN.match(text)) and not _NUMBER_PATTERN.fullmatch(text)


def _escape_cell(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    # An unquoted carriage return would start a row, and a file name's undecodable bytes cannot be encoded as UTF-8.
    text = re.sub(r"\r\n?", "\n", value).encode("utf-8", "backslashreplace").decode()
    return f"'{text}" if _is_formula(text) else text
