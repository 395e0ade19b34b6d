import io

import numpy as np
import pandas as pd

from chirpsift.csv_output import format_csv, unescape_cell


def test_format_csv_with_formulas():
    texts = ["=1+1.hdf5", "+A1", "-2+3", "@SUM(A1)", "\t=1", " =1", "'=1", "'quoted", "-1.5e3", "NA", 'a,"b"\nc']
    table = pd.DataFrame({"=note": texts, "value": -np.arange(1.0, 12) / 8, "mixed": [-1, *texts[1:]]})
    parsed = pd.read_csv(io.StringIO(format_csv(table)), keep_default_na=False)
    assert list(parsed) == ["'=note", "value", "mixed"]
    assert parsed["'=note"].tolist() == [f"'{text}" for text in texts[:7]] + texts[7:]
    assert parsed["'=note"].map(unescape_cell).tolist() == texts == table["=note"].tolist()
    assert parsed["value"].equals(table["value"])
    assert parsed["mixed"][0] == "-1"


def test_format_csv_with_carriage_return_and_missing_cell():
    table = pd.DataFrame({"note": ["a\r=1", None, "caf\udce9"], "count": [1, 2, 3]})
    assert format_csv(table) == 'note,count\n"a\n=1",1\n,2\ncaf\\udce9,3\n'
