import time

import numpy as np
import torch

from chirpsift.infer.sampling.deadline import compute_rows_until


def test_compute_rows_until_with_and_without_time():
    rows = torch.arange(250)
    assert torch.equal(compute_rows_until(rows.__getitem__, 250, np.inf), rows)
    assert torch.equal(compute_rows_until(rows.__getitem__, 250, time.monotonic()), rows[:2])
