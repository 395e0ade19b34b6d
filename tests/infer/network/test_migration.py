import pytest
import torch
from training_runs import TINY

from chirpsift.train.features import unpack_examples
from chirpsift.train.simulation import ExampleSource


def test_expand_flow_preserves_density_and_trains_new_units(model, rng):
    checkpoint, sizes = model.checkpoint, model.metadata.flow
    summary, truth = unpack_examples(ExampleSource(TINY.simulation, checkpoint.bank).simulate_examples(16, rng))
    larger = sizes.model_copy(update={"blocks": sizes.blocks + 2, "large": sizes.large + 9, "small": sizes.small + 4})
    flow = checkpoint.expand_flow(larger, seed=0)
    terms = flow(summary).compute_log_prob_terms(truth)
    torch.testing.assert_close(terms, checkpoint.flow(summary).compute_log_prob_terms(truth), atol=1e-3, rtol=0)
    sum(terms.values()).sum().backward()
    assert flow.get_conditioner("delay").body[-1].weight.grad[:, sizes.large :].abs().amax(0).min() > 0
    assert flow.embed[larger.blocks][3].weight.grad.abs().max() > 0


def test_get_flow_settings_with_smaller_network(model):
    with pytest.raises(ValueError, match=r"flow\.embedding=48, but start_from has 256"):
        TINY.get_flow_settings(model.metadata.flow)
