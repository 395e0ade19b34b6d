"""Exact mode against samples from full dynesty runs, which benchmarks/crosschecks.py writes."""

from pathlib import Path

import pytest
from crosschecks import ANALYSIS_OPTIONS, CASES

from chirpsift.validate.crosscheck import crosscheck

REFERENCES = Path(__file__).parents[1] / "references"


@pytest.mark.parametrize("case", sorted(path.stem for path in REFERENCES.glob("*.json")))
def test_crosscheck_against_stored_dynesty_samples(case, model, request, tmp_path, monkeypatch):
    monkeypatch.setitem(ANALYSIS_OPTIONS, "ess", 10)  # crosscheck resamples to dynesty's sample count
    data = request.getfixturevalue("data") if case != "lighter" else None
    result = CASES[case](model, data, tmp_path / "case.prior")
    summary = crosscheck(result, model, tmp_path, against=REFERENCES / f"{case}.json")
    # V1 has a real transient 0.06 s after GW170814, at the threshold of the residual check. Neither sampler models it.
    assert [flag for flag in summary["flags"] if "V1 has an unexplained transient" not in flag["message"]] == []
    sampled_glitch_count = 0 if result.summary["glitch_components"] else len(summary["glitches"])
    assert len(summary["exact"]["parameters"]) == 17 + 5 * sampled_glitch_count
    assert summary["evidence"]
    assert summary["exact"]["mean_excess"] <= 0.002
    assert summary["exact"]["largest_excess"] <= 0.006
    assert summary["agrees"], summary
