"""The files that belong to a saved result, and are deleted when it is replaced.

A file is recognised by its name and its content together, so a user's file of the same name is not deleted.
"""

import mmap
import re
from pathlib import Path

# Each pattern of names, and bytes that chirpsift writes into every such file.
_SIGNATURES = {
    r"report\.html": b"<title>chirpsift: ",
    r"[A-Z]\d-subtracted(-\d+)?\.(hdf5|hdf|gwf)": b":STRAIN-SUBTRACTED",
    r"skymap\.fits": b"CREATOR = 'chirpsift",
    r"imr\.json": b'"gr_quantile"',
    r"imr\.csv": b"inspiral_final_mass,inspiral_final_spin,",
    r"imr\.png": b"Matplotlib version",
    r"crosscheck\.json": b'"largest_excess"',
    r"crosscheck\.html": b"<title>chirpsift: ",
    r"classical\.json": b'"cpu_seconds"',
}
# These signatures are not specific to chirpsift, so the file that is written with each must be recognised too.
_COMPANIONS = {"imr.png": "imr.json", "classical.json": "crosscheck.json"}


def list_owned_files(directory: Path) -> list[str]:
    """The names of the report and of the follow-up commands' outputs for the result in `directory`."""
    if not (directory / "data.hdf5").exists():
        return []
    names = {
        path.name
        for path in directory.iterdir()
        for pattern, signature in _SIGNATURES.items()
        if re.fullmatch(pattern, path.name) and _contains_bytes(path, signature)
    }
    return sorted(name for name in names if _COMPANIONS.get(name, name) in names)


def _contains_bytes(path: Path, signature: bytes) -> bool:
    if path.is_symlink() or not path.is_file() or path.stat().st_size == 0:
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.find(signature) >= 0
