"""Published models, unmodified from their packages, with random weights."""

import pytest
import torch

import hopline

from support.published import encodec, enlivened, mimi
from support.streams import Net, assert_close, every_backend, native_and_long_on_others, run_chunked

transformers = pytest.importorskip("transformers")


def assert_exact(model, x, backend, axis=-1, out_axis=-1, **options):
    example = x.narrow(axis, 0, x.shape[axis] // 4)
    stream = hopline.streamify(model, example, axis, backend=backend, **options)
    with torch.no_grad():
        wanted, other = model(x), model(x.flip(axis))
    assert (wanted - other).abs().max() > 0.1 * wanted.abs().max(), "it ignores its input"
    assert_close(run_chunked(stream, x, axis, out_axis), wanted)
    return stream


@native_and_long_on_others
def test_encodec(backend):
    model = encodec(pad_mode="constant")
    assert assert_exact(model.encoder, torch.randn(1, 1, 6001), backend).hop == 320
    assert assert_exact(model.decoder, torch.randn(1, 16, 41), backend).delay == 0


@pytest.mark.long
def test_encodec_as_published_pads_by_reflection():
    model = encodec()
    assert_exact(model.encoder, torch.randn(1, 1, 6001), "native")
    assert_exact(model.decoder, torch.randn(1, 16, 41), "native")


def test_encodec_from_codes_to_sound():
    model = Net(lambda m, codes: m.decoder(m.quantizer.decode(codes)), encodec(pad_mode="constant"))
    assert_exact(model, torch.randint(32, (4, 1, 41)), "native")


@pytest.mark.long
@every_backend
def test_mimi_encoder_past_its_attention_window(backend):
    def latents(model, audio):
        return model.downsample(model.encoder_transformer(model.encoder(audio)[0].mT)[0].mT)

    assert_exact(Net(latents, mimi()), torch.randn(1, 1, 280 * 960 + 77), backend, hop=4 * 1920)


@pytest.mark.long
@every_backend
def test_mimi_decoder_past_its_attention_window(backend):
    model = Net(lambda model, codes: model.decode(codes).audio_values, mimi())
    assert_exact(model, torch.randint(32, (1, 4, 141)), backend, hop=2)


def test_a_language_model_that_masks_otherwise_once_its_input_outgrows_the_window():
    config = transformers.MistralConfig(
        vocab_size=50,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
        sliding_window=4096,
    )
    model = Net(
        lambda m, ids: m(ids, use_cache=False).logits, transformers.MistralForCausalLM(config)
    )
    with pytest.warns(hopline.HoplineWarning, match="only the last 64 steps"):
        assert_exact(model.eval(), torch.randint(50, (1, 60)), "native", 1, 1, max_context=64)


@native_and_long_on_others
def test_speecht5_hifigan(backend):
    model = enlivened(
        transformers.SpeechT5HifiGan(
            transformers.SpeechT5HifiGanConfig(upsample_initial_channel=32)
        )
    )
    assert_exact(model, 0.3 * torch.randn(1, 45, 80), backend, axis=1)


@native_and_long_on_others
def test_wav2vec2_feature_encoder(backend):
    from transformers.models.wav2vec2.modeling_wav2vec2 import Wav2Vec2FeatureEncoder

    config = transformers.Wav2Vec2Config(
        feat_extract_norm="layer", conv_dim=(16,) * 7, conv_bias=True
    )
    assert_exact(enlivened(Wav2Vec2FeatureEncoder(config)), torch.randn(1, 8001), backend)


@pytest.mark.long
@every_backend
def test_demucs(backend):
    demucs = pytest.importorskip("denoiser.demucs")
    assert_exact(
        enlivened(demucs.Demucs(hidden=4, normalize=False)), torch.randn(1, 1, 6001), backend
    )


@pytest.mark.long
def test_demucs_as_published_needs_running_statistics():
    model = pytest.importorskip("denoiser.demucs").Demucs(hidden=4)
    with pytest.raises(hopline.NotStreamable, match=r"demucs.py:\d+: std takes a statistic"):
        hopline.streamify(model, torch.randn(1, 1, 2000))
    with pytest.warns(hopline.HoplineWarning, match="signal so far"):
        hopline.streamify(model, torch.randn(1, 1, 2000), running_stats=True)
