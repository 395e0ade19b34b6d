"""Importing every module and loading a model, with a read-only installation and home directory."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from chirpsift import InputError
from chirpsift.caches import get_cache_path

SCRIPT = """
import importlib, json, pathlib, pickle, random
import numpy, torch

def get_random_states():
    return [random.getstate(), pickle.dumps(numpy.random.get_state()), torch.get_rng_state().tolist()]

initial_states = get_random_states()
import chirpsift
from chirpsift.caches import configure_matplotlib_cache, get_cache_path
configure_matplotlib_cache()
for path in pathlib.Path().rglob("[!_]*.py"):
    importlib.import_module("chirpsift." + ".".join(path.with_suffix("").parts).removeprefix("chirpsift."))
chirpsift.load()

import matplotlib, numba
from chirpsift.infer.likelihood import glitch_terms
print(json.dumps({
    "unchanged": [before == after for before, after in zip(initial_states, get_random_states())],
    "package": chirpsift.__file__,
    "numba": glitch_terms._subtract_overlaps.stats.cache_path,
    "numba_config": numba.config.CACHE_DIR,
    "matplotlib": matplotlib.get_cachedir(),
    "downloads": [str(get_cache_path("gwosc", name)) for name in ("old.hdf5", "new.hdf5")],
}))
"""


@pytest.fixture(scope="module")
def read_only_run(tmp_path_factory):
    # Without CAP_DAC_OVERRIDE, root is bound by file modes like any user.
    launcher = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"] * (os.geteuid() == 0)
    if launcher and (not shutil.which("setpriv") or subprocess.run([*launcher, "true"]).returncode):
        pytest.skip("needs an unprivileged user, or setpriv")
    root = tmp_path_factory.mktemp("environment")
    for name in ("chirpsift", "checkpoints", "configs", "infer", "simulator", "train", "validate"):
        shutil.copytree(Path(__file__).parents[2] / name, root / "install" / name)
    (root / "home/.cache/chirpsift/gwosc").mkdir(parents=True)
    (root / "home/.cache/chirpsift/gwosc/old.hdf5").touch()
    (root / "tmp").mkdir()
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("XDG", "NUMBA", "MPL"))}
    environment |= {"HOME": str(root / "home"), "TMPDIR": str(root / "tmp")}
    subprocess.run(["chmod", "-R", "a-w", root / "install", root / "home"], check=True)
    try:
        command = [*launcher, sys.executable, "-c", SCRIPT]
        process = subprocess.run(command, cwd=root / "install", env=environment, capture_output=True, text=True)
    finally:
        subprocess.run(["chmod", "-R", "u+w", root], check=True)
    assert process.returncode == 0, process.stderr
    return root, json.loads(process.stdout)


def test_import_and_load_keep_global_random_state(read_only_run):
    assert read_only_run[1]["unchanged"] == [True, True, True]


def test_caches_with_read_only_install_and_home(read_only_run):
    root, output = read_only_run
    fallback = root / "tmp" / f"chirpsift-{os.getuid()}"
    assert Path(output["package"]).is_relative_to(root / "install")
    assert (Path(output["numba"]).parent, output["numba_config"]) == (fallback / "numba", "")
    assert output["matplotlib"] == str(fallback / "matplotlib")
    assert output["downloads"] == [str(root / "home/.cache/chirpsift/gwosc/old.hdf5"), str(fallback / "gwosc/new.hdf5")]


def test_get_cache_path_with_world_writable_fallback(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    get_cache_path("numba").parent.chmod(0o777)
    with pytest.raises(InputError, match="not a private directory"):
        get_cache_path("numba")
