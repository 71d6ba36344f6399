"""Fetching models, with the real client and a small hub of our own on the loopback."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

pytest.importorskip("huggingface_hub")

OLD, NEW = "a" * 40, "b" * 40
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
CONFIG = {"config.json": '{"model_type": "whisper"}'}
PROCESSOR = ["generation_config.json", "preprocessor_config.json", "tokenizer.json"]
WHISPER = CONFIG | dict.fromkeys([*PROCESSOR, "model.safetensors"], "{}")
INDEX = {"model.safetensors.index.json": json.dumps({"weight_map": dict(enumerate(SHARDS))})}
MODELS = {
    "whole": WHISPER,
    "gated": WHISPER,
    "sharded": {"config.json": "{}"} | INDEX | {name: name for name in SHARDS},
    "pickled": {"config.json": "{}", "pytorch_model.bin": "weights"},
}
FETCH = """
import sys
from hopline import HoplineError
from hopline.models import hub
try:
    print(hub.fetch(sys.argv[1]))
except HoplineError as error:
    print(error)
"""


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        route = self.path.partition("?")[0].removeprefix("/api/models")
        _, _, name, action, revision, *file = route.split("/")
        commit = NEW if revision == "main" else revision
        if name not in MODELS:
            return self.reply("", 404, {"X-Error-Code": "RepoNotFound"})
        if commit not in (OLD, NEW):
            return self.reply("", 404, {"X-Error-Code": "RevisionNotFound"})
        files = MODELS[name]
        tags = {path: hashlib.sha1(text.encode()).hexdigest() for path, text in files.items()}
        if action == "revision":
            siblings = [{"rfilename": path} for path in files]
            return self.reply(
                json.dumps({"id": f"our/{name}", "sha": commit, "siblings": siblings})
            )
        if action == "tree":
            tree = [
                {"type": "file", "path": x, "size": len(files[x]), "oid": tags[x]} for x in files
            ]
            return self.reply(json.dumps(tree))
        if name == "gated":
            return self.reply("", 401, {"X-Error-Code": "GatedRepo"})
        return self.reply(files[file[0]], 200, {"X-Repo-Commit": commit, "ETag": tags[file[0]]})

    do_HEAD = do_GET

    def reply(self, text, status=200, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(text), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(text.encode())


@pytest.fixture
def fetch(tmp_path):
    """The client reads its settings when it is imported, so each call is a process."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        settings = {name: x for name, x in os.environ.items() if not name.startswith("HF_")} | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "no_proxy": "127.0.0.1",
        }

        def fetch(model, offline=False):
            env = settings | {"HF_HUB_OFFLINE": str(int(offline))}
            command = [sys.executable, "-c", FETCH, model]
            return subprocess.check_output(command, env=env, text=True).strip()

        yield fetch
        server.shutdown()


def cache_only_the_weights(home, name):
    """As transformers' own `from_pretrained` leaves the cache."""
    root = home / f"hub/models--our--{name}"
    for path in ("config.json", "model.safetensors"):
        (root / "snapshots" / NEW).mkdir(parents=True, exist_ok=True)
        (root / "snapshots" / NEW / path).write_text(WHISPER[path])
    (root / "refs").mkdir()
    (root / "refs/main").write_text(NEW)


@pytest.mark.long
def test_a_partly_filled_cache_is_completed_and_then_needs_no_network(fetch, tmp_path):
    cache_only_the_weights(tmp_path, "whole")
    said = fetch("our/whole", offline=True)
    assert "the cache lacks its generation_config.json" in said and "offline" in said
    folder = fetch("our/whole")
    assert {path.name for path in Path(folder).iterdir()} == WHISPER.keys()
    assert fetch("our/whole", offline=True) == folder


def test_shards_are_fetched_and_a_missing_one_again(fetch):
    shard = Path(fetch("our/sharded")) / SHARDS[1]
    shard.resolve().unlink()
    assert f"has no {SHARDS[1]}" in fetch(str(shard.parent))
    assert fetch("our/sharded") == str(shard.parent) and shard.read_text() == SHARDS[1]


def test_a_revision_can_be_named(fetch):
    assert Path(fetch(f"our/whole@{OLD}")).name == OLD


@pytest.mark.long
@pytest.mark.parametrize(
    ("model", "reason"),
    [
        ("our/gated", "the model is gated.\nAccept its terms"),
        ("our/absent", "no such public model"),
        ("our/whole@v9", "it has no revision v9"),
        ("our/pickled", "Only safetensors are read"),
    ],
)
def test_a_model_that_cannot_be_had_gets_the_true_reason(model, reason, fetch):
    assert reason in fetch(model)
