"""The training state from which a fit resumes, and recovery from damaged files."""

import json
import pickle
import shutil
import zipfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO

from chirpsift.errors import InputError
from chirpsift.infer.network.checkpoint import MODEL_FILE, Checkpoint
from chirpsift.output import stage_files
from chirpsift.train.config import TrainingConfig

CONFIG_FILE, STATE_FILE, PREVIOUS_STATE_FILE = "config.json", "state.ckpt", "state.previous.ckpt"
CALLBACK_KEY = "Checks"  # of the callback's entry in a state file

Report = Callable[[str], None]


@dataclass(frozen=True)
class SavedState:
    path: Path
    step: int
    model_step: int  # at which the best model was saved
    model_bytes: bytes | None  # a copy of the model file. None before the first check, and in states of version 0.1.0.


class StateIO(TorchCheckpointIO):
    """Atomically writes a state together with a copy of the previous one.

    Lightning's writer uses the system's temporary directory, and ignores a PermissionError.
    """

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        path = Path(path)
        with stage_files(path.parent) as staging_directory:
            if path.exists():
                shutil.copyfile(path, staging_directory / PREVIOUS_STATE_FILE)
            with (staging_directory / path.name).open("wb") as file:
                torch.save(checkpoint, file)

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> dict[str, Any]:
        return torch.load(path, "cpu", weights_only=True)


def find_state(output_directory: Path, report: Report) -> SavedState | None:
    """The newest intact state. Writes nothing, so every rank finds the same one."""
    state, damaged_paths = None, []
    for path in (output_directory / STATE_FILE, output_directory / PREVIOUS_STATE_FILE):
        if path.exists():
            if state := _read_state(path):
                break
            damaged_paths.append(path)
    if damaged_paths:
        outcome = f"Resuming from {state.path.name} at step {state.step}" if state else "Restarting the fit at step 0"
        report(f"{damaged_paths[0]} is damaged. {outcome}.")
    return state


def _read_state(path: Path) -> SavedState | None:
    with path.open("rb") as file:  # a PermissionError is not damage
        try:
            if zipfile.ZipFile(file).testzip():  # torch.load does not verify the checksums
                return None
            contents = StateIO().load_checkpoint(path)
            callback = contents["callbacks"][CALLBACK_KEY]
            return SavedState(path, contents["global_step"], callback.get("model_step", 0), callback.get("model_bytes"))
        except (zipfile.BadZipFile, pickle.UnpicklingError, EOFError, KeyError, RuntimeError, ValueError):
            return None


def read_model_record(output_directory: Path) -> dict[str, Any] | None:
    """The `training` record of the run's model, or None if the file is missing or damaged."""
    with suppress(InputError):
        return Checkpoint.read(output_directory / MODEL_FILE).metadata.training
    return None


def restore_model(output_directory: Path, state: SavedState | None, report: Report) -> None:
    """Rewrite the model file from the copy in `state`, unless it is the same or is intact and newer."""
    path = output_directory / MODEL_FILE
    if not state or not state.model_bytes or (path.exists() and path.read_bytes() == state.model_bytes):
        return
    record = read_model_record(output_directory)
    if record is None or record["steps"] <= state.model_step:
        report(f"{path} is {'damaged' if path.exists() else 'missing'}. Restoring it from {state.path.name}.")
        with stage_files(output_directory) as staging_directory:
            (staging_directory / MODEL_FILE).write_bytes(state.model_bytes)


def check_same_run(config: TrainingConfig, output_directory: Path) -> None:
    """Raise InputError if the directory holds a fit of another config, or a config.json that is not a run's."""
    config_path, recorded = output_directory / CONFIG_FILE, []
    with suppress(FileNotFoundError, ValueError):
        recorded.append(TrainingConfig.parse_stored(json.loads(config_path.read_bytes()), str(config_path)))
    if not any((output_directory / name).exists() for name in (MODEL_FILE, STATE_FILE, PREVIOUS_STATE_FILE)):
        if config_path.exists() and not recorded:
            raise InputError(f"{config_path} exists, and is not a training run's. Choose another --out.")
        return
    if model_record := read_model_record(output_directory):
        recorded.append(TrainingConfig.parse_stored(model_record.get("config", {}), str(output_directory / MODEL_FILE)))
    if not recorded:
        raise InputError(f"{config_path} is missing or damaged, so the run cannot be identified. Choose another --out.")
    if any(other.model_dump(exclude={"run"}) != config.model_dump(exclude={"run"}) for other in recorded):
        raise InputError(f"{output_directory} holds a run with another config. Choose another --out.")
