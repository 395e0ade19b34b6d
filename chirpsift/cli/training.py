"""The train, score and info commands."""

from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

import chirpsift
from chirpsift.cli import options as o
from chirpsift.errors import InputError
from chirpsift.output import refuse_overwrite, stage_files
from chirpsift.parallel import count_available_cores

ModelArgument = Annotated[str, Argument(help="A checkpoint file, or a training run's directory.")]


def train_model(
    config: Annotated[str, Argument(help="A TOML file, or a shipped config: toy, default, gpu or calibrate.")],
    out: o.OutputDirectory,
    only: Annotated[Literal["simulate", "fit"] | None, Option(help="Run only this stage.")] = None,
    shard: o.Shard = None,
    workers: o.Workers = None,
) -> None:
    """Simulate and train a model. Run it again to resume."""
    from chirpsift.cli import arguments
    from chirpsift.train import job
    from chirpsift.train.config import TrainingConfig
    from chirpsift.train.topology import Topology, detect_launcher

    if shard and only != "simulate":
        raise InputError("--shard divides the simulations, and needs --only simulate.")
    training_config, worker_count = TrainingConfig.read(config), workers or count_available_cores()
    if only == "simulate":
        job.simulate_shards(training_config, out, worker_count, arguments.parse_shard(shard), quiet=False)
        typer.echo(f"The simulations are in {out}.")
        return
    path = (
        job.fit_flow(training_config, out, quiet=False)
        if only
        else job.run_training(training_config, out, worker_count, quiet=False)
    )
    if (detect_launcher() or Topology()).rank == 0:
        typer.echo(f"The model is {path}.")


def score_model(
    model: ModelArgument = "default",
    against: Annotated[str | None, Option(metavar="MODEL", help="Another model, to score on the same events.")] = None,
    events: Annotated[int, Option("-n", "--events", min=1, max=100_000, help="The number of events.")] = 100,
    draws: Annotated[
        int, Option(min=100, max=1_000_000, help="Samples per event. Few overestimate the efficiency.")
    ] = 50_000,
    prior: Annotated[str, Option(help="A named prior, or one of the model's.")] = "gw151012",
    snr: Annotated[tuple[float, float], Option(metavar="LOW HIGH", help="The signals' optimal SNRs.")] = (8.0, 30.0),
    glitch: Annotated[bool, Option("--glitch", help="Inject a glitch that overlaps each signal.")] = False,
    detector: o.Detectors = None,
    approximant: o.Approximant = None,
    asd: o.Asd = None,
    psd: o.Psd = None,
    seed: Annotated[int, Option(min=0, help="The random seed. The same seed gives the same events.")] = 0,
    workers: o.Workers = None,
    out: Annotated[Path | None, Option(metavar="FILE", help="A CSV file for each event's scores.")] = None,
    force: o.Force = False,
) -> None:
    """Measure a model's importance-sampling efficiency on new simulated events."""
    import pandas as pd

    from chirpsift.cli import arguments, terminal
    from chirpsift.csv_output import format_csv
    from chirpsift.infer.efficiency import ScoringConfig
    from chirpsift.infer.prior_resolution import resolve_named_prior
    from chirpsift.simulator.detectors import DEFAULT_NETWORK, DetectorNetwork
    from chirpsift.validate.score import compute_medians, score_models

    if out:
        refuse_overwrite(out.parent, [out.name], force)
    names = [model, *filter(None, [against])]
    models = [chirpsift.load(name) for name in names]
    detectors = DetectorNetwork(arguments.parse_detectors(detector, DEFAULT_NETWORK))
    source_prior = resolve_named_prior(prior, models[0].metadata.priors)
    spectra, approximant = arguments.read_spectra(asd, psd), approximant or models[0].metadata.approximants[0]
    config = ScoringConfig(source_prior, draws, snr, glitch, detectors, spectra, seed, approximant)
    rows = []
    with terminal.show_progress("Scoring") as progress:
        for row in score_models(models, config, events, workers or count_available_cores()):
            rows.append(row)
            progress("Scoring", len(rows) / events)
    table = pd.DataFrame(rows).sort_values("event")
    if out:
        with stage_files(out.parent, force=force) as staging_directory:
            (staging_directory / out.name).write_text(format_csv(table), "utf-8")
    headings = [f"{name}: {metric}" for name in names for metric in ("efficiency", "divergence (nat)")]
    terminal.show_table(
        ["Median over", "Events", *headings], [list(row) for row in compute_medians(table).itertuples()]
    )
    typer.echo(f"At {draws} draws, with sky, polarisation, distance, time and phase marginalised.")


def show_model_info(
    model: ModelArgument = "default",
    json: Annotated[bool, Option("--json", help="Print all the metadata, as JSON.")] = False,
) -> None:
    """Print a model's training config and validation metrics."""
    from chirpsift.cli import terminal

    loaded_model = chirpsift.load(model)
    if json:
        typer.echo(loaded_model.metadata.model_dump_json(indent=2, exclude={"layout"}))
    else:
        terminal.show_metadata(loaded_model)
