"""campaign.json: a campaign's settings, its resolved priors and the checksums of its inputs."""

from __future__ import annotations

import hashlib
import json
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

import chirpsift
from chirpsift.errors import InputError
from chirpsift.infer.diagnostics.ranks import compute_interval_width
from chirpsift.infer.request import AnalysisRequest
from chirpsift.settings import Settings
from chirpsift.simulator.columns import build_source_columns
from chirpsift.simulator.priors.prior_text import PriorText
from chirpsift.simulator.priors.source import SourcePrior
from chirpsift.simulator.waveforms import DOMINANT_MODE_APPROXIMANT
from chirpsift.validate.pp.campaign import GIVEN_PRIOR, TRIGGER_GPS, Campaign
from chirpsift.validate.pp.statistics import RANKED_PARAMETERS

FORMAT_VERSION = 2
RECORD_FILE = "campaign.json"

_PATH_SETTINGS = {"model", "prior", "asd", "psd", "strain", "table", "transient"}
_WIDTH_SAMPLE_COUNT = 4000


class DamagedRecordError(InputError):
    """campaign.json exists but cannot be parsed."""


class PriorRecord(Settings):
    source_prior: SourcePrior | None
    prior_text: str | None  # of a bilby prior file
    duration: float  # of the analysed segment, in s
    widths: dict[str, float]  # of each parameter's central 90% interval; empty in format 1

    @classmethod
    def from_request(cls, request: AnalysisRequest) -> PriorRecord:
        prior = request.prior
        samples = build_source_columns(
            request.joint_prior.binary.sample(_WIDTH_SAMPLE_COUNT, np.random.default_rng(0)), TRIGGER_GPS
        )
        return cls(
            source_prior=prior if isinstance(prior, SourcePrior) else None,
            prior_text=prior.text if isinstance(prior, PriorText) else None,
            duration=request.duration,
            widths={name: compute_interval_width(name, samples[name]) for name in RANKED_PARAMETERS},
        )


class CampaignRecord(Settings):
    format_version: int = FORMAT_VERSION
    chirpsift: str = chirpsift.__version__
    settings: Campaign
    priors: dict[str, PriorRecord]
    model_sha256: str
    inputs_sha256: list[str]

    @property
    def identity(self) -> dict[str, Any]:
        """The values that identify a campaign. Files are identified by content, so they may move."""
        campaign = self.settings
        if campaign.approximant == DOMINANT_MODE_APPROXIMANT:  # stored identities omit it
            campaign = campaign.model_copy(update={"approximant": None})
        return campaign.model_dump(mode="json", exclude=_PATH_SETTINGS, exclude_defaults=True) | {
            **{name: list(getattr(campaign, name)) for name in ("asd", "psd", "strain")},
            "transient": campaign.transient and campaign.transient[-1],
            "prior": {
                name: prior.model_dump(mode="json", include={"source_prior", "prior_text"}, exclude_defaults=True)
                for name, prior in self.priors.items()
            },
            "model": self.model_sha256,
            "input files": self.inputs_sha256,
        }

    @cached_property
    def identity_sha256(self) -> str:
        return hashlib.sha256(json.dumps(self.identity, sort_keys=True).encode()).hexdigest()

    def list_differences(self, other: CampaignRecord) -> list[str]:
        first, second = self.identity, other.identity
        return [key for key in first | second if first.get(key) != second.get(key)]


def compute_input_checksums(campaign: Campaign) -> list[str]:
    def compute_checksum(path: str) -> str:
        try:
            with open(path, "rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}. The campaign needs this file.") from None

    return [compute_checksum(path) for path in campaign.files]


def read_record(directory: Path) -> CampaignRecord:
    """The record in the current layout, with the `format_version` that it was stored in."""
    path = directory / RECORD_FILE
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Give a directory that pp wrote.") from None
    try:
        values = json.loads(content)
        if (version := values["format_version"]) <= FORMAT_VERSION:
            return CampaignRecord.model_validate(_migrate_format_1(values) if version == 1 else values)
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise DamagedRecordError(
            f"{path} is damaged ({type(error).__name__}). Run the campaign's pp command again to restore it."
        ) from None
    raise InputError(f"{directory} has the newer format {version}. Upgrade chirpsift.")


def _migrate_format_1(values: dict[str, Any]) -> dict[str, Any]:
    prior = {key: values.pop(key) for key in ("source_prior", "prior_text", "duration")}
    return values | {"priors": {GIVEN_PRIOR: prior | {"widths": {}}}}
