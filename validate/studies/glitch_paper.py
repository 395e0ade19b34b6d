"""The signal-plus-glitch paper: every analysis of its injection, and three real events."""

import json
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import lalsimulation
import numpy as np
import pandas as pd

from chirpsift.csv_output import format_csv
from chirpsift.infer.event_files import EventFiles
from chirpsift.infer.model import Model
from chirpsift.infer.results import plots
from chirpsift.infer.results.intervals import compute_intervals, format_interval
from chirpsift.infer.results.result import Result
from chirpsift.output import lock_output_directory, refuse_foreign_file, refuse_overwrite, stage_files, write_text
from chirpsift.parallel import count_available_cores
from chirpsift.progress import Progress
from chirpsift.simulator.data.spectra import Spectrum
from chirpsift.simulator.detectors import DEFAULT_NETWORK
from chirpsift.simulator.glitches.scattered_light import ScatteredLight
from chirpsift.simulator.injection.simulator import Injection, Simulator
from chirpsift.simulator.numerics import to_parameter_batch
from chirpsift.simulator.priors.source import get_named_prior
from chirpsift.simulator.waveforms import WaveformGenerator
from chirpsift.validate import imr

_APPROXIMANT = "IMRPhenomXPHM"
_DURATION = 4.0  # s
_SNR = 30.0
_GLITCH_DRAW_COUNT = 3
# The paper gives the masses and spins. The angles are arbitrary.
_SOURCE = {
    **{"chirp_mass": (30 * 28) ** 0.6 / 58**0.2, "mass_ratio": 28 / 30, "luminosity_distance": 1000.0, "time": 0.0},
    **{"a_1": 0.2, "a_2": 0.2, "tilt_1": 0.0, "tilt_2": 0.0, "phi_12": 0.0, "phi_jl": 0.0},
    **{"theta_jn": 0.4, "psi": 2.66, "phase": 1.3, "ra": 1.375, "dec": -1.21},
}
_BLIP = {"snr": 70.0, "frequency": 100.0, "gamma": 5.0, "phase": 1.0, "time": -0.2}
_PRIOR = """\
chirp_mass = bilby.gw.prior.UniformInComponentsChirpMass(minimum=15, maximum=35)
mass_ratio = bilby.gw.prior.UniformInComponentsMassRatio(minimum=0.05, maximum=1)
luminosity_distance = PowerLaw(alpha=2, minimum=10, maximum=10000)
geocent_time = Uniform(minimum={early}, maximum={late})
L1_A = Uniform(minimum=0, maximum=500)
L1_f = Uniform(minimum=15, maximum=1000)
L1_gamma = Uniform(minimum=0, maximum=1000)
"""
_GW200129 = "GW200129_065458", 1264316116.43
_GW250114 = "GW250114_082203", 1420878141.22
_GW191109 = "GW191109_010717", 1257296855.2

Row = tuple[str, str, str]  # the quantity, chirpsift's value and the paper's


def simulate_injection() -> Injection:
    """The paper's signal and blip, in L1 at design sensitivity."""
    frequencies = np.arange(10, 2048.01, 0.25, dtype=np.float64)
    design = Spectrum(frequencies, np.vectorize(lalsimulation.SimNoisePSDaLIGOZeroDetHighPower)(frequencies))
    waveform, analysed = WaveformGenerator(approximant=_APPROXIMANT), (_DURATION, (20.0, 1000.0))
    simulator = Simulator(
        get_named_prior("bbh"), ("L1",), spectra={"L1": design}, waveform=waveform, analysis_window=analysed
    )

    def inject_at_distance(distance: float) -> Injection:
        return simulator.inject(
            to_parameter_batch(_SOURCE | {"luminosity_distance": distance}),
            {"L1": to_parameter_batch(_BLIP)},
            np.random.default_rng(0),
        )

    return inject_at_distance(1000 * inject_at_distance(1000.0).truth["snr"] / _SNR)


def run_study(
    output_directory: Path, data_directory: Path | None, workers: int | None, progress: Progress
) -> pd.DataFrame:
    """Run or resume the study, and return its table. Each analysis is saved in a subdirectory, and reused."""
    model = Model.load("default")
    options: dict[str, Any] = {
        "approximant": _APPROXIMANT,
        "seed": 0,
        "ess": 500,
        "max_time": 900,
        "workers": workers or count_available_cores(),
    }

    def analyse_event(name: str, *event: Any, **overrides: Any) -> Result:
        with lock_output_directory(output_directory / name):
            if not (output_directory / name / "summary.json").exists():
                overrides["progress"] = lambda task, fraction: progress(f"{name}: {task}", fraction)
                model.infer(*event, **options | overrides).save(output_directory / name)
            return Result.read(output_directory / name)

    def get_imr_summary(name: str, result: Result, **overrides: Any) -> dict[str, Any]:
        overrides |= {"ess": 300, "workers": options["workers"], "progress": progress}
        return resume_imr_test(result, model, output_directory / name, **overrides)

    with lock_output_directory(output_directory):
        refuse_foreign_file(output_directory / "table.csv", "quantity,chirpsift,paper\n")
        refuse_foreign_file(output_directory / "paper.prior", _PRIOR.partition("{")[0])
        is_resumed = (output_directory / "paper.prior").exists()  # the first file that the study writes
        refuse_overwrite(output_directory, ["subtraction.png"], force=is_resumed)
        rows = _analyse_injection(output_directory, analyse_event, get_imr_summary)
        rows += _analyse_gw200129(data_directory, analyse_event)
        rows += _analyse_gw250114(data_directory, analyse_event)
        rows += _analyse_gw191109(data_directory, analyse_event)
        table = pd.DataFrame(rows, columns=["quantity", "chirpsift", "paper"])
        write_text(output_directory / "table.csv", format_csv(table))
    return table


def resume_imr_test(result: Result, model: Model, directory: Path, **options: Any) -> dict[str, Any]:
    """The IMR summary in `directory`, computed if it is missing or outdated: format 1 lacks the prior reweighting."""
    path = directory / "imr.json"
    if path.exists() and (summary := json.loads(path.read_text()))["format_version"] >= imr.FORMAT_VERSION:
        return summary
    return imr.run_imr_test(result, model, directory, force=path.exists(), **options)


def _format_intervals(result: Result, *names: str) -> str:
    flags = [f"flagged {flag['code']}" for flag in result.summary["flags"]]
    return "; ".join([*map(format_interval, compute_intervals(result.posterior, names).values()), *flags])


def _format_gr_quantile(imr_summary: dict[str, Any]) -> str:
    return f"{imr_summary['gr_quantile']:.0%}" + ("" if imr_summary["reliable"] else "; not reliable")


def _analyse_injection(
    output_directory: Path, analyse_event: Callable[..., Result], get_imr_summary: Callable[..., dict[str, Any]]
) -> list[Row]:
    event, prior = simulate_injection(), output_directory / "paper.prior"
    write_text(prior, _PRIOR.format(early=event.gps - 0.3, late=event.gps + 0.3))
    analyse_with_prior = partial(analyse_event, gps=event.gps, psd=event.psd, prior=prior, duration=_DURATION)
    joint = analyse_with_prior("joint", event.strain, glitch_probability=1, ess=1000)
    signal_only = analyse_with_prior("signal-only", event.strain, glitch=False)
    subtracted = {"median": analyse_with_prior("median-subtracted", joint.subtract(), glitch=False)}
    subtracted |= {
        f"draw {i}": analyse_with_prior(f"draw-{i}-subtracted", joint.subtract(i), glitch=False)
        for i in range(_GLITCH_DRAW_COUNT)
    }
    with stage_files(output_directory) as staging_directory:
        plotted = {"joint": joint, **dict(list(subtracted.items())[:3])}
        figure = plots.plot_corner({name: result.posterior for name, result in plotted.items()})
        figure.savefig(staging_directory / "subtraction.png")

    joint_imr = get_imr_summary("joint", joint)
    signal_only_imr = get_imr_summary("signal-only", signal_only, split=joint_imr["split_frequency"])
    parameters = "mass_1", "mass_2", "chi_eff"
    worker_minutes = joint.summary["seconds"] * joint.summary["settings"]["workers"] / 60
    return [
        ("Joint: masses and chi_eff; true 30, 28, 0.2", _format_intervals(joint, *parameters), "recovered"),
        (
            "Joint: SNRs of signal and glitch",
            _format_intervals(joint, "network_optimal_snr", "L1_glitch_snr"),
            "30.8; 69.86",
        ),
        ("Joint: log10 Bayes factor", f"{joint.summary['log_bayes_factor'] / math.log(10):.0f}", "1244"),
        ("Joint: credible level of GR", _format_gr_quantile(joint_imr), "under 90%"),
        ("Joint: minutes times workers", f"{worker_minutes:.1f}", "30000"),
        (
            "Signal only: masses and chi_eff",
            _format_intervals(signal_only, *parameters),
            "heavy, unequal, anti-aligned",
        ),
        ("Signal only: SNR", _format_intervals(signal_only, "network_optimal_snr"), "68.9"),
        ("Signal only: log10 Bayes factor", f"{signal_only.summary['log_bayes_factor'] / math.log(10):.0f}", "997"),
        ("Signal only: credible level of GR", _format_gr_quantile(signal_only_imr), "over 90%"),
        *(
            (f"Less the glitch's {name}: masses and chi_eff", _format_intervals(result, *parameters), "recovered")
            for name, result in subtracted.items()
        ),
    ]


def _analyse_gw200129(data_directory: Path | None, analyse_event: Callable[..., Result]) -> list[Row]:
    name, gps = _GW200129
    files = {}
    if data_directory:
        for detector in DEFAULT_NETWORK:
            files[detector] = [data_directory / "strain" / f"{detector[0]}-{detector}_GWOSC_4KHZ_R1-1264316101-32.hdf5"]
    event, rows = EventFiles(name, gps, files).read(), []
    for label, glitch in (("joint", True), ("signal-only", False)):
        result = analyse_event(f"gw200129-{label}", *event, glitch=glitch, duration=8.0)
        intervals = _format_intervals(result, "a_1", "tilt_1", "chi_p")
        rows.append((f"GW200129, {label}: a_1, tilt_1, chi_p", intervals, "nearly in plane" * glitch))
    return rows


def _analyse_gw250114(data_directory: Path | None, analyse_event: Callable[..., Result]) -> list[Row]:
    """The paper has both detectors and NRSur7dq4."""
    name, gps = _GW250114
    files = {"H1": [data_directory / "strain" / f"{name}_H1.gwf"]} if data_directory else {}
    result = analyse_event("gw250114", *EventFiles(name, gps, files, detectors=["H1"]).read())
    return [("GW250114, H1 alone: chirp mass", _format_intervals(result, "chirp_mass"), "31.2 [30.6, 31.6]")]


def _analyse_gw191109(data_directory: Path | None, analyse_event: Callable[..., Result]) -> list[Row]:
    """Scattered light overlapped this signal in L1. The paper does not analyse it."""
    name, gps = _GW191109
    files = {}
    if data_directory:
        for detector in DEFAULT_NETWORK:
            files[detector] = [data_directory / "catalog" / f"{detector[0]}-{detector}_{name}-1257296815-48.hdf5"]
    event, rows = EventFiles(name, gps, files, detectors=DEFAULT_NETWORK).read(), []
    for label, glitch in ((ScatteredLight.name, True), ("signal-only", False)):
        result = analyse_event(f"gw191109-{label}", *event, glitch=glitch, glitch_model=ScatteredLight.name)
        intervals = _format_intervals(result, "chirp_mass", "chi_eff")
        component_count = len(result.summary["glitch_components"])
        rows.append((f"GW191109, {label}: chirp mass, chi_eff", f"{intervals}; {component_count} components", ""))
    return rows
