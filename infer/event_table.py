"""The resumable analysis of an event table, with one result directory per event."""

import dataclasses
import hashlib
import json
import os
from collections.abc import Generator
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

import numpy as np

import chirpsift
from chirpsift.errors import InputError, JobError
from chirpsift.infer.batch import map_analyses
from chirpsift.infer.config import AnalysisConfig
from chirpsift.infer.event_files import EventData, EventFiles
from chirpsift.infer.event_rows import EventRow, read_event_rows
from chirpsift.infer.model import Model
from chirpsift.infer.prior_resolution import resolve_prior
from chirpsift.infer.results.result import RESULT_FILES, Result
from chirpsift.infer.results_table import check_results_table, write_results_table
from chirpsift.output import lock_output_directory, refuse_overwrite
from chirpsift.progress import Progress, ignore_progress
from chirpsift.simulator.io.tables import read_text
from chirpsift.simulator.priors.prior_text import PriorText

_DIGEST_KEY = "event_inputs_sha256"  # in a result's summary


def infer_table(
    model: Model,
    table: str | os.PathLike[str],
    out: str | os.PathLike[str],
    force: bool = False,
    default_files: EventFiles | None = None,
    progress: Progress = ignore_progress,
    report: bool = True,
    **options: Any,
) -> Generator[tuple[str, Result | InputError], None, None]:
    """Analyse and save each row's event, and yield its name with its result or its error.

    Without `force`, a saved result with the same inputs and options is reused. `default_files` has the detectors to
    analyse, and the spectra and channels of rows that give none. `out` is locked until the iterator is exhausted or
    closed, and results.csv is written then.
    """
    rows, output_directory = read_event_rows(Path(table)), Path(out)
    outcomes: dict[int, Result | InputError] = {}  # by row, until they are yielded
    errors: dict[str, InputError] = {}

    def infer_row(row: EventRow, row_progress: Progress) -> Result | InputError:
        """An error that concerns only this event is returned, so that the other events continue."""
        try:
            prior = row.resolve_prior(model.metadata.priors) or options.get("prior")
            files, directory = row.resolve_files(default_files or EventFiles()), output_directory / row.name
            return _infer_event(model, files, options | {"prior": prior}, directory, force, report, row_progress)
        except InputError as error:
            return InputError(str(error))  # without the traceback, which references the strain
        except JobError:
            raise
        except (ArithmeticError, ValueError, RuntimeError, IndexError) as error:
            return InputError(f"The analysis failed: {type(error).__name__}: {error}")

    with lock_output_directory(output_directory), ExitStack() as stack:
        check_results_table(output_directory, force)
        stack.callback(write_results_table, output_directory, errors, force)
        worker_count = options.get("workers") if options.get("fast") else 1  # an exact analysis has its own workers
        finished, next_index = stack.enter_context(closing(map_analyses(infer_row, rows, worker_count, progress))), 0
        for finished_count, (index, outcome) in enumerate(finished, 1):
            outcomes[index] = outcome
            if isinstance(outcome, InputError):
                errors[rows[index].name] = outcome
            progress("Analysing events", finished_count / len(rows))
            while next_index in outcomes:
                yield rows[next_index].name, outcomes.pop(next_index)
                next_index += 1


def _infer_event(
    model: Model,
    files: EventFiles,
    options: dict[str, Any],
    directory: Path,
    force: bool,
    report: bool,
    progress: Progress,
) -> Result:
    """Analyse the event and save its result, or read the saved one."""
    with lock_output_directory(directory):
        data = files.read(
            options.get("duration"), options.get("fmax", AnalysisConfig.get_default("fmax")), options.get("fast", False)
        )
        digest = _hash_inputs(model, data, options, report)
        saved_digest = _read_saved_digest(directory)
        if not force and saved_digest == digest:
            with suppress(InputError):  # a damaged result is computed again
                return Result.read(directory)
        elif not force and saved_digest:
            raise InputError(
                f"{directory} has a result for other inputs or options. Choose another --out, or use --force."
            )
        else:
            refuse_overwrite(directory, RESULT_FILES, force)
        result = model.infer(*data, **options, progress=progress)
        result.summary[_DIGEST_KEY] = digest
        result.save(directory, force or saved_digest == digest, report)
        return result


def _read_saved_digest(directory: Path) -> str | None:
    try:
        return json.loads((directory / "summary.json").read_text("utf-8"))[_DIGEST_KEY]
    except (OSError, ValueError, LookupError, TypeError):
        return None


def _hash_inputs(model: Model, data: EventData, options: dict[str, Any], report: bool) -> str:
    """SHA-256 of all that determines a saved result. Files are hashed by content, so that they can be moved."""
    config = AnalysisConfig.parse(options | {"gps": data[1], "prior": None}, "Options")
    prior = None if options["prior"] is None else resolve_prior(options["prior"], model.metadata.priors)
    inputs = {
        "data": data,
        "options": config.model_dump(mode="json", exclude={"workers", "calibration"}),
        "prior": prior.text if isinstance(prior, PriorText) else prior and prior.model_dump(mode="json"),
        "calibration": {name: read_text(os.path.expanduser(path)) for name, path in config.calibration.items()},
        "report": report,
        "versions": (chirpsift.__version__, model.sha256),
    }
    return hashlib.sha256(json.dumps(inputs, sort_keys=True, default=_encode_value).encode()).hexdigest()


def _encode_value(value: Any) -> Any:
    """The JSON form of an array, or of a dataclass such as `Strain` without the name of its file."""
    if isinstance(value, np.ndarray | np.generic):
        return hashlib.sha256(value.tobytes()).hexdigest()
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.name != "origin"}
