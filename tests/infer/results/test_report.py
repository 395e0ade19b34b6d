from typing import get_args

import matplotlib
import pytest

from chirpsift.infer.demo import demo_event
from chirpsift.infer.diagnostics.flags import Code
from chirpsift.infer.results.notes import REMEDIES
from chirpsift.infer.results.report import render_report


@pytest.fixture(scope="module")
def result(model):
    """The prior's distance bounds truncate the posterior, and a residual flag is added."""
    event = demo_event()
    result = model.infer(event.strain, event.gps, event.psd, prior="gw151012", fast=True, samples=500, seed=0)
    result.summary["flags"].append({"code": "residual", "message": "Excess power."})
    return result


def test_remedies_cover_all_flags():
    assert set(REMEDIES) == set(get_args(Code))


def test_render_report_with_flags_and_modified_style(result):
    html = render_report(result)
    assert "Where the prior truncates the posterior" in html
    assert "glitch probabilities below are not reliable" in html
    assert "There is probably" not in html
    with matplotlib.rc_context({"font.size": 22, "axes.grid": True}):
        assert render_report(result) == html
        assert matplotlib.rcParams["font.size"] == 22
