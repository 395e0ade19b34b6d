import pytest
from events import SOURCE, build_blip_parameters, simulate_event

from chirpsift.infer.compression.merger_search import SEARCH_DURATION, find_merger, has_rival_merger
from chirpsift.simulator.data.conditioning import condition_strain
from chirpsift.simulator.injection.timeseries import add_signal
from chirpsift.simulator.numerics import to_parameter_batch


def search_event(injection, offset=0.0):
    return find_merger(condition_strain(injection.strain, injection.gps + offset, injection.psd, SEARCH_DURATION))


@pytest.mark.parametrize(
    ("snr", "settings"),
    [
        (13, {"chirp_mass": 6.0}),
        (15, {"chirp_mass": 250.0, "mass_ratio": 0.9}),
        (11, {"glitches": {"L1": build_blip_parameters(70, -0.3)}}),
        (11, {"glitches": {"L1": build_blip_parameters(500, -0.05)}}),
        (12, {"glitches": {"L1": build_blip_parameters(15, 0.3)}, "detectors": ("L1",)}),
        (50, {"detectors": ("L1",)}),
        (12, {"detectors": ("V1",)}),
        (15, {"glitches": {"V1": build_blip_parameters(70, -0.1)}, "detectors": ("H1", "K1", "L1", "V1")}),
    ],
)
def test_find_merger_with_offset_trigger(snr, settings):
    injection = simulate_event(snr, **settings)
    for offset in (-0.48, -0.11, 0.0, 0.31, 0.52):
        merger = search_event(injection, offset)
        assert merger.detected
        assert merger.gps == pytest.approx(injection.truth["geocent_time"], abs=0.035)
        assert merger.snr == pytest.approx(snr, abs=3.5)


@pytest.mark.parametrize(("other_snr", "expected"), [(0, False), (8, False), (15, True), (25, True)])
def test_has_rival_merger_with_second_signal(other_snr, expected):
    event = simulate_event(15)
    strain = event.strain
    if other_snr:
        distance = event.truth["luminosity_distance"] * 15 / other_snr
        other = to_parameter_batch(SOURCE | {"time": -0.4, "luminosity_distance": distance})
        strain = add_signal(strain, other, event.gps, event.psd)[0]
    assert has_rival_merger(condition_strain(strain, event.gps, event.psd, SEARCH_DURATION), ["H1", "L1"]) == expected


def test_has_rival_merger_with_unmodelled_glitch():
    event = simulate_event(15, {"L1": build_blip_parameters(60, -0.25)})
    segment = condition_strain(event.strain, event.gps, event.psd, SEARCH_DURATION)
    assert [has_rival_merger(segment, detectors) for detectors in (["L1"], ["H1"])] == [False, True]
