"""The remedies that only a graph's nodes are given work."""

import numpy as np
import pytest
import torch.nn.functional as F

import hopline

from support.graphs import noise, streamed
from support.remedies import advises
from support.streams import Net, assert_close
from support.velocity import sound_graph


def graph_of(node, **parameters):
    build = hopline.GraphBuilder()
    build.add("audio_out", build.add(node, build.add("audio_in"), **parameters))
    return build.build()


def test_a_model_that_needs_the_whole_signal_runs_in_a_windowed_node():
    model, x = Net(lambda x: 2 * x.flip(-1).flip(-1)), np.random.randn(1, 900).astype(np.float32)
    with advises("in a `windowed` node", hopline.HoplineError):
        graph_of(model).process(x, 8000)
    with pytest.warns(hopline.HoplineWarning, match="differs"):
        assert_close(graph_of("windowed", module=model, window="20ms").process(x, 8000), 2 * x)


class Scale(hopline.TensorNode):
    """Scales by a live amount."""

    amount: hopline.Live[float] = 2.0
    mistake: str = ""

    def output_specs(self, inputs):
        return inputs["in"]

    def build(self, inputs):
        if self.mistake == "live":
            return lambda x: x * self.live("amount", x.mT)
        if self.mistake == "axis":
            return lambda x: x.mT
        return lambda x: (x.mT * self.live("amount", x)[:, None]).mT


def test_a_node_keeps_time_on_its_last_axis():
    x = np.random.randn(1, 900).astype(np.float32)
    with advises("Pass one of the node's inputs", hopline.HoplineError):
        graph_of(Scale, mistake="live").process(x, 8000)
    with advises("Transpose it", hopline.HoplineError):
        graph_of(Scale, mistake="axis").process(x, 8000)
    assert_close(graph_of(Scale).process(x, 8000), 2 * x)


def means_of_four(x, t, given):
    padded = F.pad(given, (0, -given.shape[-1] % 4))
    return F.avg_pool1d(padded, 4).repeat_interleave(4, -1)[..., : x.shape[-1]] - x


def test_a_flow_gets_blocks_that_its_network_is_causal_in():
    def flow(velocity, block):
        return sound_graph(Net(velocity), 1, block=block)

    with advises("Make it block-causal", hopline.HoplineError):
        flow(lambda x, t, given: F.pad(given, (-1, 1)) - x, 4).open(1000)
    with advises("Set block to a multiple of", hopline.HoplineError):
        flow(means_of_four, 6).open(1000)
    x = noise(48)
    assert_close(streamed(flow(means_of_four, 12), x, 1000), x.reshape(-1, 4).mean(1).repeat(4))
