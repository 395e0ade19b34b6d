import pytest
from training_runs import SHORT, call_before_steps, link_shards, set_environment, update_config

from chirpsift.train import job


def test_fit_resumes_wandb_run(run, tmp_path, monkeypatch):
    set_environment(monkeypatch, dict.fromkeys(("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"), tmp_path))
    config, run_ids = update_config(SHORT, run={"wandb": "offline", "check_every": 1}), []
    call_before_steps(monkeypatch, lambda module: run_ids.append(module.loggers[1].experiment.id))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        call_before_steps(patch, lambda module: 1 / (module.global_step - 1))
        job.fit_flow(config, link_shards(run, tmp_path))
    job.fit_flow(config, tmp_path)
    assert run_ids == [run_ids[0]] * 2
    assert {path.name for path in tmp_path.glob("wandb/offline-run-*/*.wandb")} == {f"run-{run_ids[0]}.wandb"}
