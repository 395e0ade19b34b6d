"""Cache locations. A read-only home falls back to a private directory under the temporary directory."""

import os
import stat
import tempfile
from pathlib import Path

from chirpsift.errors import InputError


def get_cache_path(*parts: str) -> Path:
    """A path under $XDG_CACHE_HOME/chirpsift if it is an existing file or is writable, else under the fallback."""
    path = Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache"), "chirpsift", *parts)
    return path if os.path.isfile(path) or _is_writable(path) else _create_fallback_directory().joinpath(*parts)


def configure_matplotlib_cache() -> None:
    """Without writable directories, matplotlib would warn and scan the fonts again in every process."""
    defaults = {"XDG_CONFIG_HOME": "~/.config", "XDG_CACHE_HOME": "~/.cache"}
    paths = [Path(os.path.expanduser(os.environ.get(name) or path), "matplotlib") for name, path in defaults.items()]
    if not os.environ.get("MPLCONFIGDIR") and not all(map(_is_writable, paths)):
        os.environ["MPLCONFIGDIR"] = str(get_cache_path("matplotlib"))


def _is_writable(path: Path) -> bool:
    """Whether `path` can be written or created. expanduser leaves "~" in place for a user without a home."""
    existing = next(ancestor for ancestor in (path, *path.absolute().parents) if os.path.exists(ancestor))
    return path.parts[0] != "~" and existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)


def _create_fallback_directory() -> Path:
    """Caches hold pickles, so no other user may be able to write to it."""
    directory = Path(tempfile.gettempdir(), f"chirpsift-{os.getuid()}")
    directory.mkdir(0o700, exist_ok=True)
    status = directory.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o022:
        raise InputError(f"{directory} is not a private directory. Set XDG_CACHE_HOME to a writable directory.")
    return directory
