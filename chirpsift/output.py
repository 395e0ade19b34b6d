"""The writer for output directories: a lock for the whole command, and atomic commits of sets of files.

Files are written to `.partial-*/files` inside the output directory. Once they are on disk, a journal is added and
they are renamed into place. The next writer completes a commit that has a journal, and deletes one that has none.
"""

import errno
import json
import logging
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from chirpsift.errors import InputError
from chirpsift.locks import DirectoryLockedError, is_locked_by_this_process, lock_directory

_PARTIAL_PREFIX, _STAGED_FILES, _JOURNAL_FILE = ".partial-", "files", "journal.json"
_PARTIAL_PATTERN = re.compile(r"\.partial-[a-z0-9_]{8}")
_STORAGE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

_recovered_directories: set[Path] = set()  # listing a directory of n blocks before each new block would be quadratic


@contextmanager
def lock_output_directory(
    directory: Path, names: Iterable[str] = (), force: bool = False, shard: tuple[int, int] | None = None
) -> Iterator[None]:
    """Create and lock `directory`, recover it from killed writers, and refuse existing `names` unless `force`.

    Raises InputError at once if another command holds it. Different shards (i, n) of one job share it. Reentrant.
    Directories that this call created are removed again if they stay empty.
    """
    # The index is unique over all pairs (i, n).
    shard_index = None if shard is None else shard[1] * (shard[1] - 1) // 2 + shard[0] - 1
    refuse_overwrite(directory, (), force)
    created_directories = [path for path in (directory, *directory.parents) if not os.path.lexists(path)]
    with ExitStack() as stack:
        if shard is None:  # another shard may be about to lock it
            stack.callback(_remove_empty_directories, created_directories)
        try:
            with _refuse_unwritable(directory):
                directory.mkdir(parents=True, exist_ok=True)
                if not stack.enter_context(lock_directory(directory, shard_index)):
                    logging.getLogger(__name__).warning(
                        "Warning: the file system of %s has no locks. Run one command at a time in it.", directory
                    )
        except DirectoryLockedError:
            raise InputError(
                f"{directory} is locked by another chirpsift command. Wait for it, or choose another directory."
            ) from None
        _recover_partial_directories(directory)
        refuse_overwrite(directory, names, force)
        yield


def refuse_overwrite(directory: Path, names: Iterable[str], force: bool) -> None:
    """Raise InputError if one of `names` exists in `directory` and `force` is false, or if it is a directory."""
    if os.path.exists(directory) and not directory.is_dir():
        raise InputError(f"{directory} is a file. The output must be a directory.")
    for path in (directory / name for name in names):
        if os.path.isdir(path):
            raise InputError(f"{path} is a directory, and an output file has that name. Choose another --out.")
        if os.path.lexists(path) and not force:
            raise InputError(f"{path} exists. Choose another --out, or overwrite it with --force.")


def starts_with_text(path: Path, prefix: str) -> bool:
    """Whether `path` is a file with this header, which is how chirpsift recognises the text files that it wrote."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(prefix.encode())) == prefix.encode()


def refuse_foreign_file(path: Path, prefix: str) -> None:
    """For a command that replaces its own file when it resumes: raise InputError if `path` lacks that header."""
    if os.path.lexists(path) and not starts_with_text(path, prefix):
        raise InputError(f"{path} exists, and this command did not write it. Move it, or choose another --out.")


@contextmanager
def stage_files(
    directory: Path, *, marker: str | None = None, remove: Iterable[str] = (), force: bool = True
) -> Iterator[Path]:
    """Yield an empty directory whose files are committed to `directory` if the block succeeds. Takes no lock.

    marker: the file that readers require. It is deleted first and renamed last, so no mix of two commits has it.
    remove: names in `directory` that the replaced output owned. They are deleted in the same commit.
    force: if false, a staged name that exists in `directory` raises InputError, and nothing is committed.
    """
    with _report_full_disk(directory), _create_partial_directory(directory) as partial_directory:
        try:
            yield partial_directory / _STAGED_FILES
        except RuntimeError:  # lalframe and torch.save drop the errno of a failed write, so another write recovers it
            paths = (partial_directory / _STAGED_FILES).iterdir()
            with max(paths, key=os.path.getmtime, default=partial_directory / "probe").open("ab") as probe:
                probe.write(bytes(2**20))
            raise
        staged_paths = list((partial_directory / _STAGED_FILES).iterdir())
        names = {path.name for path in staged_paths}
        refuse_overwrite(directory, sorted(names), force)
        for path in staged_paths:  # network file systems report a full disk only here
            with path.open("rb") as file:
                os.fsync(file.fileno())
        journal = {"marker": marker, "remove": sorted(set(remove) - names)}
        (partial_directory / "journal.tmp").write_text(json.dumps(journal))
        (partial_directory / "journal.tmp").rename(partial_directory / _JOURNAL_FILE)


def write_text(path: Path, text: str) -> None:
    """Create or replace one UTF-8 file atomically."""
    with stage_files(path.parent) as staging_directory:
        (staging_directory / path.name).write_text(text, "utf-8")


@contextmanager
def _create_partial_directory(directory: Path) -> Iterator[Path]:
    """A new `.partial-*` directory. Its lock tells other processes, on any host, that its writer is alive."""
    with ExitStack() as stack:
        with _refuse_unwritable(directory):
            directory.mkdir(parents=True, exist_ok=True)
            if directory.resolve() not in _recovered_directories:
                _recover_partial_directories(directory)
            while True:
                partial_directory = Path(tempfile.mkdtemp(dir=directory, prefix=_PARTIAL_PREFIX))
                with suppress(DirectoryLockedError, FileNotFoundError):  # another process removed it as abandoned
                    stack.enter_context(_own_partial_directory(partial_directory))
                    break
            (partial_directory / _STAGED_FILES).mkdir()
        yield partial_directory


@contextmanager
def _own_partial_directory(partial_directory: Path) -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(_remove_empty_directories, [partial_directory])  # NFS keeps an open lock file's entry
        stack.enter_context(lock_directory(partial_directory))
        stack.callback(_finish_partial_directory, partial_directory)
        yield


def _recover_partial_directories(directory: Path) -> None:
    _recovered_directories.add(directory.resolve())
    for path in directory.glob(f"{_PARTIAL_PREFIX}*"):
        if _PARTIAL_PATTERN.fullmatch(path.name) and not path.is_symlink() and not is_locked_by_this_process(path):
            with suppress(DirectoryLockedError, OSError), lock_directory(path) as is_exclusive:
                if is_exclusive:
                    _finish_partial_directory(path)


def _finish_partial_directory(partial_directory: Path) -> None:
    """Apply the journal if there is one, and delete the directory. Idempotent, so it can be killed at any point."""
    directory, journal_path = partial_directory.parent, partial_directory / _JOURNAL_FILE
    staged_files = partial_directory / _STAGED_FILES
    if journal_path.exists() and not staged_files.is_symlink():
        with suppress(json.JSONDecodeError):  # truncated by a power failure: the commit had not started
            journal = json.loads(journal_path.read_text())
            marker = journal["marker"]
            names = sorted(os.listdir(staged_files), key=lambda name: (name == marker, name))
            for name in [marker] * (marker in names) + journal["remove"]:
                (directory / Path(name).name).unlink(missing_ok=True)
            for name in names:
                os.replace(staged_files / name, directory / name)
        journal_path.unlink()
    shutil.rmtree(partial_directory, ignore_errors=True)


def _remove_empty_directories(directories: list[Path]) -> None:
    for directory in directories:
        with suppress(OSError):
            directory.rmdir()


@contextmanager
def _refuse_unwritable(directory: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in _STORAGE_ERRNOS:
            raise
        raise InputError(f"Cannot write to {directory}: {error.strerror}. Choose another directory.") from None


@contextmanager
def _report_full_disk(directory: Path) -> Iterator[None]:
    """Raise one OSError that names `directory`. Libraries such as safetensors raise types of their own."""
    try:
        yield
    except Exception as error:
        cause: BaseException | None = error
        while cause is not None:
            for code in _STORAGE_ERRNOS:
                if getattr(cause, "errno", None) == code or os.strerror(code) in str(cause):
                    raise OSError(code, os.strerror(code), str(directory)) from error
            cause = cause.__context__
        raise
