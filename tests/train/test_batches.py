import itertools

import torch
from training_runs import TINY

from chirpsift.train.data import Batches
from chirpsift.train.shards import Shards


def test_batches_cover_epoch_and_resume(run):
    shards = Shards(TINY, run / "shards")
    uninterrupted, resumed = (
        [batch.matrix.T for batch in itertools.islice(Batches(shards, n), 20 - n)] for n in (0, 11)
    )
    assert len(torch.cat(uninterrupted[:8]).unique(dim=0)) == 512
    assert not uninterrupted[8].equal(uninterrupted[0])
    assert torch.cat(resumed).equal(torch.cat(uninterrupted[11:]))
