import math

import bilby
import numpy as np
import pandas as pd
import pytest
from astropy.cosmology import Planck15

from chirpsift import InputError
from chirpsift.simulator.glitches import AntiGlitch
from chirpsift.validate.pp.truth_table import read_truths


def write_table(directory, text):
    (directory / "table.csv").write_text(text)
    return str(directory / "table.csv")


def test_read_truths_with_savetxt_header(tmp_path, caplog):
    np.savetxt(path := tmp_path / "truth.dat", [[36, 29, -1, 7], [25, 10, 2, 7]], header="mass_1 mass_2 ra weight")
    sources = pd.DataFrame([source for source, _ in read_truths(str(path), 2, AntiGlitch())])
    expected = bilby.gw.conversion.component_masses_to_chirp_mass(np.array([36, 25]), np.array([29, 10]))
    np.testing.assert_allclose(sources["chirp_mass"], expected)
    np.testing.assert_allclose(sources[["mass_ratio", "ra"]], [[29 / 36, math.tau - 1], [0.4, 2]])
    assert caplog.messages == [f"{path}: ignored columns: 'weight'."]


def test_read_truths_with_redshift_and_source_masses(tmp_path):
    path = write_table(tmp_path, "mass_1_source,mass_2_source,redshift,H1_glitch\n30,30,0.5,0\n")
    [(source, glitches)] = read_truths(path, 1, AntiGlitch())
    distance = Planck15.luminosity_distance(0.5).value
    assert source == pytest.approx({"chirp_mass": 45 / 2**0.2, "mass_ratio": 1, "luminosity_distance": distance}, 1e-3)
    assert glitches == {"H1": {"snr": 0}, "L1": {}}


@pytest.mark.parametrize(
    ("columns", "cells", "message"),
    [
        ("chi_eff", "0.7", "chi_eff does not determine the spins"),
        ("chi_eff,a_1,a_2,tilt_1,tilt_2", "0.7,0.5,0.5,0,0", "chi_eff is 0.7, but the other columns imply 0.5"),
        ("redshift,luminosity_distance", "0.3,410", "redshift is 0.3, but the other columns imply 0.08"),
        ("chirp_mass", "20", "chirp_mass is 20"),
        ("mass_1_source", "30", "needs a distance or a redshift"),
        ("snr", "24", "snr is computed"),
        ("Mass_1", "50", "mass_1 appears more than once"),
        ("chi_1", "0.5", "Give a_1 and tilt_1"),
        ("H1_glitch_quality", "5", "antiglitch"),
        ("H1_glitch", "1", "H1_glitch_snr"),
        ("H1_glitch_snr,H1_glitch_frequency", "9,0", "H1_glitch_frequency is 0"),
        *((name, "45", f"line 2: {name} is '45'.* rad") for name in ("ra", "dec", "psi", "tilt_1", "L1_glitch_phase")),
        ("theta_jn", "-0.5", "from 0 to 3.1416 rad"),
        ("a_1", "", "line 2: a_1 is empty"),
    ],
)
def test_read_truths_with_unusable_columns(columns, cells, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read_truths(write_table(tmp_path, f"mass_1,mass_2,{columns}\n36,29,{cells}\n"), 1, AntiGlitch())


def test_read_truths_with_error_cell_in_first_column(tmp_path):
    with pytest.raises(InputError, match="line 2: mass_1 is '#DIV/0!'"):
        read_truths(write_table(tmp_path, "mass_1,mass_2\n#DIV/0!,29\n25,13\n"), 1, AntiGlitch())
