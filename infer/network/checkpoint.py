"""The model file: one safetensors file with JSON metadata in its header. Nothing is unpickled."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from chirpsift.errors import InputError
from chirpsift.infer.compression.bank import DEFAULT_DOMAIN, FitDomain, TemplateBank
from chirpsift.infer.network.domain import FlowDomain
from chirpsift.infer.network.flow import Flow, FlowSettings, Layout
from chirpsift.infer.network.migration import clear_unused_slopes, expand_weights
from chirpsift.output import stage_files
from chirpsift.settings import Settings
from chirpsift.simulator.data.conditioning import TAPER_DURATION
from chirpsift.simulator.data.grid import COARSE_GRID, DEFAULT_BAND, LONG_COARSE_GRID, POST_TRIGGER_DURATION, Band, Grid
from chirpsift.simulator.detectors import DEFAULT_NETWORK, DetectorNetwork
from chirpsift.simulator.glitches import GLITCH_WINDOW
from chirpsift.simulator.numerics import select_by_prefix
from chirpsift.simulator.priors.source import SourcePrior
from chirpsift.simulator.waveforms import DOMINANT_MODE_APPROXIMANT, REFERENCE_FREQUENCY

FORMAT_VERSION = 2
"""Identifies the file's layout and the definition of the network's inputs and coordinates."""

MODEL_DOMAIN = FlowDomain()

MODEL_FILE = "model.safetensors"  # in a training run's output directory

# By format 2. Each other step of the signal has two more features.
_APPENDED_FEATURE_COUNTS = {"cos_theta_jn": 7, "ln_chirp_mass": 4, "phi_jl": 9, "azimuth": 10}
_APPENDED_INPUT_COUNT = 52


class Conditioning(Settings):
    """The constants other than the template bank on which the network's inputs depend."""

    band: tuple[float, float] = DEFAULT_BAND
    taper: float = TAPER_DURATION
    post_trigger: float = POST_TRIGGER_DURATION
    coarse_bands: tuple[tuple[float, float, float, float], ...] = COARSE_GRID.bands
    glitch_window: tuple[float, float] = GLITCH_WINDOW
    reference_frequency: float = REFERENCE_FREQUENCY
    max_searched: int = DEFAULT_DOMAIN.max_searched

    @classmethod
    def from_fit_domain(cls, domain: FitDomain) -> "Conditioning":
        return cls(coarse_bands=domain.grid.bands, glitch_window=domain.glitch_window, max_searched=domain.max_searched)

    @property
    def is_supported(self) -> bool:
        has_known_grid = self.fit_domain.grid in (COARSE_GRID, LONG_COARSE_GRID)
        return has_known_grid and self == Conditioning(coarse_bands=self.coarse_bands, max_searched=self.max_searched)

    @property
    def fit_domain(self) -> FitDomain:
        return FitDomain(
            Grid(tuple(Band(*band) for band in self.coarse_bands)), self.glitch_window, max_searched=self.max_searched
        )


class ModelMetadata(Settings):
    format_version: int = FORMAT_VERSION
    priors: dict[str, SourcePrior]
    serves_default_prior: bool = False  # whether it was trained on the bounds that `DefaultPrior` chooses
    detectors: tuple[str, ...] = DEFAULT_NETWORK  # it was trained on every subset of them
    approximants: tuple[str, ...] = (DOMINANT_MODE_APPROXIMANT,)
    conditioning: Conditioning = Conditioning()
    flow: FlowSettings
    layout: Layout
    training: dict[str, Any]  # the training config and the final metrics

    @property
    def domain(self) -> FlowDomain:
        return FlowDomain(glitch_window=self.conditioning.glitch_window)

    @property
    def stages(self) -> list[dict[str, Any]]:
        """The `training` record of each fit that contributed to the weights, in chronological order."""
        stages = [self.training]
        while earlier := stages[0].get("started_from"):
            stages.insert(0, earlier)
        return stages


@dataclass(frozen=True)
class Checkpoint:
    metadata: ModelMetadata
    bank: TemplateBank
    flow: Flow

    @property
    def detectors(self) -> DetectorNetwork:
        """Those whose data the model can use."""
        return DetectorNetwork(self.metadata.detectors)

    @classmethod
    def from_weights(cls, metadata: ModelMetadata, bank: TemplateBank, weights: dict[str, Tensor]) -> "Checkpoint":
        """Build a checkpoint with a copy of `weights`, on the CPU and in evaluation mode."""
        with torch.random.fork_rng(devices=[]):  # the layers' initialisers draw from the global generator
            flow = Flow(metadata.flow, metadata.layout, metadata.domain)
        flow.load_state_dict(weights)
        return cls(metadata, bank, flow.eval().requires_grad_(False))

    def expand_flow(self, settings: FlowSettings, seed: int) -> Flow:
        """A flow with the larger `settings` that computes the same posterior."""
        return _expand_flow(self.flow.state_dict(), settings, self.metadata.layout, self.metadata.domain, seed)

    def save(self, path: Path) -> None:
        modules = nn.ModuleDict({"bank": self.bank, "flow": self.flow})
        tensors = {name: tensor.contiguous() for name, tensor in modules.state_dict().items()}
        with stage_files(path.parent) as staging_directory:
            # safetensors' save_file ignores the umask, and leaves a file that only its owner can read.
            (staging_directory / path.name).write_bytes(save(tensors, {"chirpsift": self.metadata.model_dump_json()}))

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        """Raises InputError if the file is damaged, or has another format version or conditioning."""
        try:
            with safe_open(path, "pt") as file:
                header = json.loads((file.metadata() or {})["chirpsift"])
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 - not a dict
            _check_format_version(header["format_version"], path)
            weights = select_by_prefix(tensors, "flow")
            if header["format_version"] == 1:
                header, weights = _migrate_format_1(header, weights)
            metadata = ModelMetadata.parse(header, str(path))
            if not metadata.conditioning.is_supported:
                raise InputError(
                    f"{path} was trained with conditioning that this version does not support "
                    f"({metadata.conditioning}). Train the model again."
                )
            bank = TemplateBank(select_by_prefix(tensors, "bank"), domain=metadata.conditioning.fit_domain)
            checkpoint = cls.from_weights(metadata, bank, weights)
        except InputError:
            raise
        except (OSError, SafetensorError, KeyError, TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"{path} is damaged, or is not a chirpsift model ({error}).") from None
        if not all(tensor.isfinite().all() for tensor in tensors.values()):
            raise InputError(f"{path} is damaged: some of its weights are not finite.")
        return checkpoint


def _expand_flow(
    weights: dict[str, Tensor], settings: FlowSettings, layout: Layout, domain: FlowDomain, seed: int
) -> Flow:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        flow = Flow(settings, layout, domain)
    flow.load_state_dict(expand_weights(weights, flow))
    return flow


def _migrate_format_1(header: dict[str, Any], weights: dict[str, Tensor]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Format 2 appends the inputs and features of a third detector and of higher modes, and anchors the azimuth."""
    old_layout, conditioning = Layout(**header["layout"]), dict(header["conditioning"])
    steps: dict[str, tuple[int, bool]] = {}
    for name, (feature_count, is_large) in old_layout.steps.items():
        if name == "delay":
            steps |= {key.replace("L1", "V1"): size for key, size in old_layout.steps.items() if key.startswith("L1")}
        appended_count = 0 if name.startswith(("H1", "L1")) else _APPENDED_FEATURE_COUNTS.get(name, 2)
        steps[name] = feature_count + appended_count, is_large
    layout = Layout(inputs=old_layout.inputs + _APPENDED_INPUT_COUNT, conditions=old_layout.conditions + 8, steps=steps)
    clear_unused_slopes(weights, "azimuth")
    flow = _expand_flow(weights, FlowSettings(**header["flow"]), layout, MODEL_DOMAIN, 0)
    changes = {"format_version": 2, "approximants": [conditioning.pop("approximant")], "layout": layout}
    return header | changes | {"conditioning": conditioning}, flow.state_dict()


def _check_format_version(version: object, path: Path) -> None:
    if type(version) is int and version > FORMAT_VERSION:
        raise InputError(f"{path} has the newer format {version}. Upgrade chirpsift.")
    if type(version) is not int or version < 1:
        raise InputError(f"{path}: format_version={version!r} is not supported. Expected 1 to {FORMAT_VERSION}.")
