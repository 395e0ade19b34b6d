"""A user's table of injection parameters."""

import logging
import math
from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd
import torch

from chirpsift.errors import InputError
from chirpsift.simulator import binary, cosmology
from chirpsift.simulator.detectors import DEFAULT_NETWORK, SUPPORTED_DETECTORS
from chirpsift.simulator.glitches import GlitchModel
from chirpsift.simulator.io.tables import Table, read_named_table
from chirpsift.validate.pp.campaign import TRIGGER_GPS

Values = dict[str, float]

_PI, _TAU = 3.1416, 6.2832  # rounded up, so that rounded table values pass
_POSITIVE_RANGE = (1e-3, 1e6)
_SOURCE_RANGES = {
    **dict.fromkeys(("chirp_mass", "luminosity_distance"), _POSITIVE_RANGE),
    "mass_ratio": (1e-3, 1),
    **dict.fromkeys(("a_1", "a_2"), (0, 1)),
    **dict.fromkeys(("tilt_1", "tilt_2", "theta_jn"), (0, _PI)),
    **dict.fromkeys(("phi_12", "phi_jl", "phase", "ra", "psi"), (-_TAU, _TAU)),
    "dec": (-_PI / 2, _PI / 2),
    "geocent_time": (-1, 1),
}
_DERIVED_RANGES = {
    **dict.fromkeys(("mass_1", "mass_2", "mass_1_source", "mass_2_source", "chirp_mass_source"), _POSITIVE_RANGE),
    "redshift": (1e-7, 30),
    "chi_eff": (-1, 1),
    "chi_p": (0, 1),
}
_GLITCH_RANGES = {"time": (-128, 2), "phase": (-_TAU, _TAU), "snr": (0, 1e6)}
_PERIODS = {"psi": math.pi, **dict.fromkeys(("phi_12", "phi_jl", "phase", "ra"), math.tau)}
_SNR_COLUMNS = ("snr", "network_optimal_snr", *(f"{detector}_snr" for detector in SUPPORTED_DETECTORS))
# Other parameterisations, and what replaces each. Ignoring one would draw from the prior what the user has fixed.
_UNSUPPORTED_COLUMNS = {
    "distance": "luminosity_distance",
    "time": "geocent_time",
    **dict.fromkeys(("total_mass", "total_mass_source", "symmetric_mass_ratio"), "mass_1 and mass_2"),
    **dict.fromkeys(("cos_theta_jn", "iota", "inclination"), "theta_jn"),
    **{
        name: f"a_{i} and tilt_{i}"
        for i in (1, 2)
        for name in (f"chi_{i}", f"cos_tilt_{i}", *(f"spin_{i}{axis}" for axis in "xyz"))
    },
}
_SHIPPED_GLITCH_PARAMETERS = ("frequency", "gamma", "quality")

logger = logging.getLogger(__name__)


def count_truth_rows(path: str) -> int:
    return len(read_named_table(path, _SOURCE_RANGES | _DERIVED_RANGES).cells)


def read_truths(
    path: str, count: int, model: GlitchModel, detectors: Sequence[str] = DEFAULT_NETWORK
) -> list[tuple[Values, dict[str, Values]]]:
    """The source parameters, and the glitch parameters by detector, that the first `count` rows give."""
    glitch_ranges = {name: _GLITCH_RANGES.get(name, (0, 1e6)) for name in model.parameters}
    ranges: dict[str, tuple[float, float]] = {**_SOURCE_RANGES, **_DERIVED_RANGES}
    for detector in detectors:
        ranges |= {f"{detector}_glitch_{name}": bounds for name, bounds in glitch_ranges.items()}
        ranges[f"{detector}_glitch"] = (0, 1)
    unsupported = _UNSUPPORTED_COLUMNS | {
        f"{detector}_glitch_{name}": f"the parameters of the {model.name} glitch model"
        for detector in detectors
        for name in _SHIPPED_GLITCH_PARAMETERS
        if name not in model.parameters
    }
    table = read_named_table(path, [*ranges, *unsupported, *_SNR_COLUMNS, "gps"])
    for name in filter(unsupported.__contains__, table.cells):
        raise InputError(f"{path}: unknown column {name!r}. Give {unsupported[name]} instead.")
    if (row_count := len(table.cells)) < count:
        raise InputError(f"{path} has {row_count} rows, fewer than the {count} injections requested. Lower -n.")
    table = Table(table.cells[:count], path)

    given = _parse_values(table, ranges)
    source = _resolve_source(given, path)
    _check_derived_values(given, source, path)
    # An optimal SNR depends on the campaign's PSD. It can only be a record of a fully specified source.
    for name in filter(_SNR_COLUMNS.__contains__, table.cells):
        _require_columns(source, _SOURCE_RANGES, f"{name} is computed from the injection, and cannot be set", path)
    glitches = {detector: _resolve_glitch(given, detector, model, path) for detector in detectors}

    table.report_ignored_columns([*ranges, "gps"])
    if row_count > count:
        logger.warning("%s: using the first %d of %d rows.", path, count, row_count)
    sources = source.rename(columns={"geocent_time": "time"}).to_dict("index")
    glitch_rows = {detector: glitch.to_dict("index") for detector, glitch in glitches.items()}
    return [(sources[line], {name: rows.get(line, {}) for name, rows in glitch_rows.items()}) for line in sources]


def _parse_values(table: Table, ranges: dict[str, tuple[float, float]]) -> pd.DataFrame:
    """The columns in `ranges` as numbers within their range, with times relative to the trigger."""
    trigger = table.get_floats("gps") if "gps" in table.cells else TRIGGER_GPS
    columns = {}
    for name in filter(ranges.__contains__, table.cells):
        values, (low, high) = table.get_floats(name), ranges[name]
        unit = " rad" if high in (_PI / 2, _PI, _TAU) else ""
        if name.endswith("_time"):
            values, unit = np.where(np.abs(values) < 1000, values, values - trigger), " s from the trigger"
        if len(invalid := table.cells.index[~((low <= values) & (values <= high))]):
            raise InputError(
                f"{table.origin}, line {invalid[0]}: {name} is {table.cells[name][invalid[0]]!r}, "
                f"but must be from {low:g} to {high:g}{unit}."
            )
        columns[name] = values % _PERIODS[name] if name in _PERIODS else values
    return pd.DataFrame(columns, table.cells.index)


def _resolve_source(given: pd.DataFrame, path: str) -> pd.DataFrame:
    """The sampled parameters that the table gives or implies. Detector-frame values take precedence."""
    values = given.copy()
    if "redshift" in values and "luminosity_distance" not in values:
        values["luminosity_distance"] = cosmology.compute_luminosity_distance(_to_tensor(values["redshift"])).numpy()
    for name in ("mass_1", "mass_2", "chirp_mass"):
        if f"{name}_source" in values:
            _require_columns(values, ["luminosity_distance"], f"{name}_source needs a distance or a redshift", path)
            if name not in values:
                redshift = cosmology.compute_redshift(_to_tensor(values["luminosity_distance"])).numpy()
                values[name] = values[f"{name}_source"] * (1 + redshift)
    has_chirp_mass = {"chirp_mass", "mass_ratio"} <= set(given)
    if {"mass_1", "mass_2"} <= set(given if has_chirp_mass else values):
        if len(invalid := values.index[values["mass_2"] > values["mass_1"]]):
            raise InputError(f"{path}, line {invalid[0]}: mass_2 exceeds mass_1.")
        values["chirp_mass"] = binary.compute_chirp_mass(values["mass_1"], values["mass_2"])
        values["mass_ratio"] = values["mass_2"] / values["mass_1"]
    if not {"chirp_mass", "mass_ratio"} <= set(values):
        raise InputError(f"{path} needs the columns mass_1 and mass_2, or chirp_mass and mass_ratio.")
    return values[[name for name in values if name in _SOURCE_RANGES]]


def _check_derived_values(given: pd.DataFrame, source: pd.DataFrame, path: str) -> None:
    """Refuse a redundant column that contradicts the parameters which will be injected."""
    spins = ("a_1", "a_2", "tilt_1", "tilt_2")
    for name in filter(("chi_eff", "chi_p").__contains__, given):
        _require_columns(source, spins, f"{name} does not determine the spins", path)
    # The placeholders affect only quantities that the table does not have.
    complete = source.reindex(columns=list(_SOURCE_RANGES), fill_value=1.0)
    parameters = {name: _to_tensor(column) for name, column in complete.items()}
    for name, expected in (parameters | binary.compute_derived_parameters(parameters)).items():
        if name in given:
            # The tolerances allow for rounding, and for cosmologies close to Planck 2015.
            rtol = 1e-2 if name == "redshift" or name.endswith("_source") else 1e-3
            atol = 5e-3 if name in ("redshift", "chi_eff", "chi_p") else 0
            if (is_inconsistent := ~np.isclose(given[name], expected.numpy(), rtol, atol)).any():
                index = int(is_inconsistent.argmax())
                raise InputError(
                    f"{path}, line {given.index[index]}: {name} is {given[name].iloc[index]:g}, "
                    f"but the other columns imply {expected[index]:g}. Correct it, or remove the column."
                )


def _resolve_glitch(given: pd.DataFrame, detector: str, model: GlitchModel, path: str) -> pd.DataFrame:
    indicator = f"{detector}_glitch"
    columns = {f"{indicator}_{name}": name for name in model.parameters if f"{indicator}_{name}" in given}
    glitch = given[list(columns)].rename(columns=columns)
    if indicator in given:
        if "snr" not in glitch:
            glitch = glitch.assign(snr=0.0)
        if len(invalid := given.index[given[indicator] != (glitch["snr"] > 0)]):
            raise InputError(
                f"{path}, line {invalid[0]}: {indicator} must be 1 where {indicator}_snr is given and positive, "
                "and 0 elsewhere."
            )
    is_present = glitch["snr"] > 0 if "snr" in glitch else True
    for name in filter(model.shape_ranges.__contains__, glitch):
        if len(invalid := given.index[(glitch[name] == 0) & is_present]):
            raise InputError(f"{path}, line {invalid[0]}: {indicator}_{name} is 0, but must be positive.")
    return glitch


def _require_columns(values: pd.DataFrame, required: Iterable[str], reason: str, path: str) -> None:
    if missing := [name for name in required if name not in values]:
        raise InputError(f"{path}: {reason}. Remove that column, or add {', '.join(missing)}.")


def _to_tensor(column: pd.Series) -> torch.Tensor:
    return torch.tensor(column.to_numpy(float))
