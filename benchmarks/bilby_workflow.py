"""GW150914 through an analyst's own tools, from local files.

script: an ordinary bilby script with sampler="chirpsift", against the dynesty samples in tests/references.
pipe: a local bilby_pipe run with `sampler = chirpsift`. It needs the `pipe` extra.
pesummary: PESummary's pages of an analysis with calibration errors. `summarypages` must be on the PATH.
"""

import argparse
import math
import subprocess
import sys
import time
from pathlib import Path

import bilby
import numpy as np
from astropy.utils import iers
from bilby.core.prior import Uniform
from gwpy.timeseries import TimeSeries
from scipy.special import logsumexp

import chirpsift
from chirpsift.validate.crosscheck.comparison import compare_posteriors, is_within_limits
from chirpsift.validate.crosscheck.likelihood import build_likelihood
from chirpsift.validate.crosscheck.reference import BilbyReferenceResult

GPS, DETECTORS = 1126259462.43, ("H1", "L1")
REFERENCE_PATH = Path(__file__).parents[1] / "tests" / "references" / "gw150914.json"
PRIOR_FILE = """
chirp_mass = bilby.gw.prior.UniformInComponentsChirpMass(name="chirp_mass", minimum=25, maximum=36)
mass_ratio = bilby.gw.prior.UniformInComponentsMassRatio(name="mass_ratio", minimum=0.25, maximum=1)
luminosity_distance = bilby.gw.prior.UniformComovingVolume(name="luminosity_distance", minimum=100, maximum=1500)
a_1 = Uniform(name="a_1", minimum=0, maximum=0.99)
a_2 = Uniform(name="a_2", minimum=0, maximum=0.99)
tilt_1 = Sine(name="tilt_1")
tilt_2 = Sine(name="tilt_2")
phi_12 = Uniform(name="phi_12", minimum=0, maximum=2 * np.pi, boundary="periodic")
phi_jl = Uniform(name="phi_jl", minimum=0, maximum=2 * np.pi, boundary="periodic")
dec = Cosine(name="dec")
ra = Uniform(name="ra", minimum=0, maximum=2 * np.pi, boundary="periodic")
theta_jn = Sine(name="theta_jn")
psi = Uniform(name="psi", minimum=0, maximum=np.pi, boundary="periodic")
phase = Uniform(name="phase", minimum=0, maximum=2 * np.pi, boundary="periodic")
"""
PIPE_CONFIG = """
label = GW150914
outdir = pipe
overwrite-outdir = True
accounting = ligo.dev.o4.cbc.pe.bilby
local = True
trigger-time = {gps}
detectors = [H1, L1]
data-dict = {{H1: {data}/formats/H-H1_LOSC_4_V2-1126259446-32.gwf, L1: {data}/formats/L-L1_LOSC_4_V2-1126259446-32.gwf}}
channel-dict = {{H1: LOSC-STRAIN, L1: LOSC-STRAIN}}
psd-dict = {{H1: H1_psd.txt, L1: L1_psd.txt}}
ignore-gwpy-data-quality-check = True
duration = 4
sampling-frequency = 1024
maximum-frequency = 300
waveform-approximant = IMRPhenomPv2
prior-file = GW150914.prior
distance-marginalization = False
sampler = chirpsift
sampler-kwargs = {{ess: 500, samples: 500}}
"""
# The second line omits the slowest plots.
PESUMMARY_OPTIONS = """--gw --webdir pages --labels event --samples event/result.hdf5
--no_ligo_skymap --disable_corner --disable_interactive"""


def run_ordinary_script(data: Path, output_directory: Path) -> tuple[bilby.core.result.Result, bilby.Likelihood, float]:
    """As bilby's tutorial for this event. Returns the result, the likelihood and the sampler's CPU time."""
    interferometers = bilby.gw.detector.InterferometerList(list(DETECTORS))
    for interferometer in interferometers:
        name = interferometer.name
        strain = TimeSeries.read(
            data / "strain" / f"{name[0]}-{name}_LOSC_4_V2-1126259446-32.hdf5", format="hdf5.gwosc"
        )
        interferometer.strain_data.set_from_gwpy_timeseries(strain.crop(GPS - 2, GPS + 2))
        interferometer.power_spectral_density = bilby.gw.detector.PowerSpectralDensity(
            asd_file=str(data / "asd" / f"GW150914_{name}_ASD.txt")
        )
        interferometer.minimum_frequency, interferometer.maximum_frequency = 20, 300
    priors = bilby.gw.prior.BBHPriorDict(str(output_directory / "GW150914.prior"))
    priors["geocent_time"] = Uniform(GPS - 0.1, GPS + 0.1, name="geocent_time")
    generator = bilby.gw.WaveformGenerator(
        frequency_domain_source_model=bilby.gw.source.lal_binary_black_hole,
        parameter_conversion=bilby.gw.conversion.convert_to_lal_binary_black_hole_parameters,
        waveform_arguments={"waveform_approximant": "IMRPhenomPv2", "reference_frequency": 20.0},
    )
    likelihood, start_time = bilby.gw.GravitationalWaveTransient(interferometers, generator), time.process_time()
    result = bilby.run_sampler(
        likelihood, priors, sampler="chirpsift", outdir=str(output_directory), seed=0, clean=True
    )
    return result, likelihood, time.process_time() - start_time


def check_script(data: Path, output_directory: Path) -> bool:
    """The reference's evidence is for chirpsift's conditioning, so it is reweighted to the script's Tukey window."""
    from crosschecks import analyse_gw150914

    result, likelihood, cpu_seconds = run_ordinary_script(data, output_directory)
    reference, ess = BilbyReferenceResult.read(REFERENCE_PATH), round(result.meta_data["chirpsift"]["ess"])
    posterior = bilby.gw.conversion.generate_spin_parameters(
        bilby.gw.conversion.generate_mass_parameters(result.posterior.assign(reference_frequency=20.0))
    )
    comparison = compare_posteriors(posterior, ess, reference.posterior, list(reference.posterior))
    own_result = analyse_gw150914(chirpsift.load(), data, None)
    own_likelihood = build_likelihood(own_result, own_result.build_request(), [])
    rows = reference.posterior[result.search_parameter_keys].to_dict("records")
    log_ratio = np.array([likelihood.log_likelihood_ratio(r) - own_likelihood.log_likelihood_ratio(r) for r in rows])
    shift = logsumexp(log_ratio) - math.log(len(rows))
    difference = result.log_bayes_factor - reference.log_bayes_factor - shift
    error = math.hypot(result.log_evidence_err, reference.log_evidence_err)
    print(f"Divergence above the floor: mean {comparison['mean_excess']:.4f}, max {comparison['largest_excess']:.4f}")
    print(f"ln B less dynesty's: {difference:.2f} +/- {error:.2f}, after reweighting dynesty's by {shift:.2f}")
    print(f"The reweighting's ESS: {math.exp(2 * logsumexp(log_ratio) - logsumexp(2 * log_ratio)):.0f} of {len(rows)}")
    print(f"CPU seconds: {cpu_seconds:.1f} for {ess} effective samples, against {reference.cpu_seconds:.0f}")
    return is_within_limits(comparison, difference / error) and cpu_seconds < reference.cpu_seconds / 100


def check_pipe(data: Path, output_directory: Path) -> bool:
    (output_directory / "GW150914.ini").write_text(PIPE_CONFIG.format(gps=GPS, data=data))
    for name in DETECTORS:
        np.savetxt(
            output_directory / f"{name}_psd.txt", np.loadtxt(data / "asd" / f"GW150914_{name}_ASD.txt") ** [1, 2]
        )
    subprocess.run(["bilby_pipe", "GW150914.ini"], cwd=output_directory, check=True)
    [path] = (output_directory / "pipe" / "result").glob("*analysis*_result.hdf5")
    result = bilby.read_in_result(str(path))
    print(f"{result.sampler}: ln B = {result.log_bayes_factor:.1f}, {result.meta_data['chirpsift']}")
    print(result.posterior[["chirp_mass", "luminosity_distance", "H1_optimal_snr"]].quantile([0.05, 0.5, 0.95]))
    return result.sampler == "chirpsift" and bool(result.meta_data["chirpsift"]["reliable"])


def check_pesummary(data: Path, output_directory: Path) -> bool:
    """GW150914's envelopes are not among the data, so GW170814's stand in for them."""
    from crosschecks import HEAVY_PRIOR

    from chirpsift.validate.o1_events import O1_EVENTS

    envelopes = {name: str(data / "calibration" / f"GW170814_{name}_CalEnv.txt") for name in DETECTORS}
    inputs = O1_EVENTS[0].read_strain(data), GPS, O1_EVENTS[0].read_spectra(data), HEAVY_PRIOR
    result = chirpsift.load().infer(*inputs, approximant="IMRPhenomPv2", calibration=envelopes, ess=300, samples=500)
    result.save(output_directory / "event", force=True, report=False)
    command = ["summarypages", *PESUMMARY_OPTIONS.split(), "--calibration", *map(":".join, envelopes.items()), "--psd"]
    for name, table in bilby.read_in_result(str(output_directory / "event" / "result.hdf5")).meta_data["psd"].items():
        np.savetxt(output_directory / "event" / f"{name}_psd.txt", table)
        command.append(f"{name}:event/{name}_psd.txt")
    subprocess.run(command, cwd=output_directory, check=True)
    plots = output_directory / "pages" / "plots"
    return all((plots / f"event_{name}_plot.png").is_file() for name in ("psd", "calibration"))


CHECKS = {"script": check_script, "pipe": check_pipe, "pesummary": check_pesummary}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("check", choices=CHECKS)
    arguments = parser.parse_args()
    iers.conf.auto_download = False
    arguments.out.mkdir(parents=True, exist_ok=True)
    (arguments.out / "GW150914.prior").write_text(PRIOR_FILE)
    has_passed = CHECKS[arguments.check](arguments.data.resolve(), arguments.out.resolve())
    print("Passed" if has_passed else "Failed")
    sys.exit(not has_passed)
