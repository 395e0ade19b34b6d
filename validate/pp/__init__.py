"""P-P campaigns: inject from the prior, analyse each injection, and test the ranks of the true values."""

from chirpsift.validate.pp.campaign import Campaign
from chirpsift.validate.pp.inspection import find_worst_injections, replay
from chirpsift.validate.pp.runner import run
from chirpsift.validate.pp.summary import merge

__all__ = ["Campaign", "find_worst_injections", "merge", "replay", "run"]
