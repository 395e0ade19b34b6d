"""The black hole that a merger leaves."""

import lalsimulation
import numpy as np
import pandas as pd


def compute_remnant(posterior: pd.DataFrame) -> pd.DataFrame:
    """The remnant's detector-frame mass, in solar masses, and spin, by IMRPhenomX's numerical-relativity fits."""
    q = posterior["mass_ratio"]
    eta = (q / (1 + q) ** 2).clip(upper=0.25)
    chi_1, chi_2 = (posterior[f"a_{i}"] * np.cos(posterior[f"tilt_{i}"]) for i in (1, 2))
    mass_fraction = np.vectorize(lalsimulation.SimIMRPhenomXFinalMass2017)(eta, chi_1, chi_2)
    spin = np.vectorize(lalsimulation.SimIMRPhenomXPrecessingFinalSpin2017)(eta, chi_1, chi_2, posterior["chi_p"])
    return pd.DataFrame(
        {"final_mass": mass_fraction * (posterior["mass_1"] + posterior["mass_2"]), "final_spin": np.abs(spin)}
    )
