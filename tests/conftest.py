import logging
import os
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from hypothesis import HealthCheck, settings

import repyolo
from repyolo.cli import run
from repyolo.shapes import make_shapes
from repyolo.utils.system.console import log
from tests.helpers import narrow_cfg

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_configure(config):
    if hasattr(config, "workerinput"):  # each of xdist's workers has a core, and so have the programs that it starts
        os.environ["OMP_NUM_THREADS"] = "1"
        torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.fixture(autouse=True)
def _own_folders(tmp_path, monkeypatch):
    monkeypatch.setenv("REPYOLO_CACHE", str(tmp_path / "cache"))
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")


@pytest.fixture
def said(caplog):
    """What has been logged so far."""
    caplog.set_level(logging.INFO, log.name)
    return lambda: caplog.text


@pytest.fixture
def refusal(capsys):
    """Runs a command that must fail, and returns its message."""

    def attempt(job, *arguments, status=2):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            run(job, [str(argument) for argument in arguments])
        assert stop.value.code == status
        return capsys.readouterr().err

    return attempt


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    return make_shapes(tmp_path_factory.mktemp("shapes"), train=96, val=16)


@pytest.fixture(scope="session")
def quick(tmp_path_factory):
    """Options for a run whose epochs take a tenth of a second."""
    folder = tmp_path_factory.mktemp("quick")
    data, cfg = make_shapes(folder, train=12, val=6), narrow_cfg("repyolo-n", folder)
    return {"data": data, "cfg": cfg, "img_size": 64, "batch_size": 4, "epochs": 2, "plots": False, "device": "cpu"}


@pytest.fixture(scope="session")
def trained_run(shapes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    cfg = narrow_cfg("repyolo-n", folder, 0.33)
    return repyolo.train(data=shapes, cfg=cfg, img_size=160, epochs=30, batch_size=8, project=folder, device="cpu")


@pytest.fixture
def best(trained_run, tmp_path):
    """A copy of a model that really finds shapes."""
    (tmp_path / "weights").mkdir()
    return shutil.copy(trained_run / "weights" / "best.pt", tmp_path / "weights" / "best.pt")


class _Files(BaseHTTPRequestHandler):
    def do_GET(self):
        content, asked = self.server.files.get(self.path), self.headers.get("Range")
        self.server.requests.append((self.path, asked))
        start = int(asked[6:-1]) if asked and self.server.ranges else 0
        if content is None or start >= len(content):
            self.send_error(404 if content is None else 416)
            return
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(content) - start))
        self.end_headers()
        self.wfile.write(content[start : self.server.cut_at])

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    """Serves `files` on loopback, dropping the connection at byte `cut_at`."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), _Files) as running:
        running.files, running.requests, running.cut_at, running.ranges = {}, [], None, True
        running.url = f"http://127.0.0.1:{running.server_port}"
        threading.Thread(target=running.serve_forever, args=(0.02,), daemon=True).start()
        yield running
        running.shutdown()
