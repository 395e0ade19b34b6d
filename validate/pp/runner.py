"""Running or resuming a campaign."""

import time
from collections.abc import Generator, Iterator
from contextlib import closing
from os import PathLike
from pathlib import Path
from typing import Any

from chirpsift.compilation import report_compilation
from chirpsift.infer.batch import map_analyses
from chirpsift.infer.model import Model
from chirpsift.output import lock_output_directory
from chirpsift.parallel import count_available_cores, map_in_processes, map_on_dask
from chirpsift.progress import Progress, ignore_progress
from chirpsift.threads import limit_library_threads
from chirpsift.validate.pp.blocks import BlockAnalyser
from chirpsift.validate.pp.campaign import Campaign
from chirpsift.validate.pp.directory import prepare_directory
from chirpsift.validate.pp.injector import Injector
from chirpsift.validate.pp.record import CampaignRecord, PriorRecord, compute_input_checksums
from chirpsift.validate.pp.statistics import Block
from chirpsift.validate.pp.storage import BlockStore
from chirpsift.validate.pp.summary import merge


def run(
    campaign: Campaign,
    folder: str | PathLike[str],
    workers: int | None = None,
    scheduler: str | None = None,
    shard: tuple[int, int] | None = None,
    force: bool = False,
    progress: Progress = ignore_progress,
) -> dict[str, Any] | None:
    """Run or resume `campaign` in the output directory `folder`, and return its summary.

    With shard=(i, n), run only the i-th of every n blocks, counting from 1, and return None.
    """
    with lock_output_directory(Path(folder), shard=shard):
        with limit_library_threads(), report_compilation(progress, "Preparing"):
            analyser, record = _load_inputs(campaign)
            if not scheduler:
                analyser.load_kernels()
        store, indices = BlockStore(Path(folder), record), range(campaign.block_count)
        if shard:
            indices = indices[shard[0] - 1 :: shard[1]]
        finished = prepare_directory(store, indices, force)
        if shard:
            store.write_shard_count(shard[1])
        progress("Analysing injections", len(finished) / max(len(indices), 1))
        missing, previous_time = (index for index in indices if index not in finished), time.monotonic()
        blocks = _map_blocks(analyser, missing, workers, scheduler)
        with closing(blocks):
            for finished_count, (index, block) in enumerate(blocks, len(finished) + 1):
                now = time.monotonic()
                table = block.table.assign(waited=(now - previous_time) / len(block.table))
                store.write(index, block._replace(table=table))
                progress("Analysing injections", finished_count / len(indices))
                previous_time = now
        return None if shard else merge(folder)


def _map_blocks(
    analyser: BlockAnalyser, indices: Iterator[int], workers: int | None, scheduler: str | None
) -> Generator[tuple[int, Block], None, None]:
    if scheduler:
        yield from map_on_dask(analyser, indices, scheduler)
    elif analyser.injector.campaign.fast:
        with closing(
            map_analyses(lambda index, _: analyser(index), indices, workers, has_loaded_kernels=True)
        ) as outputs:
            yield from (output for _, output in outputs)
    else:  # the exact mode uses autograd
        yield from map_in_processes(analyser, indices, workers or count_available_cores())


def _load_inputs(campaign: Campaign) -> tuple[BlockAnalyser, CampaignRecord]:
    model = Model.load(campaign.model)
    campaign = campaign.resolve_approximant(model.metadata.approximants)
    requests = campaign.build_requests(model.metadata)
    injector = Injector(campaign, requests)
    injector.condition_trial(injector.inject(0))  # raises here for input that would fail every injection
    record = CampaignRecord(
        settings=campaign,
        priors={name: PriorRecord.from_request(request) for name, request in requests.items()},
        model_sha256=model.sha256,
        inputs_sha256=compute_input_checksums(campaign),
    )
    return BlockAnalyser(model, injector), record
