from dataclasses import replace

import h5py
import numpy as np
import pycbc.filter
import pycbc.frame
import pycbc.types
import pytest
from gwpy.frequencyseries import FrequencySeries
from gwpy.timeseries import TimeSeries, TimeSeriesDict
from scipy import signal

from chirpsift.errors import InputError
from chirpsift.simulator.data.conditioning import condition_strain, prepare_strain
from chirpsift.simulator.data.spectra import Spectrum
from chirpsift.simulator.data.strain import Strain
from chirpsift.simulator.injection.noise import RecordedNoise
from chirpsift.simulator.injection.timeseries import add_signal, sample_gaussian_strain
from chirpsift.simulator.io.strain_files import read_strain, write_strain
from chirpsift.simulator.priors.source import get_named_prior

START, RATE = 1126259446, 4096
GPS = START + 16.43


@pytest.fixture
def spectrum(spectra):
    return spectra["H1"]


@pytest.fixture
def noise(spectrum, rng):
    return sample_gaussian_strain(spectrum, START, 32, RATE, rng)


def apply_gate(strain, gps):
    """pycbc's gate, and then a high-pass filter that fills its zeros."""
    series = pycbc.types.TimeSeries(strain.values.copy(), 1 / RATE, epoch=START)
    gated = series.gate(gps, window=0.125, method="taper", taper_width=0.25)
    return replace(strain, values=pycbc.filter.highpass(gated, 15.0).numpy())


def write_gwosc_file(path, strain, cleared_bit, second):
    """In GWOSC's layout, with one bit cleared for one second, and a continuous-wave injection throughout."""
    names = {
        "DQ": ["DATA", "CBC_CAT1", "CBC_CAT2", "CBC_CAT3", "BURST_CAT1", "BURST_CAT2", "BURST_CAT3"],
        "Inj": ["NO_CBC_HW_INJ", "NO_BURST_HW_INJ", "NO_DETCHAR_HW_INJ", "NO_CW_HW_INJ", "NO_STOCH_HW_INJ"],
    }
    masks = {"DQ": np.full(int(strain.duration), 127, np.int32), "Inj": np.full(int(strain.duration), 23, np.int32)}
    for kind, mask in masks.items():
        if cleared_bit in names[kind]:
            mask[second] -= 1 << names[kind].index(cleared_bit)
    if path.suffix == ".gwf":
        columns = {"STRAIN": strain.values, "DQMASK": masks["DQ"], "INJMASK": masks["Inj"]}
        series = TimeSeriesDict()
        for suffix, values in columns.items():
            name = f"H1:GWOSC-4KHZ_R1_{suffix}"
            series[name] = TimeSeries(values, t0=START, dt=strain.duration / len(values), name=name, channel=name)
        series.write(str(path))
        return path
    with h5py.File(path, "w") as file:
        file["meta/Detector"] = "H1"
        file.create_dataset("strain/Strain", data=strain.values).attrs.update(Xstart=START, Xspacing=1 / RATE)
        for kind, group in (("DQ", "simple"), ("Inj", "injections")):
            file.create_dataset(f"quality/{group}/{kind}mask", data=masks[kind]).attrs.update(Xstart=START, Xspacing=1)
            file[f"quality/{group}/{kind}Shortnames"] = np.array(names[kind], "S")
    return path


@pytest.mark.parametrize("offset", [0.0, -4.0])
@pytest.mark.parametrize("has_psd", [False, True])
def test_condition_with_gate_in_segment(offset, has_psd, noise, spectrum):
    with pytest.raises(InputError, match="is gated"):
        condition_strain({"H1": apply_gate(noise, GPS + offset)}, GPS, {"H1": spectrum} if has_psd else {}, 8)


def test_prepare_strain_with_gates_outside_segment(noise):
    gated = apply_gate(apply_gate(apply_gate(noise, GPS + 5), GPS + 11), GPS - 10)
    prepared = prepare_strain({"H1": gated}, GPS, {})
    np.testing.assert_allclose(np.array(prepared.span) - GPS, [-9.2, 4.2], atol=0.25)
    ratio = prepared.cut_segment(GPS, 8).psd["H1"] / condition_strain({"H1": noise}, GPS, {}, 8).psd["H1"]
    assert ratio.median() == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("has_psd", [False, True])
@pytest.mark.parametrize(
    ("kind", "corner"), [("highpass", 35), ("lowpass", 512), ("bandstop", [89, 91]), ("bandstop", [200, 260])]
)
def test_condition_with_filtered_band(kind, corner, has_psd, noise, spectrum):
    sections = signal.butter(8, corner, kind, fs=RATE, output="sos")
    filtered = replace(noise, values=signal.sosfiltfilt(sections, noise.values)).slice_samples(2 * RATE, 30 * RATE)
    segment = condition_strain({"H1": filtered}, GPS, {"H1": spectrum} if has_psd else {}, 8)
    frequencies, is_used = segment.grid.frequencies.numpy(), segment.psd["H1"].numpy() < 1
    gain = np.abs(signal.freqz_sos(sections, frequencies, fs=RATE)[1]) ** 2
    assert len(segment.excluded_bands["H1"]) == 1
    assert gain[is_used].min() > 0.95
    assert is_used.sum() > 0.7 * (gain > 0.99).sum()


def test_prepare_strain_with_unaltered_real_strain(data):
    for path in sorted((data / "strain").glob("[HL]-*.hdf5")):
        strain = read_strain([path], name := path.name[2:4])
        prepared = prepare_strain({name: strain}, strain.start + 16, {})
        assert prepared.span == (strain.start, strain.end)
        assert prepared.cut_segment(strain.start + 16, 8).excluded_bands == {}


def test_condition_with_noise_free_injection(spectrum, rng):
    zeros = {"H1": Strain(np.zeros(32 * RATE), START, RATE)}
    strain, snr = add_signal(zeros, get_named_prior("gw150914").sample(1, rng), GPS, {"H1": spectrum})
    segment = condition_strain(strain, GPS, {"H1": spectrum}, 8)
    assert segment.noise_free_detectors == ("H1",)
    assert float(segment.whiten(segment.detectors).data.norm()) == pytest.approx(snr["H1"], rel=2e-3)
    for invalid_strain, spectra in ((strain, {}), (zeros, {"H1": spectrum})):
        with pytest.raises(InputError, match="zero"):
            condition_strain(invalid_strain, GPS, spectra, 8)


def test_condition_with_zero_padded_noise(noise, spectrum):
    noise.values[: noise.get_index(GPS - 3)] = noise.values[noise.get_index(GPS + 3) :] = 0
    with pytest.raises(InputError, match="gated or zero"):
        condition_strain({"H1": noise}, GPS, {"H1": spectrum}, 8)


@pytest.mark.parametrize("label", [{"name": "L1:Strain"}, {"channel": "L1:GDS-CALIB_STRAIN"}])
def test_condition_with_other_detector_label(label, noise, spectrum):
    series = Strain.from_series(TimeSeries(noise.values, t0=START, sample_rate=RATE, **label), "The strain")
    psd = Spectrum.from_series(FrequencySeries(spectrum.psd, frequencies=spectrum.frequencies, **label), "The PSD")
    for strain, given in ((series, spectrum), (noise, psd)):
        with pytest.raises(InputError, match="labelled L1 but was given as H1's"):
            condition_strain({"H1": strain}, GPS, {"H1": given}, 8)
    assert condition_strain({"L1": series}, GPS, {"L1": psd}, 8).detectors == ("L1",)


@pytest.mark.parametrize("suffix", ["hdf5", "gwf"])
@pytest.mark.parametrize(
    ("bit", "second", "expected"),
    [
        ("CBC_CAT1", 16, "CAT1"),
        ("CBC_CAT2", 11, "CAT2"),
        ("NO_BURST_HW_INJ", 16, "burst hardware injection"),
        ("CBC_CAT1", 25, None),
        ("BURST_CAT3", 16, None),
    ],
)
def test_condition_with_gwosc_masks(suffix, bit, second, expected, noise, tmp_path):
    path = write_gwosc_file(tmp_path / f"strain.{suffix}", noise, bit, second)
    issues = condition_strain({"H1": read_strain([path], "H1", "H1:GWOSC-4KHZ_R1_STRAIN")}, GPS, {}, 8).quality_issues
    assert len(issues) == bool(expected)
    assert all(expected in issue and f"GPS {START + second} to {START + second + 1}" in issue for issue in issues)


def test_recorded_noise_with_veto_and_gate(spectrum, rng, tmp_path):
    strain = apply_gate(sample_gaussian_strain(spectrum, START, 72, RATE, rng), START + 48)
    recording = read_strain([write_gwosc_file(tmp_path / "noise.hdf5", strain, "NO_CBC_HW_INJ", 24)], "H1")
    times = np.array([gps - START for *_, gps in RecordedNoise({"H1": [recording]}).sample_triggers("H1", 300, rng)])
    assert np.histogram(times, [0, 22, 35, 46, 58, 72])[0].astype(bool).tolist() == [True, False, True, False, True]


def test_write_strain_frame_with_fractional_start(noise, tmp_path):
    write_strain(noise.slice_samples(1000, 5 * RATE + 77), tmp_path / "strain.gwf", "H1:STRAIN")
    series = pycbc.frame.read_frame(str(tmp_path / "strain.gwf"), "H1:STRAIN")
    assert (series.start_time, series.end_time) == (START + 1, START + 5)
    np.testing.assert_array_equal(series.numpy(), noise.values[RATE : 5 * RATE])
    with pytest.raises(InputError, match="whole seconds"):
        write_strain(replace(noise, start=START + 0.3 / RATE), tmp_path / "offset.gwf", "H1:STRAIN")


def test_infer_with_high_pass_inside_band(model, data):
    paths = {name: data / "strain" / f"{name[0]}-{name}_LOSC_4_V2-{START}-32.hdf5" for name in ("H1", "L1")}
    series = {name: pycbc.types.TimeSeries(read_strain([paths[name]], name).values, 1 / RATE, START) for name in paths}
    filtered = {name: pycbc.filter.highpass(values, 35.0).crop(2, 2) for name, values in series.items()}
    summary = model.infer(filtered, GPS, fast=True, samples=100, seed=1).summary
    assert summary["reference_snr"] == pytest.approx(23, abs=1)  # GW150914 has 23.8 over the whole band
