"""The files of a campaign's blocks of injections."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from chirpsift.errors import InputError
from chirpsift.output import stage_files, write_text
from chirpsift.validate.pp.campaign import GIVEN_PRIOR
from chirpsift.validate.pp.record import CampaignRecord
from chirpsift.validate.pp.statistics import Block

BLOCKS_DIRECTORY = "blocks"

_TEXT_COLUMNS = ("prior", "flags", "error")
_REMEDY = "Run the campaign's pp command again to recompute it."


class UnusableBlockError(InputError):
    """A block's file is damaged, or is from another campaign."""


@dataclass(frozen=True)
class BlockStore:
    """The blocks of the campaign `record` under `directory`."""

    directory: Path
    record: CampaignRecord

    def get_path(self, index: int) -> Path:
        return self.directory / BLOCKS_DIRECTORY / f"{index:06d}.npz"

    def list_indices(self) -> set[int]:
        """The indices of the stored blocks. The cost scales with their count, not with the campaign's size."""
        paths = (self.directory / BLOCKS_DIRECTORY).glob(f"{'[0-9]' * 6}.npz")
        return {int(path.stem) for path in paths}

    def write(self, index: int, block: Block) -> None:
        path = self.get_path(index)
        dtypes = {name: f"U{block.table[name].str.len().max() + 1}" for name in _TEXT_COLUMNS}
        table = block.table.to_records(index=False, column_dtypes=dtypes)
        with stage_files(path.parent) as staging_directory:
            identity = self.record.identity_sha256
            np.savez(staging_directory / path.name, table=table, samples=block.samples, campaign=identity)

    def read(self, index: int) -> Block:
        """The block, with the columns that format 1 lacks filled in."""
        (table, samples), identity = self._load(index)
        expected = list(self.record.settings.get_block_injections(index))
        if identity not in (None, self.record.identity_sha256) or list(table.get("injection", ())) != expected:
            raise UnusableBlockError(f"{self.get_path(index)} is not block {index} of this campaign. {_REMEDY}")
        return Block(table if identity else table.assign(prior=GIVEN_PRIOR, trials=1, format_version=1), samples)

    def has_own_block(self, index: int) -> bool:
        """Whether the block's file is readable and carries this campaign's identity."""
        try:
            return self._load(index)[1] == self.record.identity_sha256
        except UnusableBlockError:
            return False

    def _load(self, index: int) -> tuple[Block, str | None]:
        """The block and its campaign's identity, which format 1 does not store."""
        path = self.get_path(index)
        try:
            with path.open("rb") as file, np.load(file, allow_pickle=False) as arrays:
                block = Block(pd.DataFrame(arrays["table"]), arrays["samples"])
                return block, str(arrays["campaign"]) if "campaign" in arrays else None
        except Exception as error:  # zipfile, tokenize and numpy each raise their own types for a corrupt header
            raise UnusableBlockError(f"{path} is damaged ({type(error).__name__}). {_REMEDY}") from error

    def read_all(self) -> Iterator[Block]:
        self._check_complete()
        return map(self.read, range(self.record.settings.block_count))

    def read_table(self) -> pd.DataFrame:
        return pd.concat([block.table for block in self.read_all()], ignore_index=True)

    def write_shard_count(self, shard_count: int) -> None:
        write_text(self.directory / BLOCKS_DIRECTORY / f"shards-{shard_count}", "")

    def get_shard_count(self) -> int:
        """0 if the campaign was not run in shards."""
        return max(self._find_shard_counts().values(), default=0)

    def delete_shard_counts(self) -> None:
        for path in self._find_shard_counts():
            path.unlink(missing_ok=True)

    def _find_shard_counts(self) -> dict[Path, int]:
        suffixes = {path: path.name.partition("-")[2] for path in (self.directory / BLOCKS_DIRECTORY).glob("shards-*")}
        return {path: int(suffix) for path, suffix in suffixes.items() if suffix.isdecimal()}

    def _check_complete(self) -> None:
        block_count = self.record.settings.block_count
        stored = {index for index in self.list_indices() if index < block_count}
        if len(stored) == block_count:
            return
        remedy = "Run its command again to finish it."
        if shard_count := self.get_shard_count():
            shards = sorted({index % shard_count + 1 for index in range(block_count) if index not in stored})
            remedy = f"These shards are missing or unfinished: {', '.join(f'{i}/{shard_count}' for i in shards)}."
        raise InputError(
            f"{self.directory} lacks {block_count - len(stored)} of {block_count} blocks of injections. {remedy}"
        )
