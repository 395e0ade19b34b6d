import itertools
import os
import signal
import subprocess
import sys
import time
from contextlib import closing

import psutil
import pytest

from chirpsift.errors import InputError, JobError
from chirpsift.parallel import ProcessPool, count_available_cores, map_in_processes, map_on_dask


def sleep_and_return(seconds):
    time.sleep(seconds)
    return seconds


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("fork", [True, False])
def test_pool_map_order_and_persistence(fork):
    with ProcessPool(lambda job: (time.sleep(job), job, os.getpid()), 1024, fork) as pool:
        outputs = pool.map([0.2, 0.0, 0.01]) + pool.map([0.0] * 20)
    assert [output[1] for output in outputs] == [0.2, 0.0, 0.01] + [0.0] * 20
    pids = {output[2] for output in outputs}
    assert os.getpid() not in pids and len(pids) <= count_available_cores()
    assert not any(map(psutil.pid_exists, pids))


@pytest.mark.parametrize(("oversubscribe", "expected"), [(False, 1), (True, 3)])
def test_pool_on_one_core(oversubscribe, expected, monkeypatch):
    monkeypatch.setattr("chirpsift.parallel.count_available_cores", lambda: 1)
    with ProcessPool(lambda _: os.getpid(), 3, oversubscribe=oversubscribe) as pool:
        assert len(set(pool.map(range(3)))) == expected


def test_pool_with_failing_job():
    def raise_input_error(job):
        raise InputError(f"job {job}")

    with ProcessPool(raise_input_error, 1) as pool, pytest.raises(InputError, match=r"^job 7$"):
        pool.map([7])


def test_pool_with_killed_worker():
    with ProcessPool(signal.raise_signal, 1) as pool, pytest.raises(JobError, match="killed by signal 9"):
        pool.map([signal.SIGKILL])


def test_pool_after_deadline():
    with ProcessPool(sleep_and_return, 2) as pool:
        with pytest.raises(TimeoutError):
            pool.map([600, 600], deadline=time.monotonic() + 0.05)
        assert pool.map([0.01, 0]) == [0.01, 0]


@pytest.mark.parametrize(("number", "fork"), [(signal.SIGTERM, True), (signal.SIGKILL, True), (signal.SIGKILL, False)])
def test_pool_workers_exit_with_parent(number, fork):
    script = f"""
import os, time
from chirpsift.parallel import ProcessPool
ProcessPool(lambda _: (print(os.getpid(), flush=True), time.sleep(60)), 1, {fork}).map([0])
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as parent:
        worker_pid = int(parent.stdout.readline())
        parent.send_signal(number)
    deadline = time.monotonic() + 10
    while is_running(worker_pid) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not is_running(worker_pid)


def test_map_in_processes_with_endless_jobs():
    jobs = itertools.count()
    with closing(map_in_processes(str, jobs, 1)) as outputs:
        assert list(itertools.islice(outputs, 5)) == list("01234")
    assert next(jobs) == 6


def test_map_on_dask_with_endless_jobs():
    distributed = pytest.importorskip("distributed")
    jobs = itertools.count()
    options = {"n_workers": 1, "threads_per_worker": 1, "processes": False, "dashboard_address": None}
    with distributed.LocalCluster(**options) as cluster:
        assert sorted(map_on_dask(abs, [-1, -2], cluster.scheduler_address)) == [1, 2]
        with closing(map_on_dask(abs, jobs, cluster.scheduler_address)) as outputs:
            assert len(set(itertools.islice(outputs, 3))) == 3
    assert next(jobs) == 256 + 2


def test_map_in_processes_after_autograd_with_accelerator(tmp_path):
    """torch's Python backend registers one device, so autograd starts a device thread as it does for a GPU."""
    (tmp_path / "script.py").write_text("""
import os, torch
from chirpsift.parallel import ProcessPool, map_in_processes
print("imported")

class Cube:
    def __call__(self, value):
        x = torch.tensor(value, requires_grad=True)
        return float(torch.autograd.grad(x**3, x)[0])

torch.utils.backend_registration._setup_privateuseone_for_python_backend()
Cube()(1.0)
try:
    with ProcessPool(Cube(), 1, fork=True) as pool:
        pool.map([2.0])
except RuntimeError as error:
    print("fork" in str(error))
print(list(map_in_processes(Cube(), [2.0, 3.0], 1)), flush=True)
os._exit(0)  # the Python backend's device thread cannot shut down
""")
    output = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True, timeout=120)
    assert output.stdout.splitlines() == ["imported", "True", "[12.0, 27.0]"], output.stderr
