import time

import pytest

from chirpsift import InputError
from chirpsift.infer.event_files import EventFiles
from chirpsift.infer.event_rows import read_event_rows

GPS = 1126259462


def read_rows(directory, text):
    (directory / "events.csv").write_text(text)
    return read_event_rows(directory / "events.csv")


def test_read_event_rows_with_patterns(tmp_path):
    for name in ("run[1]-H1.hdf5", "run1-H1.hdf5", "a?-1.hdf5", "a?-2.hdf5", "ab-3.hdf5"):
        (tmp_path / name).touch()
    [row] = read_rows(tmp_path, f"name,gps,H1,L1\na,{GPS},run[1]-H1.hdf5,a?-*.hdf5\n")
    assert row.resolve_files(EventFiles()).strain == {
        "H1": [tmp_path / "run[1]-H1.hdf5"],
        "L1": [tmp_path / "a?-1.hdf5", tmp_path / "a?-2.hdf5"],
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("event\nResults.csv\n", "line 2.*output table"),
        ("event\nGW1\ngw1\n", "line 3.*repeats that of line 2"),
        ("event\n../a\n", "cannot name a directory"),
        ("event\n" + "a" * 256, "cannot name a directory"),
        ("event,fmin\na,30\n", "fmin cannot be set per event"),
        ("gps\n1\n", "needs a column named event"),
    ],
)
def test_read_event_rows_with_bad_names_or_columns(text, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read_rows(tmp_path, text)


def test_read_event_rows_with_10000_rows(tmp_path):
    start_time = time.process_time()
    rows = read_rows(tmp_path, "event,gps,H1\n" + "".join(f"{i:05d},{GPS},{i}.hdf5\n" for i in range(10_000)))
    assert time.process_time() - start_time < 3  # a quadratic search for duplicates takes 16 s
    assert [row.name for row in rows] == [f"{i:05d}" for i in range(10_000)]
