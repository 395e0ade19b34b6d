"""Parallel evaluation of the likelihood. It uses processes, because LAL holds the GIL."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from chirpsift.infer.likelihood.extrinsic_samples import ExtrinsicSamples
from chirpsift.infer.likelihood.integration_size import PROBE_COUNT, choose_integration_size, tune_integration_size
from chirpsift.infer.likelihood.joint import JointLikelihood
from chirpsift.infer.likelihood.marginalisation import IntegrationSize
from chirpsift.infer.sampling.deadline import allocate_time, is_past
from chirpsift.infer.sampling.proposals import Points
from chirpsift.infer.sampling.target import LikelihoodOutput
from chirpsift.parallel import CAN_FORK, ProcessPool
from chirpsift.types import Array

_CHUNK_SIZE = 250  # points that share one random stream, so results do not depend on the number of workers


class BatchCounts(NamedTuple):
    """Of one call of the likelihood, whose points all come from one proposal."""

    evaluated: int
    failed: int  # waveforms that LALSimulation could not generate


class _Chunk(NamedTuple):
    """The arguments of `JointLikelihood.__call__`."""

    points: Points
    size: IntegrationSize
    rng: np.random.Generator
    log_prior_proposal_ratio: Array | None
    deadline: float


def _evaluate_chunk(likelihood: JointLikelihood, chunk: _Chunk) -> LikelihoodOutput[ExtrinsicSamples]:
    if is_past(chunk.deadline):
        count = len(chunk.points.state)
        return LikelihoodOutput(np.full(count, np.nan), likelihood.build_zero_samples(count))
    return likelihood(*chunk)


@dataclass
class Evaluator:
    """A `JointLikelihood` with the signature that the sampler calls. It counts evaluations in `batches`."""

    likelihood: JointLikelihood
    size: IntegrationSize
    map_chunks: Callable[[list[_Chunk]], Iterable[LikelihoodOutput[ExtrinsicSamples]]]
    deadline: float
    batches: list[BatchCounts] = field(default_factory=list)

    def __call__(
        self, points: Points, rng: np.random.Generator, log_ratio: Array | None
    ) -> LikelihoodOutput[ExtrinsicSamples]:
        # A result needs some draws, so the first call runs even after the deadline.
        deadline = self.deadline if self.batches else allocate_time(self.deadline, 1)
        slices = [slice(i, i + _CHUNK_SIZE) for i in range(0, len(points.state), _CHUNK_SIZE)]
        chunks = [
            _Chunk(points.take(rows), self.size, stream, None if log_ratio is None else log_ratio[rows], deadline)
            for rows, stream in zip(slices, rng.spawn(len(slices)), strict=True)
        ]
        outputs = list(self.map_chunks(chunks))
        log_likelihood = np.concatenate([output.log_likelihood for output in outputs])
        samples = ExtrinsicSamples.concatenate([output.auxiliary for output in outputs])
        self.batches.append(BatchCounts(int((~np.isnan(log_likelihood)).sum()), int(samples.waveform_failed.sum())))
        return LikelihoodOutput(log_likelihood, samples)

    def tune_size(self, points: Points, weight: Array, rng: np.random.Generator) -> None:
        rows = rng.choice(len(weight), PROBE_COUNT, p=weight / weight.sum())
        self.size = tune_integration_size(self.likelihood, self.size, points.take(rows), rng, self.deadline)


@contextmanager
def open_evaluator(
    likelihood: JointLikelihood, snr: float, worker_count: int, deadline: float = math.inf
) -> Iterator[Evaluator]:
    """Workers are forked, to avoid import time. Where forking is unsafe, this process evaluates every chunk."""
    evaluate = partial(_evaluate_chunk, likelihood)
    with (
        threadpool_limits(1, "blas"),  # idle BLAS threads spin, and would starve the workers
        ProcessPool(evaluate, worker_count) if worker_count > 1 and CAN_FORK else nullcontext() as pool,
    ):
        map_chunks = pool.map if pool else partial(map, evaluate)
        yield Evaluator(likelihood, choose_integration_size(likelihood, snr), map_chunks, deadline)
