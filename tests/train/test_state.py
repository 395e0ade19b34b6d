import errno
import os

import pytest
import torch
from training_runs import (
    SHORT,
    TINY,
    call_before_steps,
    link_shards,
    load_weights,
    read_state_step,
    run_train_command,
    truncate_file,
    update_config,
)

import chirpsift
from chirpsift.train import job


def flip_byte(path):
    contents = bytearray(path.read_bytes())
    contents[len(contents) // 2] ^= 1
    path.write_bytes(contents)


def test_fit_with_different_config(run):
    with pytest.raises(chirpsift.InputError, match="another config"):
        job.fit_flow(update_config(TINY, fit={"steps": 30}), run)


@pytest.mark.parametrize("damage", [os.remove, truncate_file, flip_byte])
def test_train_with_damaged_model(damage, run, run_copy, capsys):
    damage(run_copy / "model.safetensors")
    assert run_train_command(TINY, run_copy) == 0
    assert "Restoring it from state.ckpt" in capsys.readouterr().err
    assert (run_copy / "model.safetensors").read_bytes() == (run / "model.safetensors").read_bytes()


def test_train_with_missing_model_and_no_copy_in_state(run_copy, capsys):
    state = torch.load(run_copy / "state.ckpt")
    state["callbacks"]["Checks"] = {"best": 0.0, "seconds": 1.0}  # as version 0.1.0 wrote it
    torch.save(state, run_copy / "state.ckpt")
    (run_copy / "model.safetensors").unlink()
    assert run_train_command(TINY, run_copy) == 2
    output = capsys.readouterr()
    assert output.out == ""
    assert "model.safetensors is missing or damaged" in output.err


@pytest.mark.parametrize("damage", [truncate_file, flip_byte])
def test_fit_with_damaged_state(damage, run, run_copy, capsys, monkeypatch):
    damage(run_copy / "state.ckpt")
    (run_copy / "model.safetensors").unlink()
    steps = []
    call_before_steps(monkeypatch, lambda module: steps.append(module.global_step))
    job.fit_flow(TINY, run_copy, quiet=False)
    assert "state.ckpt is damaged. Resuming from state.previous.ckpt at step 20." in capsys.readouterr().err
    assert steps == list(range(20, 25))
    torch.testing.assert_close(load_weights(run_copy), load_weights(run))


def test_fit_with_both_states_damaged(run, run_copy, capsys, monkeypatch):
    for path in run_copy.glob("*.ckpt"):
        path.write_bytes(b"")
    call_before_steps(monkeypatch, lambda module: 1 / (module.global_step - 11))
    with pytest.raises(ZeroDivisionError):
        job.fit_flow(TINY, run_copy, quiet=False)
    assert "Restarting the fit at step 0" in capsys.readouterr().err
    assert read_state_step(run_copy) == 10
    assert (run_copy / "model.safetensors").read_bytes() == (run / "model.safetensors").read_bytes()


def test_fit_with_full_disk(run, tmp_path, monkeypatch):
    def fail_with_full_disk(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space left"):
        patch.setattr(torch, "save", fail_with_full_disk)
        job.fit_flow(SHORT, link_shards(run, tmp_path))
    assert not [*tmp_path.glob("*.ckpt"), *tmp_path.glob(".partial-*")]
    assert chirpsift.load(job.fit_flow(SHORT, tmp_path)).metadata.training["steps"] == read_state_step(tmp_path) == 2


def test_train_with_foreign_config_json(tmp_path):
    (tmp_path / "config.json").write_text('{"mine": 1}')
    assert run_train_command(TINY, tmp_path) == 2
    assert (tmp_path / "config.json").read_text() == '{"mine": 1}'
