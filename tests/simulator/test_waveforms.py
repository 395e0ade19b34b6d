import bilby
import numpy as np
import oracles
import pytest
import torch
from pycbc.detector import Detector
from pycbc.waveform import get_fd_waveform

from chirpsift.errors import InputError
from chirpsift.simulator.columns import build_source_columns
from chirpsift.simulator.data.grid import get_segment_grid
from chirpsift.simulator.detectors import DEFAULT_NETWORK, compute_sidereal_time
from chirpsift.simulator.priors.source import get_named_prior, load_named_priors
from chirpsift.simulator.waveforms import WaveformGenerator, project_onto_detectors

GPS, DURATION = 1126259462.0, 12.0
GRID = get_segment_grid(DURATION)
FREQUENCIES = GRID.frequencies.numpy()
BINS = np.rint(FREQUENCIES * DURATION).astype(int)


def compute_relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def sample_signals(prior, approximant, rng, detectors=DEFAULT_NETWORK):
    """Six sources in bilby's parameter names, each with chirpsift's signal in every detector."""
    source = get_named_prior(prior).sample(6, rng)
    polarisations = WaveformGenerator(approximant=approximant).compute_polarisations(source, GRID.frequencies)
    strain = project_onto_detectors(
        polarisations, source, GRID.frequencies, compute_sidereal_time(GPS), detectors
    ).numpy()
    columns = build_source_columns(source, GPS)
    return [({name: columns[name][i] for name in oracles.SOURCE_NAMES.split()}, strain[i]) for i in range(6)]


@pytest.mark.parametrize(
    ("prior", "approximant", "network"),
    [
        *((name, "IMRPhenomPv2", DEFAULT_NETWORK) for name in load_named_priors()),
        ("bbh", "IMRPhenomXPHM", DEFAULT_NETWORK),
        ("bbh", "IMRPhenomPv2", ("H1", "L1", "V1")),
        ("bbh", "IMRPhenomPv2", ("V1", "K1", "L1", "H1")),
    ],
)
def test_project_onto_detectors_against_bilby(prior, approximant, network, rng):
    generator = oracles.build_waveform_generator(DURATION, GPS, approximant)
    detectors = bilby.gw.detector.InterferometerList(list(network))
    detectors.set_strain_data_from_zero_noise(4096, DURATION, GPS)
    for row, strain in sample_signals(prior, approximant, rng, network):
        polarisations = generator.frequency_domain_strain(row)
        for actual, detector in zip(strain, detectors, strict=True):
            assert compute_relative_error(actual, detector.get_detector_response(polarisations, row)[BINS]) < 1e-3


@pytest.mark.parametrize("prior", load_named_priors())
def test_project_onto_detectors_against_pycbc(prior, rng):
    from pycbc.pnutils import jframe_to_l0frame

    for row, strain in sample_signals(prior, "IMRPhenomPv2", rng):
        masses = {"mass1": row["mass_1"], "mass2": row["mass_2"], "f_ref": 20.0}
        angles = {"thetajn": row["theta_jn"], "phijl": row["phi_jl"], "spin12_deltaphi": row["phi_12"]}
        spins = {f"spin{i}_{k}": row[f"{v}_{i}"] for i in (1, 2) for k, v in (("a", "a"), ("polar", "tilt"))}
        frame = jframe_to_l0frame(**masses, phiref=row["phase"], **angles, **spins)
        band = {"delta_f": 1 / DURATION, "f_lower": 20.0, "f_final": 1024.0}
        plus, cross = get_fd_waveform(
            approximant="IMRPhenomPv2",
            distance=row["luminosity_distance"],
            coa_phase=row["phase"],
            **masses,
            **frame,
            **band,
        )
        for actual, name in zip(strain, DEFAULT_NETWORK, strict=True):
            detector, time = Detector(name), row["geocent_time"]
            f_plus, f_cross = detector.antenna_pattern(row["ra"], row["dec"], row["psi"], time)
            arrival = time - GPS + detector.time_delay_from_earth_center(row["ra"], row["dec"], time)
            time_shift = np.exp(-2j * np.pi * FREQUENCIES * arrival)
            expected = (f_plus * plus.numpy() + f_cross * cross.numpy())[BINS] * time_shift
            assert compute_relative_error(actual, expected) < 1e-3


def test_compute_polarisations_with_time_domain_approximant(rng):
    source = get_named_prior("gw150914").sample(1, rng) | {"chirp_mass": torch.tensor([40.0], dtype=torch.float64)}
    frequencies = get_segment_grid(4.0).frequencies
    actual = (
        WaveformGenerator(approximant="IMRPhenomTPHM").compute_polarisations(source, frequencies, 0.25)[0, 0].numpy()
    )
    row = {
        name: value[0]
        for name, value in build_source_columns(source, GPS).items()
        if name in oracles.SOURCE_NAMES.split()
    }
    expected = oracles.build_waveform_generator(4.0, GPS, "IMRPhenomTPHM").frequency_domain_strain(row)["plus"][80:4000]
    assert compute_relative_error(actual * row["luminosity_distance"] ** -1 * 1000, expected) < 1e-3


@pytest.mark.parametrize("values", [{"approximant": "IMRPhenomPv9"}, {"options": {"PhenomXPrecVerison": 102}}])
def test_waveform_generator_with_unknown_settings(values):
    with pytest.raises(InputError, match="LALSimulation has no"):
        WaveformGenerator.parse(values, "Waveform")
