"""A small neural network that regresses ln L on the values evaluated so far.

A density fit learns only from the few points that have large weights. A regression learns from every value.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from chirpsift.infer.sampling.optimiser import minimise_loss
from chirpsift.infer.sampling.proposals import Points
from chirpsift.infer.sampling.weights import truncate_importance_weights
from chirpsift.types import Array

FeatureFunction = Callable[[Points], tuple[list[Array], Array]]
"""Returns groups of features, each (n, k); and a baseline for ln L, (n,), to which the network's output is added.

Group 0 may have narrow degeneracies, which whitening resolves. Group 1 has the other features of every point. Each
later group is optional, with NaN in the rows of points that lack it.
"""

_HIDDEN_SIZE, _HIDDEN_LAYER_COUNT, _BATCH_SIZE = 64, 3, 256
_LEARNING_RATE, _MOMENT_RATES, _WEIGHT_DECAY = 0.012, (0.1, 0.02), 0.3
_MIN_STEP_COUNT, _MAX_STEP_COUNT = 600, 4000
_MIN_OUTPUT, _MAX_OUTPUT = -60.0, 10.0  # ln L less the baseline and the offset
_LINEAR_RANGE = 6.0  # of the output: larger values are compressed in the loss
_LOSS_ASYMMETRY = 0.6  # penalises an underestimate, which gives a large weight, more than an overestimate
_REGULARISATION = 0.01  # added to the eigenvalues of a group's correlation matrix
_COLLINEAR_REGULARISATION = 1.0  # for group 1, many of whose features are nearly collinear
_OPTIONAL_GROUP_SCALE = 0.5  # the baseline has most of those groups' effect


@dataclass(frozen=True)
class _Whitening:
    mean: Array
    matrix: Array

    @classmethod
    def from_features(cls, x: Array, weight: Array, regularisation: float) -> "_Whitening":
        """Regularised ZCA whitening. With under 10 rows per feature, it discards the features."""
        rows = ~np.isnan(x[:, 0]) & (weight > 0)
        if rows.sum() < 10 * x.shape[1]:
            return cls(np.zeros(x.shape[1]), np.zeros((x.shape[1], 0)))
        x, weight = x[rows], truncate_importance_weights(weight[rows], 300)
        mean, covariance = np.average(x, 0, weight), np.cov(x.T, aweights=weight)
        scale = np.sqrt(np.diag(covariance)) + 1e-6
        eigenvalues, eigenvectors = np.linalg.eigh(covariance / scale / scale[:, None])
        gains = np.sqrt((1 + regularisation) / (eigenvalues + regularisation))
        return cls(mean, eigenvectors * gains @ eigenvectors.T / scale[:, None])

    def __call__(self, x: Array) -> Tensor:
        """The whitened features, and a last column that is 1 for the points that lack the group."""
        whitened = np.concatenate([(x - self.mean) @ self.matrix, np.isnan(x[:, :1])], 1, dtype=np.float32)
        return torch.from_numpy(whitened).nan_to_num_(0)


@dataclass(frozen=True)
class LikelihoodSurrogate:
    compute_features: FeatureFunction
    whitenings: Sequence[_Whitening]  # one per group
    offset: float = 0.0  # ln L less the baseline, near the maximum of ln L
    parameters: Tensor | None = None  # None until `fit_values`

    @classmethod
    def from_points(cls, compute_features: FeatureFunction, points: Points, weight: Array) -> "LikelihoodSurrogate":
        """An untrained surrogate whose inputs are whitened for the weighted points."""
        whitenings = [
            _Whitening.from_features(x, weight, _COLLINEAR_REGULARISATION if i == 1 else _REGULARISATION)
            for i, x in enumerate(compute_features(points)[0])
        ]
        return cls(compute_features, whitenings)

    def _compute_inputs(self, points: Points) -> tuple[Tensor, Array]:
        """The network's inputs, and the baseline."""
        groups, baseline = self.compute_features(points)
        columns = [
            whiten(x) * (1 if i < 2 else _OPTIONAL_GROUP_SCALE)
            for i, (whiten, x) in enumerate(zip(self.whitenings, groups, strict=True))
        ]
        return _compress_range(torch.cat(columns, 1), 3), baseline

    def fit_values(
        self, points: Points, log_likelihood: Array, rng: np.random.Generator, deadline: float = np.inf
    ) -> "LikelihoodSurrogate":
        """A copy trained on the finite values of `log_likelihood`."""
        rows = np.flatnonzero(np.isfinite(log_likelihood))
        inputs, baseline = self._compute_inputs(points.take(rows))
        values = log_likelihood[rows] - baseline
        offset = float(np.quantile(values[log_likelihood[rows] >= np.quantile(log_likelihood[rows], 0.95)], 0.9))
        targets = torch.from_numpy(values - offset).float().clamp(_MIN_OUTPUT, _MAX_OUTPUT)
        # The output is irrelevant where the baseline alone excludes a point.
        training_rows = np.flatnonzero(baseline + offset > log_likelihood.max() + _MIN_OUTPUT / 2)
        inputs, targets = inputs[training_rows], _compress_range(targets, _LINEAR_RANGE)[training_rows]

        def compute_loss(parameters: Tensor) -> Tensor:
            batch = torch.from_numpy(rng.integers(len(training_rows), size=_BATCH_SIZE))
            error = targets[batch] - _compress_range(_evaluate_network(parameters, inputs[batch]), _LINEAR_RANGE)
            return ((error.square() + 1).sqrt() + _LOSS_ASYMMETRY * error).mean()

        start = _initialise_parameters(inputs.shape[1], rng)
        step_count = int(np.clip(len(training_rows) / 10, _MIN_STEP_COUNT, _MAX_STEP_COUNT))
        result = minimise_loss(compute_loss, start, step_count, _LEARNING_RATE, _MOMENT_RATES, _WEIGHT_DECAY, deadline)
        return replace(self, offset=offset, parameters=result)

    def __call__(self, points: Points) -> Array:
        assert self.parameters is not None
        inputs, baseline = self._compute_inputs(points)
        output = _evaluate_network(self.parameters, inputs).clamp(2 * _MIN_OUTPUT, _MAX_OUTPUT)
        return output.numpy() + (baseline + self.offset)


def _compress_range(x: Tensor, scale: float) -> Tensor:
    """Linear for |x| below about `scale`, and a square root beyond."""
    return x * (1 + (x / scale).square()).rsqrt().sqrt()


def _get_layer_shapes(input_size: int) -> list[tuple[int, int]]:
    return list(pairwise([input_size, *[_HIDDEN_SIZE] * _HIDDEN_LAYER_COUNT, 1]))


def _initialise_parameters(input_size: int, rng: np.random.Generator) -> Tensor:
    """Each layer's LeCun-normal weights and zero biases, in one vector."""
    layers = [
        np.append(rng.normal(0, fan_in**-0.5, fan_in * fan_out), np.zeros(fan_out))
        for fan_in, fan_out in _get_layer_shapes(input_size)
    ]
    return torch.from_numpy(np.concatenate(layers)).float()


def _evaluate_network(parameters: Tensor, hidden: Tensor) -> Tensor:
    """A multilayer perceptron with skip connections, which zuko.nn.MLP lacks.

    The same network from zuko's layers, called on this parameter vector, trains about 25% more slowly.
    """
    shapes = _get_layer_shapes(hidden.shape[1])
    tensors = parameters.split([size for fan_in, fan_out in shapes for size in (fan_in * fan_out, fan_out)])
    for i, shape in enumerate(shapes):
        linear = torch.addmm(tensors[2 * i + 1], hidden, tensors[2 * i].view(shape))
        if i < _HIDDEN_LAYER_COUNT:
            hidden = torch.nn.functional.silu(linear) + hidden if i else torch.nn.functional.silu(linear)
    return 3 * linear[:, 0] - 4
