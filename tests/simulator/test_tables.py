import numpy as np
import pytest

from chirpsift import InputError
from chirpsift.simulator.io.envelope_files import parse_envelope
from chirpsift.simulator.io.spectrum_files import read_spectrum
from chirpsift.simulator.io.tables import read_named_table


def read_cells(path):
    return read_named_table(path, ["event", "gps"]).cells


@pytest.mark.parametrize(
    "text",
    [
        "event,gps\n007,1.50\nNA,2\n#1,3\nnull,#DIV/0!\n",
        '\ufeffsep=;\r\n"Event";"GPS";\r\n"007";1.50;\r\nNA ; 2;\r\n;;\r\n#1;3;\r\nnull;#DIV/0!;',
        "event\tgps\r007\t1.50\rNA\t2\r\r#1\t3\rnull\t#DIV/0!\r",
        "# A title, with a comma\n# event gps\n007  1.50\n  NA\t2 \n\n#1 3\nnull #DIV/0!\n",
    ],
)
def test_read_named_table_with_dialects(text, write_table, caplog):
    cells = read_cells(write_table(text))
    assert cells.to_dict("list") == {"event": ["007", "NA", "#1", "null"], "gps": ["1.50", "2", "3", "#DIV/0!"]}
    assert caplog.messages == []


def test_read_named_table_with_line_breaks_and_comments(write_table, caplog):
    cells = read_cells(write_table('# title\nevent,gps,remarks\na,1,"two\nlines"\n# b,2,\n\nc,3,"x, y"\nd,4\n'))
    assert cells["event"].to_dict() == {3: "a", 7: "c", 8: "d"}
    assert cells["remarks"].tolist() == ["two\nlines", "x, y", ""]
    assert [message.rpartition("lines: ")[2] for message in caplog.messages] == ["8.", "5."]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# title\nevent,gps\na,1\nb,2,5\n", "line 4"),
        ("event,gps,\na,1,5\n", "line 2"),
        ("event H1 gps\na x 1\nb 2\n", "line 3: fewer than 3 cells"),
        ('event,gps,remarks\na,1,"\nb,2,"\n', "line 2: an unmatched quote"),
        ('event,gps\na,"1\nb,2\n', "quotes"),
        ("event,gps,GPS\na,1,2\n", "gps appears more than once"),
        ("event,gps\na\0b,1\n", "line 2: contains a NUL"),
        ("a,1\nb,2\n", "line 1: 'a,1' names no known column"),
        ("event,gps\n", "no rows"),
        ("", "is empty"),
    ],
)
def test_read_named_table_with_malformed_rows(text, message, write_table):
    with pytest.raises(InputError, match=message):
        read_cells(write_table(text))


def test_readers_with_published_files(data, caplog):
    for path in (data / "calibration").iterdir():
        rows = parse_envelope(path.read_text(), path.stem.split("_")[-2], (20, 1000))
        np.testing.assert_array_equal(rows, np.loadtxt(path))
    for path in (data / "asd").iterdir():
        spectrum, expected = read_spectrum(path, path.stem.split("_")[1], amplitude=True), np.loadtxt(path)
        np.testing.assert_array_equal([spectrum.frequencies, spectrum.psd], [expected[:, 0], expected[:, 1] ** 2])
    assert caplog.messages == []
