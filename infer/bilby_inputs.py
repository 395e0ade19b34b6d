"""From bilby's interferometers, priors and waveform arguments to the inputs of an analysis."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import lalsimulation
import numpy as np
import torch
from bilby.core.prior import Constraint

from chirpsift.errors import InputError
from chirpsift.simulator.data.conditioning import EXCLUDED_PSD, Segment
from chirpsift.simulator.data.grid import get_segment_grid
from chirpsift.simulator.numerics import TAU
from chirpsift.simulator.priors.prior_file import read_priors
from chirpsift.simulator.priors.prior_text import PriorText

_CHECKED_QUANTILES = np.linspace(0.01, 0.99, 9)


def format_priors(priors: Mapping[str, Any], origin: str) -> PriorText:
    """The text of a prior file. Raises InputError for a prior that its `repr` does not reproduce."""
    with np.printoptions(threshold=sys.maxsize, linewidth=sys.maxsize, floatmode="unique"):
        file = PriorText("".join(f"{name} = {prior!r}\n" for name, prior in priors.items()), origin, trusted=True)
    for name, parsed in read_priors(file).items():
        if not isinstance(parsed, Constraint):
            actual, expected = (prior.rescale(_CHECKED_QUANTILES) for prior in (parsed, priors[name]))
            if not np.allclose(actual, expected, rtol=1e-12, atol=1e-4 * np.ptp(expected)):
                raise InputError(f"{origin}: the prior of {name} cannot be rebuilt from its repr, {parsed!r:.200}.")
    return file


def convert_waveform_arguments(arguments: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The equivalent fields of `AnalysisConfig`, and the names of the arguments that have no equivalent."""
    remaining = {name: value for name, value in arguments.items() if value is not None}
    for name in ("minimum_frequency", "maximum_frequency", "catch_waveform_errors"):
        remaining.pop(name, None)
    approximant = remaining.pop("waveform_approximant", "IMRPhenomPv2")
    # LALSimulation ignores the case of the name.
    approximant = next((name for name in dir(lalsimulation) if name.lower() == approximant.lower()), approximant)
    fields = {"approximant": approximant, "reference_frequency": remaining.pop("reference_frequency", 50.0)}
    for name, default in {"spin": -1, "tidal": -1, "phase": -1, "amplitude": 0}.items():
        if approximant.startswith("IMRPhenom") or remaining.get(f"pn_{name}_order") == default:
            remaining.pop(f"pn_{name}_order", None)  # the phenomenological models have fixed orders
    if modes := remaining.pop("mode_array", None):
        remaining["ModeArray"] = [[int(index) for index in mode] for mode in modes]
    unknown = [name for name in remaining if not hasattr(lalsimulation, f"SimInspiralWaveformParamsInsert{name}")]
    return fields | {"waveform_options": {name: remaining[name] for name in remaining if name not in unknown}}, unknown


def build_segment(interferometers: Sequence[Any], gps: float, bands: Mapping[str, tuple[float, float]]) -> Segment:
    """The interferometers' frequency-domain strain and PSDs as they are, with time 0 moved to `gps`."""
    duration, band = interferometers[0].duration, (min(b[0] for b in bands.values()), max(b[1] for b in bands.values()))
    frequencies = get_segment_grid(duration, band).frequencies.numpy()
    strain, psd = {}, {}
    for interferometer in sorted(interferometers, key=lambda interferometer: interferometer.name):
        name, bins = interferometer.name, np.rint(frequencies * duration).astype(int)
        spectrum = interferometer.power_spectral_density_array[bins]
        is_used = interferometer.frequency_mask[bins] & (spectrum < EXCLUDED_PSD)
        is_used &= (frequencies >= bands[name][0]) & (frequencies < bands[name][1])
        if not (spectrum[is_used] > 0).all() or not is_used.any():
            raise InputError(f"{name}'s PSD must be positive and finite within its band.")
        shift = np.exp(1j * TAU * frequencies * (gps - interferometer.start_time))
        strain[name] = torch.from_numpy(np.where(is_used, interferometer.frequency_domain_strain[bins] * shift, 0))
        psd[name] = torch.from_numpy(np.where(is_used, spectrum, EXCLUDED_PSD))
    narrower_bands = {name: own_band for name, own_band in bands.items() if own_band != band}
    return Segment(gps, duration, band, strain, psd, detector_bands=narrower_bands)
