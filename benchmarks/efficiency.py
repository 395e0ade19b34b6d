"""A model's importance-sampling efficiency, by waveform, detectors and mass."""

import argparse
from pathlib import Path

import pandas as pd

import chirpsift
from chirpsift.infer.efficiency import ScoringConfig
from chirpsift.simulator.io.spectrum_files import read_spectra
from chirpsift.simulator.priors.source import SourcePrior, get_named_prior
from chirpsift.validate.o1_events import O1_EVENTS
from chirpsift.validate.score import score_models

# Under the O3 spectra, each distance bound encloses most binaries of SNR 8.
O3_PRIORS = {
    "heavy": SourcePrior(chirp_mass=(20, 60), distance=(50, 5000)),
    "light": SourcePrior(chirp_mass=(8, 20), distance=(50, 2000)),
}


def build_cells(data_directory):
    """The settings of each ScoringConfig by name."""
    cells = {}
    for mass, event in zip(O3_PRIORS, O1_EVENTS[1:], strict=True):
        o1 = {"prior": get_named_prior(event.name), "spectra": event.read_spectra(data_directory)}
        cells[f"pv2-hl-{mass}"] = o1 | {"approximant": "IMRPhenomPv2"}
        cells[f"pv2-hl-{mass}-glitch"] = cells[f"pv2-hl-{mass}"] | {"glitch": True}
        for label, detectors in (("hl", ("H1", "L1")), ("hlv", ("H1", "L1", "V1"))):
            spectra = read_spectra({name: data_directory / "asd" / f"O3_{name}_ASD.txt" for name in detectors}, {})
            cells[f"xphm-{label}-{mass}"] = {"prior": O3_PRIORS[mass], "detectors": detectors, "spectra": spectra}
    return cells


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory of public data")
    parser.add_argument("out", type=Path, help="stores each cell's scores, so that the run resumes")
    parser.add_argument("cells", nargs="*", help="by default all")
    parser.add_argument("--events", type=int, default=40)
    parser.add_argument("--draws", type=int, default=50000)
    parser.add_argument("--models", nargs="+", default=["default"])
    parser.add_argument("--seed", type=int, default=4)
    parser.add_argument("--workers", type=int, default=2)
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    models, cells = list(map(chirpsift.load, arguments.models)), build_cells(arguments.data)
    checksums = "-".join(model.sha256[:8] for model in models)
    for name in arguments.cells or cells:
        path = arguments.out / f"{name}-{arguments.events}x{arguments.draws}-{arguments.seed}-{checksums}.csv"
        if not path.exists():
            scoring = ScoringConfig(**cells[name], draws=arguments.draws, seed=arguments.seed)
            pd.DataFrame(score_models(models, scoring, arguments.events, arguments.workers)).to_csv(path, index=False)
        print(name, pd.read_csv(path).filter(regex="efficiency|divergence").median().round(3).to_dict(), flush=True)
