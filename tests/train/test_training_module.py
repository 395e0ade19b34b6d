import math

import pytest
import torch
from training_runs import TINY, link_shards

import chirpsift
from chirpsift.train import job
from chirpsift.train.module import FlowTraining


def test_fit_with_non_finite_loss(run, tmp_path, monkeypatch):
    step = FlowTraining.training_step

    def step_with_nan_input(self, batch):
        if self.global_step == 13:
            batch.matrix[0] = math.nan
        return step(self, batch)

    monkeypatch.setattr(FlowTraining, "training_step", step_with_nan_input)
    with pytest.raises(chirpsift.InputError, match="finite at step 13"):
        job.fit_flow(TINY, link_shards(run, tmp_path))
    assert chirpsift.load(tmp_path).metadata.training["steps"] == 10
    assert torch.load(tmp_path / "state.ckpt")["global_step"] == 10
