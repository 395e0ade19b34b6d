"""The skymap and table commands."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from events import run_command

from chirpsift.infer.demo import demo_event
from chirpsift.infer.results.result import Result

EXACT_V1 = Path(__file__).parents[1] / "formats" / "v1" / "exact"


@pytest.fixture(scope="module")
def result(model):
    event = demo_event()
    return model.infer(event.strain, event.gps, event.psd, fast=True, samples=1000, seed=0)


@pytest.fixture
def directory(result, tmp_path):
    result.save(tmp_path / "event", report=False)
    return tmp_path / "event"


def test_skymap_against_ligo_skymap_statistics(result, directory):
    from astropy import units
    from astropy.coordinates import SkyCoord
    from ligo.skymap import distance, io, moc, postprocess

    assert run_command("skymap", directory) == 0
    skymap, posterior = io.read_sky_map(str(directory / "skymap.fits"), moc=True), result.posterior
    assert skymap.meta["instruments"] == {"H1", "L1"}
    assert skymap.meta["gps_time"] == pytest.approx(posterior["geocent_time"].median(), abs=1e-3)
    positions = SkyCoord(posterior["ra"], posterior["dec"], unit=units.rad)
    statistics = postprocess.crossmatch(skymap, positions, contours=(0.5, 0.9))
    assert statistics.contour_areas == pytest.approx(list(result.summary["sky_area"].values()), rel=0.1)
    assert 0.88 < np.mean(statistics.searched_prob < 0.9) < 0.97
    probability = skymap["PROBDENSITY"] * moc.uniq2pixarea(skymap["UNIQ"])
    moments = distance.parameters_to_marginal_moments(probability, skymap["DISTMU"], skymap["DISTSIGMA"])
    distances = posterior["luminosity_distance"]
    assert moments[0] == pytest.approx(distances.mean(), rel=0.05)
    # A pixel's distribution cannot represent the network's few distant outliers.
    assert 0.95 * distances.clip(upper=distances.quantile(0.99)).std() < moments[1] < 1.05 * distances.std()

    assert run_command("skymap", directory) == 2
    result.save(directory, force=True, report=False)
    assert not (directory / "skymap.fits").exists()


def test_table_in_markdown(result, directory, capsys):
    assert run_command("table", directory, EXACT_V1, "--parameter", "chirp_mass", "--parameter", "phase") == 0
    header, _, fast_row, exact_row = (line[2:-2].split(" | ") for line in capsys.readouterr().out.splitlines())
    assert header == ["Result", "chirp_mass", "phase", "Status"]
    assert (fast_row[0], fast_row[2:], exact_row[0]) == ("event", ["", "fast"], "exact")
    for row, posterior in (fast_row, result.posterior), (exact_row, Result.read(EXACT_V1).posterior):
        values = [float(text.strip("[],")) for text in row[1].split()]
        assert values == pytest.approx(list(posterior["chirp_mass"].quantile([0.5, 0.05, 0.95])), abs=0.051)


@pytest.mark.parametrize(
    ("table_format", "expected"),
    [
        ("markdown", r"| \*GW_1\|\<b\>\$x\$ \& 5%\\input | "),
        ("latex", r"{*}GW\_1\textbar{}\textless{}b\textgreater{}\$x\$ \& 5\%\textbackslash{}input & $"),
    ],
)
def test_table_escapes_directory_name(directory, table_format, expected, capsys):
    renamed = shutil.move(directory, directory.with_name("*GW_1|<b>$x$ & 5%\\input"))
    assert run_command("table", renamed, "--format", table_format) == 0
    assert f"\n{expected}" in capsys.readouterr().out


def test_table_with_unknown_parameter(directory, capsys):
    assert run_command("table", directory, "--parameter", "chirpmass") == 2
    assert "'chirpmass'" in capsys.readouterr().err
