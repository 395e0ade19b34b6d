"""Preparing a campaign's output directory: starting, resuming, repairing or replacing the campaign in it."""

import logging
from contextlib import suppress
from pathlib import Path

from chirpsift.errors import InputError
from chirpsift.infer.results.owned_files import list_owned_files
from chirpsift.infer.results.result import RESULT_FILES
from chirpsift.output import refuse_overwrite, write_text
from chirpsift.validate.pp.record import FORMAT_VERSION, RECORD_FILE, DamagedRecordError, read_record
from chirpsift.validate.pp.storage import BlockStore, UnusableBlockError
from chirpsift.validate.pp.summary import SUMMARY_FILES

logger = logging.getLogger(__name__)


def prepare_directory(store: BlockStore, indices: range, force: bool) -> set[int]:
    """Initialise the locked directory for `store.record`, and return the finished blocks among `indices`."""
    directory = store.directory
    if force:
        _delete_outputs(store, indices)
    stored_version = None if force else _check_stored_campaign(store)
    finished = _find_finished_blocks(store, indices)
    if stored_version is None or (stored_version < FORMAT_VERSION and len(finished) < len(indices)):
        write_text(directory / RECORD_FILE, store.record.model_dump_json(indent=2) + "\n")
    return finished


def _check_stored_campaign(store: BlockStore) -> int | None:
    """Refuse a directory with other contents. Return its record's format version, or None if it needs a record."""
    directory, remedy = store.directory, "Choose another --out, or overwrite it with --force."
    if (directory / RECORD_FILE).exists():
        with suppress(DamagedRecordError):
            stored = read_record(directory)
            if differences := stored.list_differences(store.record):
                raise InputError(
                    f"{directory} holds another campaign, which differs in {', '.join(differences)}. {remedy}"
                )
            return stored.format_version
    stored_indices = store.list_indices()
    if any(map(store.has_own_block, stored_indices)):
        logger.warning("%s was missing or damaged, and is restored from this command.", directory / RECORD_FILE)
    elif (directory / RECORD_FILE).exists() or stored_indices:
        raise InputError(
            f"{directory / RECORD_FILE} is not a readable campaign record, and no block in {directory} has this "
            f"command's settings. {remedy}"
        )
    else:
        refuse_overwrite(directory, SUMMARY_FILES, force=False)
    return None


def _find_finished_blocks(store: BlockStore, indices: range) -> set[int]:
    stored, unusable = {index for index in store.list_indices() if index in indices}, set()
    for index in stored:
        try:
            store.read(index)
        except UnusableBlockError:
            unusable.add(index)
    if unusable:
        logger.warning("Recomputing %d damaged block(s), from %s on.", len(unusable), store.get_path(min(unusable)))
    return stored - unusable


def _delete_outputs(store: BlockStore, indices: range) -> None:
    """Delete all outputs except this campaign's blocks outside `indices`, which belong to other shards."""
    directory = store.directory
    refuse_overwrite(directory, [RECORD_FILE, *SUMMARY_FILES], force=True)
    for name in SUMMARY_FILES:
        (directory / name).unlink(missing_ok=True)
    for index in store.list_indices():
        if index in indices or not store.has_own_block(index):
            store.get_path(index).unlink(missing_ok=True)
    store.delete_shard_counts()
    for path in directory.glob("injection-*"):
        if path.name.removeprefix("injection-").isdecimal() and not path.is_symlink() and (path / "data.hdf5").exists():
            _delete_replayed_result(path)


def _delete_replayed_result(directory: Path) -> None:
    for name in {*list_owned_files(directory), *RESULT_FILES}:
        (directory / name).unlink(missing_ok=True)
    with suppress(OSError):  # not empty: the user's own files stay
        directory.rmdir()
