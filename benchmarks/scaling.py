"""Whether more simulations or more weights improve on the shipped model. It is sized for a GPU and many cores.

    python benchmarks/scaling.py simulate DIR --shards 476
    python benchmarks/scaling.py fit DIR continued --steps 20000
    python benchmarks/scaling.py fit DIR control --steps 20000 --shards 150
    python benchmarks/scaling.py fit DIR larger --steps 20000 --flow embedding=384 blocks=4 large=192 small=48
    python benchmarks/scaling.py calibrate DIR continued
    python benchmarks/scaling.py compare DIR default DIR/continued DIR/control DIR/larger

The simulations follow the `default` config with a new seed and the shipped bank. A separate test set is read by
no fit. `compare` gives each model's gain over the first, by coordinate and by chirp mass, and its KS distances.
"""

import argparse
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import chirpsift
from chirpsift.infer.diagnostics.ranks import compute_ks_distance, compute_rank
from chirpsift.infer.fast import sample_parameters
from chirpsift.infer.network.flow import Flow
from chirpsift.output import write_text
from chirpsift.parallel import count_available_cores, map_in_processes
from chirpsift.simulator.binary import compute_effective_spins
from chirpsift.simulator.numerics import index_parameters, select_by_prefix
from chirpsift.train import job
from chirpsift.train.checks import compute_losses
from chirpsift.train.config import TrainingConfig
from chirpsift.train.features import unpack_examples
from chirpsift.train.shards import HELD_OUT, Shards
from chirpsift.train.simulation import Examples

SEED, CALIBRATION_SEED = 21, 22
CHIRP_MASS_EDGES = (0, 12, 20, 35, 60, np.inf)
MIN_SNR = 8  # of the reference fit. A cut on the data leaves a correct posterior's ranks uniform.
PP_SAMPLE_COUNT = 63


def update_config(config: TrainingConfig, **tables: dict) -> TrainingConfig:
    values = config.model_dump()
    return TrainingConfig.parse(values | {name: values[name] | table for name, table in tables.items()}, "scaling")


def read_base_config(directory: Path) -> TrainingConfig:
    return TrainingConfig.model_validate_json((directory / "base.json").read_text())


def get_test_shards(config: TrainingConfig, directory: Path) -> Shards:
    return Shards(config.model_copy(update={"seed": SEED + 100}), directory / "test")


def simulate(arguments: argparse.Namespace) -> None:
    settings = {name: getattr(arguments, name) for name in ("shards", "shard_size")}
    config = update_config(TrainingConfig.read("default"), simulation=settings | {"held_out": arguments.shard_size})
    config = config.model_copy(update={"seed": SEED, "start_from": "default"})
    training, test = Shards(config, arguments.directory / "shards"), get_test_shards(config, arguments.directory)
    training.prepare_directory()
    test.prepare_directory()
    start_time = time.monotonic()
    jobs = [(test, index) for index in test.find_missing(slice(1, arguments.test_shards + 1))]
    jobs += [(training, index) for index in training.find_missing()]
    pending = (pair for pair in jobs if time.monotonic() < start_time + arguments.timeout)
    with closing(map_in_processes(lambda pair: pair[0].write_shard(pair[1]), pending, arguments.workers)) as finished:
        simulation_count = len(list(finished)) * arguments.shard_size
    print(f"{simulation_count:,} simulations at {simulation_count / (time.monotonic() - start_time):,.0f} a second")
    shard_count = min(training.find_missing(), default=arguments.shards)
    if shard_count in (HELD_OUT, 0):
        raise SystemExit(f"--timeout={arguments.timeout} s ended before the first training shard.")
    config = update_config(config, simulation={"shards": shard_count})
    write_text(arguments.directory / "base.json", config.model_dump_json())


def fit(arguments: argparse.Namespace) -> None:
    config = read_base_config(arguments.directory)
    flow_sizes = dict(size.split("=") for size in arguments.flow)
    config = update_config(
        config.model_copy(update={"start_from": None if flow_sizes else "default"}),
        flow=flow_sizes,
        simulation={"shards": min(arguments.shards or config.simulation.shards, config.simulation.shards)},
        fit={name: getattr(arguments, name) for name in ("steps", "batch_size", "learning_rate", "weight_decay")}
        | {"mixed_precision": arguments.mixed_precision},
        run={"check_every": max(arguments.steps // 8, 1), "scored_events": 0, "devices": 1},
    )
    output_directory = arguments.directory / arguments.name
    output_directory.mkdir(exist_ok=True)
    if not (output_directory / "shards").exists():
        (output_directory / "shards").symlink_to(Path("..") / "shards")
    job.fit_flow(config, output_directory, quiet=False)


def calibrate(arguments: argparse.Namespace) -> None:
    base = read_base_config(arguments.directory).simulation
    config = update_config(
        TrainingConfig.read("calibrate"),
        simulation={"shards": arguments.shards, "shard_size": base.shard_size // 4, "held_out": base.held_out // 4},
        fit={"steps": arguments.steps, "batch_size": arguments.batch_size},
        run={"scored_events": 0, "devices": 1},
    )
    config = config.model_copy(
        update={"seed": CALIBRATION_SEED, "start_from": str(arguments.directory / arguments.name)}
    )
    job.run_training(config, arguments.directory / f"{arguments.name}-calibrated", count_available_cores(), quiet=False)


@torch.no_grad()
def compute_ks_distances(flow: Flow, examples: Examples) -> pd.Series:
    generator, rng, ranks = torch.Generator().manual_seed(0), np.random.default_rng(0), []
    for rows in torch.arange(len(examples["snr"])).split(8192):
        batch = index_parameters(examples, rows)
        samples, _ = sample_parameters(flow(unpack_examples(batch)[0]), PP_SAMPLE_COUNT, generator)
        truth = select_by_prefix(batch, "source")
        for source in (samples, truth):
            source["chi_eff"], source["chi_p"] = compute_effective_spins(source)
        ranks.append(
            pd.DataFrame(
                {name: compute_rank(name, samples[name].numpy(), truth[name].numpy(), rng) for name in samples}
            )
        )
    return pd.concat(ranks).apply(lambda column: compute_ks_distance(column.to_numpy()))


def compare(arguments: argparse.Namespace) -> None:
    test = get_test_shards(read_base_config(arguments.directory), arguments.directory)
    parts = [test.read_shard(int(path.stem)) for path in sorted(test.directory.glob("[0-9]*.safetensors"))]
    examples = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
    is_detected = examples["summary.snr"].norm(dim=-1) >= MIN_SNR
    mass_bins = pd.cut(examples["source.chirp_mass"][is_detected].numpy(), CHIRP_MASS_EDGES)
    device, baseline, ks_distances = "cuda" if torch.cuda.is_available() else "cpu", None, {}
    print(f"{len(is_detected)} test events. With SNR >= {MIN_SNR}, by chirp mass: {mass_bins.value_counts().tolist()}")
    for name in arguments.models:
        flow = chirpsift.load(name).checkpoint.flow.to(device)
        losses = pd.DataFrame({term: values.numpy() for term, values in compute_losses(flow, examples).items()})
        weight_count = sum(parameter.numel() for parameter in flow.parameters())
        print(f"\n{name}: {weight_count:,} weights, test loss {losses.sum(axis=1).mean():.3f}")
        ks_distances[Path(name).name] = compute_ks_distances(flow, index_parameters(examples, is_detected))
        if baseline is None:
            baseline = losses
            continue
        gains = (baseline - losses)[is_detected.numpy()]
        is_glitch_term = gains.columns.str.match("H1_|L1_|glitches")
        gains = gains.loc[:, ~is_glitch_term].assign(glitch=gains.loc[:, is_glitch_term].sum(axis=1))
        by_mass = gains.assign(total=gains.sum(axis=1)).groupby(mass_bins, observed=True)
        table = by_mass.mean().assign(standard_error=by_mass["total"].sem()).T
        print(f"Gain in nats, by chirp mass\n{table.to_string(float_format='%.3f')}")
    print(f"\nKS distances. Chance exceeds {1.36 / int(is_detected.sum()) ** 0.5:.4f} one time in 20.")
    print(pd.DataFrame(ks_distances).to_string(float_format="%.4f"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    subparsers = parser.add_subparsers(required=True)
    defaults_by_command = {
        simulate: {"shards": 476, "shard_size": 16384, "test_shards": 8}
        | {"timeout": np.inf, "workers": count_available_cores()},
        fit: {"shards": 0, "steps": 20000, "batch_size": 8192, "learning_rate": 2e-3, "weight_decay": 0.05},
        calibrate: {"shards": 47, "steps": 400, "batch_size": 2048},
        compare: {},
    }
    for command, defaults in defaults_by_command.items():
        subparser = subparsers.add_parser(command.__name__)
        subparser.set_defaults(command=command)
        subparser.add_argument("directory", type=Path)
        for name, default in defaults.items():
            subparser.add_argument(f"--{name.replace('_', '-')}", type=type(default), default=default)
    for name in ("fit", "calibrate"):
        subparsers.choices[name].add_argument("name", help="The fit's subdirectory.")
    subparsers.choices["fit"].add_argument(
        "--flow", nargs="+", default=[], help="Sizes of a new network, as KEY=VALUE."
    )
    subparsers.choices["fit"].add_argument("--mixed-precision", action="store_true")
    subparsers.choices["compare"].add_argument("models", nargs="+")
    arguments = parser.parse_args()
    arguments.command(arguments)


if __name__ == "__main__":
    main()
