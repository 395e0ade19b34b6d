"""Repeating an analysis with bilby's likelihood and samplers, and comparing the two posteriors."""

from chirpsift.validate.crosscheck.job import crosscheck

__all__ = ["crosscheck"]
