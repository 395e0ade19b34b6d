"""Fast joint inference of black-hole mergers and detector glitches."""

from __future__ import annotations

import importlib
import os
import random
from pathlib import Path
from typing import TYPE_CHECKING

from chirpsift.errors import InputError

if TYPE_CHECKING:
    from os import PathLike

    from chirpsift.infer.model import Model

__all__ = ["InputError", "load"]
__version__ = "0.1.0"

# rich, which Lightning also imports, draws from the global generator on its first import.
_random_state = random.getstate()
importlib.import_module("rich.style")
random.setstate(_random_state)

# Python run inside a checkout finds this directory before any installed copy. There the subpackages are its siblings.
if (Path(__file__).parents[1] / "simulator" / "waveforms.py").is_file():
    __path__.append(str(Path(__file__).parents[1]))


def load(model: str | PathLike[str] = "default") -> Model:
    """Load a shipped model by its name, or any checkpoint by its path."""
    from chirpsift.infer.model import Model

    return Model.load(os.path.expanduser(model))
