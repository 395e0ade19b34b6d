"""The batch path of `Model.infer_batch`, of event tables and of P-P campaigns."""

import functools
import itertools
from collections.abc import Callable, Generator, Iterable
from typing import TypeVar

from chirpsift import parallel
from chirpsift.parallel import CAN_FORK, ProcessPool, count_available_cores
from chirpsift.progress import Progress, ignore_progress
from chirpsift.threads import limit_library_threads

Job = TypeVar("Job")
Output = TypeVar("Output")

_MIN_PARALLEL_JOB_COUNT = 4  # forking the workers takes as long as a few fast analyses


def map_analyses(
    analyse: Callable[[Job, Progress], Output],
    jobs: Iterable[Job],
    worker_count: int | None,
    progress: Progress = ignore_progress,
    has_loaded_kernels: bool = False,
) -> Generator[tuple[int, Output], None, None]:
    """Yield each job's index and output, in order of completion. `jobs` is consumed lazily.

    Unless `has_loaded_kernels`, this process runs the first job, which loads or compiles them, and all of a small
    batch. Forked workers inherit the kernels and `analyse`. They report no progress, and must not use autograd,
    so exact analyses need `worker_count=1`.
    """
    pending, worker_count = iter(jobs), min(worker_count or count_available_cores(), count_available_cores())
    first_index = 0
    if not has_loaded_kernels:
        leading = list(itertools.islice(pending, _MIN_PARALLEL_JOB_COUNT))
        is_parallel = CAN_FORK and worker_count > 1 and len(leading) == _MIN_PARALLEL_JOB_COUNT
        pending = itertools.chain(leading, pending)
        for job in itertools.islice(pending, 1 if is_parallel else None):
            with limit_library_threads():
                output = analyse(job, progress)
            yield first_index, output
            first_index += 1
    run_job = functools.partial(parallel.call_on_one_core, lambda job: analyse(job, ignore_progress))
    with ProcessPool(run_job, worker_count) as pool:
        for index, output in pool.map_unordered(pending):
            yield first_index + index, output
