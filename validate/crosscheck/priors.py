"""A result's prior as bilby's objects, with the glitches that are present."""

from dataclasses import dataclass
from typing import Any

from bilby.core import prior as core

from chirpsift.infer.request import AnalysisRequest
from chirpsift.infer.results.bilby_prior_dict import ResultPriorDict
from chirpsift.infer.results.bilby_priors import BilbyPriors
from chirpsift.simulator.priors.bilby_adapter import BilbyMarginal
from chirpsift.simulator.priors.joint import GlitchPrior, LogUniform, Marginal, Uniform


@dataclass(frozen=True)
class SampledGlitch:
    """A glitch that is present. bilby samples each parameter in the prior file's units, as `{label}_{name}`."""

    label: str
    prior: GlitchPrior

    def build_priors(self) -> dict[str, core.Prior]:
        return {
            f"{self.label}_{name}": _convert_marginal(marginal, name) for name, marginal in self.prior.marginals.items()
        }

    def get_parameters(self, sample: Any) -> dict[str, Any]:
        """Its parameters in `sample`, in the glitch model's units, with the time relative to the trigger."""
        return {
            name: marginal.factor * (sample[f"{self.label}_{name}"] - marginal.origin)
            if isinstance(marginal, BilbyMarginal)
            else sample[f"{self.label}_{name}"]
            for name, marginal in self.prior.marginals.items()
        }


def _convert_marginal(marginal: Marginal, name: str) -> core.Prior:
    if isinstance(marginal, BilbyMarginal):
        return marginal.prior
    if isinstance(marginal, LogUniform):
        return core.LogUniform(marginal.low, marginal.high)
    assert isinstance(marginal, Uniform)
    return core.Uniform(marginal.low, marginal.high, boundary="periodic" if name == "phase" else None)


def build_bilby_priors(request: AnalysisRequest, glitches: list[SampledGlitch]) -> ResultPriorDict:
    priors = BilbyPriors.from_request(request).to_bilby()
    for glitch in glitches:
        priors.update(glitch.build_priors())
    return priors
