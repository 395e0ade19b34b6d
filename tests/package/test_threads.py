import numba
import torch

from chirpsift import threads
from chirpsift.compilation import COMPILATION_TASK, report_compilation
from chirpsift.parallel import ProcessPool


def test_limit_library_threads_restores_settings(monkeypatch):
    monkeypatch.setattr(threads, "count_available_cores", lambda: 4)
    torch.set_num_threads(3)
    try:
        with threads.limit_library_threads(), ProcessPool(lambda _: threads.count_threads(), 1) as pool:
            assert (torch.get_num_threads(), threads.count_threads(), threads.count_threads(2)) == (1, 3, 2)
            assert pool.map([None]) == [1]
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(1)


def test_report_compilation_repeats_last_report():
    reports, kernel = [], numba.njit(lambda x: x + 1)
    with report_compilation(lambda *report: reports.append(report), "Starting") as progress:
        progress("Sampling", 0.5)
        kernel(1)
        report_count = len(reports)
        kernel(2)
    assert reports[0] == reports[-1] == ("Sampling", 0.5)
    assert reports[1][0] == COMPILATION_TASK
    assert len(reports) == report_count
