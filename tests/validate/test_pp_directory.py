"""A campaign's output directory: damage, locking, overwriting and size."""

import shutil
import subprocess
import sys
import tracemalloc

import pandas as pd
import pytest

from chirpsift import InputError
from chirpsift.validate import pp
from chirpsift.validate.pp import report, runner
from chirpsift.validate.pp.record import read_record
from chirpsift.validate.pp.storage import BlockStore

CAMPAIGN = pp.Campaign(injections=4, prior="gw150914", fast=True, glitch=False, detectors=["L1"], min_snr=25)


@pytest.fixture(scope="module", autouse=True)
def small_blocks():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pp.Campaign, "block_size", 2)
        patch.setattr(report, "write_report", lambda *_: None)
        yield


@pytest.fixture(scope="module")
def finished_directory(small_blocks, tmp_path_factory):
    directory = tmp_path_factory.mktemp("campaign")
    pp.run(CAMPAIGN, directory, workers=1)
    return directory


@pytest.fixture
def directory(finished_directory, tmp_path):
    return shutil.copytree(finished_directory, tmp_path / "campaign")


def read_ranks(directory):
    return pd.read_csv(directory / "ranks.csv").drop(columns="seconds")


@pytest.mark.parametrize("name", ["blocks/000001.npz", "campaign.json"])
def test_run_with_truncated_file(name, directory, finished_directory, caplog):
    (directory / name).write_bytes((finished_directory / name).read_bytes()[:300])
    with pytest.raises(InputError, match=f"{name} is damaged.*pp command again"):
        pp.merge(directory)
    pp.run(CAMPAIGN, directory, workers=1)
    [message] = [text for text in caplog.messages if "damaged" in text]
    assert name in message
    pd.testing.assert_frame_equal(read_ranks(directory), read_ranks(finished_directory))
    assert (directory / "blocks/000000.npz").read_bytes() == (finished_directory / "blocks/000000.npz").read_bytes()


def test_run_with_min_snr_in_shards(finished_directory, tmp_path):
    for shard in (2, 1):
        pp.run(CAMPAIGN, tmp_path / str(shard), workers=1, shard=(shard, 2))
    assert pp.merge(tmp_path / "1", [tmp_path / "2"])["trials"] > 4
    pd.testing.assert_frame_equal(read_ranks(tmp_path / "1"), read_ranks(finished_directory))


def test_run_with_truncated_record_and_other_settings(directory):
    (directory / "campaign.json").write_text("{")
    with pytest.raises(InputError, match=r"no block .* has this command's settings"):
        pp.run(CAMPAIGN.model_copy(update={"seed": 1}), directory)


@pytest.mark.parametrize("name", ["campaign.json", "ranks.csv", "blocks/000000.npz"])
def test_run_with_users_file(name, tmp_path):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("[1]")
    with pytest.raises(InputError, match="--force"):
        pp.run(CAMPAIGN, tmp_path)
    assert [path.read_text() for path in tmp_path.rglob("*") if path.is_file()] == ["[1]"]


def test_run_with_force_in_shards(directory, finished_directory):
    other = CAMPAIGN.model_copy(update={"seed": 1})
    pp.replay(directory, 0)[0].save(directory / "injection-0", report=False)
    (directory / "blocks" / "notes.npz").touch()
    for shard in (1, 2):
        pp.run(other, directory, workers=1, shard=(shard, 2), force=True)
    assert {path.name for path in directory.iterdir()} == {"blocks", "campaign.json"}
    assert (directory / "blocks" / "notes.npz").exists()
    assert pp.merge(directory)["injections"] == 4
    shutil.copy(finished_directory / "blocks" / "000001.npz", directory / "blocks")
    with pytest.raises(InputError, match="is not block 1 of this campaign"):
        pp.merge(directory)


def test_run_with_locked_directory(directory):
    script = (
        "import pathlib, sys; from chirpsift.output import lock_output_directory\n"
        "with lock_output_directory(pathlib.Path(sys.argv[1]), shard=(1, 2)): print(flush=True); sys.stdin.read()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script, directory], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as process:
        process.stdout.readline()
        for shard in (None, (1, 2)):
            with pytest.raises(InputError, match="locked"):
                pp.run(CAMPAIGN, directory, shard=shard)
        assert pp.run(CAMPAIGN, directory, shard=(2, 2)) is None


def test_run_memory_with_million_injections(tmp_path, monkeypatch):
    def stop_at_first_job(analyser, jobs, *options):
        raise StopIteration(next(iter(jobs)), tracemalloc.get_traced_memory()[0])

    monkeypatch.setattr(runner, "_map_blocks", stop_at_first_job)
    allocated = []
    for count in (4, 1_000_000):
        tracemalloc.start()
        with pytest.raises(StopIteration) as stop:
            pp.run(CAMPAIGN.model_copy(update={"injections": count}), tmp_path / str(count))
        tracemalloc.stop()
        allocated.append(stop.value.args[1])
    assert allocated[1] < allocated[0] + 1e6  # a list of the block indices takes 20 MB


def test_merge_with_formula_in_error(directory):
    store = BlockStore(directory, read_record(directory))
    block = store.read(0)
    store.write(0, block._replace(table=block.table.assign(error=["=1+1", ""])))
    assert not pp.merge(directory)["passed"]
    assert read_ranks(directory)["error"][0] == "'=1+1"
