from dataclasses import replace

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from training_runs import TINY

import chirpsift
from chirpsift.infer.network.checkpoint import MODEL_DOMAIN
from chirpsift.infer.network.flow import prepare_events
from chirpsift.train.checks import compute_losses
from chirpsift.train.features import Features, unpack_examples
from chirpsift.train.shards import HELD_OUT, Shards
from chirpsift.train.simulation import ExampleSource


def test_log_prob_with_mixed_precision(model):
    examples = ExampleSource(TINY.simulation, model.checkpoint.bank).simulate_examples(64, np.random.default_rng(0))
    features = Features.compute(examples)
    full, mixed = (
        features.compute_log_prob(model.checkpoint.flow, mixed_precision).mean(1).sum()
        for mixed_precision in (False, True)
    )
    assert 0 < abs(full - mixed) < 0.05


def test_features_match_posterior_terms(run, model):
    examples = Shards(TINY, run / "shards").read_shard(0)
    expected = -torch.stack(list(compute_losses(model.checkpoint.flow, examples).values()))
    batches = Features.compute(examples).split(64)
    actual = torch.cat([batch.compute_log_prob(model.checkpoint.flow, False) for batch in batches], 1)
    torch.testing.assert_close(actual, expected, atol=2e-3, rtol=1e-4)


def test_training_step_without_host_transfers(run):
    """A meta tensor has no values to read, and a copy from the host appears as an operator with a CPU operand."""
    host_operators = []

    class HostOperandRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            operands = [value for value in tree_leaves((args, kwargs)) if isinstance(value, torch.Tensor)]
            host_operators.extend(operator for value in operands if not value.is_meta)
            return operator(*args, **(kwargs or {}))

    features = Features.compute(Shards(TINY, run / "shards").read_shard(HELD_OUT))
    features, flow = replace(features, matrix=features.matrix.to("meta")), chirpsift.load(run).checkpoint.flow
    flow.to("meta").requires_grad_()
    with HostOperandRecorder():
        features.compute_log_prob(flow, False).sum().backward()
    assert host_operators == []
    assert all(parameter.grad is not None for parameter in flow.parameters())


def test_features_on_another_device_match_kernels(run):
    """A GPU's features are computed by torch, as are those of a meta tensor and of one that requires a gradient."""
    examples = Shards(TINY, run / "shards").read_shard(HELD_OUT)
    expected = Features.compute(examples)
    on_device = Features.compute({name: values.to("meta") for name, values in examples.items()})
    assert (on_device.matrix.is_meta, on_device.matrix.shape) == (True, expected.matrix.shape)
    events, features = prepare_events(unpack_examples(examples)[0], MODEL_DOMAIN)
    events.matrix.requires_grad_()
    inputs = features.compute_inputs(events).detach()
    torch.testing.assert_close(inputs, expected.matrix[: len(inputs)], atol=2e-3, rtol=1e-4)
