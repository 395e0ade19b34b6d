import shutil
import signal

import pytest
import torch
from lightning.fabric.plugins.environments.lightning import find_free_network_port
from training_runs import (
    SHORT,
    TINY,
    call_before_steps,
    link_shards,
    read_state_step,
    run_train_command,
    send_signal_at_step,
    set_environment,
    update_config,
)

import chirpsift
from chirpsift.errors import InputError, JobError
from chirpsift.parallel import map_in_processes
from chirpsift.train import job, topology
from chirpsift.train.config import RunSettings

SBATCH = {"SLURM_JOB_ID": 7, "SLURM_JOB_NAME": "fit", "SLURM_PROCID": 0, "SLURM_LOCALID": 0, "SLURM_NODEID": 0}
SRUN = SBATCH | {"SLURM_NTASKS": 2, "SLURM_STEP_NUM_TASKS": 2, "SLURM_STEP_NUM_NODES": 1}
TORCHRUN = {"TORCHELASTIC_RUN_ID": "none", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 1, "RANK": 3, "LOCAL_RANK": 1}
TORCHRUN |= {"WORLD_SIZE": 4, "LOCAL_WORLD_SIZE": 2, "GROUP_WORLD_SIZE": 2}


def test_fit_with_two_processes(run, tmp_path):
    job.fit_flow(update_config(TINY, run={"devices": 2, "accelerator": "cpu"}), link_shards(run, tmp_path))
    single_process, two_processes = (chirpsift.load(directory).metadata.training for directory in (run, tmp_path))
    assert two_processes["steps"] == 25
    assert two_processes["held_out_loss"] == pytest.approx(single_process["held_out_loss"], abs=0.02)


@pytest.mark.parametrize("task_count", [1, 16])
def test_fit_under_sbatch_with_foreign_hpc_checkpoint(task_count, run, tmp_path, monkeypatch):
    shutil.copy(run / "state.ckpt", tmp_path / "hpc_ckpt_1.ckpt")
    monkeypatch.chdir(tmp_path)
    set_environment(monkeypatch, SBATCH | {"SLURM_NTASKS": task_count})
    steps, rng_state = [], torch.get_rng_state()
    call_before_steps(monkeypatch, lambda module: steps.append(module.global_step))
    assert chirpsift.load(job.fit_flow(SHORT, link_shards(run, tmp_path / "run"))).metadata.training["steps"] == 2
    assert steps == [0, 1]
    assert torch.get_rng_state().equal(rng_state)


@pytest.mark.parametrize(
    ("variables", "gpu_count", "settings", "expected"),
    [
        (SBATCH | {"SLURM_NTASKS": 1}, 2, {"devices": 2}, (None, 2, 0)),
        (SBATCH | {"SLURM_NTASKS": 16}, 4, {}, (None, 4, 0)),
        (SRUN | {"SLURM_NTASKS": 1, "SLURM_STEP_NUM_TASKS": 1}, 2, {}, (None, 2, 0)),
        (SRUN | {"SLURM_PTY_PORT": 1}, 1, {}, (None, 1, 0)),
        (SRUN | {"SLURM_PROCID": 1, "SLURM_LOCALID": 1}, 2, {}, ("srun", 2, 1)),
        (SRUN | {"SLURM_JOB_NAME": "bash"}, 2, {}, ("srun", 2, 0)),
        (SRUN | {"SLURM_STEP_NUM_NODES": 2, "SLURM_PROCID": 1}, 1, {"nodes": 2}, ("srun", 2, 1)),
        (SRUN | TORCHRUN, 2, {"nodes": 2}, ("torchrun", 4, 3)),
        (SRUN, 1, {}, "sees 1 GPUs.*--gpus-per-node=2"),
        (SRUN, 4, {}, "all 4 GPUs"),
        (SRUN, 4, {"devices": 4}, "run.devices=4, but srun started 2"),
        (SRUN | {"SLURM_STEP_NUM_NODES": 2}, 1, {}, "Set run.nodes = 2"),
        (SRUN | {"SLURM_STEP_TASKS_PER_NODE": "3,1"}, 4, {}, "unevenly"),
        (TORCHRUN, 2, {"nodes": 2, "devices": 1}, "run.devices=1, but torchrun started 2"),
        (SBATCH | {"SLURM_NTASKS": 2, "SLURM_NNODES": 2}, 1, {"nodes": 2}, "only process"),
        ({}, 1, {"devices": 2}, "sees 1 GPUs"),
    ],
)
def test_resolve_topology_with_launcher_variables(variables, gpu_count, settings, expected, monkeypatch):
    set_environment(monkeypatch, variables)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpu_count)
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            topology.resolve_topology(RunSettings(**settings))
    else:
        resolved = topology.resolve_topology(RunSettings(**settings))
        assert (resolved.launcher, resolved.world_size, resolved.rank) == expected


def run_srun_tasks(output_directory):
    port = find_free_network_port()

    def run_task(rank):
        variables = SRUN | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank, "MASTER_PORT": port}
        set_environment(pytest.MonkeyPatch(), variables)
        return run_train_command(TINY, output_directory)

    return list(map_in_processes(run_task, range(2), 2, oversubscribe=True))


@pytest.mark.usefixtures("run", "forked_workers")
def test_train_under_srun_with_sigterm_on_one_rank(run, tmp_path):
    shutil.copytree(run / "shards", tmp_path / "shards")
    (tmp_path / "shards" / "held-out.safetensors").unlink()
    with pytest.MonkeyPatch.context() as patch:
        send_signal_at_step(patch, signal.SIGTERM, 13, rank=1)
        assert run_srun_tasks(tmp_path) == [128 + signal.SIGTERM] * 2
    assert read_state_step(tmp_path) == 20
    assert run_srun_tasks(tmp_path) == [0, 0]
    assert sorted(path.name for path in (tmp_path / "logs").iterdir()) == ["version_0", "version_1"]
    expected = chirpsift.load(run).metadata.training["held_out_loss"]
    assert chirpsift.load(tmp_path).metadata.training["held_out_loss"] == pytest.approx(expected, abs=0.02)


@pytest.mark.usefixtures("run", "forked_workers")
def test_fit_under_sbatch_with_two_devices_and_one_core(run, tmp_path, monkeypatch):
    set_environment(monkeypatch, SBATCH | {"SLURM_NTASKS": 1})
    monkeypatch.setattr("chirpsift.parallel.count_available_cores", lambda: 1)
    call_before_steps(monkeypatch, lambda module: (tmp_path / f"rank-{module.global_rank}").touch())
    job.fit_flow(update_config(SHORT, run={"devices": 2}), link_shards(run, tmp_path))
    assert sorted(path.name for path in tmp_path.glob("rank-*")) == ["rank-0", "rank-1"]


@pytest.mark.usefixtures("run", "forked_workers")
def test_fit_with_killed_rank(run, tmp_path, monkeypatch):
    send_signal_at_step(monkeypatch, signal.SIGKILL, 1, rank=1)
    with pytest.raises(JobError):
        job.fit_flow(update_config(TINY, run={"devices": 2}), link_shards(run, tmp_path))
