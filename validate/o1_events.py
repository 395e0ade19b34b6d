"""The O1 events and GW170814, with PyCBC's 2-OGC posteriors (Nitz et al. 2020), from the public data directory."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pandas as pd
import torch

from chirpsift.simulator import binary
from chirpsift.simulator.data.spectra import Spectrum
from chirpsift.simulator.data.strain import Strain
from chirpsift.simulator.detectors import DetectorNetwork
from chirpsift.simulator.io.spectrum_files import read_spectra
from chirpsift.simulator.io.strain_files import read_strain
from chirpsift.simulator.priors.source import SourcePrior

O1_NETWORK = DetectorNetwork(("H1", "L1"))


@dataclass(frozen=True)
class PublishedEvent:
    name: str
    gps: float
    prior: SourcePrior  # 2-OGC's, with distance bounds that do not truncate the posterior
    detectors: tuple[str, ...] = O1_NETWORK

    def read_strain(self, data_directory: Path) -> dict[str, Strain]:
        """From the 32 s files, whose names end in -START-32."""
        files = (data_directory / "strain").glob("*-32.hdf5")
        paths = [path for path in files if 0 < self.gps - int(path.stem.split("-")[-2]) < 32]
        return {
            name: read_strain([path for path in paths if f"-{name}_" in path.name], name) for name in self.detectors
        }

    def read_spectra(self, data_directory: Path) -> dict[str, Spectrum]:
        return read_spectra(
            {name: data_directory / "asd" / f"{self.name}_{name}_ASD.txt" for name in self.detectors}, {}
        )

    def read_samples(self, data_directory: Path) -> dict[str, np.ndarray]:
        """The published columns: the masses are in the source frame, and unordered."""
        with h5py.File(data_directory / "published" / f"2-ogc_{self.name}.hdf") as file:
            return {name: column[()] for name, column in file["samples"].items()}

    def read_posterior(self, data_directory: Path) -> pd.DataFrame:
        """Chirp mass, mass ratio, chi_eff and distance, in bilby's names."""
        samples = {name: torch.from_numpy(column) for name, column in self.read_samples(data_directory).items()}
        q = samples["mass2"] / samples["mass1"]
        chi_1, chi_2 = (samples[f"spin{i}_a"] * samples[f"spin{i}_polar"].cos() for i in (1, 2))
        return pd.DataFrame(
            {
                "chirp_mass": binary.compute_chirp_mass(samples["mass1"], samples["mass2"]) * (1 + samples["redshift"]),
                "mass_ratio": q.minimum(1 / q),
                "chi_eff": binary.compute_chi_eff(q, chi_1, chi_2),
                "luminosity_distance": samples["distance"],
            }
        )


def _build_prior(
    mass_1: tuple[float, float], mass_2: tuple[float, float], max_distance: float, **bounds: Any
) -> SourcePrior:
    return SourcePrior(
        mass_frame="source", mass_1=mass_1, mass_2=mass_2, mass_ratio=(0.03, 1), distance=(50, max_distance), **bounds
    )


O1_EVENTS = (
    PublishedEvent("GW150914", 1126259462.43, _build_prior((15, 80), (5, 80), 1500)),
    PublishedEvent("GW151012", 1128678900.45, _build_prior((10, 90), (3, 80), 3000)),
    PublishedEvent("GW151226", 1135136350.65, _build_prior((7, 50), (3, 15), 1500, chirp_mass=(8.72, 10.66))),
)
GW170814 = PublishedEvent("GW170814", 1186741861.53, _build_prior((15, 80), (5, 80), 1500), ("H1", "L1", "V1"))
"""The first merger with Virgo's data, from O2."""
