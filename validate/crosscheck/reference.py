"""A reference posterior from one of bilby's samplers, computed or read from a file."""

import hashlib
import json
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import bilby
import h5py
import numpy as np
import pandas as pd

from chirpsift.caches import get_cache_path
from chirpsift.errors import InputError
from chirpsift.infer.request import AnalysisRequest
from chirpsift.infer.results.bilby_prior_dict import add_derived_parameters
from chirpsift.infer.results.result import Result
from chirpsift.infer.results.storage import read_posterior
from chirpsift.output import lock_output_directory, write_text
from chirpsift.parallel import count_available_cores
from chirpsift.simulator.io.tables import read_text
from chirpsift.validate.crosscheck.likelihood import build_likelihood
from chirpsift.validate.crosscheck.priors import SampledGlitch, build_bilby_priors
from chirpsift.validate.crosscheck.sampler_process import check_checkpoints, manage_sampler_process

_DEFAULT_SAMPLER_OPTIONS: dict[str, dict[str, Any]] = {
    "dynesty": {
        "nlive": 500,
        "sample": "acceptance-walk",
        "naccept": 20,
        "check_point_delta_t": 120,
        "check_point_plot": False,
        "print_method": "interval-30",
    },
    "bilby_mcmc": {"ntemps": 4, "nsamples": 2000, "check_point_delta_t": 120, "check_point_plot": False},
}
_SCALAR_FIELDS = ("log_bayes_factor", "log_evidence_err", "cpu_seconds")


@dataclass(frozen=True)
class BilbyReferenceResult:
    posterior: pd.DataFrame
    log_bayes_factor: float | None = None
    log_evidence_err: float | None = None
    cpu_seconds: float | None = None

    def to_json(self) -> str:
        """Serialise in the layout of a bilby result, with only the fields that `read` uses."""
        content = {"__dataframe__": True, "content": self.posterior.to_dict("list")}
        return json.dumps({**{name: getattr(self, name) for name in _SCALAR_FIELDS}, "posterior": content})

    @classmethod
    def read(cls, path: Path) -> "BilbyReferenceResult":
        """Read a bilby result in JSON or HDF5. bilby's own reader would execute code that the file names."""
        try:
            if h5py.is_hdf5(path):
                with h5py.File(path) as file:
                    posterior = read_posterior(file)
                    fields = {name: file[name][()] for name in _SCALAR_FIELDS if name in file}
            else:
                fields = json.loads(read_text(path))
                posterior = pd.DataFrame(fields["posterior"]["content"]).select_dtypes("number")
        except InputError:
            raise
        except (OSError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"{path} is not a bilby result in JSON or HDF5 ({error}).") from None
        if len(posterior) < 20:
            raise InputError(f"{path} has only {len(posterior)} posterior samples, too few to compare (minimum 20).")
        return cls(posterior, *(_to_finite_float(fields.get(name)) for name in _SCALAR_FIELDS))


def _to_finite_float(value: Any) -> float | None:
    return float(value) if isinstance(value, float | int) and np.isfinite(value) else None


def run_reference_sampler(
    result: Result,
    request: AnalysisRequest,
    glitches: list[SampledGlitch],
    sampler: str,
    options: dict[str, Any],
    work_directory: Path | None,
) -> BilbyReferenceResult:
    """Run or resume `sampler`. Its checkpoints are pickles, so they go under `work_directory`, not to the result."""
    if sampler not in (samplers := bilby.core.sampler.get_implemented_samplers()):
        raise InputError(f"bilby has no sampler {sampler!r}. It has {', '.join(samplers)}.")
    options = _DEFAULT_SAMPLER_OPTIONS.get(sampler, {}) | options
    cache_key = _compute_cache_key(result, request, sampler, options)
    run_directory = (work_directory or get_cache_path("crosscheck")) / cache_key
    with lock_output_directory(run_directory):
        if (result_path := run_directory / "finished.json").exists():
            try:
                return BilbyReferenceResult.read(result_path)
            except InputError:
                raise InputError(f"{result_path} is damaged. Delete it, and run the command again.") from None
        check_checkpoints(run_directory)
        reference = _run_sampler(result, request, glitches, sampler, options, run_directory)
        write_text(result_path, reference.to_json())
    return reference


def _compute_cache_key(result: Result, request: AnalysisRequest, sampler: str, options: dict[str, Any]) -> str:
    """A digest of the data, the prior and every option that affects bilby's run."""
    tables = result.segment.strain, result.segment.psd
    data = [[values.numpy().tobytes().hex() for values in table.values()] for table in tables]
    config = sorted(request.config.model_dump(exclude={"workers", "max_time", "ess", "samples"}).items())
    inputs = [*data, request.prior, request.calibration_envelopes, config, sampler, options]
    return hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]


def _run_sampler(
    result: Result,
    request: AnalysisRequest,
    glitches: list[SampledGlitch],
    sampler: str,
    options: dict[str, Any],
    run_directory: Path,
) -> BilbyReferenceResult:
    config = request.config
    bilby.core.utils.random.seed(config.seed)
    start_time = time.process_time()
    is_single_process_run = config.workers == 1 and not any(run_directory.glob("[!.]*"))
    priors = build_bilby_priors(request, glitches)
    likelihood = build_likelihood(result, request, glitches, priors, run_directory.parent)
    settings = {"outdir": str(run_directory), "label": sampler, "resume": True, "save": False}
    try:
        with manage_sampler_process(sampler, config.workers) as pool_options:
            settings |= pool_options | options
            bilby_result = bilby.run_sampler(likelihood, priors, sampler=sampler, use_ratio=True, **settings)
    except bilby.core.sampler.base_sampler.SamplerNotInstalledError:
        raise InputError(f"The sampler {sampler} is not installed.") from None
    except (TypeError, ValueError, bilby.core.sampler.base_sampler.Error) as error:
        raise InputError(f"{sampler} stopped: {error}. Check its options, {options}.") from None
    rows = bilby_result.posterior.drop(columns="log_prior", errors="ignore").select_dtypes("number").to_dict("records")
    samples = pd.DataFrame(map(likelihood.generate_posterior_sample_from_marginalized_likelihood, rows))
    posterior = pd.DataFrame(add_derived_parameters({name: samples[name].to_numpy() for name in samples}))
    for glitch in glitches:
        values = glitch.get_parameters(posterior)
        values |= {"time": values["time"] + config.gps, "phase": values["phase"] % (2 * np.pi)}
        posterior = posterior.assign(**{f"{glitch.label}_{name}": column for name, column in values.items()})
    if is_single_process_run:
        cpu_seconds = time.process_time() - start_time
    else:  # process_time excludes pool workers and earlier runs
        wall_time = bilby_result.sampling_time
        wall_seconds = wall_time if isinstance(wall_time, float) else wall_time.total_seconds()
        cpu_seconds = wall_seconds * min(config.workers, count_available_cores())
    scalars = bilby_result.log_bayes_factor, bilby_result.log_evidence_err, cpu_seconds
    return BilbyReferenceResult(posterior, *map(_to_finite_float, scalars))
