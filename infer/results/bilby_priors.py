"""An analysis's prior in bilby's JSON form, and its density. A `SourcePrior` needs no import of bilby."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
import torch

from chirpsift.infer.request import AnalysisRequest
from chirpsift.simulator import binary, cosmology
from chirpsift.simulator.numerics import TAU
from chirpsift.simulator.priors.source import MAX_SPIN, MERGER_WINDOW, SourcePrior, get_named_prior
from chirpsift.types import Array

if TYPE_CHECKING:
    from chirpsift.infer.results.bilby_prior_dict import ResultPriorDict

_PRIOR_DICT_CLASS = {"__module__": "chirpsift.infer.results.bilby_prior_dict", "__name__": "ResultPriorDict"}
_PERIODS = dict.fromkeys(("ra", "phase", "azimuth"), TAU)  # these are drawn on [0, 2 pi), whatever the prior's origin
_GRID_SIZE = 2001
_ACCEPTANCE_SAMPLE_COUNT = 2**16
_CORE, _GW = "bilby.core.prior", "bilby.gw.prior"
# Each class's density, up to a constant.
_DENSITIES: dict[str, Any] = {
    "Uniform": np.ones_like,
    "Sine": np.sin,
    "Cosine": np.cos,
    "UniformInComponentsChirpMass": lambda chirp_mass: chirp_mass,
    "UniformInComponentsMassRatio": lambda q: (1 + q) ** 0.4 / q**1.2,
    "UniformComovingVolume": lambda distance: np.gradient(_compute_comoving(distance) ** 3, distance, edge_order=2),
    "Interped": lambda distance: np.gradient(np.log(_compute_comoving(distance)), distance, edge_order=2),
}


def _compute_comoving(distance: Array) -> Array:
    return cosmology.compute_comoving_distance(torch.from_numpy(distance)).numpy()


@dataclass(frozen=True)
class _Marginal:
    """The parts of a bilby prior's interface that this module uses, for the class `class_name`."""

    class_name: str
    minimum: float
    maximum: float
    is_fixed = False

    def tabulate_density(self) -> tuple[Array, Array]:
        spacing = np.geomspace if self.minimum > 0 and self.class_name != "Uniform" else np.linspace
        grid = spacing(self.minimum, self.maximum, _GRID_SIZE)
        density = _DENSITIES[self.class_name](grid)
        return grid, density / np.trapezoid(density, grid)

    def ln_prob(self, values: Array) -> Array:
        return np.log(np.interp(values, *self.tabulate_density()))

    def rescale(self, quantiles: Array) -> Array:
        grid, density = self.tabulate_density()
        masses = np.diff(grid) * (density[1:] + density[:-1]) / 2
        return np.interp(quantiles, np.append(0, masses.cumsum()), grid)

    def describe(self, name: str) -> dict[str, Any]:
        arguments: dict[str, Any] = {"minimum": self.minimum, "maximum": self.maximum, "name": name}
        if self.class_name == "Interped":
            arguments["xx"], arguments["yy"] = (values[::10].tolist() for values in self.tabulate_density())
        if name in ("phi_12", "phi_jl", "phase", "psi", "ra"):
            arguments["boundary"] = "periodic"
        module = _GW if self.class_name.startswith(("UniformIn", "UniformComoving")) else _CORE
        return {"__prior__": True, "__module__": module, "__name__": self.class_name, "kwargs": arguments}


@dataclass(frozen=True)
class BilbyPriors:
    """The priors of the binary and of the calibration errors. An optional glitch has no form in bilby."""

    marginals: dict[str, Any]
    constraints: dict[str, tuple[float, float]]
    request: AnalysisRequest

    @classmethod
    def from_request(cls, request: AnalysisRequest) -> Self:
        gps, prior = request.config.gps, request.prior
        marginals: dict[str, Any] = {
            "luminosity_distance": _build_distance_marginal(get_named_prior("bbh")),
            **dict.fromkeys(("ra", "phase"), _Marginal("Uniform", 0, TAU)),
            "psi": _Marginal("Uniform", 0, math.pi),
            "dec": _Marginal("Cosine", -math.pi / 2, math.pi / 2),
            "geocent_time": _Marginal("Uniform", gps - MERGER_WINDOW, gps + MERGER_WINDOW),
        }
        file: Any = None if isinstance(prior, SourcePrior) else request.joint_prior.binary
        entries, constraints = _convert_source_prior(prior) if file is None else (file.entries, file.constraints)
        replaced = ["ra", "dec"] * ("zenith" in entries) + ["geocent_time"] * bool(
            file and file.extrinsic.time_detector
        )
        marginals = {name: marginal for name, marginal in marginals.items() if name not in replaced} | entries
        for errors in request.calibration.values():
            marginals |= errors.priors
        if not {"mass_ratio", "symmetric_mass_ratio"} & marginals.keys():
            low, high = constraints.get("mass_ratio", (0.0, 1.0))
            constraints = constraints | {"mass_ratio": (low, min(high, 1.0))}
        keyed = {f"limited_{name}" if name in marginals else name: bounds for name, bounds in constraints.items()}
        return cls(marginals, keyed, request)

    def _list_entries(self) -> dict[str, Any]:
        return self.marginals | {name: _Marginal("Constraint", *bounds) for name, bounds in self.constraints.items()}

    def to_bilby(self) -> "ResultPriorDict":
        from bilby.core.utils import decode_bilby_json  # slow to import

        from chirpsift.infer.results.bilby_prior_dict import ResultPriorDict

        entries = self._list_entries().items()
        return ResultPriorDict(
            {name: decode_bilby_json(p.describe(name)) if isinstance(p, _Marginal) else p for name, p in entries}
        )

    def to_json(self) -> str:
        """As bilby's `PriorDict.to_json` writes it, but without `__prior_dict__`, which makes the class mandatory."""
        descriptions = {
            name: prior.describe(name) if isinstance(prior, _Marginal) else json.loads(prior.to_json())
            for name, prior in self._list_entries().items()
        }
        return json.dumps(descriptions | _PRIOR_DICT_CLASS)

    def build_columns(self, posterior: pd.DataFrame) -> dict[str, Array]:
        """`log_prior`, each sampled parameter that `posterior` lacks, and the angles within their priors' ranges."""
        sampled = {name: prior for name, prior in self.marginals.items() if not prior.is_fixed}
        frame: Sequence[str] = ()
        if "zenith" in self.marginals:
            from chirpsift.simulator.priors.detector_frame import select_frame_detectors  # imports bilby

            frame = select_frame_detectors(self.request.detectors)
        columns = convert_posterior(posterior, sampled, frame, np.random.default_rng(0))
        log_prior = sum(prior.ln_prob(columns[name]) for name, prior in sampled.items()) - self._get_log_acceptance()
        added = {name: values for name, values in columns.items() if name not in posterior or name in _PERIODS}
        return added | {"log_prior": np.asarray(log_prior)}

    def _get_log_acceptance(self) -> float:
        """The log of the probability, under the marginals, that the constraints hold."""
        if isinstance(self.request.prior, SourcePrior):
            return _estimate_log_acceptance(self.request.prior)
        prior: Any = self.request.joint_prior.binary
        return getattr(prior, "file", prior).log_acceptance


def convert_posterior(
    posterior: pd.DataFrame, priors: Mapping[str, Any], frame: Sequence[str], rng: np.random.Generator
) -> dict[str, Array]:
    """The column of each of `priors`. `frame` is the two detectors of `azimuth` and `zenith`, or empty."""
    source = {name: torch.tensor(column.to_numpy()) for name, column in posterior.items()}
    columns = {name: values.numpy() for name, values in binary.convert_parameters(source).items()}
    if frame:
        from chirpsift.simulator.priors.detector_frame import convert_to_detector_frame  # imports bilby

        columns |= convert_to_detector_frame(columns["ra"], columns["dec"], columns["geocent_time"], frame)
    for name, prior in priors.items():
        if (period := math.pi if name.endswith("_phi") else _PERIODS.get(name)) and not isinstance(prior, _Marginal):
            columns[name] = _select_branch(columns[name], prior, period, rng)
    return {name: columns[name] for name in priors}


def _select_branch(angles: Array, prior: Any, period: float, rng: np.random.Generator) -> Array:
    """Add a multiple of `period` to each angle, in proportion to the prior's density there."""
    candidates = angles % period + period * np.arange(-2, 3)[:, None]
    scores = prior.prob(candidates) / rng.exponential(size=candidates.shape)
    return np.where(scores.any(0), np.take_along_axis(candidates, scores.argmax(0)[None], 0)[0], angles)


def _build_distance_marginal(prior: SourcePrior) -> _Marginal:
    return _Marginal("UniformComovingVolume" if prior.distance_law == "volume" else "Interped", *prior.distance)


def _convert_source_prior(prior: Any) -> tuple[dict[str, _Marginal], dict[str, tuple[float, float]]]:
    """The marginals of the masses, the spins, the inclination and the distance; and the constraints."""
    if prior.mass_frame == "source":
        masses = {f"{name}_source": _Marginal("Uniform", *getattr(prior, name)) for name in ("mass_1", "mass_2")}
        constraints = {"chirp_mass": prior.chirp_mass, "mass_ratio": prior.mass_ratio}
    else:
        masses = {
            "chirp_mass": _Marginal("UniformInComponentsChirpMass", *prior.chirp_mass_range),
            "mass_ratio": _Marginal("UniformInComponentsMassRatio", *prior.mass_ratio),
        }
        constraints = {"mass_1": prior.mass_1, "mass_2": prior.mass_2}
    return masses | {
        **dict.fromkeys(("a_1", "a_2"), _Marginal("Uniform", 0, MAX_SPIN)),
        **dict.fromkeys(("tilt_1", "tilt_2", "theta_jn"), _Marginal("Sine", 0, math.pi)),
        **dict.fromkeys(("phi_12", "phi_jl"), _Marginal("Uniform", 0, TAU)),
        "luminosity_distance": _build_distance_marginal(prior),
    }, constraints


@cache
def _estimate_log_acceptance(prior: SourcePrior) -> float:
    (marginals, constraints), rng = _convert_source_prior(prior), np.random.default_rng(0)
    first, second, distance = (
        torch.from_numpy(marginals[name].rescale(rng.random(_ACCEPTANCE_SAMPLE_COUNT)))
        for name in [*list(marginals)[:2], "luminosity_distance"]
    )
    if prior.mass_frame == "source":
        values = binary.compute_chirp_mass(first, second) * (1 + cosmology.compute_redshift(distance)), second / first
    else:
        values = binary.compute_component_masses(first, second)
    inside = [(low <= x) & (x <= high) for x, (low, high) in zip(values, constraints.values(), strict=True)]
    return math.log(max(int((inside[0] & inside[1]).sum()), 1) / _ACCEPTANCE_SAMPLE_COUNT)
