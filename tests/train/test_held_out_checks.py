import events
import pandas as pd


def test_held_out_metrics_in_csv_and_metadata(run, capsys):
    log = pd.read_csv(run / "logs" / "version_0" / "metrics.csv")
    assert log[["loss", "held_out_loss", "pp_distance"]].count().tolist() == [2, 3, 3]
    assert events.run_command("info", run) == 0
    assert f"{log['pp_distance'].dropna().iloc[-1]:.3g}" in capsys.readouterr().out
