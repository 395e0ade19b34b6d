import lal
import numpy as np
import pytest
from igwn_ligolw.utils import write_filename
from lal.series import make_psd_xmldoc

from chirpsift import InputError
from chirpsift.simulator.io.spectrum_files import read_spectra, read_spectrum, read_spectrum_lists


@pytest.mark.parametrize(
    "text",
    [
        "20 2e-23\n30.5 3e-23\n",
        "\ufefffrequency,asd\r\n20,2E-23\r\n30.5,3e-23\r\n\r\n",
        '"f";"ASD"\n"30.5";"3e-23"\n"20";"2e-23"',
        "O1 spectrum\n\n# Freq (Hz)\tLIGO_Hanford_PSD (1/Hz)\tLIGO_Livingston_PSD (1/Hz)\n"
        "20\t1e-23\t2e-23\n30.5\t1e-23\t3e-23\n",
    ],
)
def test_read_spectrum_with_dialects(text, tmp_path):
    (tmp_path / "asd.txt").write_bytes(text.encode())
    spectrum = read_spectrum(tmp_path / "asd.txt", "L1", amplitude=True)
    np.testing.assert_allclose([spectrum.frequencies, spectrum.psd], [[20, 30.5], [4e-46, 9e-46]])


@pytest.mark.parametrize(
    "text", ["", "20 1e-23 2e-23\n30 1e-23 2e-23", "20;1,5e-23\n30;1,2e-23", "20 1e-23\n30 oops", "1e-23 20\n2e-23 30"]
)
def test_read_spectrum_with_ambiguous_table(text, tmp_path):
    (tmp_path / "asd.txt").write_text(text)
    with pytest.raises(InputError, match=r"asd\.txt"):
        read_spectrum(tmp_path / "asd.txt", "L1", amplitude=True)


@pytest.mark.parametrize(
    "text",
    [
        "frequency,H1,L1\n20,,2e-23\n30,1e-23,3e-23\n",
        "frequency\tH1\tL1\n20\t\t2e-23\n30\t1e-23\t3e-23\n",
        "L1,H1,frequency\n2e-23,1e-23,20\n3e-23,1e-23,30\n",
        ",frequency,L1\n0,20,2e-23\n1,30,3e-23\n",
        "f,L1_psd,L1_asd\n20,4e-46,2e-23\n30,9e-46,3e-23\n",
        "f,asd,remarks\n20,2e-23,a line\n30,3e-23,\n",
        "#LLO\n20\t\t2e-23 # a comment\n#25 1e-23\n30 \t3e-23\n",
    ],
)
def test_read_spectrum_with_column_layouts(text, write_table):
    spectrum = read_spectrum(write_table(text), "L1", amplitude=True)
    np.testing.assert_allclose([spectrum.frequencies, spectrum.psd], [[20, 30], [4e-46, 9e-46]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("frequency,H1,L1\n20,2e-23,\n30,3e-23,\n", "line 2: L1 is empty"),
        ("frequency\tH1\tL1\n20\t2e-23\t\n30\t3e-23\t\n", "line 2: L1 is empty"),
        ("frequency H1 L1\n20 2e-23\n30 3e-23\n", "does not identify one as L1's"),
        ("frequency,H1\n20,2e-23\n30,3e-23\n", "header names H1"),
        ("# LIGO Hanford\n# f asd\n20 2e-23\n30 3e-23\n", "header names H1"),
        ("f,asd\n#DIV/0!,2e-23\n30,3e-23\n", "line 2"),
        ("f,asd\n20,n/a\n\n30,3e-23\n", "line 2"),
        ("f,asd\n20,2e-23\n#N/A,2e-23\n30,3e-23\n", "line 3: f is '#N/A'"),
        ("20 2e-23\n30 3e-23\n20 5e-23\n30 6e-23\n", "lines 1 and 3: two different values at 20 Hz"),
    ],
)
def test_read_spectrum_with_bad_cells_or_other_detector(text, message, write_table):
    with pytest.raises(InputError, match=message):
        read_spectrum(write_table(text), "L1", amplitude=True)


def test_read_spectrum_with_other_column_empty(write_table):
    spectrum = read_spectrum(write_table("frequency,H1,L1\n20,2e-46,\n30,3e-46,\n"), "H1", amplitude=False)
    assert spectrum.psd.tolist() == [2e-46, 3e-46]


@pytest.mark.parametrize("name", ["psd.xml", "psd.xml.gz"])
def test_read_spectrum_with_ligolw_document(name, tmp_path):
    spectra = {}
    for detector, level in (("H1", 1e-46), ("L1", 3e-46)):
        spectra[detector] = lal.CreateREAL8FrequencySeries("psd", 0, 10, 0.25, lal.SecondUnit, 100)
        spectra[detector].data.data = level * np.arange(1, 101)
    write_filename(make_psd_xmldoc(spectra), str(path := tmp_path / name))
    spectrum = read_spectrum(path, "L1", amplitude=False)
    np.testing.assert_allclose([spectrum.frequencies, spectrum.psd], [np.arange(10, 35, 0.25), spectra["L1"].data.data])
    with pytest.raises(InputError, match="given as an ASD"):
        read_spectrum(path, "L1", amplitude=True)
    with pytest.raises(InputError, match="no PSD for V1"):
        read_spectrum(path, "V1", amplitude=False)
    path.write_bytes(path.read_bytes()[:900])
    with pytest.raises(InputError, match="not a complete LIGO_LW"):
        read_spectrum(path, "L1", amplitude=False)


def test_read_spectra_with_asd_and_psd_files(write_table):
    path = write_table("20 2\n30 3\n")
    spectra = read_spectra({"H1": path}, {"L1": path})
    assert {name: spectrum.psd.tolist() for name, spectrum in spectra.items()} == {"H1": [4, 9], "L1": [2, 3]}
    with pytest.raises(InputError, match="H1 was given both an ASD and a PSD"):
        read_spectra({"H1": path}, {"H1": path})


def test_read_spectrum_lists_with_asd_and_psd_files(write_table):
    path = write_table("20 2\n30 3\n")
    spectra = read_spectrum_lists({"H1": [path], "L1": []}, {"H1": [path]})
    assert list(spectra) == ["H1"]
    assert [spectrum.psd.tolist() for spectrum in spectra["H1"]] == [[4, 9], [2, 3]]
