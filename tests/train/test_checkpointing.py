import signal

import pytest
import torch
from training_runs import (
    TINY,
    link_shards,
    load_weights,
    read_state_step,
    run_train_command,
    send_signal_at_step,
    update_config,
)

import chirpsift
from chirpsift.train import job
from chirpsift.train.module import FlowTraining


def test_fit_resumes_after_exception(run, tmp_path, monkeypatch):
    step = FlowTraining.training_step

    def step_with_failure(self, examples):
        if self.global_step == 13:
            raise MemoryError
        return step(self, examples)

    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(FlowTraining, "training_step", step_with_failure)
        job.fit_flow(TINY, link_shards(run, tmp_path))
    steps = []
    monkeypatch.setattr(
        FlowTraining,
        "training_step",
        lambda self, examples: steps.append(self.global_step) or step(self, examples),
    )
    job.fit_flow(TINY, tmp_path)
    assert steps == list(range(10, 25))
    torch.testing.assert_close(
        *(chirpsift.load(directory).checkpoint.flow.state_dict() for directory in (run, tmp_path))
    )


def test_fit_resumes_from_timed_checkpoint(run, tmp_path, monkeypatch):
    config, step = update_config(TINY, run={"check_every": 25, "save_every": 1e-6}), FlowTraining.training_step
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(
            FlowTraining, "training_step", lambda self, batch: step(self, batch) + 0 / (self.global_step - 22)
        )
        job.fit_flow(config, link_shards(run, tmp_path))
    assert torch.load(tmp_path / "state.ckpt")["global_step"] == 22
    job.fit_flow(config, tmp_path)
    torch.testing.assert_close(load_weights(tmp_path), load_weights(run))


def test_train_with_sigterm(run, tmp_path, capsys):
    with pytest.MonkeyPatch.context() as patch:
        send_signal_at_step(patch, signal.SIGTERM, 3)
        assert run_train_command(TINY, link_shards(run, tmp_path)) == 128 + signal.SIGTERM
    output = capsys.readouterr()
    assert (output.out, len(output.err.strip().splitlines())) == ("", 1)
    assert read_state_step(tmp_path) == 4
    assert run_train_command(TINY, tmp_path) == 0
    torch.testing.assert_close(load_weights(tmp_path), load_weights(run))
