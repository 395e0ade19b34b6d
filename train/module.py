"""The Lightning module: maximum likelihood of the true values under the flow."""

from dataclasses import replace
from typing import Any

import lightning
import numpy as np
import torch
from torch import Tensor

from chirpsift.errors import InputError
from chirpsift.infer.network.flow import Flow
from chirpsift.memory import configure_allocator
from chirpsift.train.calibration import compute_calibration_loss, get_calibrated_conditioner
from chirpsift.train.config import FitSettings
from chirpsift.train.cuda_graph import CapturedFunction
from chirpsift.train.features import Features, unpack_examples
from chirpsift.train.simulation import Examples

_MAX_GRADIENT_NORM = 10.0
_CALIBRATION_STREAM = 1000


class DivergedError(InputError):
    """The loss or its gradient is not finite."""


class FlowTraining(lightning.LightningModule):
    """`training_step` computes the gradient too, into one flat buffer, and does not wait for the device."""

    def __init__(self, flow: Flow, settings: FitSettings, seed: int = 0):
        super().__init__()
        self.flow, self.settings, self.seed = flow.requires_grad_(not settings.calibrate), settings, seed
        get_calibrated_conditioner(flow).requires_grad_()
        self.captured_step: CapturedFunction | None = None

    def setup(self, stage: str) -> None:
        configure_allocator()

    def on_train_start(self) -> None:
        self.fitted_parameters = [parameter for parameter in self.flow.parameters() if parameter.requires_grad]
        sizes = [parameter.numel() for parameter in self.fitted_parameters]
        self.gradient = torch.zeros(sum(sizes), device=self.device)
        for parameter, view in zip(self.fitted_parameters, self.gradient.split(sizes), strict=True):
            parameter.grad = view.view_as(parameter)
        self.is_finite = torch.tensor(True, device=self.device)
        self.finite_step_count = torch.tensor(self.global_step, device=self.device)

    def training_step(self, batch: Features | Examples) -> Tensor:
        loss, gradient = self._compute_gradient(batch)
        gradient = self.trainer.strategy.reduce(gradient)  # the mean over the ranks
        norm = gradient.square().sum().sqrt()
        torch.mul(gradient, (_MAX_GRADIENT_NORM / norm).clamp(max=1), out=self.gradient)
        self.is_finite &= norm.isfinite()
        self.finite_step_count += self.is_finite
        return loss

    def check_finite(self) -> None:
        """Raise DivergedError if any step so far had a non-finite gradient. Waits for the device."""
        if not self.is_finite:
            raise DivergedError(f"The loss or its gradient is not finite at step {int(self.finite_step_count)}.")

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Prevent a diverged state from replacing the saved one."""
        self.check_finite()

    def _compute_gradient(self, batch: Features | Examples) -> tuple[Tensor, ...]:
        if not isinstance(batch, Features):
            entropy = [self.seed, _CALIBRATION_STREAM, self.global_step, self.global_rank]
            generator = torch.Generator().manual_seed(int(np.random.default_rng(entropy).integers(2**63)))
            return self._differentiate_loss(compute_calibration_loss(self.flow, *unpack_examples(batch), generator))

        def evaluate_batch(matrix: Tensor) -> tuple[Tensor, Tensor]:
            log_prob = replace(batch, matrix=matrix).compute_log_prob(self.flow, self.settings.mixed_precision)
            return self._differentiate_loss(-log_prob.mean(1).sum())

        if self.device.type != "cuda":
            return evaluate_batch(batch.matrix)
        self.captured_step = self.captured_step or CapturedFunction(evaluate_batch, batch.matrix)
        return self.captured_step(batch.matrix)

    def _differentiate_loss(self, loss: Tensor) -> tuple[Tensor, Tensor]:
        gradients = torch.autograd.grad(loss, self.fitted_parameters)
        return loss.detach(), torch.cat([gradient.flatten() for gradient in gradients])

    def backward(self, *_: Any, **__: Any) -> None:
        """A no-op: `training_step` computes the gradient."""

    def optimizer_zero_grad(self, *_: Any, **__: Any) -> None:
        """A no-op: `training_step` overwrites the gradient."""

    def transfer_batch_to_device(self, batch: Any, *_: Any, **__: Any) -> Any:
        """A no-op: `Batches` yields tensors on the device."""
        return batch

    def configure_optimizers(self) -> Any:
        steps = self.settings.steps
        groups: list[dict[str, Any]] = [
            {"params": [p for p in self.flow.parameters() if p.ndim == 2]},
            {"params": [p for p in self.flow.parameters() if p.ndim != 2], "weight_decay": 0},
        ]
        rate, decay = self.settings.learning_rate, self.settings.weight_decay
        optimizer = torch.optim.AdamW(groups, rate, (0.9, 0.99), weight_decay=decay, fused=True)

        def compute_rate_factor(step: int) -> float:
            """A linear warm-up, a constant rate, and a linear decay to 0 over the last 70% of the steps."""
            return min((step + 1) / min(100, 0.1 * steps), 1, (1 - step / steps) / 0.7)

        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, compute_rate_factor)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}
