"""Weights from a server on this machine that may hang up half-way."""

import io
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch

import dfq_mm.engine  # noqa: F401
from dfq_mm.data.errors import InputError
from dfq_mm.engine.backbones.pretrained import load_pretrained

WEIGHTS = {"weight": torch.arange(4096.0).reshape(64, 64)}


def saved(**options):
    buffer = io.BytesIO()
    torch.save(WEIGHTS, buffer, **options)
    return buffer.getvalue()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        promised, sent = self.server.answers.pop(0)
        self.send_response(200)
        if promised:
            self.send_header("Content-Length", promised)
        self.end_headers()
        self.wfile.write(sent)


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}/weights-0123abcd.pth"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def loaded(source):
    backbone = torch.nn.Linear(64, 64, bias=False)
    load_pretrained(backbone, source)
    return backbone.weight


@pytest.mark.parametrize("scheme", ["http", "torchvision"])
@pytest.mark.parametrize(
    "spoilt",
    [
        (len(saved()), saved()[:9000]),
        (None, saved(_use_new_zipfile_serialization=False)[:9000]),
        (None, b"<html>Sign in to the guest network</html>"),
    ],
    ids=["cut short", "old format of no stated length", "a login page"],
)
def test_a_spoilt_download_is_not_kept(server, spoilt, scheme, monkeypatch):
    monkeypatch.setattr("mmengine.runner.checkpoint.get_torchvision_models", lambda: models)
    models = {"net": server.url}
    source = server.url if scheme == "http" else "torchvision://net"
    server.answers = [spoilt, (None, saved())]
    with pytest.raises(InputError):
        loaded(source)
    for _ in ("downloaded", "cached"):
        assert torch.equal(loaded(source), WEIGHTS["weight"])
        assert not server.answers


def test_a_cache_that_is_already_spoilt_mends_itself(server, tmp_path):
    cached = tmp_path / "hub/checkpoints/weights-0123abcd.pth"
    cached.parent.mkdir(parents=True)
    cached.write_bytes(saved()[:9000])
    server.answers = [(None, saved())]
    assert torch.equal(loaded(server.url), WEIGHTS["weight"])
    assert cached.read_bytes() == saved()


def test_two_files_of_one_name_are_not_taken_for_each_other(server):
    torch.save({"weight": -WEIGHTS["weight"]}, other := io.BytesIO())
    server.answers = [(None, saved()), (None, other.getvalue())]
    for folder, sign in (("a", 1), ("b", -1), ("a", 1)):
        url = f"{server.url.rpartition('/')[0]}/{folder}/best.pth"
        assert torch.equal(loaded(url), sign * WEIGHTS["weight"])
