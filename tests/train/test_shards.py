import shutil

import torch
from training_runs import SHORT, TINY, run_train_command, truncate_file

from chirpsift.train.shards import HELD_OUT, Shards


def test_shards_are_seeded_and_independent(run, tmp_path):
    first, repeated = Shards(TINY, run / "shards"), Shards(TINY, tmp_path)
    repeated.prepare_directory()
    repeated.write_shard(1)
    assert repeated.find_missing() == [HELD_OUT, 0]
    for name in ("source.ra", "glitch.time"):
        assert repeated.read_shard(1)[name].equal(first.read_shard(1)[name])
    assert len(torch.cat([first.read_shard(n)["source.ra"] for n in (HELD_OUT, 0, 1)]).unique()) == 640


def test_train_with_truncated_shard_and_bank(run, tmp_path, capsys):
    shutil.copytree(run / "shards", tmp_path / "shards")
    truncate_file(tmp_path / "shards" / "00001.safetensors")
    assert run_train_command(SHORT, tmp_path, "--only", "fit") == 2
    assert "lacks 1 shards: 00001.safetensors" in capsys.readouterr().err
    truncate_file(tmp_path / "shards" / "bank.safetensors")
    assert run_train_command(SHORT, tmp_path) == 0
    assert capsys.readouterr().err.count("is damaged") == 2
    torch.testing.assert_close(*(Shards(TINY, directory / "shards").read_shard(1) for directory in (tmp_path, run)))
