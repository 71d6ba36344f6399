import os
import shutil
import subprocess
import sys
import time

from hopline import cache

from support.programs import ROOT

# These only run what is compiled. A new folder belongs either here or in `COMPILED_FROM`.
RUNNING_ONLY = {"adapters", "api", "engine", "export", "live", "run", "serve"}


def test_the_code_digest_covers_all_that_can_change_a_program():
    packages = {path.parent.name for path in ROOT.glob("pipeline/*/__init__.py")}
    assert packages | {"nodes", "models"} == RUNNING_ONLY | set(cache.COMPILED_FROM)
    covered = {path.parts[-2:] for path in cache.source_files()}
    assert {("nodes", "levels.py"), ("models", "dynamics.py"), ("cpu", "kernel.py")} <= covered


def test_an_edit_to_a_node_changes_the_digest_even_while_a_process_runs(tmp_path):
    ignored = shutil.ignore_patterns("__pycache__", "*.safetensors")
    shutil.copytree(ROOT / "pipeline", tmp_path / "hopline", ignore=ignored)
    for name in ("nodes", "models"):
        shutil.copytree(ROOT / name, tmp_path / "hopline" / name, ignore=ignored)

    def digest(edited=None):
        edit = f"time.sleep(0.05); open({edited!r}, 'a').write('#')" if edited else ""
        script = f"import time; from hopline import cache\n{edit}\nprint(cache.code_digest())"
        return subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path)

    original = digest()
    assert digest("hopline/serve/server.py") == original
    while_running, afterwards = digest("hopline/nodes/levels.py"), digest()
    assert len({original, while_running, afterwards}) == 3


def test_only_an_abandoned_draft_is_deleted(tmp_path, monkeypatch):
    monkeypatch.setenv("HOPLINE_CACHE", str(tmp_path))
    old, recent = (tmp_path / f".{'a' * 56}.{digit * 8}.part" for digit in "01")
    old.touch(), recent.touch()
    os.utime(old, (time.time() - 2 * 24 * 3600,) * 2)
    cache.evict()
    assert list(tmp_path.iterdir()) == [recent]


def test_many_small_entries_keep_the_limit_with_few_evictions(tmp_path, monkeypatch):
    limit, evictions, evict = 64_000, [], cache.evict
    monkeypatch.setenv("HOPLINE_CACHE", str(tmp_path))
    monkeypatch.setattr(cache, "_MOST_BYTES", limit)
    monkeypatch.setattr(cache, "evict", lambda: evictions.append(evict()))
    cache.write("large", bytes(limit - 1000))
    for key in range(40):
        cache.write(str(key), bytes(68))  # 100 bytes with its seal
        assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= limit + 1000
    assert len(evictions) == 5
