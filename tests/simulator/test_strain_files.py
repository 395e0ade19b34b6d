import numpy as np
import pytest
from gwpy.timeseries import TimeSeries

from chirpsift import InputError
from chirpsift.simulator.io.strain_files import read_strain


def write_series(path, values, start, name="H1:STRAIN", **kwargs):
    TimeSeries(values, t0=start, sample_rate=2048, name=name, channel=name).write(path, **kwargs)
    return path


@pytest.mark.parametrize("suffix", ["hdf5", "gwf"])
def test_read_strain_with_consecutive_files_and_gap(suffix, tmp_path, rng):
    values = 1e-21 * rng.standard_normal((3, 2048))
    paths = [
        write_series(tmp_path / f"{i}.{suffix}", row, 1e9 + start)
        for i, (row, start) in enumerate(zip(values, (0, 1, 3), strict=True))
    ]
    strain = read_strain(paths[::-1], "H1")
    assert (strain.start, strain.rate) == (1e9, 2048)
    np.testing.assert_array_equal(strain.values, np.concatenate([*values[:2], np.full(2048, np.nan), values[2]]))


@pytest.mark.parametrize("suffix", ["hdf5", "gwf"])
def test_read_strain_with_wrong_detector_or_truncated_file(suffix, tmp_path, rng):
    path = write_series(tmp_path / f"strain.{suffix}", rng.standard_normal(20480), 1e9)
    with pytest.raises(InputError, match="contains H1's strain but was given as L1's"):
        read_strain([path], "L1")
    path.write_bytes(path.read_bytes()[:50000])
    with pytest.raises(InputError, match=f"strain.{suffix} is not a complete"):
        read_strain([path], "H1")


def test_read_strain_with_several_channels(tmp_path):
    path = write_series(tmp_path / "two.hdf5", np.ones(2048), 1e9, "H1:A")
    write_series(path, 2 * np.ones(2048), 1e9, "H1:B", append=True)
    with pytest.raises(InputError, match="H1:A, H1:B"):
        read_strain([path], "H1")
    assert read_strain([path], "H1", "H1:B").values[0] == 2


def test_read_strain_gwosc_frame_against_hdf5(data):
    name = "H-H1_LOSC_4_V2-1126259446-32"
    frame, hdf5 = (
        read_strain([path], "H1") for path in (data / "formats" / f"{name}.gwf", data / "strain" / f"{name}.hdf5")
    )
    assert (frame.start, frame.rate) == (hdf5.start, hdf5.rate) == (1126259446, 4096)
    np.testing.assert_array_equal(frame.values, hdf5.values)


@pytest.fixture
def series(rng):
    return TimeSeries(
        1e-21 * rng.standard_normal(8 * 2048), t0=1e9, sample_rate=2048, name="H1:STRAIN", channel="H1:STRAIN"
    )


def save_series(file_name, series, directory):
    header = (
        "Gravitational wave strain for H1\nThis file has 2048 samples per second\nstarting GPS 1000000000 duration 8"
    )
    rows = np.column_stack([series.times.value, series.value])
    path = directory / file_name
    if file_name.startswith("gwpy"):
        series.write(str(path))
    elif file_name.startswith("pycbc"):
        series.to_pycbc().save(str(path))
    elif file_name.startswith("windows"):
        np.savetxt(path, rows, ["%.6f", "%.17g"], ";", "\r\n", "\ufeffgps;strain", comments="", encoding="utf-8")
    else:
        np.savetxt(path, series.value, header=header * file_name.startswith("gwosc"))
    return path


@pytest.mark.parametrize(
    "file_name",
    [
        "gwpy.hdf5",
        "gwpy.gwf",
        "gwpy.txt",
        "gwpy.csv",
        "pycbc.hdf",
        "pycbc.txt",
        "gwosc.txt",
        "gwosc.txt.gz",
        "windows.csv",
        "H-H1_X-1000000000-8.txt",
    ],
)
def test_read_strain_with_span_in_each_format(file_name, series, tmp_path):
    path = save_series(file_name, series, tmp_path)
    strain = read_strain([path], "H1", span=(1e9 + 2, 1e9 + 5))
    assert (strain.start, strain.rate) == (1e9 + 2, 2048)
    np.testing.assert_allclose(strain.values, series.value[4096:10240], rtol=1e-15)
    with pytest.raises(InputError, match=r"covers GPS 1000000000\.00 to 1000000008\.00"):
        read_strain([path], "H1", span=(2e9, 2e9 + 1))


@pytest.mark.parametrize("file_name", ["gwosc.txt", "gwosc.txt.gz", "H-H1_X-1000000000-8.txt"])
def test_read_strain_with_wrong_detector_or_truncated_text(file_name, series, tmp_path):
    path = save_series(file_name, series, tmp_path)
    with pytest.raises(InputError, match="contains H1's strain"):
        read_strain([path], "L1")
    path.write_bytes(path.read_bytes()[:50000])
    with pytest.raises(InputError, match=file_name):
        read_strain([path], "H1")


def test_read_strain_with_missing_rows_or_rounded_times(series, tmp_path):
    rows = np.column_stack([series.times.value, series.value])
    np.savetxt(tmp_path / "gap.txt", np.delete(rows, slice(100, 200), 0))
    assert np.isnan(read_strain([tmp_path / "gap.txt"], "H1").values).nonzero()[0].tolist() == list(range(100, 200))
    np.savetxt(tmp_path / "rounded.txt", rows, "%.10g")
    with pytest.raises(InputError, match="all their digits"):
        read_strain([tmp_path / "rounded.txt"], "H1")


def test_read_strain_with_overlapping_files(series, tmp_path):
    paths = [write_series(tmp_path / f"{i}.hdf5", scale * series.value, 1e9) for i, scale in enumerate((1, 1, 2))]
    np.testing.assert_array_equal(read_strain(paths[:2], "H1").values, series.value)
    with pytest.raises(InputError, match="differ"):
        read_strain(paths[1:], "H1")
