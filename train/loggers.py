"""The loggers of a fit's metrics: a CSV file, and optionally wandb."""

import importlib.util
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lightning.pytorch.loggers import CSVLogger, Logger, WandbLogger

from chirpsift.errors import InputError
from chirpsift.output import write_text
from chirpsift.train.config import RunSettings

LOG_DIRECTORY = "logs"


def check_wandb_installed(run: RunSettings) -> None:
    if run.wandb != "off" and not importlib.util.find_spec("wandb"):
        raise InputError(f"run.wandb={run.wandb!r} needs the wandb package: pip install wandb.")


@contextmanager
def open_loggers(run: RunSettings, output_directory: Path, rank: int) -> Iterator[list[Logger]]:
    """Rank 0's loggers. The other ranks have none."""
    loggers: list[Logger] = [] if rank else [CSVLogger(output_directory, LOG_DIRECTORY)]
    if rank or run.wandb == "off":
        yield loggers
        return
    os.environ["WANDB_ERROR_REPORTING"] = "false"  # wandb reads these as it is imported
    os.environ |= {"WANDB_MODE": "offline"} if run.wandb == "offline" else {}
    wandb_logger = WandbLogger(  # which passes resume="allow"
        output_directory.resolve().name,
        output_directory,
        id=_get_wandb_run_id(output_directory),
        offline=run.wandb == "offline",
        project=os.environ.get("WANDB_PROJECT", "chirpsift"),
    )
    with wandb_logger.experiment:  # finishes the run, or wandb would reuse it for this process's next fit
        yield [*loggers, wandb_logger]


def _get_wandb_run_id(output_directory: Path) -> str:
    path = output_directory / LOG_DIRECTORY / "wandb-run-id.txt"
    if not path.exists() or not path.read_text().strip():
        write_text(path, os.environ.get("WANDB_RUN_ID") or secrets.token_hex(8))
    return path.read_text().strip()
