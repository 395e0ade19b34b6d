import pytest

from chirpsift.errors import InputError
from chirpsift.simulator.data.grid import get_segment_grid
from chirpsift.simulator.data.spectra import Spectrum


@pytest.mark.parametrize(
    ("modify", "message"),
    [
        (lambda f, p: (f, p**0.5), "ASD given as a PSD"),
        (lambda f, p: (f, p**2), "PSD given as an ASD"),
        (lambda f, p: (f[f < 500], p[f < 500]), "covers 10 to"),
        (lambda f, p: (f, p * (abs(f - 100) > 1)), "zero, negative or NaN near 9"),
    ],
)
def test_interpolate_psd_with_invalid_spectrum(modify, message, spectra):
    spectrum = Spectrum(*modify(spectra["H1"].frequencies, spectra["H1"].psd))
    with pytest.raises(InputError, match=message):
        spectrum.interpolate_psd(get_segment_grid(8.0).frequencies)
