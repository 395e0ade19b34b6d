import pandas as pd
import pytest
from events import run_command

from chirpsift.simulator.glitches import AntiGlitch
from chirpsift.validate.pp.truth_table import read_truths

GPS = 1126259462


@pytest.fixture(scope="module")
def simulation_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("simulated")
    assert run_command("simulate", "--out", directory, "-n", 2, "--seed", 0) == 0
    return directory


def test_read_truths_with_simulate_output(simulation_directory):
    expected = pd.read_csv(simulation_directory / "truth.csv")
    for (source, glitches), (_, row) in zip(
        read_truths(str(simulation_directory / "truth.csv"), 2, AntiGlitch()), expected.iterrows(), strict=True
    ):
        assert source.pop("time") == pytest.approx(row["geocent_time"] - GPS, abs=1e-6)
        assert len(source) == 14
        assert source == pytest.approx(row[list(source)].to_dict())
        assert glitches["L1"]["snr"] == pytest.approx(row["L1_glitch_snr"])
