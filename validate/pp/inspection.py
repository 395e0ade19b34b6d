"""Finding a campaign's worst injections, and replaying one as a full result."""

import math
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import ndtri

from chirpsift.errors import InputError
from chirpsift.infer.model import Model
from chirpsift.infer.prior_resolution import restore_prior
from chirpsift.infer.request import AnalysisRequest
from chirpsift.infer.results.result import Result
from chirpsift.validate.pp.injector import Injector, Trial
from chirpsift.validate.pp.record import compute_input_checksums, read_record
from chirpsift.validate.pp.statistics import TARP_PARAMETERS
from chirpsift.validate.pp.storage import BlockStore


def find_worst_injections(output_directory: str | PathLike[str], count: int) -> list[int]:
    """The indices of failed injections, then of those whose ranks have the largest mean squared normal score."""
    record = read_record(Path(output_directory))
    table = BlockStore(Path(output_directory), record).read_table()
    if record.settings.min_snr:
        table = table[record.settings.is_selected(table["reference_snr"])]
    mean_squared_error = (ndtri(table.filter(regex="^rank_")) ** 2).mean(axis=1).fillna(np.inf)
    return table["injection"][mean_squared_error.nlargest(count).index].tolist()


def replay(
    folder: str | PathLike[str],
    number: int,
    model: str | PathLike[str] | None = None,
    prior: str | PathLike[str] | None = None,
    **options: Any,
) -> tuple[Result, dict[str, float]]:
    """Regenerate and analyse injection `number` of the campaign in `folder`. Returns its result and true values.

    `model` and `prior` are the current paths of those files, if they have moved. `options` override the campaign's.
    """
    record = read_record(Path(folder))
    campaign, store = record.settings, BlockStore(Path(folder), record)
    if not 0 <= number < campaign.injections:
        raise InputError(f"{folder} has no injection {number}. They are numbered 0 to {campaign.injections - 1}.")
    if compute_input_checksums(campaign) != record.inputs_sha256:
        raise InputError(f"One of {', '.join(campaign.files)} has changed since the campaign ran.")
    block_index, row_index = divmod(number, campaign.block_size)
    row = store.read(block_index).table.iloc[row_index].to_dict() if store.get_path(block_index).exists() else {}
    if campaign.min_snr and not row:
        raise InputError(f"Injection {number} has not been selected yet. Run the campaign's pp command to finish it.")
    requests = {}
    for name, stored in record.priors.items():
        restored_prior = restore_prior(stored.source_prior, stored.prior_text, "campaign", prior)
        config = campaign.build_config(prior=campaign.priors[name])
        requests[name] = AnalysisRequest(config, campaign.network, restored_prior, {})
    injector = Injector(campaign, requests)
    trial = injector.inject(number, row.get("trials", 1) - 1)
    _check_reproduced(trial, row)
    segment = injector.condition_trial(trial)
    result = Model.load(model or campaign.model).analyse_segment(segment, injector.build_request(trial, **options))
    return replace(result, strain=trial.event.strain), injector.get_truth(trial, segment)


def _check_reproduced(trial: Trial, row: dict[str, Any]) -> None:
    """Raise InputError if the regenerated injection differs from `row`, as it can under another version or prior."""
    regenerated = {name: trial.event.truth[name] for name in TARP_PARAMETERS} | trial.noise_columns
    for name in [name for name in regenerated if name in row]:
        if not math.isclose(regenerated[name], row[name], rel_tol=0, abs_tol=1e-3):
            raise InputError(
                f"Injection {trial.index} cannot be regenerated: {name}={regenerated[name]:.13g}, but the campaign "
                f"recorded {row[name]:.13g}. Replay it with the prior file and the chirpsift version that ran it."
            )
