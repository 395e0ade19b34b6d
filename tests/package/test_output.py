import errno
import fcntl
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from chirpsift import InputError
from chirpsift.output import lock_output_directory, stage_files, write_text

PREAMBLE = """
import os, signal, sys
from pathlib import Path
from chirpsift.output import lock_output_directory, stage_files
directory = Path(sys.argv[1])
"""


def read_files(directory):
    return {path.name: path.read_text() if path.is_file() else None for path in directory.iterdir()}


@contextmanager
def hold_in_subprocess(context_expression, directory):
    script = f"{PREAMBLE}\nwith {context_expression}:\n    print(flush=True)\n    sys.stdin.read()"
    command = [sys.executable, "-c", script, directory]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"\n"
        yield process


def try_lock(directory, **options):
    try:
        with lock_output_directory(directory, **options):
            return True
    except InputError as error:
        assert "locked by another" in str(error)
        return False


def test_lock_held_by_another_process(tmp_path):
    with hold_in_subprocess("lock_output_directory(directory)", tmp_path) as process:
        assert not try_lock(tmp_path, force=True)
        assert not try_lock(tmp_path, shard=(1, 2))
        process.kill()
    assert try_lock(tmp_path)
    assert read_files(tmp_path) == {}


def test_lock_shared_by_different_shards(tmp_path):
    with hold_in_subprocess("lock_output_directory(directory, shard=(2, 3))", tmp_path):
        outcomes = [try_lock(tmp_path, shard=shard) for shard in [(1, 3), (3, 3), (2, 3), None]]
    assert outcomes == [True, True, False, False]
    assert read_files(tmp_path) == {}


def test_lock_reentrant_in_one_thread_only(tmp_path):
    with lock_output_directory(tmp_path), ThreadPoolExecutor() as executor:
        assert try_lock(tmp_path / ".." / tmp_path.name)
        assert not executor.submit(try_lock, tmp_path).result()
        script = f"{PREAMBLE}\nwith lock_output_directory(directory): pass"
        assert b"locked by another" in subprocess.run([sys.executable, "-c", script, tmp_path], stderr=-1).stderr


def test_lock_removes_unused_new_directories(tmp_path):
    assert try_lock(tmp_path / "a" / "b")
    assert read_files(tmp_path) == {}


def test_lock_without_file_system_support(tmp_path, monkeypatch, caplog):
    def fail_lock(*arguments):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "lockf", fail_lock)
    with lock_output_directory(tmp_path):
        write_text(tmp_path / "a", "new")
    assert read_files(tmp_path) == {"a": "new"}
    assert caplog.text.count("has no locks") == 1


def test_recovery_keeps_live_partial_directories(tmp_path):
    (tmp_path / ".partial-notes").mkdir()
    with hold_in_subprocess("stage_files(directory)", tmp_path) as process:
        (tmp_path / ".partial-ab12_xyz").mkdir()  # as version 0.1.0 left them
        (tmp_path / ".partial-ab12_xyz" / "result.hdf5").touch()
        assert try_lock(tmp_path)
        assert len(read_files(tmp_path)) == 2 and not (tmp_path / ".partial-ab12_xyz").exists()
        process.kill()
    assert try_lock(tmp_path)
    assert list(read_files(tmp_path)) == [".partial-notes"]


@pytest.mark.parametrize("completed_renames", [0, 1, 2])
def test_commit_killed_between_renames(tmp_path, completed_renames):
    for name in ("a", "marker", "z", "owned", "notes"):
        (tmp_path / name).write_text("old")
    script = f"""{PREAMBLE}
replace, counter = os.replace, iter(range(9))
os.replace = lambda *paths: replace(*paths) if next(counter) < {completed_renames} else os.kill(os.getpid(), 9)
with stage_files(directory, marker="marker", remove=["owned", "a"]) as staging_directory:
    for name in ("a", "marker", "z"):
        (staging_directory / name).write_text("new")
"""
    assert subprocess.run([sys.executable, "-c", script, tmp_path]).returncode == -signal.SIGKILL
    assert not (tmp_path / "marker").exists()
    assert try_lock(tmp_path)
    assert read_files(tmp_path) == {"a": "new", "marker": "new", "z": "new", "notes": "old"}


def test_commit_with_full_disk(tmp_path):
    write_text(tmp_path / "a", "old")
    with pytest.raises(OSError) as caught, stage_files(tmp_path, marker="a", remove=["a"]) as staging_directory:
        (staging_directory / "a").write_text("new")
        raise RuntimeError(f"I/O error: {os.strerror(errno.ENOSPC)} (os error 28)")
    assert (caught.value.errno, caught.value.filename) == (errno.ENOSPC, str(tmp_path))
    assert read_files(tmp_path) == {"a": "old"}


def test_commit_without_force_keeps_existing_file(tmp_path):
    (tmp_path / "b").write_text("user")
    with pytest.raises(InputError, match="b exists"), stage_files(tmp_path, force=False) as staging_directory:
        for name in "ab":
            (staging_directory / name).write_text("new")
    assert read_files(tmp_path) == {"b": "user"}
