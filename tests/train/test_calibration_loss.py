import pytest
import torch
from training_runs import TINY

import chirpsift
from chirpsift.train import job
from chirpsift.train.calibration import estimate_brier_score, get_calibrated_conditioner
from chirpsift.train.config import TrainingConfig
from chirpsift.train.features import unpack_examples
from chirpsift.train.shards import HELD_OUT, Shards


def test_calibration_with_biased_distance(run, tmp_path):
    def compute_mean_rank(flow):
        summary, truth = unpack_examples(Shards(TINY, run / "shards").read_shard(HELD_OUT))
        samples = flow(summary).sample_coordinates([50], torch.Generator().manual_seed(0))
        return float((samples["ln_distance"] < truth["ln_distance"]).float().mean())

    biased = chirpsift.load(run).checkpoint
    get_calibrated_conditioner(biased.flow).body[-1].bias.view(3, -1)[1] += 1.5  # the components' shifts
    biased.save(tmp_path / "biased.safetensors")
    values = TINY.model_dump(include={"seed", "simulation"}) | {"start_from": str(tmp_path / "biased.safetensors")}
    fit = {"steps": 120, "batch_size": 64, "learning_rate": 0.02, "calibrate": True}
    config = TrainingConfig.parse(values | {"fit": fit, "run": {"scored_events": 0}}, "test")
    job.simulate_shards(config, tmp_path, workers=1)
    calibrated = chirpsift.load(job.fit_flow(config, tmp_path)).checkpoint.flow
    assert compute_mean_rank(biased.flow) < 0.4
    assert compute_mean_rank(calibrated) == pytest.approx(0.5, abs=0.07)
    changed_names = [
        name for name, value in calibrated.state_dict().items() if not value.equal(biased.flow.state_dict()[name])
    ]
    assert {name.split(".")[1] for name in changed_names} == {"ln_distance"}


def test_estimate_brier_score_with_known_marginal():
    generator = torch.Generator().manual_seed(0)
    marginals = torch.tensor([0.2, 0.5, 0.7])[:, None, None]
    probabilities = marginals + 0.4 * (torch.rand(3, 6, 40000, generator=generator) - 0.5)
    outcomes = torch.rand(3, 40000, generator=generator) < marginals[:, 0]
    expected = float((marginals * (1 - marginals)).mean())
    assert float(estimate_brier_score(probabilities, outcomes)) == pytest.approx(expected, abs=0.002)
