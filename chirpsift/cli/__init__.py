"""The command line. Commands import what they need when they run, so that --help is instant."""

import functools
import gc
import inspect
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import typer

import chirpsift
from chirpsift.caches import configure_matplotlib_cache
from chirpsift.cli import analysis, calibration, followup, publication, training
from chirpsift.cli.options import BAD_INPUT, JOB_FAILED, AnalysisOptions
from chirpsift.errors import InputError, JobError
from chirpsift.signals import SignalInterrupt, raise_on_signals

_COMMANDS: dict[str, Callable[..., None]] = {
    "demo": analysis.run_demo,
    "infer": analysis.infer_events,
    "simulate": analysis.simulate_events,
    "subtract": followup.subtract_glitches,
    "imr": followup.run_imr,
    "crosscheck": followup.run_crosscheck,
    "skymap": publication.run_skymap,
    "table": publication.print_table,
    "pp": calibration.run_campaign,
    "merge": calibration.merge_shards,
    "replay": calibration.replay_injections,
    "study": calibration.run_study,
    "train": training.train_model,
    "score": training.score_model,
    "info": training.show_model_info,
}
_RESUME_ADVICE = "Run the same command again to continue."


class _InterruptedError(Exception):
    """A KeyboardInterrupt, also one raised after a library's own signal handler."""


def _expand_home(value: Any) -> Any:
    """No shell expands the ~ in a config file, or in --out=~/result."""
    if isinstance(value, list):
        return [_expand_home(item) for item in value]
    return type(value)(os.path.expanduser(value)) if isinstance(value, str | Path) else value


def _wrap_command(command: Callable[..., None]) -> Callable[..., None]:
    """The function that typer calls. In its signature, the fields of `AnalysisOptions` replace `analysis`."""
    parameters = inspect.signature(command).parameters
    analysis_fields = inspect.signature(AnalysisOptions).parameters

    @functools.wraps(command)
    def run_command(**options: Any) -> None:
        configure_matplotlib_cache()
        options = {name: _expand_home(value) for name, value in options.items()}
        if "analysis" in parameters:
            options["analysis"] = AnalysisOptions(**{name: options.pop(name) for name in analysis_fields})
        try:
            command(**options)
        except KeyboardInterrupt as interrupt:  # typer would exit without a message
            raise _InterruptedError from interrupt

    expanded_parameters = [
        expanded.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for name, parameter in parameters.items()
        for expanded in (analysis_fields.values() if name == "analysis" else [parameter])
    ]
    run_command.__signature__ = inspect.Signature(expanded_parameters)  # type: ignore[attr-defined]
    return run_command


app = typer.Typer(
    help=chirpsift.__doc__,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command_name, command_function in _COMMANDS.items():
    app.command(command_name)(_wrap_command(command_function))


def _exit_with_error(message: str, status: int) -> NoReturn:
    typer.echo(f"Error: {message}", err=True)
    sys.exit(status)


def main() -> None:
    gc.set_threshold(100_000)  # garbage collection during the import of torch and other libraries costs 0.5 s
    try:
        with raise_on_signals():
            app()
    except SignalInterrupt as interrupt:
        _exit_with_error(f"Stopped by {interrupt.signal.name}. {_RESUME_ADVICE}", 128 + interrupt.signal)
    except _InterruptedError:
        _exit_with_error(f"Stopped by a signal. {_RESUME_ADVICE}", 128 + signal.SIGINT)
    except InputError as error:
        _exit_with_error(str(error), BAD_INPUT)
    except JobError as error:
        _exit_with_error(f"{error} {_RESUME_ADVICE}", JOB_FAILED)
    except OSError as error:
        _exit_with_error(f"{error.filename}: {error.strerror}." if error.filename else str(error), JOB_FAILED)
    except MemoryError as error:
        _exit_with_error(f"Out of memory. {error}".strip(), JOB_FAILED)
    finally:
        gc.freeze()  # the collection at exit costs as much
