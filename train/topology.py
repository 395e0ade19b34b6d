"""The processes of a fit: those that srun or torchrun has started, or those that chirpsift must start."""

import os
from dataclasses import dataclass, replace
from datetime import timedelta

import torch
from lightning.fabric.plugins.environments.lightning import find_free_network_port
from lightning.pytorch.plugins.environments import LightningEnvironment, SLURMEnvironment, TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy

from chirpsift.errors import InputError
from chirpsift.train.config import RunSettings

_COLLECTIVE_TIMEOUT = timedelta(minutes=15)  # longer than rank 0's slowest held-out check


@dataclass(frozen=True)
class Topology:
    """One process for each device, and this process's rank among them."""

    processes_per_node: int = 1
    node_count: int = 1
    rank: int = 0
    local_rank: int = 0
    address: str = "127.0.0.1"  # of rank 0
    port: int = 0
    launcher: str | None = None  # None if chirpsift starts the processes

    @property
    def world_size(self) -> int:
        return self.processes_per_node * self.node_count

    def assign_ranks(self) -> list["Topology"]:
        """A copy for each process that chirpsift starts on this node."""
        port = find_free_network_port()
        return [replace(self, rank=rank, local_rank=rank, port=port) for rank in range(self.processes_per_node)]


def detect_launcher() -> Topology | None:
    """The processes that torchrun, or srun with several tasks, has started.

    Lightning takes SLURM_NTASKS for their number, but sbatch sets that too, and runs its script once. Only srun sets
    SLURM_STEP_NUM_TASKS. `srun --pty` gives a shell to its first task only.
    """
    environ = os.environ
    if TorchElasticEnvironment.detect():
        launcher, task_count = "torchrun", int(environ["WORLD_SIZE"])
        node_count = int(environ["GROUP_WORLD_SIZE"])
        is_uniform = int(environ["LOCAL_WORLD_SIZE"]) * node_count == task_count
        rank, local_rank = int(environ["RANK"]), int(environ["LOCAL_RANK"])
        address, port = environ["MASTER_ADDR"], int(environ["MASTER_PORT"])
    elif int(environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1 and "SLURM_PTY_PORT" not in environ:
        launcher, task_count = "srun", int(environ["SLURM_STEP_NUM_TASKS"])
        node_count = int(environ.get("SLURM_STEP_NUM_NODES", 1))
        is_uniform = "," not in environ.get("SLURM_STEP_TASKS_PER_NODE", "")  # "2(x3)" is uniform, and "2,1" is not
        rank, local_rank = int(environ["SLURM_PROCID"]), int(environ["SLURM_LOCALID"])
        first_node = SLURMEnvironment.resolve_root_node_address(environ.get("SLURM_STEP_NODELIST", "127.0.0.1"))
        address = environ.get("MASTER_ADDR", first_node)
        port = int(environ.get("MASTER_PORT", 15000 + int(environ.get("SLURM_JOB_ID", 0)) % 10000))
    else:
        return None
    if not is_uniform:
        raise InputError(
            f"{launcher} started {task_count} processes unevenly on {node_count} nodes. Use equal counts per node."
        )
    return Topology(task_count // node_count, node_count, rank, local_rank, address, port, launcher)


def resolve_topology(run: RunSettings) -> Topology:
    """Raises InputError unless `run`, the launcher and the visible GPUs agree, with no requested device left unused."""
    gpu_count = torch.cuda.device_count() if run.accelerator in ("auto", "gpu", "cuda") else 0
    if run.accelerator in ("gpu", "cuda") and not gpu_count and not torch.backends.mps.is_available():
        raise InputError(f"run.accelerator={run.accelerator!r}, but this process sees no GPU.")
    launched = detect_launcher()
    if launched is None:
        if run.nodes > 1:
            raise InputError(
                f"run.nodes={run.nodes}, but this is the only process. Start one for each device with srun or torchrun."
            )
        device_count = max(gpu_count, 1) if run.devices == "auto" else run.devices
        if 0 < gpu_count < device_count:
            raise InputError(f"run.devices={device_count}, but this process sees {gpu_count} GPUs.")
        return Topology(device_count)

    count = launched.processes_per_node
    started = f"{launched.launcher} started {count} processes per node on {launched.node_count} nodes"
    if run.nodes != launched.node_count:
        raise InputError(f"run.nodes={run.nodes}, but {started}. Set run.nodes = {launched.node_count}.")
    if run.devices not in ("auto", count):
        raise InputError(f"run.devices={run.devices}, but {started}. Start one process for each device.")
    if 0 < gpu_count < count:
        raise InputError(
            f"{started}, and this one sees {gpu_count} GPUs. Each must see all {count} of its node: "
            f"with SLURM, use --gpus-per-node={count} without --gpus-per-task or --gpu-bind."
        )
    if run.devices == "auto" and gpu_count > count:
        raise InputError(
            f'run.devices="auto" means all {gpu_count} GPUs of a node, but {started}. '
            f"Start {gpu_count} per node, or set run.devices = {count}."
        )
    return launched


class TopologyEnvironment(LightningEnvironment):
    """Provides a `Topology` to Lightning, which would otherwise parse the environment variables itself."""

    def __init__(self, topology: Topology):
        super().__init__()
        self.topology = topology

    @property
    def creates_processes_externally(self) -> bool:
        return True

    @property
    def main_address(self) -> str:
        return self.topology.address

    @property
    def main_port(self) -> int:
        return self.topology.port

    def world_size(self) -> int:
        return self.topology.world_size

    def global_rank(self) -> int:
        return self.topology.rank

    def local_rank(self) -> int:
        return self.topology.local_rank

    def node_rank(self) -> int:
        return self.topology.rank // self.topology.processes_per_node

    def teardown(self) -> None:
        """The base class deletes WORLD_SIZE, which belongs to the launcher."""


class UnwrappedDDPStrategy(DDPStrategy):
    """A process group without DistributedDataParallel, whose autograd hooks do not run when a CUDA graph is replayed.

    `FlowTraining` averages its gradient itself.
    """

    def __init__(self) -> None:
        super().__init__(timeout=_COLLECTIVE_TIMEOUT)

    def configure_ddp(self) -> None:
        assert self.model is not None
        for tensor in self.model.state_dict().values():
            torch.distributed.broadcast(tensor, 0)
