"""A minimal training run and helpers, shared by the training tests."""

import os
from functools import cache

import events
import pytest
import torch

import chirpsift
from chirpsift.train import job
from chirpsift.train.config import TrainingConfig
from chirpsift.train.module import FlowTraining


def update_config(config, **tables):
    values = config.model_dump()
    return TrainingConfig.parse(values | {name: values[name] | table for name, table in tables.items()}, "test")


TINY = update_config(
    TrainingConfig.read("toy"),
    simulation={"shards": 2, "shard_size": 256, "held_out": 128},
    bank={"candidates": 300},
    fit={"steps": 25, "batch_size": 64},
    run={"check_every": 10, "accelerator": "cpu"},
)
SHORT = update_config(TINY, fit={"steps": 2})


@cache
def get_finished_run(base_directory):
    job.run_training(TINY, base_directory / "finished-run", workers=2)
    return base_directory / "finished-run"


def link_shards(run, output_directory):
    output_directory.mkdir(exist_ok=True)
    (output_directory / "shards").symlink_to(run / "shards")
    return output_directory


def load_weights(output_directory):
    return chirpsift.load(output_directory).checkpoint.flow.state_dict()


def run_train_command(config, output_directory, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TrainingConfig, "read", lambda name: config)
        return events.run_command("train", "config.toml", "--out", output_directory, "--workers", 1, *arguments)


def call_before_steps(patch, callback):
    training_step = FlowTraining.training_step
    patch.setattr(FlowTraining, "training_step", lambda self, batch: (callback(self), training_step(self, batch))[1])


def send_signal_at_step(patch, number, step, rank=0):
    call_before_steps(
        patch, lambda module: (module.global_step, module.global_rank) == (step, rank) and os.kill(os.getpid(), number)
    )


def set_environment(patch, variables):
    for name, value in variables.items():
        patch.setenv(name, str(value))


def truncate_file(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def read_state_step(output_directory):
    return torch.load(output_directory / "state.ckpt")["global_step"]
