import pandas as pd
import pytest
from events import simulate_event

from chirpsift import InputError
from chirpsift.infer import batch

OPTIONS = {"fast": True, "prior": "gw150914", "samples": 50, "seed": 1}


@pytest.fixture(scope="module")
def events():
    injections = [simulate_event(snr) for snr in (12, 15, 20)]
    return [{"strain": event.strain, "gps": event.gps, "psd": event.psd} for event in injections]


@pytest.mark.parametrize("workers", [1, 2])
def test_infer_batch_matches_infer(model, events, workers, monkeypatch):
    monkeypatch.setattr(batch, "_MIN_PARALLEL_JOB_COUNT", 2)
    for event, result in zip(events, model.infer_batch(events, **OPTIONS, workers=workers), strict=True):
        pd.testing.assert_frame_equal(result.posterior, model.infer(**event, **OPTIONS).posterior)
    with pytest.raises(InputError, match=r"events\[1\]: .* trigger time"):
        model.infer_batch([events[0], events[1] | {"gps": events[1]["gps"] + 1000}], **OPTIONS, workers=workers)


def test_infer_batch_with_invalid_events(model, events):
    assert model.infer_batch([], **OPTIONS) == []
    with pytest.raises(InputError, match="sequence of dicts"):
        model.infer_batch(events[0])
    with pytest.raises(InputError, match=r"events\[1\] must be a dict .* \['gps'\]"):
        model.infer_batch([events[0], {"gps": 1}])
    with pytest.raises(InputError, match="psd belongs in each"):
        model.infer_batch(events, psd={})
