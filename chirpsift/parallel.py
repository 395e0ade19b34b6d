"""The process pool, and the job maps that run on it or on a Dask cluster.

The executors of the standard library cannot kill a busy worker, leave workers running if the parent is killed, and
import the user's script again in every worker that is not forked.
"""

import functools
import gc
import itertools
import json
import multiprocessing.connection
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, Generic, NoReturn, Self, TypeVar

from chirpsift.errors import InputError, JobError
from chirpsift.memory import configure_allocator

Job = TypeVar("Job")
Output = TypeVar("Output")

CAN_FORK = sys.platform == "linux"  # the system libraries of macOS are not fork-safe

_PARENT_POLL_INTERVAL = 0.2  # s
_WORKER_SIGNALS = {signal.SIGINT: signal.SIG_IGN, signal.SIGTERM: signal.SIG_DFL, signal.SIGHUP: signal.SIG_IGN}
_SPAWN_SCRIPT = (
    "import json, sys; sys.path[:], descriptor, parent_pid = json.loads(sys.argv[1]); "
    "from chirpsift.parallel import Connection, _run_worker; _run_worker(Connection(descriptor), parent_pid, None)"
)
_MIN_PENDING_DASK_JOBS = 256  # an adaptive cluster scales up by the number of pending jobs


def count_available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class ProcessPool(Generic[Job, Output]):
    """Persistent workers that call `function(job)`. Use it as a context manager: exiting kills the workers.

    Workers start on demand, up to `worker_count` and at most one per available core. Jobs that wait for each other
    need `oversubscribe`, which removes the second limit. With `fork`, workers start in milliseconds and inherit
    `function`. Otherwise each is a new interpreter, which does not import `__main__`.
    """

    def __init__(
        self, function: Callable[[Job], Output], worker_count: int, fork: bool = CAN_FORK, oversubscribe: bool = False
    ) -> None:
        self._function, self._fork = function, fork
        self._worker_count = worker_count if oversubscribe else min(worker_count, count_available_cores())
        self._pids: dict[Connection, int] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._kill_workers(list(self._pids))

    def map(self, jobs: Iterable[Job], deadline: float | None = None) -> list[Output]:
        """The outputs in the order of `jobs`."""
        outputs = dict(self.map_unordered(jobs, deadline))
        return [outputs[index] for index in range(len(outputs))]

    def map_unordered(self, jobs: Iterable[Job], deadline: float | None = None) -> Iterator[tuple[int, Output]]:
        """Yield (index of the job, output) on completion. A job is read from `jobs` only when a worker is idle.

        Raises the job's exception, JobError if a worker dies, or TimeoutError once time.monotonic() > `deadline`.
        Workers that are still busy are then killed, and the pool stays usable.
        """
        pending = enumerate(jobs)
        running: dict[Connection, int] = {}
        try:
            self._submit_jobs(pending, running)
            while running:
                timeout = None if deadline is None else deadline - time.monotonic()
                if not (ready := multiprocessing.connection.wait(list(running), timeout)):
                    raise TimeoutError(f"{len(running)} jobs were still running at the deadline.")
                connection = next(connection for connection in running if connection in ready)  # the oldest job
                output, index = self._receive_output(connection), running.pop(connection)
                self._submit_jobs(pending, running)
                yield index, output
        finally:
            self._kill_workers([connection for connection in running if connection in self._pids])

    def _submit_jobs(self, pending: Iterator[tuple[int, Job]], running: dict[Connection, int]) -> None:
        for index, job in itertools.islice(pending, self._worker_count - len(running)):
            connection = next((idle for idle in self._pids if idle not in running), None) or self._start_worker()
            running[connection] = index
            with suppress(ConnectionError):  # `_receive_output` reports the dead worker
                connection.send_bytes(_serialise(job, self._fork))

    def _receive_output(self, connection: Connection) -> Output:
        try:
            message = connection.recv_bytes()
        except (EOFError, OSError):
            [code] = self._kill_workers([connection])
            cause = f"was killed by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with {code}"
            advice = " If memory ran out, lower --workers." * (code == -signal.SIGKILL)
            raise JobError(f"A worker process {cause}.{advice}") from None
        output, worker_traceback = pickle.loads(message)
        if worker_traceback:
            raise output from RuntimeError(f"In a worker process:\n{worker_traceback}")
        return output

    def _start_worker(self) -> Connection:
        connection, worker_connection = multiprocessing.connection.Pipe()
        parent_pid = os.getpid()
        _flush_standard_streams()
        signal_mask = signal.pthread_sigmask(signal.SIG_BLOCK, _WORKER_SIGNALS)  # until the worker has its handlers
        try:
            if not self._fork:
                os.set_inheritable(worker_connection.fileno(), True)
                arguments = json.dumps([sys.path, worker_connection.fileno(), parent_pid], default=str)
                pid = os.posix_spawn(sys.executable, [sys.executable, "-P", "-c", _SPAWN_SCRIPT, arguments], os.environ)
            elif (pid := os.fork()) == 0:
                _run_worker(worker_connection, parent_pid, self._function)
            self._pids[connection] = pid
        finally:
            worker_connection.close()
            signal.pthread_sigmask(signal.SIG_SETMASK, signal_mask)
        if not self._fork:
            with suppress(ConnectionError):
                connection.send_bytes(_serialise(self._function, is_forked=False))
        return connection

    def _kill_workers(self, connections: list[Connection]) -> list[int]:
        """Kill and reap the workers of `connections`, and return their exit codes."""
        pids = [self._pids.pop(connection) for connection in connections]
        for connection, pid in zip(connections, pids, strict=True):
            os.kill(pid, signal.SIGKILL)
            connection.close()
        return [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids]


def _run_worker(connection: Connection, parent_pid: int, function: Callable | None) -> NoReturn:
    """Serve jobs until killed. A worker that was not forked receives `function` as its first message."""
    try:
        gc.freeze()  # collecting inherited objects would copy their pages
        for number, handler in _WORKER_SIGNALS.items():
            signal.signal(number, handler)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _WORKER_SIGNALS)
        threading.Thread(target=_exit_with_parent, args=(parent_pid,), daemon=True).start()
        is_forked = function is not None
        function = function or pickle.loads(connection.recv_bytes())
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
        while True:
            message = connection.recv_bytes()
            try:
                reply = _serialise((function(pickle.loads(message)), None), is_forked)
            except Exception as error:
                reply = _serialise((error, traceback.format_exc()), is_forked)
            _flush_standard_streams()
            connection.send_bytes(reply)
    except (EOFError, ConnectionError):
        pass  # the parent has exited
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _exit_with_parent(parent_pid: int) -> None:
    while os.getppid() == parent_pid:
        time.sleep(_PARENT_POLL_INTERVAL)
    os._exit(1)


def _serialise(value: Any, is_forked: bool) -> bytes:
    """Without a fork, classes of the user's script, such as a glitch model, must be pickled by value."""
    if is_forked:
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    import cloudpickle

    return cloudpickle.dumps(value)


def _flush_standard_streams() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, ValueError, OSError):  # absent or closed
            stream.flush()


def map_in_processes(
    function: Callable[[Job], Output], jobs: Iterable[Job], worker_count: int, oversubscribe: bool = False
) -> Generator[Output, None, None]:
    """Yield the outputs in order of completion, consuming `jobs` lazily. Jobs may use autograd and CUDA."""
    run_job = functools.partial(call_on_one_core, function)
    with ProcessPool(run_job, worker_count, _is_fork_safe(), oversubscribe) as pool:
        for _, output in pool.map_unordered(jobs):
            yield output


def _is_fork_safe() -> bool:
    """Whether autograd and CUDA work in a forked process.

    Where there is an accelerator, the first backward pass starts device threads, even for CPU tensors, and autograd
    then raises in every fork. torch does not expose that state, so a forked worker tests it.
    """
    import torch

    def probe_torch(_: None) -> bool:
        if torch.cuda._is_in_bad_fork():
            return False
        with torch.inference_mode(False), torch.enable_grad(), suppress(RuntimeError):
            torch.ones((), requires_grad=True).neg().backward()
            return True
        return False

    if not CAN_FORK or torch.cuda.is_initialized():
        return False
    with ProcessPool(probe_torch, 1) as pool:
        return pool.map([None])[0]


def map_on_dask(
    function: Callable[[Job], Output], jobs: Iterable[Job], scheduler: str
) -> Generator[Output, None, None]:
    """As `map_in_processes`, given a Dask scheduler's address or file. Its workers need no shared file system."""
    try:
        import distributed

        location = {"scheduler_file": scheduler} if os.path.isfile(scheduler) else {"address": scheduler}
        client = distributed.Client(**location, timeout=20, set_as_default=False)
    except ImportError:
        raise InputError("--scheduler needs Dask: pip install 'dask[distributed]'.") from None
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot connect to the Dask scheduler {scheduler}: {error}") from None
    with client:
        # As a task, the function can be recomputed for a worker that joins late or replaces a lost one.
        shared_function = client.submit(pickle.loads, _serialise(function, is_forked=False), pure=False)
        futures, pending = distributed.as_completed(loop=client.loop), iter(jobs)
        try:
            while True:
                limit = max(_MIN_PENDING_DASK_JOBS, 2 * sum(client.nthreads().values()))
                for job in itertools.islice(pending, max(limit - futures.count(), 0)):
                    futures.add(client.submit(call_on_one_core, shared_function, job, pure=False))
                if futures.is_empty():
                    return
                yield next(futures).result()
        except (distributed.KilledWorker, distributed.CancelledError, distributed.comm.CommClosedError) as error:
            raise JobError(f"The Dask cluster at {scheduler} lost a job: {error}") from None


def call_on_one_core(function: Callable[[Job], Output], job: Job) -> Output:
    """With one thread, rounding errors also do not depend on the number of cores."""
    import torch
    from threadpoolctl import threadpool_limits

    torch.set_num_threads(1)
    threadpool_limits(1)
    configure_allocator()
    return function(job)
