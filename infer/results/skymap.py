"""A multi-order FITS sky map with distances, written by the optional dependency ligo.skymap."""

from pathlib import Path

import numpy as np
from astropy.utils import iers

import chirpsift
from chirpsift.errors import InputError
from chirpsift.infer.results.result_data import ResultData
from chirpsift.infer.results.sky_density import MIN_POSITION_COUNT, SkyDensity, to_unit_vectors

SKYMAP_FILE = "skymap.fits"
_MIN_DISTANCE_SPREAD = 1e-3  # relative to the mean: a fixed distance has no exact representation
_MAX_DISTANCE_SPREAD = 0.55  # nor has a spread of 1 / sqrt(3) or more, and such a pixel would have no distance at all


def write_skymap(result: ResultData, path: Path) -> dict[str, float]:
    """Write the map in the format of the LVK's alerts. Returns its areas, as `SkyDensity.compute_areas` does."""
    try:
        from ligo.skymap import distance, io, moc
    except ImportError:
        raise InputError("Sky maps need ligo.skymap. Install it with: pip install ligo.skymap") from None
    density = SkyDensity.fit(result.posterior)
    if density is None:
        raise InputError(
            f"The posterior has fewer than {MIN_POSITION_COUNT} distinct sky positions. "
            "A map needs more samples, and a prior that does not fix the position."
        )
    skymap = moc.bayestar_adaptive_grid(lambda positions: density.compute_moments(to_unit_vectors(*positions.T))[:, 0])
    colatitude, ra = moc.uniq2ang(skymap["UNIQ"])
    moments = density.compute_moments(to_unit_vectors(ra, np.pi / 2 - colatitude))
    with np.errstate(invalid="ignore"):  # no kernel reaches the opposite hemisphere
        mean, mean_square = (moments[:, 1:] / moments[:, :1]).T
    spread = np.sqrt(np.maximum(mean_square - mean**2, (_MIN_DISTANCE_SPREAD * mean) ** 2))
    spread = np.minimum(spread, _MAX_DISTANCE_SPREAD * mean)
    skymap["DISTMU"], skymap["DISTSIGMA"], skymap["DISTNORM"] = distance.moments_to_parameters(mean, spread)
    distances = result.posterior["luminosity_distance"]
    with iers.conf.set_temp("auto_download", False):  # the UTC date needs only the installed leap seconds
        io.write_sky_map(
            str(path),
            skymap,
            creator=f"chirpsift {chirpsift.__version__}",
            gps_time=result.posterior["geocent_time"].median(),
            instruments=set(result.segment.detectors),
            distmean=distances.mean(),
            diststd=distances.std(),
        )
    return density.compute_areas()
