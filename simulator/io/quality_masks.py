"""GWOSC's data-quality and hardware-injection masks, in which a cleared bit marks a second."""

from collections.abc import Sequence
from pathlib import Path

import h5py
import numpy as np
from numpy.typing import NDArray

from chirpsift.simulator.data.strain import Veto, find_runs

# Burst categories and CAT3 do not veto a compact binary. Continuous-wave and stochastic injections are not transient.
_REASONS = {
    "DATA": "has no valid data",
    "CBC_CAT1": "fails the CBC CAT1 data-quality check",
    "CBC_CAT2": "fails the CBC CAT2 data-quality check",
    "NO_CBC_HW_INJ": "has a compact-binary hardware injection",
    "NO_BURST_HW_INJ": "has a burst hardware injection",
    "NO_DETCHAR_HW_INJ": "has a detector-characterisation hardware injection",
}
_HDF5_MASKS = {
    "quality/simple/DQmask": "quality/simple/DQShortnames",
    "quality/injections/Injmask": "quality/injections/InjShortnames",
}
# A frame file does not name its bits. They have the order of the HDF5 files.
_FRAME_BITS = {
    "DQMASK": ("DATA", "CBC_CAT1", "CBC_CAT2"),
    "INJMASK": ("NO_CBC_HW_INJ", "NO_BURST_HW_INJ", "NO_DETCHAR_HW_INJ"),
}


def read_hdf5_vetoes(file: h5py.File) -> tuple[Veto, ...]:
    vetoes = []
    for mask_path, names_path in _HDF5_MASKS.items():
        if mask_path in file and names_path in file:
            mask, bit_names = file[mask_path], file[names_path].asstr()[()]
            vetoes += _decode_mask(mask[()], float(mask.attrs["Xstart"]), float(mask.attrs["Xspacing"]), bit_names)
    return tuple(vetoes)


def read_frame_vetoes(path: Path, channels: Sequence[str], strain_channel: str) -> tuple[Veto, ...]:
    """From the mask channels whose names differ from `strain_channel` only in the suffix STRAIN."""
    from gwpy.timeseries import TimeSeries

    vetoes = []
    for suffix, bit_names in _FRAME_BITS.items():
        if (channel := strain_channel.removesuffix("STRAIN") + suffix) in channels:
            mask = TimeSeries.read(str(path), channel)
            vetoes += _decode_mask(mask.value, float(mask.t0.value), float(mask.dt.value), bit_names)
    return tuple(vetoes)


def _decode_mask(mask: NDArray[np.number], start: float, step: float, bit_names: Sequence[str]) -> list[Veto]:
    return [
        Veto(start + first * step, start + stop * step, _REASONS[name])
        for bit, name in enumerate(bit_names)
        if name in _REASONS
        for first, stop in find_runs(mask.astype(np.int64) >> bit & 1 == 0)
    ]
