"""Priors on the binary and the glitches, native or from bilby files."""

from chirpsift.simulator.priors.source import SourcePrior

__all__ = ["SourcePrior"]
