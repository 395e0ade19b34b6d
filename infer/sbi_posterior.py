"""An adapter of the flow to sbi's NeuralPosterior, for sbi's diagnostics."""

import math
from typing import Any

import numpy as np
import pandas as pd
import torch
from sbi.inference.posteriors.base_posterior import NeuralPosterior
from torch import Tensor

from chirpsift.errors import InputError
from chirpsift.infer.compression.roles import ROLE_NAMES
from chirpsift.infer.compression.summary import DataSummary, compress_observation
from chirpsift.infer.network.checkpoint import Checkpoint
from chirpsift.infer.network.coordinates import decode_glitches, decode_source, encode_glitches, encode_source
from chirpsift.simulator.columns import build_glitch_columns, build_source_columns
from chirpsift.simulator.detectors import DEFAULT_NETWORK
from chirpsift.simulator.glitches import AntiGlitch
from chirpsift.simulator.injection.event_batch import EventBatch
from chirpsift.simulator.injection.noise import GaussianNoise
from chirpsift.simulator.numerics import index_parameters
from chirpsift.simulator.waveforms import WaveformGenerator
from chirpsift.types import Parameters

_SIMULATION_BATCH_SIZE = 64  # events
_SAMPLE_BATCH_SIZE = 20000  # samples, summed over events


class SbiPosterior(NeuralPosterior):
    """`x` is a flattened DataSummary, and `theta` has the flow's coordinates in the order of `names`.

    sbi requires a continuous density. So a glitch indicator is dequantised, uniformly over [0, 1) for 0 and over [1, 2)
    for 1, and an absent glitch's coordinates follow their uniform prior.
    """

    def __init__(self, checkpoint: Checkpoint):
        self.checkpoint, self._waveform = checkpoint, WaveformGenerator(approximant=checkpoint.metadata.approximants[0])
        self.names = tuple(name for name in checkpoint.flow.names if not name.startswith(ROLE_NAMES[2]))
        self._indicator_names = checkpoint.flow.indicator_names[:2]
        example, _ = self._simulate_batch(next(iter(checkpoint.metadata.priors)), 1, np.random.default_rng(0))
        self._shapes = {name: value.shape[1:] for name, value in example.get_tensors().items()}
        steps = checkpoint.flow(example).features.steps
        self._glitch_coordinates = {
            step.name: (step.indicator, step.fixed_bounds)
            for step in steps
            if step.indicator in self._indicator_names and step.fixed_bounds
        }
        super().__init__(lambda theta, x_o: self.log_prob(theta, x_o))

    def _simulate_batch(self, prior: str, count: int, rng: np.random.Generator) -> tuple[DataSummary, Parameters]:
        priors, bank, detectors = self.checkpoint.metadata.priors, self.checkpoint.bank, DEFAULT_NETWORK
        if prior not in priors:
            raise InputError(f"prior={prior!r} is not supported. The model serves only the priors {', '.join(priors)}.")
        source, glitch = priors[prior].sample(count, rng), AntiGlitch().sample((count, len(detectors)), 0.5, rng)
        noise = GaussianNoise.from_random_psds(min(count, 8), rng, detectors=detectors, grid=bank.domain.grid)
        observation, _ = EventBatch(source, glitch, waveform=self._waveform).inject(
            noise.sample_observation(count, rng)
        )
        summary = compress_observation(bank, observation, priors[prior], True, self._waveform.has_higher_modes)
        coordinates = encode_source(source, summary.role_order.double(), summary.higher_modes.double())
        coordinates |= encode_glitches(glitch, detectors)
        return summary, {name: values.float() for name, values in coordinates.items()}

    def simulate(self, count: int, prior: str = "gw150914", seed: int | None = None) -> tuple[Tensor, Tensor]:
        """Return `theta` and `x` of `count` events in H1 and L1, in Gaussian noise with random O1-like PSDs."""
        rng = np.random.default_rng(seed)
        groups = [
            self._simulate_batch(prior, min(_SIMULATION_BATCH_SIZE, count - start), rng)
            for start in range(0, count, _SIMULATION_BATCH_SIZE)
        ]
        generator = torch.Generator().manual_seed(int(rng.integers(2**63)))
        summary = DataSummary.from_summaries([group_summary for group_summary, _ in groups])
        x = torch.cat([value.reshape(count, -1) for value in summary.get_tensors().values()], 1)
        return torch.cat([self._encode_theta(truth, generator) for _, truth in groups]), x

    def _encode_theta(self, coordinates: Parameters, generator: torch.Generator | None = None) -> Tensor:
        coordinates = dict(coordinates)
        variates = torch.rand(len(self.names), *coordinates["time"].shape, generator=generator)
        uniform = dict(zip(self.names, variates, strict=True))
        for name, (indicator, (low, high)) in self._glitch_coordinates.items():
            prior_sample = low + (high - low) * uniform[name]
            coordinates[name] = torch.where(coordinates[indicator] > 0, coordinates[name], prior_sample)
        columns = [coordinates[name] + uniform[name] * (name in self._indicator_names) for name in self.names]
        return torch.stack(columns, -1)

    def _decode_theta(self, theta: Tensor) -> Parameters:
        coordinates = dict(zip(self.names, theta.unbind(-1), strict=True))
        return coordinates | {indicator: (coordinates[indicator] >= 1).to(theta) for indicator in self._indicator_names}

    def _unflatten_summary(self, x: Tensor | None) -> DataSummary:
        sizes = [shape.numel() for shape in self._shapes.values()]
        parts = self._x_else_default_x(x).reshape(-1, sum(sizes)).split(sizes, 1)
        shapes = self._shapes.values()
        return DataSummary(*(part.reshape(-1, *shape).clone() for part, shape in zip(parts, shapes, strict=True)))

    @torch.no_grad()
    def sample_batched(self, sample_shape: Any, x: Tensor, **_: Any) -> Tensor:  # type: ignore[override]
        """Samples of shape (*sample_shape, events, names)."""
        groups = x.split(max(_SAMPLE_BATCH_SIZE // math.prod(sample_shape), 1))
        posteriors = (self.checkpoint.flow(self._unflatten_summary(group)) for group in groups)
        samples = [self._encode_theta(posterior.sample_coordinates(sample_shape)) for posterior in posteriors]
        return torch.cat(samples, -2)

    def sample(self, sample_shape: Any = (), x: Tensor | None = None, **_: Any) -> Tensor:  # type: ignore[override]
        return self.sample_batched(sample_shape, self._x_else_default_x(x).reshape(1, -1))[..., 0, :]

    @torch.no_grad()
    def log_prob(self, theta: Tensor, x: Tensor | None = None, **_: Any) -> Tensor:
        """The log-density of each row of `theta`, given one event's `x`."""
        flow = self.checkpoint.flow
        values = self._decode_theta(theta.reshape(-1, 1, len(self.names)).float())
        terms = [*flow(self._unflatten_summary(x)).compute_log_prob_terms(values).values()]
        terms += [
            (values[indicator] - 1) * math.log(high - low)
            for indicator, (low, high) in self._glitch_coordinates.values()
        ]
        return torch.stack(terms).sum(0)[:, 0]

    def parameters(self, theta: Tensor) -> pd.DataFrame:
        """Convert rows of `theta` to a posterior table, with GPS time and sidereal time both 0 at the trigger."""
        coordinates = self._decode_theta(theta.reshape(-1, len(self.names)).double())
        detectors, zeros = DEFAULT_NETWORK, torch.zeros_like(coordinates["time"])
        source = decode_source(coordinates, zeros, zeros, float(self._waveform.has_higher_modes))
        columns = build_source_columns(source, 0.0)
        glitch = decode_glitches(coordinates, detectors)
        for i, name in enumerate(detectors):
            columns |= build_glitch_columns(f"{name}_glitch", index_parameters(glitch, (..., i)), 0.0)
        return pd.DataFrame(columns)
