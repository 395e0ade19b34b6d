"""One event's result, with the methods that users call."""

from os import PathLike
from pathlib import Path
from typing import Any, Self

from chirpsift.infer.results.bilby_priors import BilbyPriors
from chirpsift.infer.results.owned_files import list_owned_files
from chirpsift.infer.results.reconstruction import Reconstruction, reconstruct_detectors
from chirpsift.infer.results.result_data import ResultData
from chirpsift.infer.results.segment_analysis import SegmentAnalysis
from chirpsift.infer.results.sky_density import compute_sky_areas
from chirpsift.infer.results.storage import read_result, write_result
from chirpsift.infer.results.subtraction import subtract_glitches
from chirpsift.infer.results.summary import ResultSummary
from chirpsift.output import lock_output_directory, stage_files
from chirpsift.simulator.data.strain import Strain
from chirpsift.simulator.priors.prior_text import PriorText
from chirpsift.simulator.remnant import compute_remnant

RESULT_FILES = ["result.hdf5", "summary.json", "report.html", "data.hdf5", "skymap_samples.hdf5"]


class Result(ResultData):
    """`posterior` is a table of equally weighted samples, and `summary` the content of summary.json."""

    @classmethod
    def from_analysis(cls, analysis: SegmentAnalysis, summary: ResultSummary, strain: dict[str, Strain]) -> Self:
        request, posterior = analysis.request, analysis.output.posterior
        if not request.config.fast:
            prior_columns = BilbyPriors.from_request(request).build_columns(posterior)
            posterior = posterior.assign(**prior_columns, **compute_remnant(posterior))
        for name, errors in request.calibration.items():
            nodes = enumerate(10**errors.spline.log_spline_points)
            posterior = posterior.assign(**{f"recalib_{name}_frequency_{i}": frequency for i, frequency in nodes})
        return cls(
            posterior=posterior,
            summary=summary.to_dict(),
            segment=analysis.segment,
            weighted=analysis.output.weighted_samples,
            prior_text=request.prior.text if isinstance(request.prior, PriorText) else None,
            envelopes=request.calibration_envelopes,
            strain=strain,
            bilby_priors=BilbyPriors.from_request(request).to_json() if isinstance(request.prior, PriorText) else None,
        )

    @classmethod
    def read(cls, folder: str | PathLike[str]) -> Self:
        """Read a saved result. Nothing in the directory `folder` is evaluated or unpickled."""
        return cls(**vars(read_result(Path(folder).expanduser())))

    def save(self, folder: str | PathLike[str], force: bool = False, report: bool = True) -> None:
        """Write RESULT_FILES into the directory `folder`. An existing result is replaced only with `force`.

        This adds `sky_area` to `summary`: its estimate takes longer than a fast analysis, so `infer` omits it.
        """
        directory = Path(folder).expanduser()
        with (
            lock_output_directory(directory, RESULT_FILES, force),
            stage_files(directory, marker="summary.json", remove=list_owned_files(directory)) as staging_directory,
        ):
            if "sky_area" not in self.summary:
                self.summary["sky_area"] = compute_sky_areas(self.posterior)
            write_result(self, staging_directory)
            if report:
                from chirpsift.infer.results.report import render_report  # jinja2 is slow to import

                (staging_directory / "report.html").write_text(render_report(self), "utf-8")

    def reconstruct(self, draws: int = 100) -> dict[str, Reconstruction]:
        """Each detector's whitened data, signal and glitches, from the first `draws` posterior samples."""
        return reconstruct_detectors(self, draws)

    def subtract(self, draw: int | None = None, strain: dict[str, Any] | None = None) -> dict[str, Strain]:
        """`strain`, by default the stored strain, minus the median glitch or that of row `draw` of the posterior."""
        return subtract_glitches(self, draw, strain or self.strain)
