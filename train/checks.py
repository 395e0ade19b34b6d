"""Metrics on the held-out shard during a fit, and selection of the best model."""

import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Callback
from torch import Tensor

import chirpsift
from chirpsift.infer.diagnostics.ranks import compute_ks_distance, compute_rank
from chirpsift.infer.fast import sample_parameters
from chirpsift.infer.model import Model
from chirpsift.infer.network.checkpoint import MODEL_FILE, Checkpoint, Conditioning, ModelMetadata
from chirpsift.infer.network.flow import Flow
from chirpsift.simulator.numerics import index_parameters, select_by_prefix
from chirpsift.train.features import unpack_examples
from chirpsift.train.module import FlowTraining
from chirpsift.train.shards import HELD_OUT, Shards
from chirpsift.train.simulation import Examples
from chirpsift.train.state import CALLBACK_KEY, Report, read_model_record

_PP_EVENT_COUNT = 1024
_PP_SAMPLE_COUNT = 15
_SCORE_SAMPLE_COUNT = 2000
_LOG_INTERVAL = 50  # steps between reads of the loss, each of which waits for the device


@torch.no_grad()
def compute_max_ks_distance(flow: Flow, examples: Examples) -> float:
    """A small P-P test: the maximum, over the source parameters, of their ranks' KS distance from uniform."""
    generator, rng = torch.Generator().manual_seed(0), np.random.default_rng(0)
    source, _ = sample_parameters(flow(unpack_examples(examples)[0]), _PP_SAMPLE_COUNT, generator)
    truth = select_by_prefix(examples, "source")
    ranks = (compute_rank(name, source[name].numpy(), truth[name].numpy(), rng) for name in source)
    return max(map(compute_ks_distance, ranks))


@torch.no_grad()
def compute_losses(flow: Flow, examples: Examples) -> dict[str, Tensor]:
    """Each example's negative log-density by coordinate, in float32, as inference evaluates it."""
    device, parts = flow.mean.device, []
    chunk_size = 2048 if device.type == "cpu" else 65536
    for start in range(0, len(examples["snr"]), chunk_size):
        summary, truth = unpack_examples(
            {name: v[start : start + chunk_size].to(device) for name, v in examples.items()}
        )
        parts.append(flow(summary).compute_log_prob_terms(truth))
    return {name: -torch.cat([part[name] for part in parts]).cpu() for name in parts[0]}


class HeldOutChecks(Callback):
    """Logs the loss, evaluates the flow on the held-out shard, and saves the best model."""

    def __init__(self, shards: Shards, output_directory: Path, initial_metadata: ModelMetadata | None, report: Report):
        self.shards, self.config, self.initial_metadata, self.report = shards, shards.config, initial_metadata, report
        self.model_path = output_directory / MODEL_FILE
        record = read_model_record(output_directory)
        self.best_loss = record["held_out_loss"] if record else float("inf")
        self.model_step = record["steps"] if record else 0
        self.model_bytes = self.model_path.read_bytes() if record else None
        self.seconds = 0.0

    @property
    def state_key(self) -> str:
        return CALLBACK_KEY

    def state_dict(self) -> dict[str, Any]:
        return {"seconds": self.seconds, "model_step": self.model_step, "model_bytes": self.model_bytes}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.seconds = state["seconds"]

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.batch_time = self.log_time = time.monotonic()
        self.log_step = trainer.global_step

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, outputs: Any, *_: Any) -> None:
        assert isinstance(module, FlowTraining)
        step, check_interval, now = trainer.global_step, self.config.run.check_every, time.monotonic()
        self.seconds, self.batch_time = self.seconds + now - self.batch_time, now
        if step % min(_LOG_INTERVAL, check_interval) == 0:
            module.check_finite()
            self._log_loss(trainer, float(outputs["loss"]))
        if step % check_interval == 0 or step == self.config.fit.steps:
            module.check_finite()
            if trainer.is_global_zero:
                self._check_held_out(trainer, module.flow)

    def _log_loss(self, trainer: Trainer, loss: float) -> None:
        now, step = time.monotonic(), trainer.global_step
        rate = (step - self.log_step) * self.config.batch_size / (now - self.log_time)
        self.log_time, self.log_step = now, step
        for logger in trainer.loggers:
            logger.log_metrics({"loss": loss, "examples_per_second": rate}, step - 1)

    def _check_held_out(self, trainer: Trainer, flow: Flow) -> None:
        config, step, examples = self.config, trainer.global_step, self.shards.read_shard(HELD_OUT)
        losses = {f"held_out/{name}": float(values.mean()) for name, values in compute_losses(flow, examples).items()}
        loss = sum(losses.values())
        scores = {"pp_distance": compute_max_ks_distance(flow, index_parameters(examples, slice(_PP_EVENT_COUNT)))}
        record = {
            "chirpsift": chirpsift.__version__,
            "config": config.model_dump(mode="json"),
            "simulations": config.simulation.shards * config.simulation.shard_size,
            "steps": step,
            "fit_seconds": round(self.seconds),
            "held_out_loss": loss,
            "started_from": self.initial_metadata and self.initial_metadata.training,
        }
        bank = self.shards.load_bank()
        metadata = ModelMetadata(
            priors=config.simulation.source_priors,
            serves_default_prior=config.simulation.default_prior > 0,
            detectors=config.simulation.detectors,
            approximants=config.simulation.approximants,
            conditioning=Conditioning.from_fit_domain(bank.domain),
            flow=flow.settings,
            layout=flow.layout,
            training=record,
        )
        checkpoint = Checkpoint.from_weights(metadata, bank, flow.state_dict())
        is_score_due = step == config.fit.steps or step % (config.run.check_every * config.run.score_every) == 0
        if is_score_due and config.run.scored_events:
            scores["efficiency"] = self._measure_efficiency(Model(checkpoint, sha256=""))
        for logger in trainer.loggers:
            logger.log_metrics({"held_out_loss": loss, **losses, **scores}, step - 1)
            logger.save()
        score_text = "".join(f", {name} {value:.3f}" for name, value in scores.items())
        self.report(f"Step {step} of {config.fit.steps}: held-out loss {loss:.3f}{score_text}")
        # Calibration increases the held-out loss slightly, so the latest model is selected.
        if step > self.model_step if config.fit.calibrate else loss < self.best_loss:
            metadata.training.update(scores)
            checkpoint.save(self.model_path)
            self.best_loss, self.model_step, self.model_bytes = loss, step, self.model_path.read_bytes()

    def _measure_efficiency(self, model: Model) -> float:
        """The median importance-sampling efficiency over run.scored_events glitch-free events, cycling over priors."""
        from chirpsift.infer.efficiency import ScoringConfig, score_event  # imports the exact mode

        configs = [
            ScoringConfig(prior, _SCORE_SAMPLE_COUNT, approximant=model.metadata.approximants[0])
            for prior in model.metadata.priors.values()
        ]
        scores = [score_event([model], configs[i % len(configs)], i) for i in range(self.config.run.scored_events)]
        return float(np.median([score["efficiency_0"] for score in scores]))
