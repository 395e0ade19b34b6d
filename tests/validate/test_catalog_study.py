import pandas as pd
import pytest
from events import simulate_event

from chirpsift import InputError
from chirpsift.progress import ignore_progress
from chirpsift.simulator.injection.simulator import write_injections
from chirpsift.validate.studies import catalog


def test_run_study_with_agreeing_biased_and_faint_events(tmp_path):
    event = simulate_event(18)
    write_injections([event] * 3, tmp_path / "catalog")
    events = pd.read_csv(tmp_path / "catalog" / "events.csv", dtype=str).assign(event=["right", "biased", "faint"])
    events.to_csv(tmp_path / "catalog" / "events.csv", index=False)
    with pytest.raises(InputError, match=r"published\.csv must have"):
        catalog.run_study(tmp_path / "out", tmp_path, ignore_progress)
    bounds = {"chirp_mass_source": (20, 30), "chi_eff": (-0.4, 0.6), "luminosity_distance": (100, 3000)}
    published = {f"{name}_{edge}": pair[i] for name, pair in bounds.items() for i, edge in enumerate(("low", "high"))}
    changes = {"event": events["event"], "network_snr": [18, 18, 7], "chi_eff_high": [0.6, -0.3, 0.6]}
    pd.DataFrame(published | changes).to_csv(tmp_path / "catalog" / "published.csv", index=False)
    table = catalog.run_study(tmp_path / "out", tmp_path, ignore_progress, fast=True, report=False)
    assert list(table["outside"]) == ["", "chi_eff", ""]
    assert catalog.count_agreements(table) == (1, 2)
