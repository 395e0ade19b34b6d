"""Events by name, against a loopback server that mocks the GWOSC API."""

import json
import shutil
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qs, urlparse

import pytest
from events import run_command, simulate_event
from gwosc.api import v2

from chirpsift import InputError
from chirpsift.caches import get_cache_path
from chirpsift.infer.event_files import EventFiles
from chirpsift.infer.results.result import Result
from chirpsift.simulator.io.open_data import fetch_event
from chirpsift.simulator.io.strain_files import write_strain

GPS = 1126259462
STARTS = {32: GPS - 16, 4096: GPS - 2048}  # by duration


def format_file_name(detector, kilohertz=4, duration=32):
    return f"{detector}_{kilohertz}KHZ-{STARTS[duration]}-{duration}.hdf5"


class GwoscHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        url, host = urlparse(self.path), f"http://127.0.0.1:{self.server.server_port}"
        query, parts = {k: v[0] for k, v in parse_qs(url.query).items()}, url.path.strip("/").split("/")
        self.server.paths.append(url.path)
        names = {d: format_file_name(query.get("detector"), query.get("sample-rate"), d) for d in (4096, 32)}
        files = [{"duration": d, "gps_start": STARTS[d], "download_url": f"{host}/files/{names[d]}"} for d in names]
        match parts:
            case ["api", "v2", "event-versions", "GW150914" | "GW231123"]:
                body = {"gps": self.server.gps, "run": "O4a", "detectors": ["H1", "L1"]}
            case ["api", "v2", "event-versions", "GW170814"]:
                body = {"gps": self.server.gps, "run": "O4a", "detectors": ["H1", "L1", "V1"]}
            case ["api", "v2", "event-versions", "GW190620"]:
                body = {"gps": self.server.gps, "run": "O4a", "detectors": ["L1", "V1"]}
            case ["api", "v2", "event-versions", name, "strain-files"]:
                body = {"num_pages": 1, "next": None, "results": files * (name == "GW150914")}
            case ["api", "v2", "runs", "O4a", "strain-files"]:
                body = {"num_pages": 1, "next": None, "results": [{"hdf5_url": files[1]["download_url"]}]}
            case ["files", name]:  # all files of one detector have the same contents
                body = (self.server.directory / f"{name[:2]}-32.hdf5").read_bytes()[: self.server.max_bytes]
            case _:
                return self.send_error(404)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    injection, server = simulate_event(20, detectors=("H1", "L1", "V1")), HTTPServer(("127.0.0.1", 0), GwoscHandler)
    server.gps, server.directory, server.paths, server.max_bytes = injection.gps, tmp_path, [], None
    for name, strain in injection.strain.items():
        write_strain(strain, tmp_path / f"{name}-32.hdf5", f"{name}:STRAIN")
    monkeypatch.setenv("GWOSC_SERVER_URL", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def test_fetch_event_with_cached_event(server, tmp_path):
    assert run_command("infer", "GW150914", "--fast", "--out", tmp_path / "out") == 0
    assert Result.read(tmp_path / "out").posterior["chirp_mass"].median() == pytest.approx(28, rel=0.1)
    server.paths.clear()
    v2.JSON_CACHE.clear()
    assert fetch_event("gw150914").gps == server.gps
    assert server.paths == []


def test_fetch_event_with_run_files_only(server):
    assert [path.name for path in fetch_event("GW231123").files["L1"]] == [format_file_name("L1")]


def test_fetch_event_after_truncated_download(server, tmp_path, capsys):
    server.max_bytes = 5000
    assert run_command("infer", "GW150914", "--out", tmp_path / "out") == 2
    assert "complete HDF5" in capsys.readouterr().err
    server.max_bytes = None
    assert fetch_event("GW150914").files["H1"][0].stat().st_size > 5000


def test_infer_with_unknown_event(server, tmp_path, capsys):
    assert run_command("infer", "GW000000", "--out", tmp_path / "out") == 2
    assert "does not know the event GW000000" in capsys.readouterr().err


def test_infer_with_unreachable_server(tmp_path, monkeypatch, capsys):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("GWOSC_SERVER_URL", f"http://127.0.0.1:{closed.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        assert run_command("infer", "GW150914", "--out", tmp_path / "out") == 2
    [line] = capsys.readouterr().err.splitlines()
    assert "offline" in line
    assert "--strain H1:FILE" in line


def list_downloads(server):
    return [path.removeprefix("/files/") for path in server.paths if path.startswith("/files/")]


@pytest.mark.parametrize(
    ("duration", "fmax", "kilohertz", "file_duration"),
    [(None, 1000, 4, 32), (17.25, 1600, 4, 32), (18, 1000, 4, 4096), (8, 2048, 16, 32), (32, 4096, 16, 4096)],
)
def test_event_files_with_segment_and_band(server, duration, fmax, kilohertz, file_duration):
    EventFiles("GW150914").read(duration, fmax)
    assert list_downloads(server) == [format_file_name(name, kilohertz, file_duration) for name in ("H1", "L1")]


def test_infer_with_duration_fmax_and_detector(server, tmp_path):
    run_command("infer", "GW150914", "--duration", 32, "--fmax", 4096, "--detector", "L1", "--out", tmp_path / "out")
    assert list_downloads(server) == [format_file_name("L1", 16, 4096)]


def test_infer_with_one_detector(server, tmp_path):
    assert run_command("infer", "GW150914", "--detector", "h1", "--fast", "--out", tmp_path / "out") == 0
    assert Result.read(tmp_path / "out").segment.detectors == ("H1",)
    assert list_downloads(server) == [format_file_name("H1")]


def test_fetch_event_with_absent_detector(server):
    assert list(fetch_event("GW190620").files) == ["L1", "V1"]
    with pytest.raises(InputError, match="no H1 strain"):
        fetch_event("GW190620", detectors=("H1", "L1"))


def test_infer_with_virgo_event_in_fast_mode(server, tmp_path):
    assert run_command("infer", "GW170814", "--fast", "--no-report", "--out", tmp_path / "out") == 0
    assert Result.read(tmp_path / "out").summary["detectors"] == ["H1", "L1", "V1"]
    assert list(EventFiles("GW170814").read()[0]) == ["H1", "L1", "V1"]


def test_fetch_event_with_format_1_cache_of_virgo_event(server, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("chirpsift.simulator.io.open_data._VIRGO_START", GPS - 1)
    directory, name = get_cache_path("gwosc"), format_file_name("H1")
    directory.mkdir(parents=True, exist_ok=True)
    shutil.copy(tmp_path / "H1-32.hdf5", directory / name)
    for event in ("GW170814", "GW000000"):  # the server does not answer for the second
        (directory / f"{event}.json").write_text(json.dumps({"gps": GPS, "urls": {"H1": [f"files/{name}"], "L1": []}}))
    assert list(fetch_event("GW170814").files) == ["H1", "L1", "V1"]
    assert list(fetch_event("GW000000").files) == ["H1"]
    assert "only the cached H1" in caplog.text


def test_fetch_event_with_longer_file_cached(server):
    fetch_event("GW150914", (-30, 2))
    assert [path.name for path in fetch_event("GW150914", (-14, 2)).files["H1"]] == [format_file_name("H1")]


def test_fetch_event_with_format_1_cache(server, tmp_path):
    directory, name = get_cache_path("gwosc"), format_file_name("H1")
    directory.mkdir(parents=True, exist_ok=True)
    shutil.copy(tmp_path / "H1-32.hdf5", directory / name)
    (directory / "GW150914.json").write_text(json.dumps({"gps": GPS, "urls": {"H1": [f"files/{name}"], "L1": []}}))
    assert fetch_event("GW150914", (-14, 2)) == (GPS, {"H1": [directory / name]})
    assert server.paths == []
    assert fetch_event("GW150914", (-30, 2)).files["H1"][0].name == format_file_name("H1", 4, 4096)


def test_fetch_event_with_truncated_cache(server):
    expected = fetch_event("GW150914")
    contents = {path: path.read_bytes() for path in get_cache_path("gwosc").iterdir()}
    for path, content in contents.items():
        path.write_bytes(content[: len(content) // 2])
    assert fetch_event("GW150914") == expected
    assert {path: path.read_bytes() for path in contents} == contents


def test_fetch_event_with_unwritable_cache(server, tmp_path, monkeypatch):
    (tmp_path / "file").touch()  # permissions would not stop root
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    [path] = fetch_event("GW150914").files["H1"]
    assert path.is_relative_to(tmp_path)
    assert path.read_bytes() == (tmp_path / "H1-32.hdf5").read_bytes()
