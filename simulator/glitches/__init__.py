"""Glitch models. Each is a `GlitchModel` subclass in its own module, and is looked up by its `name`."""

import importlib
import pkgutil

from chirpsift.errors import InputError
from chirpsift.simulator.glitches.antiglitch import AntiGlitch
from chirpsift.simulator.glitches.base import GLITCH_WINDOW, SNR_RANGE, ComplexGlitchModel, GlitchModel

__all__ = [
    "GLITCH_WINDOW",
    "SNR_RANGE",
    "AntiGlitch",
    "ComplexGlitchModel",
    "GlitchModel",
    "find_glitch_models",
    "get_glitch_model",
]


def find_glitch_models() -> dict[str, type[GlitchModel]]:
    """By name, every subclass at any depth that sets its own `name`, in this package or already imported."""
    for module in pkgutil.iter_modules(__path__, f"{__name__}."):
        importlib.import_module(module.name)
    classes = GlitchModel.__subclasses__()
    for parent in classes:  # a breadth-first search: the loop also visits the appended classes
        classes.extend(parent.__subclasses__())
    return {model.name: model for model in classes if "name" in vars(model)}


def get_glitch_model(name: str) -> GlitchModel:
    """Instantiate a model by name, ignoring case and treating underscores as hyphens."""
    models = find_glitch_models()
    if (model := models.get(name.lower().replace("_", "-"))) is None:
        raise InputError(f"Unknown glitch model {name!r}. The models are {', '.join(models)}.")
    return model()
