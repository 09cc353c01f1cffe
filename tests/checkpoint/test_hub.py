"""Hub names, against a small server that answers as the hub does."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest
import safetensors.numpy

from nmsparse.checkpoint import prune_checkpoint
from tests.tiny_models import contents, save_sharded, weights

COMMITS = {"main": "a" * 40, "v1": "b" * 40}
WEIGHTS = safetensors.numpy.save({"h.0.up.weight": weights(8, 8)})
UNUSED = dict.fromkeys(["consolidated.safetensors", "pytorch_model.bin", "onnx/model.safetensors"], b"large")


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path, state = unquote(urlsplit(self.path).path), self.server.state
        if "/some/model" not in path:
            return self.answer(401, b"", {"X-Error-Code": "RepoNotFound"})
        kind, _, rest = path.partition("/some/model")[2].lstrip("/").partition("/")
        revision, _, name = (rest or "main").partition("/")
        commit = COMMITS.get(revision, revision)
        if commit not in state.files:
            return self.answer(404, b"", {"X-Error-Code": "RevisionNotFound"})
        files = state.files[commit]
        if kind == "tree":
            listing = [{"type": "file", "path": n, "size": len(b), "oid": oid(b)} for n, b in files.items()]
            return self.answer(200, json.dumps(listing).encode())
        if kind != "resolve":
            info = {"id": "some/model", "sha": commit, "siblings": [{"rfilename": each} for each in files]}
            return self.answer(200, json.dumps(info).encode())
        if state.is_gated:
            return self.answer(401, b"", {"X-Error-Code": "GatedRepo"})
        state.asked.add(name)
        return self.answer(200, files[name], {"X-Repo-Commit": commit, "ETag": f'"{oid(files[name])}"'})

    do_HEAD = do_GET

    def answer(self, status, body, headers=()):
        self.send_response(status)
        for header in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def oid(content):
    return hashlib.sha1(content).hexdigest()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.state = SimpleNamespace(files={}, asked=set(), is_gated=False)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        download = huggingface_hub.snapshot_download
        local = {"endpoint": f"http://127.0.0.1:{server.server_port}", "cache_dir": tmp_path / "cache"}
        monkeypatch.setattr(
            huggingface_hub, "snapshot_download", lambda *a, **k: download(*a, **k, **local, token=False)
        )
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server.state
        server.shutdown()


@pytest.mark.parametrize("kind", ["main file", "shards", "named", "other name"])
def test_only_the_weights_that_count_are_downloaded(tmp_path, hub, kind):
    sharded = contents(save_sharded(tmp_path / "in"))
    named = {"config.json": b'{"transformers_weights": "w[1].safetensors"}', "w[1].safetensors": WEIGHTS}
    needed, unused = {
        "main file": ({"model.safetensors": WEIGHTS}, UNUSED | {"model-0.safetensors": b"large"}),
        "shards": (sharded, UNUSED),
        "named": (named, UNUSED | {"model.safetensors": b"large"}),
        "other name": ({"own.safetensors": WEIGHTS}, {"own.bin": b"large"}),
    }[kind]
    needed |= {"README.md": b"text", "2_Dense/model.safetensors": WEIGHTS}
    hub.files[COMMITS["main"]] = needed | unused
    prune_checkpoint("some/model", tmp_path / "out", 2, 4)
    assert hub.asked == needed.keys() == contents(tmp_path / "out").keys() - {"nmsparse.json"}


def test_a_revision_is_fetched_and_reported(tmp_path, hub):
    hub.files |= {
        commit: {"model.safetensors": WEIGHTS, "a.txt": r.encode()} for r, commit in COMMITS.items()
    }
    assert prune_checkpoint("some/model", tmp_path / "out", 2, 4, revision="v1")["revision"] == "v1"
    assert (tmp_path / "out/a.txt").read_text() == "v1"
    with pytest.raises(FileNotFoundError, match="has no revision 'v2'"):
        prune_checkpoint("some/model", tmp_path / "other", 2, 4, revision="v2")


@pytest.mark.parametrize(("name", "cause"), [("some/model", "is gated"), ("some/typo", "check the name")])
def test_a_refusal_says_to_log_in(tmp_path, hub, name, cause):
    hub.files[COMMITS["main"]], hub.is_gated = {"model.safetensors": WEIGHTS, "config.json": b"{}"}, True
    with pytest.raises(OSError, match=f"^{name} .*{cause}.*log in with `hf auth login`"):
        prune_checkpoint(name, tmp_path / "out", 2, 4)
