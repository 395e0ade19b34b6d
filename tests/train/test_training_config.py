import pytest

import chirpsift
from chirpsift.train.config import TrainingConfig


def test_training_config_with_unknown_key(tmp_path):
    (tmp_path / "config.toml").write_text("[simulation]\nshards = 1\npriors.bbh = {}\n[fit]\nsteps = 1\nrate = 1\n")
    with pytest.raises(chirpsift.InputError, match=r"fit\.rate: unknown key"):
        TrainingConfig.read(str(tmp_path / "config.toml"))


def test_training_config_with_tilde_paths(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    values = TrainingConfig.read("calibrate").model_dump() | {"start_from": "~/model"}
    values["simulation"]["virgo"] = 0
    values["simulation"]["noise"]["asd"] = {"H1": ["~/H1.txt"], "L1": ["L1.txt"]}
    config = TrainingConfig.parse(values, "test")
    assert config.start_from == str(tmp_path / "model")
    assert config.simulation.noise.asd == {"H1": [str(tmp_path / "H1.txt")], "L1": ["L1.txt"]}


def test_parse_stored_with_simulation_device(model):
    stored = model.metadata.training["config"]
    stored = stored | {"simulation": stored["simulation"] | {"device": "cuda"}}
    assert TrainingConfig.parse_stored(stored, "model").simulation.shards == stored["simulation"]["shards"]
    with pytest.raises(chirpsift.InputError, match=r"simulation\.device: unknown key"):
        TrainingConfig.parse(stored, "train.toml")
