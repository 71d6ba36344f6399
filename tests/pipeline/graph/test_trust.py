"""No file can run code unasked, and the cache serves nothing that is stale or not its own."""

import dataclasses
import os
import pickle

import pytest
import torch
from safetensors.numpy import load_file, save_file

import hopline
from hopline import cache
from hopline.backends.cpu import executor, machine
from hopline.models.header import shipped_models

from support.graphs import load, noise, streamed
from support.programs import ROOT


class Planted:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_neither_yaml_nor_weights_can_run_code(tmp_path):
    mark = tmp_path / "ran"
    with pytest.raises(hopline.HoplineError, match="tags are not allowed"):
        load(tmp_path, f"a: !!python/object/apply:os.mkdir [{mark}]")
    torch.save({"weight": Planted(mark)}, tmp_path / "net.pt")
    for node in ("torch, module: 'torch.nn:PReLU', weights: net.pt", "flow, model: net.pt"):
        with pytest.raises(hopline.HoplineError):
            load(tmp_path, f"s: {{type: stft}}\na: {{type: {node}}}\ni: {{type: istft}}").plan(
                16000
            )
    assert not mark.exists()


@pytest.mark.parametrize("kind", ["file", "full", "planted"])
def test_a_cache_that_cannot_be_trusted_or_written_is_passed_by(kind, tmp_path, monkeypatch):
    monkeypatch.setenv("HOPLINE_CACHE", str(folder := tmp_path / "cache"))
    assert cache.cached("key", lambda: b"first") == b"first" == cache.cached("key", lambda: b"")
    (entry,) = folder.iterdir()
    entry.unlink()
    if kind == "planted":
        entry.write_bytes(bytes(32) + pickle.dumps(Planted(tmp_path / "ran")))
        assert cache.cached("key", lambda: b"second") == b"second"
        return
    if kind == "file":
        folder.rmdir()
        folder.touch()
    else:
        entry.mkdir()  # which not even root can replace by a file
    with pytest.warns(hopline.HoplineWarning, match="every start compiles"):
        assert cache.cached("key", lambda: b"second") == b"second"


def test_new_weights_under_the_old_name_are_not_served_from_the_cache(tmp_path):
    from safetensors import safe_open

    original, outputs = shipped_models()["vad"], []
    with safe_open(original, "np") as file:
        header = file.metadata()
    for scale in (1, 0.5):
        weights = {name: (x * scale).astype(x.dtype) for name, x in load_file(original).items()}
        save_file(weights, tmp_path / "vad.safetensors", header)
        nodes = "p: {type: speech_probability, model: vad.safetensors}\nout: {type: features_out}"
        outputs.append(streamed(load(tmp_path, nodes), noise(4000), 16000))
    assert abs(outputs[0] - outputs[1]).max() > 1e-3


@pytest.mark.parametrize("changed", ["code or libraries", "CPU"])
def test_another_build_or_machine_compiles_afresh(changed, tmp_path, monkeypatch):
    monkeypatch.setenv("HOPLINE_CACHE", str(folder := tmp_path / "cache"))

    def entries():
        load(tmp_path, "a: {type: gain}").open(8000).close()
        return len([*folder.iterdir()])

    before = entries()
    assert entries() == before
    if changed == "CPU":
        other = dataclasses.replace(machine.host_target(), cpu="generic")
        monkeypatch.setattr(executor, "host_target", lambda: other)
    else:
        monkeypatch.setattr(cache, "code_digest", lambda: "other")
    assert entries() > before


def test_the_manual_names_every_node_that_runs_the_user_s_python():
    nodes = (ROOT / "docs/nodes.md").read_text().split("\n## ")
    running = [page.partition("\n")[0].strip("`") for page in nodes if "runs your Python" in page]
    trust = (ROOT / "docs/limits.md").read_text().partition("## Sizes")[0]
    assert running and all(f"`{name}`" in trust for name in running)
