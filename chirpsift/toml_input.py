"""Reading TOML files."""

import tomllib
from pathlib import Path
from typing import Any

from chirpsift.errors import InputError


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"{path} cannot be read as TOML in UTF-8: {error}") from None
    except RecursionError:
        raise InputError(f"{path} cannot be read as TOML: its arrays or tables are nested too deeply.") from None
