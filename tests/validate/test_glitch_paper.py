"""The study of the signal-plus-glitch paper."""

import json

import pytest

from chirpsift.validate.studies import glitch_paper


def test_simulate_injection_true_values():
    truth = glitch_paper.simulate_injection().truth
    expected = {"snr": 30, "L1_glitch_snr": 70, "mass_1": 30, "mass_2": 28, "chi_eff": 0.2}
    assert {name: truth[name] for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize(("stored_version", "expected"), [(None, [False]), (1, [True]), (2, [])])
def test_resume_imr_test_with_stored_format(stored_version, expected, tmp_path, monkeypatch):
    force_arguments = []

    def record_call(*_, force):
        force_arguments.append(force)
        return {"format_version": 2}

    monkeypatch.setattr(glitch_paper.imr, "run_imr_test", record_call)
    if stored_version:
        (tmp_path / "imr.json").write_text(json.dumps({"format_version": stored_version}))
    assert glitch_paper.resume_imr_test(None, None, tmp_path) == {"format_version": 2}
    assert force_arguments == expected
