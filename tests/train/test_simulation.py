import pytest
from training_runs import TINY, update_config

from chirpsift.simulator.injection.simulator import Simulator, write_injections
from chirpsift.simulator.priors.source import get_named_prior
from chirpsift.train.shards import Shards
from chirpsift.train.simulation import ExampleSource


def test_example_source_with_recorded_noise(run, tmp_path, rng):
    write_injections(
        [Simulator(get_named_prior("bbh"), glitch_probability=0, span=(-32, 32)).sample_injection(rng)], tmp_path
    )
    noise = {
        "recorded": {name: [str(tmp_path / f"0000-{name}.hdf5")] for name in ("H1", "L1")},
        "exclude": [1126259462.0],
        "segments": [[1126259440, 1126259490]],
    }
    examples = ExampleSource(
        update_config(TINY, simulation={"noise": noise}).simulation, Shards(TINY, run / "shards").load_bank()
    ).simulate_examples(32, rng)
    expected_snr, recovered_snr = examples["snr"].norm(dim=-1), examples["summary.snr"].norm(dim=-1)
    assert (recovered_snr / expected_snr)[expected_snr > 12].median() == pytest.approx(1, abs=0.06)
