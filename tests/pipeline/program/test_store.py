import gc
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import hopline
from hopline import cache, mapping
from hopline.program import store

from support.graphs import load, noise

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="looks at Linux's mappings")
ARRAY_BYTES = 40_000


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOPLINE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def model(*seeds):
    return [noise(100, 100, seed=seed) for seed in seeds]


def stored(key, *seeds):
    return store.cached(key, lambda: model(*seeds))[0]


def without_building(key):
    return store.cached(key, lambda: pytest.fail(f"{key} was built again"))[0]


def test_arrays_of_any_layout_come_back_equal_and_read_only():
    x = noise(80, 300)
    arrays = [x, x.T, x[::-1, ::2], np.broadcast_to(x[0], (70, 300)), x > 0, x.astype(np.int64)]
    _, digest = store.cached("key", lambda: arrays)
    found, same_digest = store.cached("key", list)
    assert digest == same_digest != store.cached("other", lambda: [x + 1, *arrays[1:]])[1]
    for ours, wanted in zip(found, arrays, strict=True):
        assert np.array_equal(ours, wanted) and ours.dtype == wanted.dtype
        assert not ours.flags.writeable


@pytest.mark.parametrize("damage", ["changed", "cut", "emptied", "deleted"])
def test_a_damaged_array_is_built_again(damage, folder):
    stored("key", 1)
    gc.collect()
    (path,) = folder.glob("*.array")
    content = path.read_bytes()
    path.chmod(0o600)
    if damage == "deleted":
        path.unlink()
    else:
        path.write_bytes({"changed": content[::-1], "cut": content[:99], "emptied": b""}[damage])
    assert np.array_equal(stored("key", 1), model(1))
    assert np.array_equal(without_building("key"), model(1))


def test_without_a_usable_cache_the_arrays_stay_in_memory(folder):
    folder.touch()
    with pytest.warns(hopline.HoplineWarning, match="every start compiles"):
        assert np.array_equal(stored("key", 1), model(1))


def test_a_model_over_the_limit_does_not_evict_itself(monkeypatch):
    monkeypatch.setattr(cache, "_MOST_BYTES", ARRAY_BYTES // 2)
    parts = {"live hop": (1, 2, 3), "file hop": (1, 2, 4), "packed": (5,)}
    held = [stored(key, *seeds) for key, seeds in parts.items()]
    del held
    gc.collect()
    for key, seeds in parts.items():
        assert np.array_equal(without_building(key), model(*seeds))


def test_what_was_used_longest_ago_goes_first(folder, monkeypatch):
    monkeypatch.setattr(cache, "_MOST_BYTES", 2.5 * ARRAY_BYTES)
    stored("first", 1), stored("second", 2)
    (folder / "notes.array").write_bytes(bytes(3 * ARRAY_BYTES))
    for path in folder.iterdir():
        os.utime(path, (0, 0))
    without_building("first")
    stored("third", 3)
    gc.collect()
    cache.evict()
    without_building("first"), without_building("third")
    assert store.cached("second", lambda: "evicted")[0] == "evicted"
    assert (folder / "notes.array").exists()


@on_linux
def test_an_array_that_another_process_uses_stays(folder):
    held = stored("key", 1)
    (path,) = folder.glob("*.array")
    script = "from hopline import cache; cache._MOST_BYTES = 0; cache.evict()"
    subprocess.run([sys.executable, "-c", script], check=True)
    assert path.exists()
    del held
    gc.collect()
    assert not mapping.is_in_use(path)


@on_linux
def test_many_weights_hold_no_descriptors():
    before = set(Path("/proc/self/fd").iterdir())
    held = stored("key", *range(20))
    assert len(held) == 20 and len(set(Path("/proc/self/fd").iterdir())) <= len(before)


def test_processes_may_write_and_evict_at_once():
    script = """if True:
        import numpy as np
        from hopline import cache
        from hopline.program import store

        cache._MOST_BYTES = 100_000
        for turn in range(60):
            wanted = np.full(9000, turn % 5)
            assert np.array_equal(store.cached(str(turn % 5), lambda: wanted)[0], wanted)
    """
    processes = [subprocess.Popen([sys.executable, "-W", "error", "-c", script]) for _ in range(3)]
    assert [process.wait() for process in processes] == [0, 0, 0]


@pytest.mark.long
@on_linux
def test_a_graph_s_hops_share_their_weights_and_outlive_the_cache(folder, tmp_path):
    graph = load(tmp_path, "p: {type: speech_probability}\nout: {type: features_out}")
    x = noise(4096)
    wanted = graph.process(x, 16000)
    plan = graph.plan_at(16000, 1, "native")
    (region,) = plan.regions

    def addresses(whole_files):
        values = plan.program_of(region, whole_files).program.values
        large = (
            v.array for v in values if v.is_constant and v.dtype.kind == "f" and v.size >= 4096
        )
        return {array.ctypes.data for array in large}

    assert plan.program_of(region, True).hop > plan.program_of(region, False).hop
    assert addresses(True) == addresses(False) != set()
    with graph.open(16000) as stream:
        mapped = Path("/proc/self/maps").read_text()
        assert sum(str(path) in mapped for path in folder.glob("*.array")) > len(addresses(True))
        for path in folder.iterdir():
            path.unlink()
        found = np.concatenate([stream.push(x), stream.flush()], -1)
    np.testing.assert_allclose(found, wanted, atol=1e-5)


@pytest.mark.long
def test_a_graph_whose_weights_pass_the_limit_compiles_only_once():
    script = """if True:
        import sys, numpy as np, hopline
        from hopline import cache

        cache._MOST_BYTES = int(sys.argv[1])
        graph = hopline.load("keywords")
        graph.open(16000).close()
        graph.process(np.zeros(16000, "f"), 16000)
        files = [(path.suffix, path.stat().st_size) for path in cache.folder().iterdir()]
        print(sum(size for suffix, size in files if suffix == ".array"), "torch" in sys.modules)
    """
    limit = 10**6
    first, second = (
        subprocess.check_output([sys.executable, "-c", script, str(limit)], text=True).split()
        for _ in range(2)
    )
    assert int(first[0]) > limit and (first[1], second[1]) == ("True", "False")
