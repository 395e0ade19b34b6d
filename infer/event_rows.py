"""The rows of an event table, and the files that their cells name."""

import glob
import os
import re
import unicodedata
from dataclasses import dataclass, replace
from pathlib import Path

from chirpsift.errors import InputError
from chirpsift.infer.config import AnalysisConfig
from chirpsift.infer.event_files import EventFiles
from chirpsift.infer.prior_resolution import PriorsByName, collect_named_priors, find_named_prior, read_prior_file
from chirpsift.infer.results_table import RESULTS_FILE
from chirpsift.simulator.detectors import SUPPORTED_DETECTORS
from chirpsift.simulator.io.tables import read_named_table
from chirpsift.simulator.priors.prior_text import PriorText

_COLUMNS = (
    *("event", "gps", "prior"),
    *(f"{detector}{suffix}" for detector in SUPPORTED_DETECTORS for suffix in ("", "_asd", "_psd", "_channel")),
)
# Options of `infer` that no row can set. Ignoring one would run another analysis than the table describes.
_OPTION_COLUMNS = (
    *(name for name in AnalysisConfig.model_fields if name not in _COLUMNS),
    *("strain", "asd", "psd", "channel", "detector", "model"),
    *(f"{detector}_{suffix}" for detector in SUPPORTED_DETECTORS for suffix in ("calibration", "strain")),
)
_NAME_PATTERN = re.compile(r"[\w#][\w .+#-]*")
_MAX_NAME_BYTES = 255


@dataclass(frozen=True)
class EventRow:
    cells: dict[str, str]  # the non-empty ones, by column
    table_path: Path
    line_number: int

    @property
    def name(self) -> str:
        return self.cells["event"]

    def resolve_files(self, defaults: EventFiles) -> EventFiles:
        """`defaults` has the detectors to analyse, and the spectra and channels of rows that give none."""
        try:
            gps = float(self.cells["gps"]) if "gps" in self.cells else None
        except ValueError:
            raise InputError(f"{self._describe_cell('gps')}, not a number with a decimal point.") from None
        strain = {
            detector: self._expand_pattern(self.cells[detector])
            for detector in SUPPORTED_DETECTORS
            if detector in self.cells
        }
        if strain and gps is None:
            raise InputError(f"{self.table_path}, line {self.line_number}: a row with strain needs a gps value.")
        asd: dict[str, Path] = {}
        psd: dict[str, Path] = {}
        channel = dict(defaults.channel)
        for detector in defaults.detectors or strain or SUPPORTED_DETECTORS:
            has_own_spectrum = f"{detector}_asd" in self.cells or f"{detector}_psd" in self.cells
            for kind, paths, default_paths in (("asd", asd, defaults.asd), ("psd", psd, defaults.psd)):
                if (column := f"{detector}_{kind}") in self.cells:
                    paths[detector] = self._resolve_path(self.cells[column])
                elif detector in default_paths and not has_own_spectrum:
                    paths[detector] = default_paths[detector]
            if name := self.cells.get(f"{detector}_channel"):
                channel[detector] = name if ":" in name else f"{detector}:{name}"
        for column in self.cells if strain else ():
            if column.endswith(("_asd", "_psd")) and column[:2] not in strain:
                raise InputError(f"{self._describe_cell(column)}, but the row has no strain for {column[:2]}.")
        return replace(defaults, name=self.name, gps=gps, strain=strain, channel=channel, asd=asd, psd=psd)

    def resolve_prior(self, model_priors: PriorsByName) -> str | PriorText | None:
        """A prior's name, or a file's text marked untrusted. Never a path, which `Model.infer` would evaluate."""
        if (cell := self.cells.get("prior")) is None:
            return None
        if os.path.isfile(path := self._resolve_path(cell)):
            return read_prior_file(path, trusted=False)
        if find_named_prior(cell, model_priors):
            return cell
        raise InputError(
            f"{self._describe_cell('prior')}, which is neither a file in the table's directory "
            f"nor one of {', '.join(collect_named_priors(model_priors))}."
        )

    def _describe_cell(self, column: str) -> str:
        return f"{self.table_path}, line {self.line_number}: {column} is {self.cells[column]!r}"

    def _resolve_path(self, cell: str) -> Path:
        return self.table_path.parent / os.path.expanduser(cell)

    def _expand_pattern(self, cell: str) -> list[Path]:
        """Only `*` is a wildcard. Without a match the literal path is returned, for the reader to report."""
        if "*" not in cell:
            return [self._resolve_path(cell)]
        pattern = "*".join(map(glob.escape, os.path.expanduser(cell).split("*")))
        matches = sorted(glob.glob(pattern, root_dir=self.table_path.parent))
        return [self.table_path.parent / match for match in matches] or [self._resolve_path(cell)]


def read_event_rows(path: Path) -> list[EventRow]:
    """Read an event table. Its columns and names are validated here, and the other cells when a row is resolved."""
    table = read_named_table(path, [*_COLUMNS, *_OPTION_COLUMNS], aliases={"name": "event"})
    if unsupported := [name for name in table.cells if name in _OPTION_COLUMNS]:
        raise InputError(
            f"{path}: {unsupported[0]} cannot be set per event. Remove or rename the column. "
            f"The columns that are read are {', '.join(_COLUMNS)}."
        )
    if "event" not in table.cells:
        raise InputError(f"{path} needs a column named event.")
    rows = []
    line_by_directory: dict[str, int] = {}
    for line_number, cells in table.cells.to_dict("index").items():
        name = unicodedata.normalize("NFC", cells["event"])
        location = f"{path}, line {line_number}: the event name {name!r}"
        if not _NAME_PATTERN.fullmatch(name) or len(name.encode()) > _MAX_NAME_BYTES:
            raise InputError(
                f"{location} cannot name a directory. Use up to {_MAX_NAME_BYTES} letters, digits, "
                "spaces and . _ + - #, starting with a letter or a digit."
            )
        directory = name.casefold()  # some file systems ignore case
        if directory == RESULTS_FILE:
            raise InputError(f"{location} is that of the output table. Rename the event.")
        if line_by_directory.setdefault(directory, line_number) != line_number:
            raise InputError(f"{location} repeats that of line {line_by_directory[directory]}. Rename one.")
        non_empty_cells = {column: cell for column, cell in cells.items() if cell and column in _COLUMNS}
        rows.append(EventRow(non_empty_cells | {"event": name}, path, line_number))
    table.report_ignored_columns(_COLUMNS)
    return rows
