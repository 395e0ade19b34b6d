import inspect

import pytest
from events import run_command

from chirpsift.cli.analysis import infer_events
from chirpsift.cli.arguments import parse_analysis_options
from chirpsift.cli.calibration import run_campaign
from chirpsift.cli.options import AnalysisOptions
from chirpsift.infer.config import AnalysisConfig, AnalysisSettings
from chirpsift.validate.pp import Campaign


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("seed = " + "[" * 5000 + "]" * 5000, "nested too deeply"),
        ("seed = " + "{a = " * 5000 + "1" + "}" * 5000, "nested too deeply"),
        ("seed" + ".a" * 900 + " = 1", "seed must be a string, number or boolean"),
        ("strain = [[1]]", "or a list of them"),
        ("samples = 10.5", "valid integer"),
    ],
    ids=["arrays", "tables", "dotted", "nested-list", "fraction"],
)
def test_config_with_bad_value(text, expected, tmp_path, capsys):
    (tmp_path / "config.toml").write_text(text)
    assert run_command("infer", "--config", tmp_path / "config.toml", "--out", tmp_path) == 2
    assert expected in capsys.readouterr().err


def test_infer_beyond_frequency_bin_limit(tmp_path, capsys):
    arguments = ["--strain=H1:missing.hdf5", "--gps", 1e9, "--duration", 128, "--fmax", 8192, "--out", tmp_path]
    assert run_command("infer", *arguments) == 2
    assert "set fmax to 2048 Hz or lower" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("command", "settings_class", "own_names"),
    [
        (infer_events, AnalysisConfig, ["samples", "seed"]),
        (run_campaign, Campaign, ["samples", "seed", "model", "glitches", "glitch_rate", "min_snr"]),
    ],
    ids=["infer", "pp"],
)
def test_command_defaults_equal_config_defaults(command, settings_class, own_names):
    defaults = {name: parameter.default for name, parameter in inspect.signature(command).parameters.items()}
    values = parse_analysis_options(AnalysisOptions(), defaults["prior"], defaults["ess"])
    assert values.keys() == AnalysisSettings.model_fields.keys()
    values |= {name: defaults[name] for name in own_names}
    assert values == {name: settings_class.get_default(name) for name in values}
