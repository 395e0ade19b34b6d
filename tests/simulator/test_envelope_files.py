import numpy as np
import pytest

from chirpsift import InputError
from chirpsift.simulator.io.envelope_files import parse_envelope


def format_envelope(magnitude_error, phase_error, header="freq mag phase mag_lo phase_lo mag_hi phase_hi"):
    row = f"1 0 {1 - magnitude_error} {-phase_error} {1 + magnitude_error} {phase_error}"
    return f"# {header}\n" + "".join(f"{frequency} {row}\n" for frequency in (10, 50, 300, 2000))


def test_parse_envelope_with_radians():
    rows = parse_envelope(format_envelope(0.1, 0.175), "H1", (20, 1000))
    np.testing.assert_allclose(rows[1], [50, 1, 0, 0.9, -0.175, 1.1, 0.175])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (format_envelope(0.05, 2.292), "indicates degrees"),
        (format_envelope(0.004, 0.2), "indicates degrees"),
        (format_envelope(0.05, 0.04, "Frequency Mag Phase (deg)"), "phases in degrees"),
        (format_envelope(0.05, 0.04, "L1 calibration"), "header names L1"),
        (format_envelope(0.05, 0.04) + "50 1 0 0.9 -0.1 1.1 0.1\n", "two different rows at 50 Hz"),
        (format_envelope(0.05, 0.04).replace("1 0 0.95 -0.04", "0.95 -0.04 1 0"), "median outside"),
    ],
)
def test_parse_envelope_with_bad_units_or_rows(text, message):
    with pytest.raises(InputError, match=message):
        parse_envelope(text, "H1", (20, 1000))
