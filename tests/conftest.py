import os
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from astropy.utils import iers
from threadpoolctl import threadpool_limits

import chirpsift
from chirpsift.infer.config import AnalysisSettings
from chirpsift.parallel import _is_fork_safe

os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "GLOO_SOCKET_IFNAME": "lo"}
iers.conf.auto_download = False
# With one thread, rounding errors and so seeded results do not depend on the number of cores.
torch.set_num_threads(1)
threadpool_limits(1)

DATA_DIRECTORY = Path(os.environ.get("CHIRPSIFT_DATA", Path(__file__).parents[2] / "shared" / "data"))


def pytest_collection_modifyitems(items):
    """One worker compiles the kernels while the other runs the sampler's tests, which need none. Large files follow."""
    test_counts = Counter(item.path for item in items)

    def get_order(item):
        path = item.path
        return path.name != "test_exact_analysis.py", path.parent.name != "sampling", -test_counts[path], path

    items.sort(key=get_order)


@pytest.fixture(scope="session")
def data():
    if not DATA_DIRECTORY.is_dir():
        pytest.skip("needs real LIGO data: set CHIRPSIFT_DATA to the directory that docs/architecture.md describes")
    return DATA_DIRECTORY


@pytest.fixture(scope="session")
def model():
    return chirpsift.load()


@pytest.fixture(autouse=True)
def isolate_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(scope="session", autouse=True)
def _prefer_dominant_mode_approximant():
    """An analysis that names no approximant gets IMRPhenomPv2, which costs a fifth of the default."""
    resolve_approximant = AnalysisSettings.resolve_approximant
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            AnalysisSettings, "resolve_approximant", lambda self, names: resolve_approximant(self, names[-1:])
        )
        yield resolve_approximant


@pytest.fixture
def default_approximant(_prefer_dominant_mode_approximant, monkeypatch):
    """For a test of the real default."""
    monkeypatch.setattr(AnalysisSettings, "resolve_approximant", _prefer_dominant_mode_approximant)


@pytest.fixture
def forked_workers():
    """For a test whose patches must reach worker processes."""
    if not _is_fork_safe():
        pytest.skip("workers are spawned, not forked, after autograd on this build of torch")


@pytest.fixture
def rng():
    return np.random.default_rng(0)
