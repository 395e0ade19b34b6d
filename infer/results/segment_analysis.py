"""The inputs and outputs of one segment's analysis, from which a result is built."""

from dataclasses import dataclass

from chirpsift.infer.compression.segment_fit import SegmentFit
from chirpsift.infer.request import AnalysisRequest
from chirpsift.infer.results.inference_output import InferenceOutput
from chirpsift.simulator.data.conditioning import Segment


@dataclass(frozen=True)
class SegmentAnalysis:
    request: AnalysisRequest  # with the prior and the window centre that were used
    segment: Segment
    fit: SegmentFit
    output: InferenceOutput
    widening_count: int = 0  # the number of times that the default prior was widened

    @property
    def reference_snr(self) -> float:
        """The network SNR of the reference fit."""
        return self.output.reference_snr or float(self.fit.summary.network_snr)
