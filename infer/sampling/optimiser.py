"""AdamW on one tensor.

torch.optim.AdamW imports torch._dynamo at its first use. That takes 1.5 s, half as long as a typical exact analysis.
"""

import math
import time
from collections.abc import Callable

import torch
from torch import Tensor


@torch.enable_grad()
def minimise_loss(
    compute_loss: Callable[[Tensor], Tensor],
    initial_values: Tensor,
    step_count: int,
    learning_rate: float,
    moment_rates: tuple[float, float],
    weight_decay: float = 0.0,
    deadline: float = math.inf,
) -> Tensor:
    """The values after `step_count` steps, or once `time.monotonic` passes `deadline`.

    The learning rate decays linearly to 0. `moment_rates` is (1 - beta_1, 1 - beta_2).
    """
    values, mean, square = initial_values, torch.zeros_like(initial_values), torch.zeros_like(initial_values)
    for step in range(1, step_count + 1):
        values = values.detach().requires_grad_()
        [gradient] = torch.autograd.grad(compute_loss(values), values)
        mean, square = mean.lerp(gradient, moment_rates[0]), square.lerp(gradient.square(), moment_rates[1])
        mean_correction, square_correction = (1 - (1 - rate) ** step for rate in moment_rates)
        direction = (mean / mean_correction / ((square / square_correction).sqrt() + 1e-8)).nan_to_num()
        step_size = learning_rate * (1 - (step - 1) / step_count)
        values = values.detach() - step_size * direction.add_(values.detach(), alpha=weight_decay)
        if time.monotonic() > deadline:
            break
    return values
