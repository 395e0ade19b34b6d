"""The exact mode's cost with Virgo and with calibration errors, and GW170814 with two and three detectors.

Times are CPU seconds in one process, for the same simulated events under the O3 spectra.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import pandas as pd

import chirpsift
from chirpsift.infer.efficiency import ScoringConfig
from chirpsift.infer.results.sky_density import compute_sky_areas
from chirpsift.simulator.io.spectrum_files import read_spectra
from chirpsift.simulator.priors.source import SourcePrior, get_named_prior
from chirpsift.validate.o1_events import GW170814

HLV = ("H1", "L1", "V1")


def simulate_events(arguments, snr_range):
    """Draws from bbh_medium with an SNR in three detectors within `snr_range`. Loud ones come from a smaller volume."""
    spectra = read_spectra({name: arguments.data / "asd" / f"O3_{name}_ASD.txt" for name in HLV}, {})
    prior = get_named_prior("bbh_medium").model_dump() | {"distance": (50, min(2500, 30000 / snr_range[0]))}
    prior["mass_ratio"] = arguments.min_mass_ratio, 1
    scoring = ScoringConfig(SourcePrior(**prior), 0, snr_range, arguments.glitch, HLV, spectra)
    return map(scoring.simulate_event, range(arguments.events))


def time_analysis(model, event, detectors, **options):
    strain, psd = ({name: table[name] for name in detectors} for table in (event.strain, event.psd))
    start_time = time.process_time()
    summary = model.infer(
        strain, event.gps, psd, seed=0, workers=1, **{"approximant": "IMRPhenomPv2"} | options
    ).summary
    row = {"seconds": time.process_time() - start_time} | {key: summary[key] for key in ("ess", "efficiency")}
    return row | {"evaluations": summary["likelihood_evaluations"], "flags": len(summary["flags"])}


def compare_times(model, events, variants):
    """`variants` has two sets of keywords of `time_analysis`, by name. The first is the baseline."""
    rows = []
    for index, event in enumerate(events):
        for name, options in variants.items():
            if index == 0:  # loads the kernels and imports
                time_analysis(model, event, **options | {"ess": 10, "max_time": 5})
            snrs = "/".join(f"{event.truth[f'{detector}_snr']:.0f}" for detector in HLV)
            rows.append({"event": index, "snr": snrs, "variant": name} | time_analysis(model, event, **options))
            print(*(f"{value:.3g}" if isinstance(value, float) else value for value in rows[-1].values()), flush=True)
    baseline, other = (pd.DataFrame(rows).query("variant == @name")["seconds"].to_numpy() for name in variants)
    print(f"Ratio of the totals {other.sum() / baseline.sum():.2f}; median ratio {np.median(other / baseline):.2f}")


def compare_detector_counts(model, arguments):
    events = simulate_events(arguments, (10, 30))
    variants = {"".join(names): {"detectors": names, "ess": arguments.ess} for names in (HLV[:2], HLV)}
    compare_times(model, events, variants)


def compare_calibration(model, arguments):
    envelopes = {name: arguments.data / "calibration" / f"GW170814_{name}_CalEnv.txt" for name in HLV}
    events = simulate_events(arguments, (0.9 * arguments.snr, 1.1 * arguments.snr))
    options = {"detectors": HLV, "ess": arguments.ess}
    compare_times(model, events, {"none": options, "envelopes": options | {"calibration": envelopes}})


def compare_gw170814(model, arguments):
    """Under 2-OGC's form of prior, without the glitch model, as there."""
    strain, spectra = GW170814.read_strain(arguments.data), GW170814.read_spectra(arguments.data)
    samples = GW170814.read_samples(arguments.data)
    posteriors = {"2-OGC": GW170814.read_posterior(arguments.data).assign(ra=samples["ra"], dec=samples["dec"])}
    for detectors in (HLV, HLV[:2]):
        data, psd = ({name: table[name] for name in detectors} for table in (strain, spectra))
        result = model.infer(
            data,
            GW170814.gps,
            psd,
            GW170814.prior,
            False,
            ess=arguments.ess,
            seed=0,
            workers=1,
            approximant="IMRPhenomPv2",
        )
        posteriors["".join(detectors)] = result.posterior
    for name, posterior in posteriors.items():
        print(f"{name}: 90% sky area {compute_sky_areas(posterior)['90']:.0f} square degrees")
        print(posterior[list(posteriors["2-OGC"])].quantile([0.05, 0.5, 0.95]).round(2).to_string())


COMPARISONS = {"detectors": compare_detector_counts, "calibration": compare_calibration, "gw170814": compare_gw170814}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("comparisons", nargs="+", choices=COMPARISONS)
    parser.add_argument("--events", type=int, default=6)
    parser.add_argument("--ess", type=int, default=2000)
    parser.add_argument("--snr", type=float, default=25, help="of the calibration comparison")
    parser.add_argument("--min-mass-ratio", type=float, default=0.05, help="of the injections")
    parser.add_argument("--glitch", action="store_true", help="add one that overlaps the signal, in a random detector")
    arguments = parser.parse_args()
    for comparison in arguments.comparisons:
        COMPARISONS[comparison](chirpsift.load(), arguments)
