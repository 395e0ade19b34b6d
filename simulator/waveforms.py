"""Polarisations from LALSimulation, and their projection on detectors."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import TYPE_CHECKING, Any, Self

import lal
import lalsimulation
import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field, model_validator
from torch import Tensor

from chirpsift.settings import Settings
from chirpsift.simulator.binary import compute_component_masses
from chirpsift.simulator.data.grid import STRAIN_UNIT, Grid
from chirpsift.simulator.detectors import DetectorNetwork, compute_sidereal_time
from chirpsift.simulator.numerics import TAU, compute_phasor
from chirpsift.types import Parameters

if TYPE_CHECKING:
    from chirpsift.simulator.calibration import Calibration

REFERENCE_FREQUENCY = 20.0  # Hz: the default, and that of the network
REFERENCE_DISTANCE = 1000.0  # Mpc

DOMINANT_MODE_APPROXIMANT, HIGHER_MODE_APPROXIMANT = "IMRPhenomPv2", "IMRPhenomXPHM"

_REFERENCE_DISTANCE_SI = REFERENCE_DISTANCE * 1e6 * lal.PC_SI
_J_FRAME_PARAMETERS = ("theta_jn", "phi_jl", "tilt_1", "tilt_2", "phi_12", "a_1", "a_2")


class WaveformGenerator(Settings):
    """A LALSimulation approximant, with options named as in its SimInspiralWaveformParamsInsert functions."""

    approximant: str = DOMINANT_MODE_APPROXIMANT
    options: dict[str, int | float | list[tuple[int, int]]] = Field(default_factory=dict)
    reference_frequency: float = Field(default=REFERENCE_FREQUENCY, ge=5, le=1000)  # Hz: of the spins and the phase

    @model_validator(mode="after")
    def _check_approximant(self) -> Self:
        if not hasattr(lalsimulation, self.approximant) or not (
            lalsimulation.SimInspiralImplementedFDApproximants(self._approximant_id)
            or lalsimulation.SimInspiralImplementedTDApproximants(self._approximant_id)
        ):
            raise ValueError(f"LALSimulation has no approximant {self.approximant!r}")
        self._build_lal_options()
        return self

    @property
    def _approximant_id(self) -> int:
        approximant_id = getattr(lalsimulation, self.approximant)
        return approximant_id if isinstance(approximant_id, int) else -1

    @property
    def supports_precession(self) -> bool:
        support = lalsimulation.SimInspiralGetSpinSupportFromApproximant(self._approximant_id)
        return support not in (lalsimulation.SIM_INSPIRAL_SPINLESS, lalsimulation.SIM_INSPIRAL_ALIGNEDSPIN)

    @property
    def has_higher_modes(self) -> bool:
        """Whether the approximant resembles IMRPhenomXPHM more than IMRPhenomPv2, by its name."""
        return any(part in self.approximant for part in ("HM", "PhenomXO4", "PhenomXPNR", "NRSur", "NRHybSur"))

    @property
    def full_options(self) -> dict[str, Any]:
        """`options`, with multibanding off by default: it is no faster on sparse nodes, and can return outliers."""
        no_multibanding = {"PhenomXHMThresholdMband": 0, "PhenomXPHMThresholdMband": 0}
        return (no_multibanding if "PhenomX" in self.approximant else {}) | self.options

    def _build_lal_options(self) -> lal.Dict:
        lal_options = lal.CreateDict()
        for name, value in self.full_options.items():
            try:
                if name == "ModeArray" and isinstance(value, list):
                    modes = lalsimulation.SimInspiralCreateModeArray()
                    for mode in value:
                        lalsimulation.SimInspiralModeArrayActivateMode(modes, *mode)
                    value = modes
                getattr(lalsimulation, f"SimInspiralWaveformParamsInsert{name}")(lal_options, value)
            except (AttributeError, TypeError):
                raise ValueError(f"LALSimulation has no waveform option {name} that takes {value!r}") from None
        return lal_options

    def compute_polarisations(self, source: Parameters, frequencies: Tensor, spacing: float | None = None) -> Tensor:
        """h+ and hx at REFERENCE_DISTANCE with the merger at time 0, shape (sources, 2, frequencies).

        A waveform is NaN if LAL raises an error. An approximant that supports only a regular grid needs its
        `spacing` in Hz, of which `frequencies` must be multiples.
        """
        # IMRPhenomPv2 raises if it ends below its first node. With one node prepended, it is zero over such a band.
        reference_frequency = self.reference_frequency
        lowest_node = min(reference_frequency, REFERENCE_FREQUENCY)
        first_index = int(frequencies[0] > lowest_node)
        nodes = lal.CreateREAL8Vector(first_index + len(frequencies))
        nodes.data = np.concatenate([[lowest_node] * first_index, frequencies.cpu().numpy()])
        rows = _build_parameter_rows(source)
        strain = np.full((len(rows), 2, len(frequencies)), np.nan, complex)
        lal_options, approximant_id = self._build_lal_options(), self._approximant_id
        use_sequence = _supports_frequency_sequence(self.approximant)
        for i, row in enumerate(rows):
            with _suppress_lal_messages(), suppress(RuntimeError):
                binary, inclination, phase = _convert_to_lal_frame(reference_frequency, *row)
                if spacing is None or use_sequence:
                    plus, cross = lalsimulation.SimInspiralChooseFDWaveformSequence(
                        phase,
                        *binary,
                        reference_frequency,
                        _REFERENCE_DISTANCE_SI,
                        inclination,
                        lal_options,
                        approximant_id,
                        nodes,
                    )
                    strain[i, 0], strain[i, 1] = plus.data.data[first_index:], cross.data.data[first_index:]
                else:
                    strain[i] = _compute_on_regular_grid(
                        (*binary, _REFERENCE_DISTANCE_SI, inclination, phase),
                        nodes.data[first_index:],
                        spacing,
                        reference_frequency,
                        lal_options,
                        approximant_id,
                    )
        return torch.from_numpy(strain)

    def compute_projected_strain(
        self,
        source: Parameters,
        frequencies: Tensor,
        sidereal_time: float,
        detectors: Sequence[str],
        *,
        spacing: float | None = None,
        unit: float = 1.0,
    ) -> Tensor:
        """Each detector's signal in `unit` / Hz, shape (sources, detectors, frequencies)."""
        polarisations = self.compute_polarisations(source, frequencies, spacing) * (1 / unit)
        return project_onto_detectors(polarisations, source, frequencies, sidereal_time, detectors)


def _build_parameter_rows(source: Parameters) -> list[list[float]]:
    masses = [mass * lal.MSUN_SI for mass in compute_component_masses(source["chirp_mass"], source["mass_ratio"])]
    return torch.stack([*masses, source["phase"], *(source[name] for name in _J_FRAME_PARAMETERS)], -1).tolist()


def _convert_to_lal_frame(
    reference_frequency: float, mass_1: float, mass_2: float, phase: float, *j_frame_parameters: float
) -> tuple[tuple[float, ...], float, float]:
    """Returns (masses and Cartesian spins, inclination, phase) at `reference_frequency`."""
    inclination, *spins = lalsimulation.SimInspiralTransformPrecessingNewInitialConditions(
        *j_frame_parameters, mass_1, mass_2, reference_frequency, phase
    )
    return (mass_1, mass_2, *[spin if abs(spin) > 1e-12 else 0.0 for spin in spins]), inclination, phase


def compute_euler_angles(
    source: Parameters, frequencies: Tensor, reference_frequency: float = REFERENCE_FREQUENCY
) -> Tensor:
    """alpha, gamma and cos beta of IMRPhenomXPHM's orbital plane, shape (sources, 3, frequencies). NaN if LAL fails."""
    nodes, lal_options, rows = lal.CreateREAL8Vector(len(frequencies)), lal.CreateDict(), _build_parameter_rows(source)
    nodes.data, angles = frequencies.double().numpy(), np.full((len(rows), 3, len(frequencies)), np.nan)
    with _suppress_lal_messages():
        for source_angles, row in zip(angles, rows, strict=True):
            with suppress(RuntimeError):
                binary, inclination, _ = _convert_to_lal_frame(reference_frequency, *row)
                series = lalsimulation.SimIMRPhenomXPMSAAngles(
                    nodes, *binary, inclination, reference_frequency, 2, lal_options
                )
                source_angles[0], source_angles[1], source_angles[2] = series[0].data, series[1].data, series[2].data
    return torch.from_numpy(angles)


@contextmanager
def _suppress_lal_messages() -> Iterator[None]:
    """Stop LAL from printing the errors that it also raises."""
    level = lal.GetDebugLevel()
    lal.ClobberDebugLevel(0)
    try:
        yield
    finally:
        lal.ClobberDebugLevel(level)


@cache
def _supports_frequency_sequence(approximant: str) -> bool:
    nodes = lal.CreateREAL8Vector(3)
    nodes.data = np.array([20.0, 40.0, 80.0])
    binary = 30 * lal.MSUN_SI, 20 * lal.MSUN_SI, *[0.0] * 6, REFERENCE_FREQUENCY, _REFERENCE_DISTANCE_SI, 1.0
    with _suppress_lal_messages(), suppress(RuntimeError):
        lalsimulation.SimInspiralChooseFDWaveformSequence(
            0.0, *binary, None, getattr(lalsimulation, approximant), nodes
        )
        return True
    return False


def _compute_on_regular_grid(
    binary: tuple[float, ...],
    frequencies: NDArray[np.float64],
    spacing: float,
    reference_frequency: float,
    lal_options: lal.Dict,
    approximant_id: int,
) -> list[NDArray[np.complex128]]:
    is_frequency_domain = lalsimulation.SimInspiralImplementedFDApproximants(approximant_id)
    generate = lalsimulation.SimInspiralChooseFDWaveform if is_frequency_domain else lalsimulation.SimInspiralFD
    low = min(frequencies[0], reference_frequency)
    high = spacing * 2 ** np.ceil(np.log2(2 * frequencies[-1] / spacing))
    polarisations = generate(*binary, 0, 0, 0, spacing, low, high, reference_frequency, lal_options, approximant_id)
    # A transformed time-domain waveform has time 0 at its first sample, whose time is its epoch.
    shift = 1 if is_frequency_domain else np.exp(-1j * TAU * frequencies * float(polarisations[0].epoch))
    return [series.data.data[np.rint(frequencies / spacing).astype(int)] * shift for series in polarisations]


def project_onto_detectors(
    polarisations: Tensor,
    source: Parameters,
    frequencies: Tensor,
    sidereal_time: float,
    detectors: Sequence[str],
) -> Tensor:
    """Project h+ and hx at REFERENCE_DISTANCE onto each detector, shape (sources, detectors, frequencies).

    Time 0 is the trigger, and `sidereal_time` is the sidereal time there, in radians.
    """
    network = DetectorNetwork(detectors)
    longitude = source["ra"] - sidereal_time - source["time"] * TAU / lal.DAYSID_SI
    antenna = network.compute_antenna_patterns(longitude, source["dec"], source["psi"])
    antenna = antenna * (REFERENCE_DISTANCE / source["luminosity_distance"])[:, None]
    arrival_time = source["time"][:, None] + network.compute_delays(longitude, source["dec"])
    shift = compute_phasor(-TAU * arrival_time.to(polarisations.real)[..., None] * frequencies.to(polarisations.real))
    return (torch.view_as_real(antenna).to(polarisations) @ polarisations) * shift


def compute_detector_signals(
    waveform: WaveformGenerator,
    source: Parameters,
    grid: Grid,
    gps: float,
    detectors: Sequence[str],
    calibration: "Calibration | None" = None,
) -> Tensor:
    """The signals in STRAIN_UNIT on a segment's grid, shape (sources, detectors, frequencies)."""
    signal = waveform.compute_projected_strain(
        source,
        grid.frequencies,
        compute_sidereal_time(gps),
        detectors,
        spacing=float(grid.spacing[0]),
        unit=STRAIN_UNIT,
    )
    for i, name in enumerate(detectors):
        if errors := (calibration or {}).get(name):
            signal[:, i] *= errors.compute_factor(errors.stack_errors(source), errors.compute_basis(grid.frequencies))
    return signal
