"""The compiled Whisper against transformers' own, on a small checkpoint with random weights."""

import json
import shutil

import numpy as np
import pytest
import torch

import hopline
from hopline.models import hub
from hopline.models.speech.languages import LanguageFollower
from hopline.models.speech.repetition import first_loop
from hopline.nodes.speech.whisper.running import RunningWhisper
from hopline.nodes.speech.whisper.transcriber import Whisper
from hopline.nodes.speech.whisper.vocabulary import Vocabulary

from support.graphs import noise
from support.published import transformers
from support.speech import TINY
from support.streams import assert_close, every_backend


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Unlike the published ones, it has float16 shards, 128 bands, a window of 6 s, the older
    files of a tokenizer, no suppressed tokens, and alignment heads in layers that it lacks.
    """
    try:
        real = hub.fetch(TINY["model"])
    except hopline.HoplineError as error:
        pytest.skip(str(error))
    folder = tmp_path_factory.mktemp("whisper")
    sizes = {"d_model": 12, "encoder_layers": 2, "decoder_layers": 1, "init_std": 0.3}
    sizes |= {"encoder_ffn_dim": 16, "decoder_ffn_dim": 16, "max_target_positions": 64}
    config = transformers.WhisperConfig.from_pretrained(
        real, num_mel_bins=128, max_source_positions=300, **sizes
    )
    torch.manual_seed(0)
    model = transformers.WhisperForConditionalGeneration(config)
    for name, bias in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(bias, std=0.3)
    model.half().save_pretrained(folder, max_shard_size="1MB")
    assert len(hub.weight_files(folder)) > 1
    transformers.WhisperFeatureExtractor(feature_size=128, chunk_length=6).save_pretrained(folder)
    for name in ("vocab.json", "merges.txt"):
        shutil.copy(real / name, folder)
    settings = hub.read_json(real / "generation_config.json")
    del settings["suppress_tokens"]
    (folder / "generation_config.json").write_text(json.dumps(settings))
    return folder


@every_backend
def test_a_full_window_gives_the_logits_and_attention_of_transformers(folder, backend):
    x, tokens = noise(6 * 16000) * np.linspace(0, 1, 6 * 16000, dtype="f"), list(range(500, 530))
    extractor = transformers.WhisperFeatureExtractor.from_pretrained(folder)
    features = extractor(x, sampling_rate=16000, return_tensors="pt").input_features
    offline = hub.load(folder, "WhisperForConditionalGeneration")
    offline.set_attn_implementation("eager")
    with torch.no_grad():
        wanted = offline(features, decoder_input_ids=torch.tensor([tokens]), output_attentions=True)
    model = RunningWhisper(folder, backend)
    model.listen(x[:9000], lambda: None)  # which must leave nothing behind
    model.read(tokens[:3])
    model.listen(x, lambda: None)
    for first, end in ((0, 1), (1, 25), (25, 26), (26, 30)):
        logits, attention = model.read(tokens[first:end])
        assert_close(logits, wanted.logits[0, end - 1], 1e-3)
        assert_close(attention[0], wanted.cross_attentions[0][0, :, end - 1].mean(0), 1e-3)


@pytest.mark.parametrize("samples", [1, 5000, 95900])
def test_the_spectrogram_is_that_of_transformers(folder, samples):
    extractor = transformers.WhisperFeatureExtractor.from_pretrained(folder)
    (wanted,) = extractor(x := noise(samples), sampling_rate=16000).input_features
    found = RunningWhisper(folder, "native").mel(x)
    assert_close(found[..., 2:4].swapaxes(0, 1).reshape(128, -1), wanted)


def test_a_model_with_random_weights_gives_no_loop_and_can_be_stopped(folder):
    whisper, steps = Whisper(RunningWhisper(folder, "native"), Vocabulary(folder)), []
    arguments = noise(16000), LanguageFollower(), "A name"
    text = whisper.transcribe(*arguments, lambda: steps.append(0)).text
    assert text and not first_loop(text)
    for count in (2, len(steps) - 2):  # in the encoder, and in the decoder
        with pytest.raises(IndexError):
            whisper.transcribe(*arguments, steps[:count].pop)
    assert whisper.transcribe(noise(16000), LanguageFollower(), "A name").text == text
