"""The HDF5 writer."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import h5py


@contextmanager
def create_hdf5(path: Path) -> Iterator[h5py.File]:
    """Build the file in memory, then write it. libhdf5 crashes the process after a failed write to a full disk."""
    buffer = io.BytesIO()
    with h5py.File(buffer, "w") as file:
        yield file
    path.write_bytes(buffer.getbuffer())
