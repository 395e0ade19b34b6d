"""The data of a result. Storage, subtraction, reconstruction and the report read it; `Result` calls them."""

from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from chirpsift.infer.config import AnalysisConfig
from chirpsift.infer.prior_resolution import ResolvedPrior, resolve_named_prior, restore_prior
from chirpsift.infer.request import AnalysisRequest
from chirpsift.simulator.data.conditioning import Segment
from chirpsift.simulator.data.strain import Strain
from chirpsift.simulator.priors.source import SourcePrior


@dataclass(frozen=True)
class ResultData:
    posterior: pd.DataFrame  # equal weights
    summary: dict[str, Any]  # `ResultSummary.to_dict()` and any keys that the user adds; saved whole as summary.json
    segment: Segment  # the conditioned data and the PSDs
    weighted: pd.DataFrame | None  # the exact mode's samples before resampling, with their `log_weight`
    prior_text: str | None = None  # of the bilby prior file, if one was used
    envelopes: dict[str, str] = field(default_factory=dict)  # the text of each detector's calibration envelope
    strain: dict[str, Strain] = field(default_factory=dict)  # unconditioned, around the trigger
    bilby_priors: str | None = None  # the JSON of result.hdf5's `priors`. None: derive it from `build_request`

    def build_request(self, prior: ResolvedPrior | None = None, **changes: Any) -> AnalysisRequest:
        """The request of this analysis, with `changes` to its config. No file that the settings name is opened."""
        settings = {name: value for name, value in self.summary["settings"].items() if name != "workers"}
        config = AnalysisConfig.parse(settings | {"gps": self.segment.gps} | changes, "The result's settings")
        prior = prior or restore_prior(self._parse_source_prior(), self.prior_text, "result")
        return AnalysisRequest(config, self.segment.detectors, prior, self.envelopes)

    def _parse_source_prior(self) -> SourcePrior | None:
        if self.prior_text is not None:
            return None
        stored = self.summary.get("source_prior") or self.summary["settings"]["prior"]
        if isinstance(stored, str):
            return resolve_named_prior(stored)
        return SourcePrior.parse(stored, "The result's prior")
