import base64
import io
import re
from xml.etree import ElementTree

import matplotlib.image
import matplotlib.path
import numpy as np
import pandas as pd
import pytest

from chirpsift.infer.results import plots, report_plots
from chirpsift.infer.results.svg import Axis, Figure, Panel


def parse_points(element):
    return np.array(re.findall(r"(-?[\d.]+),(-?[\d.]+)", ElementTree.fromstring(element).get("d")), float)


@pytest.mark.parametrize(
    ("axis", "expected"),
    [
        (Axis(-0.31, 0.08), "-0.3 -0.2 -0.1 0.0"),
        (Axis(1.1972, 1.1981), "1.1975 1.1980"),
        (Axis(20, 1000, is_logarithmic=True), "30 100 300 1000"),
        (Axis(2e-24, 3e-21, is_logarithmic=True), "1e-23 1e-22 1e-21"),
    ],
)
def test_choose_ticks(axis, expected):
    assert axis.choose_ticks(4) == pytest.approx({label: float(label) for label in expected.split()}, rel=1e-9, abs=0)


def test_panel_with_image_gap_and_markup():
    panel = Panel(0, 0, 100, 50, Axis(0, 4, "a < b"), Axis(1, 100, "y", is_logarithmic=True))
    panel.draw_line([0, 1, 2, 3, 4], [1, 10, np.nan, 10, 100], "black")
    panel.draw_image(np.array([[0.0, 0, 0], [1, 2, 1]]))
    line, image = ElementTree.fromstring(Figure(100, 50, [panel]).to_svg())[0]
    assert line.get("d") == "M0.0,50.0 25.0,25.0M75.0,25.0 100.0,0.0"
    pixels = matplotlib.image.imread(io.BytesIO(base64.b64decode(image.get("href").partition(",")[2])))
    np.testing.assert_allclose(pixels[:, 1], matplotlib.colormaps["viridis"]([1.0, 0.0]), atol=0.01)


def test_plot_corner_regions_contain_their_probability(rng):
    x, y = rng.multivariate_normal([30, 0], [[4, 0.1], [0.1, 0.01]], 5000).T
    posterior = pd.DataFrame({"chirp_mass": x, "chi_eff": y, "mass_ratio": 1.0})
    _, panel, _ = report_plots.plot_corner(posterior).panels
    pixels = np.column_stack([panel.x.normalise(x) * panel.width, (1 - panel.y.normalise(y)) * panel.height])
    fractions = [matplotlib.path.Path(parse_points(region)).contains_points(pixels).mean() for region in panel.elements]
    assert fractions == pytest.approx([0.5, 0.9], abs=0.03)
    assert len(plots.plot_corner({"first": posterior, "second": posterior[:100]}).axes) == 4


def test_plot_sky_against_matplotlib_projection():
    posterior = pd.DataFrame({"ra": [1.0], "dec": [-0.9]})
    [panel] = report_plots.plot_sky(posterior).panels
    [[x, y]] = matplotlib.projections.geo.MollweideAxes.MollweideTransform(1).transform([[np.pi - 1.0, -0.9]]) / 2**0.5
    [points] = [element for element in panel.elements if "stroke-linecap" in element]
    expected = panel.x.normalise(x) * panel.width, (1 - panel.y.normalise(y)) * panel.height
    assert parse_points(points)[0] == pytest.approx(expected, abs=0.5)
