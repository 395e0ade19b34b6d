import shutil

import pytest
from training_runs import get_finished_run


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return get_finished_run(tmp_path_factory.getbasetemp())


@pytest.fixture
def run_copy(run, tmp_path):
    return shutil.copytree(run, tmp_path / "run")
