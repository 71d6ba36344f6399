"""The benchmarks' peers compute what Hopline does, and a peer that does not is never timed."""

from xml.etree import ElementTree

import numpy as np
import pytest
import torch

import hopline
from hopline.models.transformer import CausalTransformer
from hopline.tools.bench import chart, serve, webcam
from hopline.tools.bench.race import by_hand, models, peers
from hopline.tools.bench.timing import require_agreement

from support.programs import require
from support.streams import assert_close


@pytest.mark.parametrize("form", ["matmul", "conv", "transformer"])
def test_the_forms_by_hand_equal_their_offline_models(form):
    if form == "transformer":
        model, x, axis = CausalTransformer(16, 2, 2, 4), torch.randn(1, 12, 16), 1
        step = by_hand.Transformer(model)
    else:
        model, x, axis = models.codec_decoder(4, 32), torch.randn(1, 4, 12), 2
        step = by_hand.Convolutions(model, form)
    hops = [hop.contiguous().numpy() for hop in x.split(3, axis)]
    for peer in (peers.eager(step), peers.onnx_runtime(step, hops[0])):
        assert_close(np.concatenate([peer(hop).copy() for hop in hops], axis), model(x).detach())


def test_a_peer_with_another_output_is_refused():
    with pytest.raises(hopline.RunError, match="theirs differs"):
        require_agreement({"ours": np.sin, "theirs": np.tan}, np.linspace(0, 1, 8)[:, None])


def test_the_chart_gives_the_fastest_way_the_longest_bar():
    ways = {"Hopline": 50, "tract": 200, "floor": 1}
    rows = [
        {"model": "TCN, 10 ms", "way": way, "p50 µs": x, "paced p50 µs": x}
        for way, x in ways.items()
    ]
    bars = ElementTree.fromstring(chart.chart(rows)).findall("{http://www.w3.org/2000/svg}rect")
    assert [bar.get("width") for bar in bars[1:]] == ["400", "100"]


@pytest.mark.loopback
def test_the_serve_suite_accounts_for_every_hop(monkeypatch):
    monkeypatch.setattr(serve, "_CLIENTS", 2)
    two, full = serve.run(2)
    assert two["hops"] == 2 * 124 and two["misbehaving visits"] >= 5
    assert full["clients"] == full["slots"] and full["hops"] == full["slots"] * 24


@pytest.mark.loopback
def test_the_webcam_suite_measures_frames_on_their_way_through(monkeypatch):
    require("ffmpeg")
    monkeypatch.setattr(webcam, "GRAPHS", ["copy"])
    monkeypatch.setattr(webcam, "_CLIP_SECONDS", 0.2)
    stored, live = webcam.run(1)
    assert stored["case"] == "copy, a file of 30 frames"
    assert live["latency p50 ms"] > live["graph ms"] > 0 and live["dropped %"] < 100
