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
from tests.tiny_models import contents, make_model, save_model, save_sharded, weights

COMMITS = {"main": "a" * 40, "v1": "b" * 40}
WEIGHTS = safetensors.numpy.save({"h.0.up.weight": weights(8, 8)})
UNUSED = dict.fromkeys(
    ["consolidated.safetensors", "pytorch_model.bin", "fp32/model.safetensors", "train.txt"], b"large"
)


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path, state = unquote(urlsplit(self.path).path), self.server.state
        if "/some/model" not in path:
            return self.answer(401, b"", {"X-Error-Code": "RepoNotFound"})
        kind, _, rest = path.partition("/some/model")[2].lstrip("/").partition("/")
        revision, _, name = (rest or "main").partition("/")
        commit = state.commits.get(revision, revision)
        if commit not in state.files:
            return self.answer(404, b"", {"X-Error-Code": "RevisionNotFound"})
        files = state.files[commit]
        if kind != "resolve" and (
            state.lists == "nothing" or (state.lists == "branches" and revision == commit)
        ):
            return self.answer(404, b"")
        if kind == "tree":
            listing = [{"type": "file", "path": n, "size": len(b), "oid": oid(b)} for n, b in files.items()]
            return self.answer(200, json.dumps(listing).encode())
        if kind != "resolve":
            info = {"id": "some/model", "sha": commit, "siblings": [{"rfilename": each} for each in files]}
            return self.answer(200, json.dumps(info).encode())
        if state.is_gated:
            return self.answer(401, b"", {"X-Error-Code": "GatedRepo"})
        if name not in files:
            return self.answer(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if self.command == "GET":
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
        server.state = SimpleNamespace(
            files={}, asked=set(), is_gated=False, commits=dict(COMMITS), lists="all"
        )
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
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
    needed |= {"README.md": b"text", "2_Dense/model.safetensors": b"small"}
    hub.files[COMMITS["main"]] = needed | unused
    report = prune_checkpoint("some/model", tmp_path / "out", 2, 4)
    assert report["left_out_files"] == sorted(unused)
    assert hub.asked == needed.keys() == contents(tmp_path / "out").keys() - {"nmsparse.json"}


def test_a_revision_is_fetched_and_reported(tmp_path, hub):
    hub.files |= {
        commit: {"model.safetensors": WEIGHTS, "README.md": r.encode()} for r, commit in COMMITS.items()
    }
    assert prune_checkpoint("some/model", tmp_path / "out", 2, 4, revision="v1")["revision"] == "v1"
    assert (tmp_path / "out/README.md").read_text() == "v1"
    with pytest.raises(FileNotFoundError, match="has no revision 'v2'"):
        prune_checkpoint("some/model", tmp_path / "other", 2, 4, revision="v2")


@pytest.mark.parametrize(("name", "cause"), [("some/model", "is gated"), ("some/typo", "check the name")])
def test_a_refusal_says_to_log_in(tmp_path, hub, name, cause):
    hub.files[COMMITS["main"]], hub.is_gated = {"model.safetensors": WEIGHTS, "config.json": b"{}"}, True
    with pytest.raises(OSError, match=f"^{name} .*{cause}.*log in with `hf auth login`"):
        prune_checkpoint(name, tmp_path / "out", 2, 4)


@pytest.fixture
def model(tmp_path, hub):
    """The files of a language model on the hub, in shards."""
    folder = save_model(tmp_path / "model", make_model("llama"), chat=True, max_shard_size="30kB")
    hub.files[COMMITS["main"]] = contents(folder) | {"README.md": b"card"}
    return hub.files[COMMITS["main"]]


def prune(out):
    return prune_checkpoint("some/model", out, 2, 4, method="magnitude")


def cache(names):
    for name in names:
        huggingface_hub.hf_hub_download("some/model", name)


def go_offline(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


@pytest.mark.parametrize("lists", ["branches", "nothing"])
@pytest.mark.parametrize("is_loaded", [False, True])
def test_a_mirror_gives_the_whole_model_whatever_is_cached(tmp_path, hub, model, lists, is_loaded):
    hub.lists = lists
    model |= {"modules.json": b'[{"path": ""}, {"path": "1_Pooling"}]', "1_Pooling/config.json": b"{}"}
    cache(name for name in model if is_loaded and name.startswith(("config", "model")))
    report = prune(tmp_path / "out")
    assert (report["source"], report["commit"]) == ("some/model", COMMITS["main"])
    assert contents(tmp_path / "out").keys() == {*model, "nmsparse.json"}


@pytest.mark.parametrize(
    ("absent", "error"),
    [
        (("README",), None),
        (("tokenizer", "chat"), r"lacks .*tokenizer\.json"),
        (("tokenizer.json",), r"lacks .*tokenizer\.json"),
        (("tokenizer",), r"lacks .*tokenizer\.json"),
        (("model-00002",), "missing model-00002"),
    ],
)
def test_offline_the_cache_must_hold_the_model_but_not_its_card(tmp_path, model, monkeypatch, absent, error):
    cache(name for name in model if not name.startswith(absent))
    go_offline(monkeypatch)
    if error:
        with pytest.raises(FileNotFoundError, match=error):
            prune(tmp_path / "out")
        assert not (tmp_path / "out").exists()
    else:
        prune(tmp_path / "out")
        assert contents(tmp_path / "out").keys() == {*model, "nmsparse.json"} - {"README.md"}


def test_offline_a_tokenizer_that_has_no_vocabulary_will_do(tmp_path, model, monkeypatch):
    del model["tokenizer.json"]
    cache(model)
    with pytest.raises(huggingface_hub.errors.EntryNotFoundError):
        cache(["tokenizer.json"])  # as loading the tokenizer does
    go_offline(monkeypatch)
    prune(tmp_path / "out")
    assert contents(tmp_path / "out").keys() == {*model, "nmsparse.json"}


def test_a_job_depends_only_on_the_files_that_it_uses(tmp_path, hub, model, monkeypatch):
    first = prune(tmp_path / "out")
    hub.commits["main"], hub.files["c" * 40] = "c" * 40, model | {"README.md": b"new", "LICENSE": b"too"}
    assert prune(tmp_path / "out") == first
    hub.commits["main"], hub.files["d" * 40] = "d" * 40, model | {"chat_template.jinja": b"new"}
    with pytest.raises(FileExistsError, match="another source"):
        prune(tmp_path / "out")


@pytest.mark.parametrize("pickle", ["2_Dense/pytorch_model.bin", "pytorch_model.bin"])
def test_weights_that_are_only_pickled_are_named_before_a_download(tmp_path, hub, pickle):
    files = {"config.json": b"{}", pickle: b"large"}
    hub.files[COMMITS["main"]] = files | ({"model.safetensors": WEIGHTS} if "/" in pickle else {})
    with pytest.raises(ValueError, match=f"only .*{pickle}: .*save_pretrained"):
        prune(tmp_path / "out")
    assert hub.asked == {"config.json"}
