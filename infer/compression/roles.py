"""The assignment of detectors to the three roles of a data summary.

The first two roles define the baseline of the sky coordinates. Virgo takes the role of a LIGO detector without data.
"""

from collections.abc import Collection, Sequence

from chirpsift.simulator.detectors import DetectorNetwork

ROLE_ORDERS = tuple(map(DetectorNetwork, (("H1", "L1", "V1"), ("V1", "L1", "H1"), ("H1", "V1", "L1"))))
ROLE_NAMES = ROLE_ORDERS[0]
"""The prefixes of each role's glitch coordinates."""


def assign_roles(detectors: Collection[str]) -> DetectorNetwork:
    """The two or three detectors of the reference fit for a subset of ROLE_NAMES. One of two may have no data."""
    if len(detectors) == len(ROLE_NAMES):
        return ROLE_NAMES
    return next(DetectorNetwork(order[:2]) for order in ROLE_ORDERS if set(detectors) <= set(order[:2]))


def find_role_order(detectors: Sequence[str]) -> int:
    """The index in ROLE_ORDERS of the baseline of the first two `detectors`, or 0 if none has it."""
    return next((i for i, order in enumerate(ROLE_ORDERS) if order[:2] == tuple(detectors[:2])), 0)
