"""A run's simulations on disk. Each shard is determined by the seed and its index."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save

from chirpsift.errors import InputError
from chirpsift.infer.compression.bank import TemplateBank
from chirpsift.infer.compression.placement import build_bank
from chirpsift.infer.model import Model
from chirpsift.infer.network.checkpoint import Checkpoint, Conditioning
from chirpsift.output import stage_files
from chirpsift.train.config import TrainingConfig
from chirpsift.train.simulation import Examples, ExampleSource

HELD_OUT = -1  # index of the validation shard
_BANK_STREAM, _SHARD_STREAM = 0, 1
_BANK_FILE, _SETTINGS_FILE = "bank.safetensors", "recipe.json"


def _is_intact(path: Path) -> bool:
    """Whether a safetensors file exists, and has the length that its header specifies."""
    try:
        with safe_open(path, "pt"):
            return True
    except (FileNotFoundError, SafetensorError):
        return False


@dataclass(frozen=True)
class Shards:
    config: TrainingConfig
    directory: Path

    def get_path(self, index: int) -> Path:
        return self.directory / ("held-out.safetensors" if index == HELD_OUT else f"{index:05d}.safetensors")

    def read_shard(self, index: int) -> Examples:
        try:
            return load_file(self.get_path(index))
        except (FileNotFoundError, SafetensorError):
            raise InputError(f"{self.get_path(index)} is missing or damaged. Run again to simulate it.") from None

    def load_bank(self) -> TemplateBank:
        with safe_open(self.directory / _BANK_FILE, "pt") as file:
            conditioning = Conditioning.model_validate_json(file.metadata()["conditioning"])
        return TemplateBank(load_file(self.directory / _BANK_FILE), conditioning.fit_domain)

    def find_missing(self, part: slice = slice(None)) -> list[int]:
        indices = range(HELD_OUT, self.config.simulation.shards)[part]
        return [index for index in indices if not _is_intact(self.get_path(index))]

    def load_initial_model(self) -> Checkpoint | None:
        """The model in config.start_from, if any."""
        if not self.config.start_from:
            return None
        checkpoint = Model.load(self.config.start_from).checkpoint
        self.config.get_flow_settings(checkpoint.metadata.flow)  # raises InputError before anything is simulated
        return checkpoint

    def check_complete(self) -> None:
        if missing := [self.get_path(index).name for index in self.find_missing()]:
            names = ", ".join(missing[:5]) + ", ..." * (len(missing) > 5)
            raise InputError(
                f"{self.directory} lacks {len(missing)} shards: {names}. They are missing or damaged. "
                "Run with --only simulate first."
            )

    def prepare_directory(self, report: Callable[[str], None] = print) -> None:
        """Build the bank unless it is intact, and check that existing simulations were made with the same settings."""
        settings = self.config.model_dump(mode="json", include={"seed", "bank", "simulation"})
        del settings["simulation"]["shards"]
        initial_model, bank_path = self.load_initial_model(), self.directory / _BANK_FILE
        self._check_settings(settings)
        if not (_is_intact(bank_path) and (self.directory / _SETTINGS_FILE).exists()):
            if bank_path.exists() and not _is_intact(bank_path):
                report(f"{bank_path} is damaged. Building it again.")
            bank = self._build_bank(initial_model)
            conditioning = Conditioning.from_fit_domain(bank.domain).model_dump_json()
            with stage_files(self.directory) as staging_directory:
                tensors = {name: tensor.cpu().contiguous() for name, tensor in bank.state_dict().items()}
                (staging_directory / _BANK_FILE).write_bytes(save(tensors, {"conditioning": conditioning}))
                (staging_directory / _SETTINGS_FILE).write_text(json.dumps(settings))
                self._check_settings(settings)  # another task of a job array may have committed one meanwhile
        masses = initial_model.bank.chirp_mass if initial_model else None
        if masses is not None and not masses.equal(self.load_bank().chirp_mass[: len(masses)]):
            raise InputError(f"{self.directory} holds simulations with another template bank. Choose another --out.")

    def _check_settings(self, settings: dict[str, Any]) -> None:
        path, has_shards = self.directory / _SETTINGS_FILE, any(self.directory.glob("[0-9h]*.safetensors"))
        try:
            if json.loads(path.read_bytes()) == settings:
                return
        except (FileNotFoundError, ValueError):
            if not has_shards and not path.exists():
                return
            raise InputError(
                f"{path} is missing or damaged, so the shards' settings are unknown. "
                f"Delete {self.directory} to simulate them again."
            ) from None
        raise InputError(f"{self.directory} holds simulations with other settings. Choose another --out.")

    def _build_bank(self, initial_model: Checkpoint | None) -> TemplateBank:
        config = self.config
        masses, rng = config.simulation.chirp_mass_range, np.random.default_rng([config.seed, _BANK_STREAM])
        initial = initial_model.bank if initial_model else None
        if initial and initial.covers_mass_range(masses):
            bank = initial
        else:
            bank = build_bank(masses, config.bank, rng, config.simulation.noise.later_runs, initial)
        # Raises InputError for an invalid noise file before anything is written.
        ExampleSource(config.simulation, bank).read_noise_files()
        return bank

    def write_shard(self, index: int) -> int:
        """Simulate and write shard `index`. Returns `index`."""
        settings = self.config.simulation
        rng = np.random.default_rng([self.config.seed, _SHARD_STREAM, index - HELD_OUT])
        count, uses = (settings.held_out, 1) if index == HELD_OUT else (settings.shard_size, settings.waveform_uses)
        examples = ExampleSource(settings, self.load_bank()).simulate_examples(count, rng, uses)
        with stage_files(self.directory) as staging_directory:
            (staging_directory / self.get_path(index).name).write_bytes(save(examples))
        return index
