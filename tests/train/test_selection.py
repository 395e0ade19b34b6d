import numpy as np
import torch
from scipy import stats

from chirpsift.infer.compression.merger_search import DETECTION_SNR
from chirpsift.simulator.priors.source import SourcePrior
from chirpsift.train.config import SimulationSettings
from chirpsift.train.simulation import ExampleSource


def test_selection_preserves_distribution_of_detected_events(model, monkeypatch):
    """Both sets have one PSD, and an event that is well above the threshold has the same b in each."""
    monkeypatch.setattr("chirpsift.train.simulation.sample_snr_factor", lambda *_: 1.0)
    prior = SourcePrior(chirp_mass=(40, 60), distance=(100, 2000))

    def simulate_detected(selected, count):
        entry = {"bounds": prior, "selected": selected}
        settings = SimulationSettings(
            shards=1, priors={"test": entry}, one_detector=0, signal_only=1, higher_modes=0, group=count
        )
        examples = ExampleSource(settings, model.checkpoint.bank)._simulate_group(count, np.random.default_rng(0), 1)
        is_detected = examples["summary.snr"].norm(dim=1) > DETECTION_SNR[2] + 1
        values = torch.stack([examples["snr"].norm(dim=1), examples["source.theta_jn"].cos().abs()], 1)
        return values[is_detected], float(is_detected.float().mean())

    (expected, unselected_fraction), (actual, selected_fraction) = simulate_detected(0, 1500), simulate_detected(1, 400)
    assert selected_fraction > 2 * unselected_fraction
    for column in range(2):
        assert stats.ks_2samp(expected[:, column], actual[:, column]).pvalue > 1e-3
