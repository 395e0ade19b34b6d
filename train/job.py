"""`chirpsift train`: simulate what is missing, fit or resume, and write the model."""

import logging
import signal
import sys
import warnings
from contextlib import AbstractContextManager, closing, nullcontext
from functools import partial
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import Callback
from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from rich.console import Console
from rich.progress import track

from chirpsift.errors import InputError, JobError
from chirpsift.infer.network.checkpoint import MODEL_DOMAIN, MODEL_FILE
from chirpsift.infer.network.flow import Flow, Layout
from chirpsift.output import lock_output_directory, write_text
from chirpsift.parallel import map_in_processes
from chirpsift.train.checkpointing import StateCheckpoint
from chirpsift.train.checks import HeldOutChecks
from chirpsift.train.config import TrainingConfig
from chirpsift.train.data import ShardData
from chirpsift.train.features import unpack_examples
from chirpsift.train.loggers import LOG_DIRECTORY, check_wandb_installed, open_loggers
from chirpsift.train.module import DivergedError, FlowTraining
from chirpsift.train.shards import HELD_OUT, Shards
from chirpsift.train.state import (
    CONFIG_FILE,
    Report,
    StateIO,
    check_same_run,
    find_state,
    read_model_record,
    restore_model,
)
from chirpsift.train.topology import (
    Topology,
    TopologyEnvironment,
    UnwrappedDDPStrategy,
    detect_launcher,
    resolve_topology,
)

_RANGE_SHARD_COUNT = 8  # from which the training range is recorded


def run_training(config: TrainingConfig, output_directory: Path, workers: int, quiet: bool = True) -> Path:
    """`simulate_shards` and then `fit_flow`, under one lock."""
    _check_run_settings(config)
    with _lock_on_rank_zero(output_directory):
        simulate_shards(config, output_directory, workers, quiet=quiet)
        return fit_flow(config, output_directory, quiet)


def simulate_shards(
    config: TrainingConfig,
    output_directory: Path,
    workers: int,
    shard: tuple[int, int] | None = None,
    quiet: bool = True,
) -> None:
    """Simulate the shards that are missing or damaged. With shard=(i, n), only the i-th of every n, counting from 1."""
    topology = detect_launcher() or Topology()
    shards = Shards(config, output_directory / "shards")
    quiet = quiet or topology.rank > 0
    console, report = Console(stderr=True, quiet=quiet), _get_reporter(quiet)
    # Each of a launcher's ranks simulates its own part, and then any shards that are still missing.
    parts = [slice(shard[0] - 1, None, shard[1])] if shard else [slice(topology.rank, None, topology.world_size)]
    parts += [slice(None)] if topology.world_size > 1 and not shard else []
    with lock_output_directory(output_directory, shard=shard) if shard else _lock_on_rank_zero(output_directory):
        check_same_run(config, output_directory)
        with console.status("Building the template bank"):
            shards.prepare_directory(report)
        for part in parts:
            missing = shards.find_missing(part)
            for path in filter(Path.exists, map(shards.get_path, missing)):
                report(f"{path} is damaged. Simulating it again.")
            if missing:
                with closing(map_in_processes(shards.write_shard, missing, workers)) as finished:
                    list(track(finished, "Simulating", len(missing), auto_refresh=False, console=console))


def fit_flow(config: TrainingConfig, output_directory: Path, quiet: bool = True) -> Path:
    """Fit a flow to the shards in `output_directory`, or resume that fit, and return the path of the model."""
    topology, shards = _check_run_settings(config), Shards(config, output_directory / "shards")
    report, model_path = _get_reporter(quiet or topology.rank > 0), output_directory / MODEL_FILE
    with _lock_on_rank_zero(output_directory):
        check_same_run(config, output_directory)
        state = find_state(output_directory, report)
        if topology.rank == 0:
            restore_model(output_directory, state, report)
        if not state or state.step < config.fit.steps:
            shards.check_complete()
            shards.prepare_directory(report)
            if topology.rank == 0:
                write_text(output_directory / CONFIG_FILE, config.model_dump_json(indent=1))
            run_rank = partial(_fit_rank, shards, output_directory, state.path if state else None, report)
            if topology.launcher or topology.world_size == 1:
                stop_signal = run_rank(topology)
            else:
                ranks = topology.assign_ranks()
                stop_signal = max(map_in_processes(run_rank, ranks, len(ranks), oversubscribe=True))
            if stop_signal:
                signal.raise_signal(stop_signal)  # the state is saved, and the caller's handler is installed again
                raise JobError(f"{signal.Signals(stop_signal).name} stopped the fit.")
        if topology.rank == 0 and not read_model_record(output_directory):
            raise InputError(
                f"{model_path} is missing or damaged, and the finished run's state has no copy of it. "
                "Restore the file, or delete the .ckpt files to fit again from the shards."
            )
    return model_path


def _check_run_settings(config: TrainingConfig) -> Topology:
    check_wandb_installed(config.run)
    topology = resolve_topology(config.run)
    if config.batch_size % topology.world_size:
        raise InputError(
            f"fit.batch_size={config.batch_size} must be a multiple of the number of devices, {topology.world_size}."
        )
    return topology


def _lock_on_rank_zero(output_directory: Path) -> AbstractContextManager:
    return nullcontext() if (detect_launcher() or Topology()).rank else lock_output_directory(output_directory)


def _get_reporter(quiet: bool) -> Report:
    return _discard_message if quiet else _print_message


def _print_message(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def _discard_message(message: str) -> None:
    pass


def _fit_rank(
    shards: Shards, output_directory: Path, state_path: Path | None, report: Report, topology: Topology
) -> int:
    """One process's part of the fit. Returns the signal that stopped it, or 0."""
    config, initial_model = shards.config, shards.load_initial_model()
    summary, _ = unpack_examples(shards.read_shard(0))
    if initial_model:
        flow = initial_model.expand_flow(config.get_flow_settings(initial_model.metadata.flow), config.seed)
        flow.fit_standardisation(summary, only_unused=True)
    else:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(config.seed)
            flow = Flow(config.flow, Layout.from_summary(summary, MODEL_DOMAIN), MODEL_DOMAIN)
        flow.fit_standardisation(summary)
    if not config.fit.calibrate:
        indices = range(HELD_OUT, min(config.simulation.shards, _RANGE_SHARD_COUNT))
        flow.record_training_range(*(unpack_examples(shards.read_shard(index))[0] for index in indices))

    checks = HeldOutChecks(shards, output_directory, initial_model.metadata if initial_model else None, report)
    state_checkpoint = StateCheckpoint(config.run, output_directory)
    module = FlowTraining(flow, config.fit, config.seed)
    data = ShardData(shards, len(initial_model.metadata.stages) if initial_model else 0)
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    logging.getLogger("lightning.fabric").setLevel(logging.ERROR)
    with warnings.catch_warnings(), open_loggers(config.run, output_directory, topology.rank) as loggers:
        warnings.filterwarnings("ignore", module="lightning")  # hints on loaders and launchers that do not apply
        trainer = _build_trainer(config, output_directory, topology, [checks, state_checkpoint], loggers)
        try:
            trainer.fit(module, data, ckpt_path=state_path and state_path.resolve())
        except DivergedError as error:
            model_message = f"The best model so far is {checks.model_path}. " if checks.model_path.exists() else ""
            remedy = "Lower fit.learning_rate, and train with another --out, to which shards/ can be moved."
            raise InputError(f"{error} {model_message}{remedy}") from None
        except RuntimeError as error:
            if not isinstance(error, torch.distributed.DistError) and "gloo/transport" not in str(error):
                raise
            cause = str(error).splitlines()[0]
            raise JobError(f"Rank {topology.rank} lost contact with the other processes: {cause}") from None
    return state_checkpoint.stop_signal


def _build_trainer(
    config: TrainingConfig, output_directory: Path, topology: Topology, callbacks: list[Callback], loggers: list[Logger]
) -> lightning.Trainer:
    try:
        return lightning.Trainer(
            accelerator=config.run.accelerator,
            devices=topology.processes_per_node,
            num_nodes=topology.node_count,
            strategy=UnwrappedDDPStrategy() if topology.launcher or topology.world_size > 1 else "auto",
            plugins=[TopologyEnvironment(topology), StateIO()],
            # Under SLURM, Lightning resumes any hpc_ckpt_N.ckpt in this directory, by default the working directory.
            default_root_dir=output_directory.resolve() / LOG_DIRECTORY,
            use_distributed_sampler=False,
            max_steps=config.fit.steps,
            logger=loggers or False,
            callbacks=callbacks,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
    except (ValueError, RuntimeError, MisconfigurationException) as error:
        raise InputError(
            f"Cannot use run.accelerator={config.run.accelerator!r} with {topology.processes_per_node} devices: {error}"
        ) from None
