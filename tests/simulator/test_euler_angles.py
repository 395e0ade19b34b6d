import numpy as np
import torch
from events import SOURCE

from chirpsift.simulator import binary
from chirpsift.simulator.binary import compute_averaged_precession_angle, compute_spin_components
from chirpsift.simulator.numerics import index_parameters, to_parameter_batch
from chirpsift.simulator.priors.source import SourcePrior
from chirpsift.simulator.waveforms import compute_euler_angles


def test_compute_euler_angles_with_in_plane_spin():
    """The angle between the orbital and the total angular momentum is nearly Newtonian at 20 Hz."""
    tilts = torch.tensor([1e-4, np.pi / 2], dtype=torch.float64)
    source = index_parameters(to_parameter_batch(SOURCE | {"a_2": 0.0}), torch.zeros(2, dtype=torch.long))
    source["tilt_1"] = tilts
    cosine = compute_euler_angles(source, torch.tensor([20.0]))[:, 2, 0].numpy()
    mass_1, mass_2 = (float(m[0]) for m in binary.compute_component_masses(source["chirp_mass"], source["mass_ratio"]))
    orbital = mass_1 * mass_2 / (np.pi * 4.9255e-6 * (mass_1 + mass_2) * 20) ** (1 / 3)
    np.testing.assert_allclose(np.arccos(cosine), [0, np.arctan(0.5 * mass_1**2 / orbital)], atol=0.04)


def test_averaged_precession_angle_matches_lal(rng):
    source = SourcePrior(chirp_mass=(8, 40), mass_ratio=(0.1, 0.7), distance=(50, 100)).sample(150, rng)
    frequencies, (aligned, in_plane) = torch.linspace(20, 60, 120).double(), compute_spin_components(source)
    alpha = np.unwrap(compute_euler_angles(source, frequencies)[:, 0].numpy())
    q, is_precessing = source["mass_ratio"], in_plane[0] > 0.4
    actual = compute_averaged_precession_angle(source["chirp_mass"], q, aligned, in_plane, 20.0, frequencies[-1])
    assert np.nanmedian(np.abs(actual.numpy() - (alpha[:, -1] - alpha[:, 0]))[is_precessing]) < 0.2
