"""The input files of one event."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from chirpsift.errors import InputError
from chirpsift.infer.compression.roles import ROLE_NAMES
from chirpsift.simulator.data.conditioning import PSD_SPAN
from chirpsift.simulator.data.grid import DEFAULT_BAND, POST_TRIGGER_DURATION
from chirpsift.simulator.data.spectra import Spectrum
from chirpsift.simulator.data.strain import Strain
from chirpsift.simulator.detectors import SUPPORTED_DETECTORS
from chirpsift.simulator.io.spectrum_files import read_spectra
from chirpsift.simulator.io.strain_files import read_strain

EventData = tuple[dict[str, Strain], float, dict[str, Spectrum]]  # the first three arguments of `Model.infer`

_MAX_DEFAULT_DURATION = 16.0  # s
_MAX_TRIGGER_OFFSET = 0.57  # s by which the segment can move when it is centred on the merger


@dataclass(frozen=True)
class EventFiles:
    """The paths of an event's data, by detector. Without `strain`, it and `gps` are fetched from GWOSC by `name`."""

    name: str | None = None
    gps: float | None = None
    strain: Mapping[str, Sequence[Path]] = field(default_factory=dict)
    channel: Mapping[str, str] = field(default_factory=dict)
    asd: Mapping[str, Path] = field(default_factory=dict)
    psd: Mapping[str, Path] = field(default_factory=dict)
    detectors: Sequence[str] = ()  # empty: all that have strain

    def read(
        self, duration: float | None = None, fmax: float | Mapping[str, float] = DEFAULT_BAND[1], fast: bool = False
    ) -> EventData:
        """Read the strain and spectra. The arguments are the analysis's, and determine which files are fetched."""
        gps, files = self.gps, self.strain
        if gps is not None and not 0 < gps < 2**31:
            raise InputError(f"gps={gps} is not a GPS time.")
        spectra = read_spectra(self.asd, self.psd)
        if self.name and not files:
            from chirpsift.simulator.io.open_data import fetch_event  # requests is slow to import

            start = POST_TRIGGER_DURATION - (duration or _MAX_DEFAULT_DURATION)
            window = start - _MAX_TRIGGER_OFFSET, POST_TRIGGER_DURATION + _MAX_TRIGGER_OFFSET
            highest = max({"others": DEFAULT_BAND[1], **fmax}.values()) if isinstance(fmax, Mapping) else fmax
            candidates = ROLE_NAMES if fast else SUPPORTED_DETECTORS
            gps, files = fetch_event(self.name, window, highest, self.detectors, gps, candidates)
        if not files or gps is None:
            raise InputError(
                "Give an event's name, or its strain and its time: --strain H1:FILE --strain L1:FILE --gps TIME."
            )
        if missing := [detector for detector in self.detectors if detector not in files]:
            raise InputError(f"--detector {missing[0]} was given, but there is no strain for {missing[0]}.")
        span = gps - PSD_SPAN, gps + PSD_SPAN
        strain = {
            detector: read_strain(files[detector], detector, self.channel.get(detector), span)
            for detector in self.detectors or files
        }
        return strain, gps, spectra
