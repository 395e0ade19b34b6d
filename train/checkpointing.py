"""The callback that saves the training state, and stops the fit after a signal."""

import signal
import threading
import time
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from chirpsift.train.config import RunSettings
from chirpsift.train.state import STATE_FILE

_REDUCTION_INTERVAL = 10  # steps between the ranks' collective decisions to save or stop
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


class StateCheckpoint(ModelCheckpoint):
    """Saves the state every run.check_every steps, every run.save_every seconds, at the last step and after a signal.

    A signal also stops the fit, and the caller must then act on `stop_signal`.
    """

    def __init__(self, run: RunSettings, output_directory: Path):
        # train_time_interval excludes every_n_train_steps, and broadcasts at every step, which waits for the device.
        super().__init__(
            output_directory, Path(STATE_FILE).stem, every_n_train_steps=run.check_every, enable_version_counter=False
        )
        self.run, self.state_path = run, output_directory / STATE_FILE
        self.received_signal = self.stop_signal = 0
        self.handled_signals = [number for number in _STOP_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]

    def state_dict(self) -> dict[str, Any]:
        """Empty: the base class stores absolute paths, which are wrong once the output directory has been moved."""
        return {}

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        super().on_train_start(trainer, module)
        # Lightning's SIGTERM handler exits with status 0 and saves nothing. Its teardown restores every handler.
        if threading.current_thread() is threading.main_thread():
            for number in self.handled_signals:
                signal.signal(number, self._record_signal)
        if trainer.received_sigterm:
            self.received_signal = signal.SIGTERM
        self.save_time = time.monotonic()

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, *arguments: Any) -> None:
        self.stop_signal, is_save_due = self._reduce_requests(trainer)
        if trainer.global_step % self.run.check_every == 0:
            super().on_train_batch_end(trainer, module, *arguments)
            self.save_time = time.monotonic()
        elif is_save_due or self.stop_signal or trainer.global_step == trainer.max_steps:
            trainer.save_checkpoint(self.state_path, weights_only=False)
            self.save_time = time.monotonic()
        trainer.should_stop = bool(self.stop_signal)

    def _record_signal(self, number: int, frame: FrameType | None) -> None:
        self.received_signal = number

    def _reduce_requests(self, trainer: Trainer) -> tuple[int, bool]:
        """Return the signal that any rank has received, or 0, and whether run.save_every has elapsed on any rank."""
        requests = [int(self.received_signal), int(time.monotonic() > self.save_time + self.run.save_every)]
        if trainer.world_size > 1:
            if trainer.global_step % _REDUCTION_INTERVAL:
                return 0, False
            local_requests = torch.tensor(requests).to(trainer.strategy.root_device)
            requests = trainer.strategy.reduce(local_requests, None, "max").tolist()
        return requests[0], bool(requests[1])
