"""Loading a network's weights into a larger one that computes the same function.

New inputs, features and hidden units follow the existing ones. So each weight keeps its position, and the weights from
the new ones to the existing ones start at 0.
"""

import torch
from torch import Tensor

from chirpsift.infer.compression.roles import ROLE_NAMES
from chirpsift.infer.network.flow import Flow


def expand_weights(weights: dict[str, Tensor], flow: Flow) -> dict[str, Tensor]:
    """A state dict for a new `flow`, which must have the embedding width and components of `weights`."""
    expanded = {}
    for name, initial in flow.state_dict().items():
        initial = initial.clone()
        source_name = name if name in weights else name.replace(f".{ROLE_NAMES[2]}_", f".{ROLE_NAMES[1]}_")
        source = _get_source(weights, source_name, flow)
        if source is None:  # of a new residual block, which starts as the identity
            expanded[name] = initial.zero_() if name.split(".")[2] == "3" else initial
        elif ".context." in name:  # the first layer's biases, then the slopes
            prefix = source_name.split(".context.")[0]
            width, new_width = len(weights[f"{prefix}.features.weight"]), flow.get_conditioner(name.split(".")[1]).width
            initial[:width], initial[new_width:] = source[:width], 0
            initial[new_width : new_width + len(source) - width] = source[width:]
            expanded[name] = initial
        else:
            if name.startswith("presence.2."):  # a new detector's glitch starts at even odds
                source = source.repeat(len(initial) // len(source), *[1] * (source.ndim - 1))
            if initial.ndim == 2:
                initial[: len(source)] = 0
            initial[tuple(map(slice, source.shape))] = source
            expanded[name] = initial
    return expanded


def _get_source(weights: dict[str, Tensor], name: str, flow: Flow) -> Tensor | None:
    """The embedding's final normalisation follows the residual blocks, so its index changes with their number."""
    module, *path = name.split(".")
    if module != "embed":
        return weights[name]
    last_index = max(int(key.split(".")[1]) for key in weights if key.startswith("embed."))
    if int(path[0]) == flow.settings.blocks + 1:
        return weights[f"embed.{last_index}.{path[1]}"]
    return weights[name] if int(path[0]) < last_index else None


def clear_unused_slopes(weights: dict[str, Tensor], step_name: str) -> None:
    """A step without an anchor never read its slopes, so they have their random initial values."""
    prefix = f"conditioners.{step_name}"
    for part in ("weight", "bias"):
        weights[f"{prefix}.context.{part}"][len(weights[f"{prefix}.features.weight"]) :] = torch.zeros(())
