"""The template bank of the merger search. It is independent of the model, and spans a wider mass range.

`python -m chirpsift.infer.compression.search_bank` rebuilds the shipped file.
"""

from functools import cache
from importlib.resources import files

import numpy as np
from safetensors.torch import load_file, save_file

from chirpsift.infer.compression.bank import FitDomain, TemplateBank

CHIRP_MASS_RANGE = (5.7, 280.0)  # solar masses. The templates extend 3% lower and 10% higher.
_PATH = str(files("chirpsift.checkpoints") / "search-bank.safetensors")


@cache
def load_search_bank() -> TemplateBank:
    tensors = load_file(_PATH)
    return TemplateBank(tensors, FitDomain(max_searched=len(tensors["searched"])))


def write_search_bank() -> None:
    from chirpsift.infer.compression.placement import BankSettings, place_templates, sample_candidates

    settings, rng = BankSettings(candidates=24000, searched=768), np.random.default_rng(0)
    source = sample_candidates(CHIRP_MASS_RANGE, settings.candidates, rng)
    # High-mass templates are few, and need a high match to be preferred to a glitch. Low-mass ones are numerous.
    min_match = 1 - (0.04 * (8 / source["chirp_mass"]) ** 1.5).clamp(0.004, 0.04)
    bank = place_templates(source, min_match, settings, rng, later_runs=0.3)
    save_file({name: tensor.contiguous() for name, tensor in bank.state_dict().items()}, _PATH)


if __name__ == "__main__":
    write_search_bank()
