"""Advisory locks on directories. They are POSIX record locks, so they work over NFS and end with their process."""

import errno
import fcntl
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

LOCK_FILE = ".chirpsift.lock"

# Closing any descriptor of a file drops all of the process's record locks on it, so each file is opened once.
_owner_threads: dict[Path, int] = {}


class DirectoryLockedError(Exception):
    """Another process or thread holds the lock."""


def is_locked_by_this_process(directory: Path) -> bool:
    """Also true in a process that was forked while its parent held the lock."""
    return directory.resolve() in _owner_threads


@contextmanager
def lock_directory(directory: Path, shard_index: int | None = None) -> Iterator[bool]:
    """Hold the lock of an existing directory, or raise DirectoryLockedError without waiting. Reentrant in a thread.

    Holders of different `shard_index` values share the directory. `shard_index=None` excludes every other holder.
    Yields False, and excludes no other process, on a file system without locks, such as Lustre mounted with noflock.
    """
    directory, thread = directory.resolve(), threading.get_ident()
    if _owner_threads.get(directory) == thread:
        yield True
        return
    if _owner_threads.setdefault(directory, thread) != thread:
        raise DirectoryLockedError(directory)
    try:
        descriptor = _acquire_lock(directory / LOCK_FILE, shard_index)
        try:
            yield descriptor is not None
        finally:
            if descriptor is not None:
                _release_lock(directory / LOCK_FILE, descriptor)
    finally:
        del _owner_threads[directory]


# Byte 0 of the lock file is a mutex around acquisition and release. Byte 1 + n is the lock of shard n.
def _acquire_lock(path: Path, shard_index: int | None) -> int | None:
    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX, 1)
            if _is_linked(path, descriptor):  # false if the last holder unlinked it after the open above
                length, start = (0, 1) if shard_index is None else (1, 1 + shard_index)
                fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, length, start)
                fcntl.lockf(descriptor, fcntl.LOCK_UN, 1)
                return descriptor
        except OSError as error:
            os.close(descriptor)
            if error.errno in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
                path.unlink(missing_ok=True)
                return None
            if error.errno in (errno.EAGAIN, errno.EACCES):
                raise DirectoryLockedError(path.parent) from None
            raise
        os.close(descriptor)


def _release_lock(path: Path, descriptor: int) -> None:
    with suppress(OSError):  # raised if another shard holds the lock: the last holder unlinks the file
        fcntl.lockf(descriptor, fcntl.LOCK_EX, 1)
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if _is_linked(path, descriptor):
            path.unlink()
    os.close(descriptor)


def _is_linked(path: Path, descriptor: int) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ESTALE):
            return False
        raise
