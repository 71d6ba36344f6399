import numpy as np
import pytest

import hopline

from support.graphs import load, noise, streamed
from support.streams import assert_close, every_backend


def come_and_go(graph, rate, slots, count, backend):
    """Streams join, pause and leave at random, and reuse each other's slots."""
    rng = np.random.default_rng(0)
    signals = [noise(int(rng.integers(300, 3000)), seed=seed) for seed in range(count)]
    waiting, running, heard = list(range(count)), {}, [[] for _ in signals]
    with graph.open_pool(slots, rate, backend=backend, realtime=False) as pool:
        while waiting or running:
            while waiting and len(pool) < slots and rng.random() < 0.97:
                running[waiting.pop()] = [pool.open(), 0]
            for index, entry in running.items():
                size = rng.choice([0, 100, 256, 700])
                entry[0].queue(signals[index][entry[1] : entry[1] + size])
                entry[1] += size
            pool.step()
            for index, (stream, sent) in list(running.items()):
                heard[index].append(stream.take())
                if sent >= len(signals[index]):
                    heard[index].append(stream.flush())
                    running.pop(index)[0].close()
    for signal, parts in zip(signals, heard, strict=True):
        assert_close(np.concatenate(parts), streamed(graph, signal, rate))


def test_each_of_many_pooled_streams_equals_its_solo_run():
    come_and_go(hopline.load("denoise"), 16000, 64, 100, "native")


@every_backend
def test_streams_pool_on_every_backend(backend):
    come_and_go(hopline.load("denoise"), 44100, 3, 7, backend)


def test_a_stream_that_could_not_keep_up_is_refused(tmp_path):
    (tmp_path / "slow.py").write_text(
        "import time, hopline\nclass Slow(hopline.HostNode):\n"
        "    def process(self, chunk):\n        time.sleep(0.003)\n        return chunk\n"
    )
    with load(tmp_path, "a: {type: 'slow.py:Slow'}").open_pool(8, 16000) as pool:
        assert pool.capacity <= 2
        with pytest.raises(hopline.PoolFull, match="would make the others late"):
            [pool.open() for _ in range(3)]


def test_a_full_pool_refuses_until_a_stream_leaves():
    with hopline.load("copy").open_pool(1, 8000, realtime=False) as pool:
        with pool.open(), pytest.raises(hopline.PoolFull, match="all 1 slots"):
            pool.open()
        assert pool.open().push([0.5]) == [0.5]


@every_backend
def test_whole_hops_in_one_array_give_what_each_stream_would_alone(backend):
    graph, hops = hopline.load("denoise"), noise(12, 5, 1, 256)
    hops[5, 1, 0, 7] = np.nan

    def play(push, streams):
        heard = []
        for turn, batch in enumerate(hops):
            if turn == 4:
                streams[2].set("gain", -6)
                extra = [np.zeros((1, steps), "f") for steps in (0, 0, 0, 9, 0)]
                heard.append([stream.push(x) for stream, x in zip(streams, extra, strict=True)])
            heard.append(push(streams, batch))
        heard.append([stream.flush() for stream in streams])
        return [np.concatenate(parts, 1) for parts in zip(*heard, strict=True)]

    with (
        graph.open_pool(5, 16000, backend=backend, realtime=False) as pool,
        pytest.warns(hopline.HoplineWarning, match="NaN"),
    ):
        together = play(pool.push, [pool.open(constant=at == 4) for at in range(5)])
        alone = [graph.open(16000, constant=at == 4) for at in range(5)]
        apart = play(
            lambda streams, batch: [s.push(x) for s, x in zip(streams, batch, strict=True)], alone
        )
        with pytest.raises(hopline.HoplineError, match="another pool"):
            pool.push(alone, hops[0])
    for ours, solo in zip(together, apart, strict=True):
        assert_close(ours, solo)


@pytest.mark.parametrize("together", [np.stack, list])
@pytest.mark.parametrize("mistake", ["far over full scale", "closed"])
def test_a_refused_push_takes_nothing_from_the_other_streams(mistake, together, tmp_path):
    graph, hop = load(tmp_path, "a: {type: gain, db: -6}"), noise(1, 160)
    with graph.open_pool(2, 8000, realtime=False) as pool:
        good, bad = streams = [pool.open(), pool.open()]
        pool.push(streams, together([hop, hop]))
        if mistake == "closed":
            bad.close()
        with pytest.raises(hopline.HoplineError, match=r"closed|full scale"):
            pool.push(streams, together([hop, hop if mistake == "closed" else hop * 32768]))
        assert good.feed.received == {"input": 160}
