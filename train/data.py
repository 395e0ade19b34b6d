"""Training batches from the shards. Batch n is the same in every run of a config, on any number of devices."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import lightning
import numpy as np
import torch
from torch import Tensor

from chirpsift.simulator.numerics import index_parameters
from chirpsift.train.features import Features
from chirpsift.train.shards import Shards
from chirpsift.train.simulation import Examples

_WINDOW_SHARD_COUNT = 8  # shards that are shuffled together
_ORDER_STREAM = 2
_CPU_BLOCK_SIZE, _GPU_BLOCK_SIZE = 4096, 131072  # examples whose features are computed together
_CACHE_FRACTION = 0.4  # of a GPU's memory, for shards


class Batches:
    """This rank's part of each batch, from index `first_batch`. `stage` is the number of earlier fits of the model.

    The batches are on `device`. They are `Features`, or with fit.calibrate the examples themselves.
    """

    def __init__(
        self,
        shards: Shards,
        first_batch: int,
        stage: int = 0,
        rank: int = 0,
        world_size: int = 1,
        device: torch.device | str = "cpu",
    ):
        self.shards, self.first_batch, self.stage = shards, first_batch, stage
        self.device = torch.device(device)
        self.columns, self.batch_size = slice(rank, None, world_size), shards.config.batch_size // world_size
        self.is_cuda = self.device.type == "cuda"
        self.cache: dict[int, Examples] = {}
        self.free_cache_bytes = _CACHE_FRACTION * torch.cuda.mem_get_info(self.device)[0] if self.is_cuda else 0

    def __iter__(self) -> Iterator[Features | Examples]:
        blocks = self.iterate_blocks()
        if self.shards.config.fit.calibrate:
            for examples, skip_count in blocks:
                starts = range(0, len(examples["snr"]), self.batch_size)[skip_count:]
                yield from (index_parameters(examples, slice(start, start + self.batch_size)) for start in starts)
            return
        computed = ((Features.compute(examples), skip_count) for examples, skip_count in blocks)
        for features, skip_count in self._prefetch_blocks(computed) if self.is_cuda else computed:
            yield from features.split(self.batch_size)[skip_count:]

    def iterate_blocks(self) -> Iterator[tuple[Examples, int]]:
        """Yield the examples of several consecutive batches, and how many of those batches precede `first_batch`."""
        batches_per_block = max((_GPU_BLOCK_SIZE if self.is_cuda else _CPU_BLOCK_SIZE) // self.batch_size, 1)
        skip_count = self.first_batch
        for shard_indices, batch_rows in self._iterate_windows():
            if skip_count >= len(batch_rows):
                skip_count -= len(batch_rows)
                continue
            window = _concatenate_examples([self._load_shard(int(index)) for index in shard_indices])
            for block_rows in batch_rows.to(self.device).split(batches_per_block):
                if skip_count < len(block_rows):
                    yield index_parameters(window, block_rows.flatten()), skip_count
                skip_count = max(skip_count - len(block_rows), 0)

    def _iterate_windows(self) -> Iterator[tuple[np.ndarray, Tensor]]:
        """Shard indices, and the rows of their concatenation that make each batch."""
        config = self.shards.config
        for epoch in range(config.fit.steps):
            rng = np.random.default_rng([config.seed, _ORDER_STREAM + self.stage, epoch])
            order = rng.permutation(config.simulation.shards)
            for indices in np.array_split(order, -(-len(order) // _WINDOW_SHARD_COUNT)):
                rows = torch.from_numpy(rng.permutation(len(indices) * config.simulation.shard_size))
                used_count = len(rows) // config.batch_size * config.batch_size
                yield indices, rows[:used_count].view(-1, config.batch_size)[:, self.columns]

    def _load_shard(self, index: int) -> Examples:
        if index in self.cache:
            return self.cache[index]
        examples = {name: values.to(self.device) for name, values in self.shards.read_shard(index).items()}
        self.free_cache_bytes -= sum(values.nbytes for values in examples.values())
        if self.free_cache_bytes > 0:
            self.cache[index] = examples
        return examples

    def _prefetch_blocks(self, blocks: Iterator[tuple[Features, int]]) -> Iterator[tuple[Features, int]]:
        """Compute the next block on another thread and CUDA stream, while the steps consume this one."""
        stream = torch.cuda.Stream(self.device)

        def compute_next_block() -> tuple[Features, int] | None:
            with torch.cuda.stream(stream):
                block = next(blocks, None)
            stream.synchronize()
            return block

        with ThreadPoolExecutor(1, initializer=torch.cuda.set_device, initargs=(stream.device,)) as executor:
            future = executor.submit(compute_next_block)
            while block := future.result():
                future = executor.submit(compute_next_block)
                block[0].matrix.record_stream(torch.cuda.current_stream())  # queued steps read it after it is freed
                yield block


def _concatenate_examples(parts: list[Examples]) -> Examples:
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


class ShardData(lightning.LightningDataModule):
    def __init__(self, shards: Shards, stage: int):
        super().__init__()
        self.shards, self.stage = shards, stage

    def train_dataloader(self) -> Batches:
        trainer = self.trainer
        assert trainer is not None
        rank, world_size, device = trainer.global_rank, trainer.world_size, trainer.strategy.root_device
        return Batches(self.shards, trainer.global_step, self.stage, rank, world_size, device)
