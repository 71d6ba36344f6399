import io

import numpy as np
import pytest
import torch

import hopline
from hopline.models import storage
from hopline.models.flow.tasks import FlowConfig
from hopline.models.transformer import CausalTransformer
from hopline.testing import check

from support.streams import assert_close, assert_streams, every_backend


@every_backend
def test_it_streams_exactly(backend):
    assert (
        assert_streams(
            CausalTransformer(16, 2, 2, 8), torch.randn(2, 50, 16), backend, axis=1
        ).delay
        == 0
    )


@every_backend
def test_rotary_positions_are_as_accurate_after_days(backend):
    """Attention sees only distances, so a stream that is days old must agree with a new one."""
    model, x = CausalTransformer(16, 2, 2, 8), 3 * torch.randn(1, 60, 16)
    stream = hopline.streamify(model, x, 1, backend=backend)
    state = dict(np.load(io.BytesIO(stream.save_state())))
    frames = 30 * 86400 * 100
    state["state/counter"], state["position"][0] = np.array(frames), frames
    np.savez(aged := io.BytesIO(), **state)
    stream.load_state(aged.getvalue())
    assert_close(stream(x)[:, 16:], model(x)[:, 16:].detach(), 1e-5)


@pytest.mark.long
def test_the_flow_node_takes_it_as_its_backbone(tmp_path):
    model = storage.flow_model(FlowConfig(blocks=1, flow_backbone="transformer"))
    torch.nn.init.normal_(model.flow.head.weight, std=0.1)
    (path := tmp_path / "model.safetensors").write_bytes(storage.serialise(model))
    graph = hopline.load("denoise", model=str(path), steps=2)
    assert "within" in check(graph, rate=16000)["offline"]


def test_a_foreign_or_newer_weights_file_is_refused(tmp_path, monkeypatch):
    (path := tmp_path / "model.safetensors").write_bytes(b"not weights")
    with pytest.raises(hopline.HoplineError, match="not a Hopline weights file"):
        storage.load(path)
    with monkeypatch.context() as patch:
        patch.setattr(storage, "FORMAT_VERSION", storage.FORMAT_VERSION + 1)
        path.write_bytes(storage.serialise(storage.flow_model(FlowConfig())))
    with pytest.raises(hopline.HoplineError, match="Upgrade Hopline"):
        storage.load(path)
