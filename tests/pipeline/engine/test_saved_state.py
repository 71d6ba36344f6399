"""State comes back whole, in the model that it was saved from, or is refused."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import hopline

from support import version1
from support.graphs import load, noise
from support.streams import assert_close

KEEPER = """
import collections
import numpy as np
import torch
import hopline

class Keeper(hopline.HostNode):
    level: float = 1.0

    def open(self, inputs):
        {opening}

    def process(self, chunk):
        {step}
        return chunk * np.float32({gain})
"""


def keeper(folder, opening, step="pass", gain="1"):
    (folder / "keeper.py").write_text(KEEPER.format(opening=opening, step=step, gain=gain))
    return load(folder, 'keeper: {type: "keeper.py:Keeper"}')


@pytest.mark.parametrize(
    ("opening", "step", "gain"),
    [
        ("self.kept = 0", "self.kept += 1", "self.kept.bit_length()"),
        ("self.kept = np.uint8(254)", "self.kept = np.add(self.kept, 1)", "self.kept + 1.0"),
        ("self.kept = np.zeros(())", "self.kept[...] += 1", "self.kept"),
        ("self.kept = 'a'", "self.kept += 'b'", "len(self.kept)"),
        ("self.kept = None", "self.kept = 2 * (self.kept or 1)", "self.kept"),
        ("pass", "self.kept = getattr(self, 'kept', 0) + 1", "self.kept"),
        ("pass", "self.level /= 2", "self.level"),
    ],
)
def test_what_a_host_node_keeps_comes_back_as_it_was(opening, step, gain, tmp_path):
    graph, x = keeper(tmp_path, opening, step, gain), noise(10)
    with graph.open(8000) as first, graph.open(8000) as second:
        first.push(x)
        second.load_state(first.save_state())
        assert np.array_equal(first.push(x), second.push(x))


@pytest.mark.parametrize(
    "kept",
    [
        "[]",
        "(1, 2)",
        "[[1], [1, 2]]",
        "{}",
        "None",
        "collections.deque([1])",
        "torch.ones(2)",
        "2**99",
    ],
)
def test_what_would_come_back_as_something_else_is_refused_when_saved(kept, tmp_path):
    stream = keeper(tmp_path, f"self.peaks = {kept}").open(8000)
    with pytest.raises(hopline.HoplineError, match=r"'keeper' keeps peaks.*\nDefine save"):
        stream.save_state()


def test_a_view_of_another_attribute_is_refused_when_saved(tmp_path):
    stream = keeper(tmp_path, "self.ring = np.zeros(9); self.head = self.ring[:3]").open(8000)
    with pytest.raises(hopline.HoplineError, match="one is a view of the other"):
        stream.save_state()


def nudge_one_weight(model):
    model[0].weight.data[1, 0, 2] += 0.01


def nudge_a_buffer(model):
    model[1].running_mean += 0.01


@pytest.mark.parametrize("change", [nudge_one_weight, nudge_a_buffer])
@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: lambda x: model(x)])
def test_a_models_state_is_refused_by_other_weights(change, wrap):
    model, x = nn.Sequential(nn.Conv1d(2, 4, 5), nn.BatchNorm1d(4)).eval(), torch.randn(1, 2, 40)
    same, other = copy.deepcopy(model), copy.deepcopy(model)
    change(other)
    first = hopline.streamify(wrap(model), x)
    first(x)
    with pytest.raises(hopline.HoplineError, match="other weights"):
        hopline.streamify(wrap(other), x).load_state(first.save_state())
    second = hopline.streamify(wrap(same), x[..., :17])
    second.load_state(first.save_state())
    assert torch.equal(first(x), second(x))


def test_the_same_layers_in_another_order_are_other_weights():
    layers, x = [nn.Conv1d(2, 2, 3), nn.Conv1d(2, 2, 3)], torch.randn(1, 2, 40)
    first, second = (
        hopline.streamify(nn.Sequential(nn.Sequential(*order)), x)
        for order in (layers, layers[::-1])
    )
    with pytest.raises(hopline.HoplineError, match="other weights"):
        second.load_state(first.save_state())


def test_a_graphs_state_is_refused_by_other_weights_and_the_stream_is_left_as_it_was(tmp_path):
    (tmp_path / "net.py").write_text(
        "import torch\ndef Net():\n    return torch.nn.Conv1d(1, 1, 5, padding=2)"
    )
    graphs = []
    for name in ("one", "other"):
        torch.save(nn.Conv1d(1, 1, 5).state_dict(), tmp_path / f"{name}.pt")
        net = f'net: {{type: torch, module: "net.py:Net", weights: {name}.pt}}'
        graphs.append(load(tmp_path, f"narrow: {{type: resample, rate: 8000}}\n{net}"))
    x = noise(2000)
    with graphs[0].open(16000) as first, graphs[1].open(16000) as second:
        first.push(x[:777])
        head = second.push(x[:1000])
        with pytest.raises(hopline.HoplineError, match="other weights"):
            second.load_state(first.save_state())
        whole = np.concatenate([head, second.push(x[1000:]), second.flush()])
    assert_close(whole, graphs[1].process(x, 16000))


@pytest.mark.long
def test_version_1_state_of_one_shipped_graph_is_refused_by_another():
    stream = hopline.load("podcast").open(16000)
    with pytest.raises(hopline.HoplineError, match="another graph"):
        stream.load_state((version1.FOLDER / "state/denoise-16k.npz").read_bytes())


def test_a_stream_that_reflects_goes_on_from_version_1_to_the_true_end_and_can_be_saved_again():
    model, (head, rest) = version1.own_model("CentredStft"), version1.model_signal()
    wanted = model(torch.tensor(np.concatenate([head, rest], -1))).detach().numpy()
    first, second = (version1.model_stream("CentredStft") for _ in range(2))
    delay = first.delay
    first.load_state((version1.FOLDER / "state/CentredStft.npz").read_bytes())
    middle = first(rest[..., :200])
    second.load_state(first.save_state())
    found = np.concatenate([middle, second(rest[..., 200:]), second.flush()], -1)
    assert_close(found, wanted[..., -found.shape[-1] :])
    assert second.delay < delay

    second.reset()
    assert_close(np.concatenate([second(head), second(rest), second.flush()], -1), wanted)


def test_a_graph_that_reflects_goes_on_from_version_1():
    graph, x = hopline.load(version1.FOLDER / "reflecting.yaml"), version1.excerpt()
    state = (version1.FOLDER / "state/reflecting.npz").read_bytes()
    with graph.open(16000) as first, graph.open(16000) as second:
        first.load_state(state)
        middle = first.push(x[1003:2000])
        second.load_state(first.save_state())
        found = np.concatenate([middle, second.push(x[2000:]), second.flush()])
    assert len(found) > len(x) - 1003
    assert_close(found, graph.process(x, 16000)[-len(found) :])
    with graph.open_pool(2, 16000, realtime=False) as pool:
        old, new = pool.open(), pool.open()
        old.load_state(state)
        pooled = pool.push([old, new], [x[1003:2000], x[:2000]])
        with pytest.raises(hopline.PoolFull):
            pool.open()
    assert_close(pooled[0], middle)
    assert_close(pooled[1], graph.process(x, 16000)[: len(pooled[1])])
