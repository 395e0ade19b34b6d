"""Strain from the Gravitational Wave Open Science Center.

Downloads and query responses are cached. The choice of files depends only on those responses, and not on which
files an earlier command downloaded.
"""

import json
import logging
import math
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import requests
from gwosc import api, locate
from gwosc.api import v2
from tenacity import RetryError

from chirpsift.caches import get_cache_path
from chirpsift.errors import InputError
from chirpsift.output import stage_files, write_text
from chirpsift.simulator.detectors import DEFAULT_NETWORK, SUPPORTED_DETECTORS

Span = tuple[float, float]

_LOW_RATE, _HIGH_RATE = 4096, 16384  # Hz
_LOW_RATE_PASSBAND = 1650.0  # Hz. Above it, the anti-aliasing filter of the 4096 Hz files attenuates the strain
_RUN_MARGIN = 64  # s on either side of the trigger, taken from the run's files for the PSD estimate
_VIRGO_START = 1185580818  # GPS time of 1 August 2017, before which only H1 and L1 have open events
_LOCAL_FILES_HINT = "To use local files: chirpsift infer --strain H1:FILE --strain L1:FILE --gps TIME --out DIRECTORY"

logger = logging.getLogger(__name__)


class OpenEvent(NamedTuple):
    gps: float
    files: dict[str, list[Path]]  # by detector


def fetch_event(
    name: str,
    window: Span = (0, 0),
    fmax: float = 0,
    detectors: Sequence[str] = (),
    gps: float | None = None,
    candidates: Sequence[str] = SUPPORTED_DETECTORS,
) -> OpenEvent:
    """Fetch the shortest files that cover `window`, in s from the trigger, and frequencies up to `fmax`.

    name: an event such as GW150914, or GW150914-v3 for one version.
    detectors: those required. By default, all that have strain.
    gps: the trigger, in place of GWOSC's.
    candidates: the detectors that the analysis can use. A warning names any other that observed the event.
    """
    if not re.fullmatch(r"\w[\w.-]{0,99}", name):
        raise InputError(f"{name!r} is not an event's name, such as GW150914. {_LOCAL_FILES_HINT}")
    name = re.sub("^gw", "GW", name)
    sample_rate = _LOW_RATE if fmax <= _LOW_RATE_PASSBAND else _HIGH_RATE
    cached = _read_format_1_record(name, window, detectors, gps) if sample_rate == _LOW_RATE else None
    if cached and (detectors or cached.gps < _VIRGO_START):
        return cached
    try:
        with _translate_request_errors(f"the event {name}", _LOCAL_FILES_HINT):
            event = _query_cached(f"{name}.event", lambda: v2.fetch_event_version(name, host=_get_host()))
    except InputError:
        if not cached:
            raise
        logger.warning(
            "%s: the query to GWOSC failed, so only the cached %s are used.", name, " and ".join(cached.files)
        )
        return cached
    gps, observing = gps or float(event["gps"]), event.get("detectors", DEFAULT_NETWORK)
    if not detectors and (omitted := [detector for detector in observing if detector not in candidates]):
        logger.warning("%s: %s left out. This mode uses only %s.", name, " and ".join(omitted), ", ".join(candidates))
    with _translate_request_errors(f"the strain of {name}", _LOCAL_FILES_HINT):
        urls = {
            detector: _find_urls(name, event, detector, sample_rate, gps, window)
            for detector in detectors or candidates
            if detector in observing
        }
        missing = [detector for detector in detectors or candidates if not urls.get(detector)]
        if missing and (detectors or not any(urls.values())):
            raise InputError(
                f"GWOSC has no {' or '.join(missing)} strain at {sample_rate} Hz for {name}. {_LOCAL_FILES_HINT}"
            )
        return OpenEvent(
            gps,
            {
                detector: list(map(_download, detector_urls))
                for detector, detector_urls in urls.items()
                if detector_urls
            },
        )


def fetch_run_files(run: str, detector: str, start: int, end: int) -> list[Path]:
    """The files of an observing run that cover a span of GPS times."""
    with _translate_request_errors(f"{detector}'s strain from GPS {start} to {end}", "Give a data directory instead."):
        return list(map(_download, _find_run_urls(run, detector, start, end, _LOW_RATE)))


def _get_host() -> str:
    return os.environ.get("GWOSC_SERVER_URL", api.DEFAULT_URL)


def _read_format_1_record(name: str, window: Span, detectors: Sequence[str], gps: float | None) -> OpenEvent | None:
    """The event as version 0.1.0 cached it, with H1's and L1's shortest 4096 Hz files, if those cover the window."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        record = json.loads(_locate_cached_file(f"{name}.json").read_text("utf-8"))
        gps, files = gps or float(record["gps"]), {}
        for detector in detectors or [detector for detector, urls in record["urls"].items() if urls]:
            paths = files[detector] = [_locate_cached_file(url.rpartition("/")[2]) for url in record["urls"][detector]]
            # File names end in -START-DURATION.
            starts, durations = zip(*(map(int, path.stem.split("-")[-2:]) for path in paths), strict=True)
            is_covered = min(starts) <= gps + window[0] and gps + window[1] <= min(starts) + sum(durations)
            if not (is_covered and all(map(_is_complete_hdf5, paths))):
                return None
        return OpenEvent(gps, files)
    return None


def _find_urls(name: str, event: dict, detector: str, sample_rate: int, gps: float, window: Span) -> list[str]:
    """The event's shortest file that covers the window, or else the run's files. Empty if there is no strain."""
    start, end = gps + window[0], gps + window[1]
    files = _query_cached(
        f"{name}.{detector}.{sample_rate}",
        lambda: list(v2.fetch_event_strain_data(name, detector=detector, sample_rate=sample_rate, host=_get_host())),
    )
    if covering := [
        file for file in files if file["gps_start"] <= start and end <= file["gps_start"] + file["duration"]
    ]:
        return [min(covering, key=lambda file: file["duration"])["download_url"]]
    run_span = math.floor(min(start, gps - _RUN_MARGIN)), math.ceil(max(end, gps + _RUN_MARGIN))
    urls = _find_run_urls(event["run"], detector, *run_span, sample_rate) if event.get("run") else []
    if files and not urls:
        raise InputError(
            f"No {detector} file of {name} at GWOSC covers GPS {start:.1f} to {end:.1f}. Check --gps and --duration."
        )
    return urls


def _find_run_urls(run: str, detector: str, start: int, end: int, sample_rate: int) -> list[str]:
    return _query_cached(
        f"{run}.{detector}.{sample_rate}.{start}-{end}",
        lambda: locate.get_run_urls(run, detector, start, end, sample_rate=sample_rate, host=_get_host()),
    )


def _query_cached(key: str, query: Callable[[], Any]) -> Any:
    path = _locate_cached_file(f"{key}.json")
    with suppress(OSError, ValueError):  # absent or truncated
        return json.loads(path.read_text("utf-8"))
    response = query()
    write_text(path, json.dumps(response))
    return response


def _download(url: str) -> Path:
    path = _locate_cached_file(url.rpartition("/")[2])
    if not _is_complete_hdf5(path):
        with stage_files(path.parent) as staging_directory, requests.get(url, stream=True, timeout=30) as response:
            response.raise_for_status()
            with (staging_directory / path.name).open("wb") as file:
                file.writelines(response.iter_content(1 << 20))
            if not _is_complete_hdf5(staging_directory / path.name):
                raise InputError(f"{url} was not downloaded as a complete HDF5 file. Retry the command.")
    return path


def _is_complete_hdf5(path: Path) -> bool:
    try:
        h5py.File(path).close()
    except OSError:
        return False
    return True


def _locate_cached_file(name: str) -> Path:
    return get_cache_path("gwosc", re.sub(r"[^\w.-]|^\.", "_", name))


@contextmanager
def _translate_request_errors(resource: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except (requests.RequestException, RetryError) as error:
        if getattr(getattr(error, "response", None), "status_code", None) == requests.codes.not_found:
            raise InputError(f"GWOSC does not know {resource}. Check the name. {remedy}") from None
        cause = type(error).__name__
        raise InputError(f"Cannot fetch {resource} from {_get_host()}: offline? ({cause}) {remedy}") from None
