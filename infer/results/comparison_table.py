"""Several results' medians and 90% intervals, as a Markdown or LaTeX table."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from chirpsift.errors import InputError
from chirpsift.infer.results.intervals import compute_intervals, count_decimals, format_interval
from chirpsift.infer.results.storage import read_result

# The default columns, with their LaTeX headings.
DEFAULT_PARAMETERS = {
    "chirp_mass_source": r"$\mathcal{M}/M_\odot$",
    "mass_1_source": r"$m_1/M_\odot$",
    "mass_2_source": r"$m_2/M_\odot$",
    "mass_ratio": r"$q$",
    "chi_eff": r"$\chi_\mathrm{eff}$",
    "luminosity_distance": r"$D_\mathrm{L}/\mathrm{Mpc}$",
    "redshift": r"$z$",
}
_LATEX_ESCAPES = {character: rf"\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # after a line break, [ and * would be its arguments
    "*": "{*}",
}


@dataclass(frozen=True)
class ResultRow:
    name: str
    status: str  # the mode, and the codes of any flags
    intervals: dict[str, dict[str, float]]  # of the parameters that the result has


def read_rows(directories: Sequence[Path], parameters: Sequence[str]) -> list[ResultRow]:
    """Each row is named after its directory, or by its path if two directories have one name."""
    names = [directory.resolve().name for directory in directories]
    if len(set(names)) < len(names):
        names = list(map(str, directories))
    rows, columns = [], set[str]()
    for name, directory in zip(names, directories, strict=True):
        result = read_result(directory)
        columns |= set(result.posterior)
        codes = dict.fromkeys(flag["code"] for flag in result.summary["flags"])
        status = result.summary["mode"] + (f"; flagged: {', '.join(codes)}" if codes else "")
        present = [parameter for parameter in parameters if parameter in result.posterior]
        rows.append(ResultRow(name, status, compute_intervals(result.posterior, present) if present else {}))
    if unknown := [parameter for parameter in parameters if parameter not in columns]:
        raise InputError(f"No result has the parameter {unknown[0]!r}. They have {', '.join(sorted(columns))}.")
    return rows


def format_markdown(rows: Sequence[ResultRow], parameters: Sequence[str]) -> str:
    lines = [["Result", *map(_escape_markdown, parameters), "Status"], ["---"] * (len(parameters) + 2)]
    for row in rows:
        cells = [format_interval(row.intervals[name]) if name in row.intervals else "" for name in parameters]
        lines.append([_escape_markdown(row.name), *cells, _escape_markdown(row.status)])
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def format_latex(rows: Sequence[ResultRow], parameters: Sequence[str]) -> str:
    """A `tabular` environment, which needs no package."""
    lines = [["Result", *(DEFAULT_PARAMETERS.get(name) or _escape_latex(name) for name in parameters), "Status"]]
    for row in rows:
        cells = [_format_latex_interval(row.intervals[name]) if name in row.intervals else "" for name in parameters]
        lines.append([_escape_latex(row.name), *cells, _escape_latex(row.status)])
    header, *body = (" & ".join(cells) + r" \\" for cells in lines)
    opening = rf"\begin{{tabular}}{{l{'c' * len(parameters)}l}}"
    return "\n".join([opening, r"\hline", header, r"\hline", *body, r"\hline", r"\end{tabular}", ""])


def _format_latex_interval(interval: dict[str, float]) -> str:
    median, decimals = interval["median"], count_decimals(interval)
    values = median, interval["high"] - median, median - interval["low"]
    return "${}^{{+{}}}_{{-{}}}$".format(*(f"{value:z.{decimals}f}" for value in values))


def _escape_markdown(text: str) -> str:
    """An underscore between two alphanumeric characters is literal in Markdown, so it is not escaped."""
    return re.sub(r"[\\`*\[\]<>|&$~!]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))


def _escape_latex(text: str) -> str:
    return " ".join(text.split()).translate(str.maketrans(_LATEX_ESCAPES))
