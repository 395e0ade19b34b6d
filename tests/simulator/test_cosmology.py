import numpy as np
import torch
from astropy.cosmology import Planck15

from chirpsift.simulator import cosmology


def test_distances_against_astropy_planck15():
    z = np.geomspace(0.002, 3, 30)
    distance = torch.from_numpy(Planck15.luminosity_distance(z).value)
    np.testing.assert_allclose(cosmology.compute_redshift(distance), z, rtol=5e-5)
    np.testing.assert_allclose(
        cosmology.compute_comoving_distance(distance), Planck15.comoving_distance(z).value, rtol=5e-5
    )
