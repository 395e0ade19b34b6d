import numpy as np
import pytest
import torch
from scipy import stats

from chirpsift.simulator.data.grid import COARSE_GRID, coarsen_data, get_segment_grid
from chirpsift.simulator.injection.noise import sample_white_noise


@pytest.mark.parametrize("duration", [8.0, 12.0])
def test_coarsen_data_with_white_noise(duration, rng):
    grid = get_segment_grid(duration)
    low = round((64 - 20) * duration)
    projection = torch.from_numpy(coarsen_data(grid, np.eye(low, len(grid.frequencies), dtype=complex))[:, :160])
    torch.testing.assert_close(projection.mH @ projection, torch.eye(160, dtype=torch.cfloat))
    coarse = coarsen_data(grid, sample_white_noise((40, len(grid.frequencies)), rng).numpy())
    assert coarse.shape[-1] == len(COARSE_GRID.frequencies)
    assert stats.kstest(coarse.view(np.float32).ravel(), "norm").pvalue > 1e-3
