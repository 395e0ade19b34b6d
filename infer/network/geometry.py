"""The geometry of each event's detectors, by role, as elementwise code."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from chirpsift.infer.compression.roles import ROLE_ORDERS
from chirpsift.infer.network.complex_pairs import Complex
from chirpsift.simulator.detectors import DetectorNetwork

Vector = Sequence[Tensor]


def compute_scalar_product(first: Vector, second: Vector) -> Tensor:
    return first[0] * second[0] + first[1] * second[1] + first[2] * second[2]


class Geometry:
    """Vectors are Earth-fixed. `role_order` is an index into ROLE_ORDERS, in floating point."""

    def __init__(self, role_order: Tensor):
        self.weights = [(1 - (role_order - index).abs()).clamp(min=0) for index in range(len(ROLE_ORDERS))]

    def _select_values(self, get_values: Callable[[DetectorNetwork], Tensor]) -> Any:
        def blend_values(options: Sequence[Any]) -> Any:
            if isinstance(options[0], list):
                return [blend_values(items) for items in zip(*options, strict=True)]
            first, *others = (weight * option for weight, option in zip(self.weights, options, strict=True))
            return sum(others, first)

        return blend_values([get_values(network).tolist() for network in ROLE_ORDERS])

    @cached_property
    def frame(self) -> list[Vector]:
        """The axes of `DetectorNetwork.baseline_frame`."""
        return self._select_values(lambda network: network.baseline_frame)

    @cached_property
    def locations(self) -> list[Vector]:
        return self._select_values(lambda network: network.locations)

    @cached_property
    def response_tensors(self) -> list[list[Vector]]:
        return self._select_values(lambda network: network.response_tensors)

    @cached_property
    def baseline_length(self) -> Tensor:
        return self._select_values(lambda network: torch.tensor(network.baseline_length, dtype=torch.float64))

    @cached_property
    def plane_azimuth(self) -> Tensor:
        """Of the third detector about the baseline. Arrival times are symmetric about it."""

        def compute_azimuth(network: DetectorNetwork) -> Tensor:
            x, y, _ = network.baseline_frame @ (network.locations[2] - network.locations[0])
            return torch.atan2(y, x)

        return self._select_values(compute_azimuth)

    def decode_direction(self, delay: Tensor, azimuth: Tensor) -> list[Tensor]:
        """The unit vector towards the source, from the `delay` and the `azimuth` about the baseline.

        `delay` is the arrival time in the second detector minus that in the first, divided by the light travel time.
        """
        radius = (1 - delay**2).clamp(min=0).sqrt()
        components = radius * azimuth.cos(), radius * azimuth.sin(), delay
        return [compute_scalar_product(components, column) for column in zip(*self.frame, strict=True)]

    def compute_antenna_patterns(self, direction: Vector) -> list[Complex]:
        """F+ + i Fx at psi = 0 in each detector, without trigonometry."""
        x, y, z = direction
        cos_dec = (x**2 + y**2).sqrt().clamp(min=1e-12)
        cos, sin = x / cos_dec, y / cos_dec
        vector = [Complex(sin, -z * cos), Complex(-cos, -z * sin), Complex(0 * z, cos_dec)]  # west + i north
        products = {(i, j): vector[i] * vector[j] * (1 + (i != j)) for i in range(3) for j in range(i, 3)}
        return [
            Complex.from_sum(product * response[i][j] for (i, j), product in products.items())
            for response in self.response_tensors
        ]
