"""The analysis of an event table, its resumption, and results.csv."""

import csv
import json
import os
import shutil
from contextlib import closing

import pandas as pd
import pytest
from events import run_command

from chirpsift import InputError
from chirpsift.infer.event_table import infer_table
from chirpsift.infer.model import Model

GPS = 1126259462
FLAGGED = 3  # the exit status: the prior truncates the second event's posterior at mass_1_source = 80
OPTIONS = {"fast": True, "prior": "gw150914", "samples": 50, "seed": 1, "report": False}
ARGUMENTS = "--fast", "--prior", "gw150914", "--samples", 50, "--seed", 1, "--no-report"


@pytest.fixture(scope="module")
def simulation_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("simulated")
    assert run_command("simulate", "--out", directory, "-n", 2, "--seed", 0) == 0
    table = pd.read_csv(directory / "events.csv", dtype=str).assign(event=["NA", "#1"], Remarks="loud, maybe")
    table.to_csv(directory / "events.csv", index=False)
    return directory


@pytest.fixture
def table_path(simulation_directory, tmp_path):
    return shutil.copytree(simulation_directory, tmp_path / "in") / "events.csv"


@pytest.fixture
def inference_calls(monkeypatch):
    calls, infer = [], Model.infer
    monkeypatch.setattr(Model, "infer", lambda *args, **kwargs: calls.append(kwargs) or infer(*args, **kwargs))
    return calls


def read_results(directory):
    with (directory / "results.csv").open(encoding="utf-8") as file:
        return {row["event"]: row for row in csv.DictReader(file)}


def test_infer_table_after_interruption(model, table_path, tmp_path, inference_calls, caplog):
    with closing(infer_table(model, table_path, tmp_path / "resumed", **OPTIONS)) as outcomes:
        next(outcomes)
    assert caplog.messages == [f"{table_path}: ignored columns: 'Remarks'."]
    assert list(read_results(tmp_path / "resumed")) == ["NA"]
    status = run_command("infer", "--events", table_path, *ARGUMENTS, "--workers", 1, "--out", tmp_path / "resumed")
    assert len(inference_calls) == 2
    assert (
        status
        == run_command("infer", "--events", table_path, *ARGUMENTS, "--out", tmp_path / "uninterrupted")
        == FLAGGED
    )
    assert (tmp_path / "resumed" / "results.csv").read_bytes() == (
        tmp_path / "uninterrupted" / "results.csv"
    ).read_bytes()
    summary = json.loads((tmp_path / "uninterrupted" / "#1" / "summary.json").read_text())
    median = float(read_results(tmp_path / "resumed")["#1"]["chirp_mass_median"])
    assert median == summary["parameters"]["chirp_mass"]["median"]


def test_infer_table_with_changed_inputs(model, table_path, tmp_path, inference_calls):
    def list_errors(**changes):
        outcomes = infer_table(model, table_path, tmp_path / "out", **OPTIONS | changes)
        return [name for name, outcome in outcomes if isinstance(outcome, InputError)]

    assert list_errors() == []
    assert list_errors(seed=2) == list_errors(prior="bbh") == ["NA", "#1"]
    assert "other inputs or options" in read_results(tmp_path / "out")["NA"]["note"]
    shutil.copy(table_path.parent / "0000-H1.hdf5", table_path.parent / "0001-H1.hdf5")
    assert list_errors() == ["#1"]
    assert len(inference_calls) == 2
    (tmp_path / "out" / "NA" / "result.hdf5").write_bytes(b"truncated")
    assert list_errors() == ["#1"]
    assert len(inference_calls) == 3
    assert list_errors(force=True) == []
    assert len(inference_calls) == 5


def test_infer_table_with_foreign_results_file(table_path, tmp_path, inference_calls, capsys):
    command, path = ("infer", "--events", table_path, *ARGUMENTS, "--out", tmp_path), tmp_path / "results.csv"
    path.write_text("event,status,note\nuser,reliable,keep\n")
    assert run_command(*command) == 2
    assert "--force" in capsys.readouterr().err
    assert (path.read_text(), inference_calls) == ("event,status,note\nuser,reliable,keep\n", [])
    assert run_command(*command, "--force") == FLAGGED
    original = path.read_text()
    path.write_text(original.replace(",", ";"))
    assert run_command(*command) == 2
    assert path.read_text() == original.replace(",", ";")
    path.unlink()
    assert run_command(*command) == FLAGGED
    assert (path.read_text(), len(inference_calls)) == (original, 2)


def test_infer_table_with_formula_in_file_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "events.csv").write_text(f"event,gps,H1\nnull,{GPS},=1+1.hdf5\n")
    assert run_command("infer", "--events", "events.csv", "--out", "out") == 2
    assert read_results(tmp_path / "out")["null"]["note"].startswith("'=1+1.hdf5")


def test_infer_table_with_detector(table_path, tmp_path):
    assert (
        run_command("infer", "--events", table_path, *ARGUMENTS, "--detector", "L1", "--out", tmp_path / "out")
        == FLAGGED
    )
    assert list(json.loads((tmp_path / "out" / "NA" / "summary.json").read_text())["inputs"]) == ["L1"]


def test_infer_table_with_code_in_prior_file(model, table_path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for path in (table_path.parent / "beside.prior", tmp_path / "working.prior"):
        path.write_text("a_1 = Uniform(minimum=0, maximum=[open][0]('executed', 'w').write('1'))\n")
    pd.read_csv(table_path, na_filter=False).assign(prior=["beside.prior", "working.prior"]).to_csv(table_path)
    errors = dict(infer_table(model, table_path, tmp_path / "out"))
    assert "line 1: [open]" in str(errors["NA"])
    assert "neither a file in the table's directory" in str(errors["#1"])
    assert not (tmp_path / "executed").exists()


def test_infer_table_in_workers(model, table_path, tmp_path, monkeypatch):
    def render_report(result):
        if result.summary["parameters"]["chirp_mass"] == expected["NA"].summary["parameters"]["chirp_mass"]:
            raise ValueError("no figure")
        return str(os.getpid())

    expected = dict(infer_table(model, table_path, tmp_path / "serial", **OPTIONS))
    monkeypatch.setattr("chirpsift.infer.results.report.render_report", render_report)
    monkeypatch.setattr("chirpsift.infer.batch._MIN_PARALLEL_JOB_COUNT", 2)
    outcomes = dict(infer_table(model, table_path, tmp_path / "out", **OPTIONS | {"report": True, "workers": 2}))
    assert list(outcomes) == ["NA", "#1"]
    assert int((tmp_path / "out" / "#1" / "report.html").read_text()) != os.getpid()
    results = read_results(tmp_path / "out")
    assert results["#1"] == read_results(tmp_path / "serial")["#1"]
    assert "ValueError: no figure" in results["NA"]["note"]
