"""A hub that lists a model by its branch, but not by its commit."""

import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest
from huggingface_hub import constants

from tensorkiln.core.errors import InputError
from tensorkiln.core.hub import find_model

COMMIT = "a" * 40


class Mirror(BaseHTTPRequestHandler):
    def do_GET(self):
        known = self.path in ("/api/models/studio/model", "/api/models/studio/model/revision/main")
        info = {"id": "studio/model", "sha": COMMIT, "siblings": [{"rfilename": "config.json"}]}
        self.send_response(200 if known else 404)
        self.end_headers()
        self.wfile.write(json.dumps(info if known else {}).encode())


@pytest.fixture(autouse=True)
def mirror(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        Thread(target=server.serve_forever).start()
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield
        server.shutdown()


def test_the_branch_lists_its_own_commit_and_no_other():
    assert find_model("studio/model").files == ["config.json"]
    older = {"name": "studio/model", "revision": None, "commit": "b" * 40}
    with pytest.raises(InputError, match="HTTP 404"):
        _ = find_model("studio/model", pinned=older).files


def test_a_mistyped_folder_gets_the_nearest_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models/random-flux").mkdir(parents=True)
    with pytest.raises(InputError, match="Did you mean models/random-flux"):
        find_model("models/random_flux")
