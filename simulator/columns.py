"""Parameters as the columns of a posterior or of a table of true values, in bilby's names."""

import numpy as np

from chirpsift.simulator.binary import compute_derived_parameters
from chirpsift.types import Parameters


def build_source_columns(source: Parameters, gps: float) -> dict[str, np.ndarray]:
    columns = {name: value.numpy() for name, value in (source | compute_derived_parameters(source)).items()}
    columns["geocent_time"] = gps + columns.pop("time")
    return columns


def build_glitch_columns(prefix: str, glitch: Parameters, gps: float) -> dict[str, np.ndarray]:
    """One glitch's columns. In rows without the glitch, the SNR is 0 and the other parameters are arbitrary."""
    columns = {f"{prefix}_{name}": value.numpy() for name, value in glitch.items()}
    columns[f"{prefix}_time"] = gps + columns[f"{prefix}_time"]
    return {prefix: (columns[f"{prefix}_snr"] > 0).astype(int), **columns}
