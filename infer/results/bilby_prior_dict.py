"""The class of a result's priors in bilby, and its parameter conversions, which use astropy's cosmology.

result.hdf5 names this module and `ResultPriorDict`. Where they cannot be imported, bilby uses a plain PriorDict.
"""

from functools import cache
from typing import Any

import numpy as np
from astropy.cosmology import Planck15
from bilby.core.prior import DeltaFunction, PriorDict
from bilby.gw import conversion


class ResultPriorDict(PriorDict):
    """Evaluates whole rows of a posterior, and constrains derived parameters.

    The constraint on a parameter that is also sampled has the key `limited_NAME`.
    """

    def default_conversion_function(self, sample: Any) -> Any:
        if not self.constraint_keys:
            return sample
        fixed = {name: prior.peak for name, prior in self.items() if isinstance(prior, DeltaFunction)}
        try:
            parameters = add_derived_parameters(sample, **fixed)
        except KeyError:  # `sample` has only some of the binary's parameters
            parameters = dict(sample)
        return parameters | {f"limited_{name}": values for name, values in parameters.items()}

    def prob(self, sample: Any, **keywords: Any) -> Any:
        return super().prob(self._select_sampled(sample), **keywords)

    def ln_prob(self, sample: Any, *arguments: Any, **keywords: Any) -> Any:
        return super().ln_prob(self._select_sampled(sample), *arguments, **keywords)

    def _select_sampled(self, sample: Any) -> dict[str, Any]:
        """bilby's `reweight` passes every column of the posterior, and PriorDict raises KeyError for a derived one."""
        return {name: sample[name] for name in self.non_fixed_keys if name in sample}

    def _get_json_dict(self) -> dict[str, Any]:
        """A result that bilby saves again must open without chirpsift."""
        return super()._get_json_dict() | {"__module__": "bilby.gw.prior", "__name__": "BBHPriorDict"}


@cache
def _get_cosmology_table() -> tuple[np.ndarray, np.ndarray]:
    """Redshifts, with their luminosity distances in Mpc."""
    redshifts = np.geomspace(1e-6, 20, 3000)
    return redshifts, Planck15.luminosity_distance(redshifts).value


def convert_to_detector_frame(sample: Any) -> dict[str, Any]:
    """Redshift any source-frame masses by interpolation; bilby's conversion runs a root finder on each call."""
    redshifts, distances = _get_cosmology_table()
    redshift_factor = 1 + np.interp(sample["luminosity_distance"], distances, redshifts)
    parameters = {name: sample[name] for name in sample if not name.endswith("_source")}
    return parameters | {
        name.removesuffix("_source"): sample[name] * redshift_factor for name in sample if name.endswith("_source")
    }


def convert_to_waveform_parameters(sample: Any) -> tuple[dict[str, Any], list[str]]:
    return conversion.convert_to_lal_binary_black_hole_parameters(convert_to_detector_frame(sample))


def add_derived_parameters(sample: Any, **fixed: float) -> dict[str, Any]:
    """`sample` with every derived parameter that a constraint can refer to."""
    # bilby leaves out what is marginalised or fixed, and takes the batch's shape from the first entry.
    sample = {**sample, "luminosity_distance": 0.0, **fixed, **sample}
    parameters = conversion.generate_mass_parameters(convert_to_waveform_parameters(sample)[0])
    redshifts, distances = _get_cosmology_table()
    parameters["redshift"] = np.interp(parameters["luminosity_distance"], distances, redshifts)
    parameters |= {
        f"{name}_source": parameters[name] / (1 + parameters["redshift"])
        for name in ("mass_1", "mass_2", "chirp_mass", "total_mass")
    }
    q = parameters["mass_ratio"]
    aligned_1, aligned_2 = (parameters[f"a_{i}"] * np.cos(parameters[f"tilt_{i}"]) for i in (1, 2))
    in_plane_1, in_plane_2 = (parameters[f"a_{i}"] * np.sin(parameters[f"tilt_{i}"]) for i in (1, 2))
    parameters |= {f"cos_{name}": np.cos(parameters[name]) for name in ("tilt_1", "tilt_2", "theta_jn")}
    spins = {
        "chi_eff": (aligned_1 + q * aligned_2) / (1 + q),
        "chi_p": np.maximum(in_plane_1, in_plane_2 * q * (4 * q + 3) / (4 + 3 * q)),
    }
    return parameters | spins | {"chi_1": aligned_1, "chi_2": aligned_2}
