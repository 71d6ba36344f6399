"""Whisper's decoding, with a decoder that says what each test needs."""

import json
import shutil

import numpy as np
import pytest
import torch

import hopline
from hopline import gpu
from hopline.models import hub
from hopline.models.speech import whisper
from hopline.models.speech.languages import LanguageFollower
from hopline.models.speech.repetition import first_loop, without_loops
from hopline.nodes.speech import recogniser

from support.graphs import noise
from support.published import transformers

GEORGIAN = "დილით ადრე ბაზარში წავედით და ახალი პური, ყველი და მწვანილი ვიყიდეთ."


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Whisper's own tokens, and small random weights in shards. It suppresses no tokens."""
    try:
        real = hub.fetch("openai/whisper-tiny")
    except hopline.HoplineError as error:
        pytest.skip(str(error))
    folder = tmp_path_factory.mktemp("whisper")
    sizes = {"d_model": 12, "encoder_layers": 1, "decoder_layers": 1}
    config = transformers.WhisperConfig.from_pretrained(real, **sizes)
    transformers.WhisperForConditionalGeneration(config).save_pretrained(
        folder, max_shard_size="1MB"
    )
    for name in ("tokenizer.json", "preprocessor_config.json"):
        shutil.copy(real / name, folder)
    settings = hub.read_json(real / "generation_config.json")
    del settings["suppress_tokens"]
    (folder / "generation_config.json").write_text(json.dumps(settings))
    return folder


@pytest.fixture(scope="module")
def model(folder):
    assert len(hub.weight_files(hub.fetch(str(folder)))) > 1
    return whisper.Whisper(folder, "cpu")


@pytest.fixture
def transcribe(model, monkeypatch):
    """Takes the seconds of speech, and what the decoder says for so many seconds."""
    tokenizer, decoding = model._processor.tokenizer, whisper._Decoding

    def transcribe(seconds, text_for):
        class Scripted(decoding):
            def __init__(self, network, features):
                super().__init__(network, features)
                lengths = (features[:, 40] > features[:, 40, -1:]).sum(1) / 100
                texts = (text_for(round(float(length))) for length in lengths)
                # The first call asks for the language.
                self.rows = [
                    iter([0, *tokenizer.encode(x, add_special_tokens=False)]) for x in texts
                ]

            def log_chances_after(self, tokens):
                chances = torch.full_like(super().log_chances_after(tokens), -20)
                for row, coming in zip(chances, self.rows, strict=True):
                    row[next(coming, tokenizer.eos_token_id)] = 0
                return chances

        monkeypatch.setattr(whisper, "_Decoding", Scripted)
        x = noise(seconds * 16000)
        x[len(x) // 2 - 1600 : len(x) // 2 + 1600] *= 0.1
        return model.transcribe([x], ["ka"])[0]

    return transcribe


def test_a_script_with_many_tokens_to_a_letter_is_not_cut_short(transcribe, model):
    assert len(model._processor.tokenizer.encode(GEORGIAN)) > 40 * 4
    assert transcribe(4, lambda _: GEORGIAN) == GEORGIAN


def test_a_text_too_long_for_the_decoder_is_made_from_its_halves(transcribe):
    letters = np.random.default_rng(0).choice(list("აბგდევზთიკლმნოპრსტუფ"), (20, 5))
    half = " ".join(map("".join, letters))
    assert transcribe(20, lambda seconds: " ".join([half] * (seconds // 10))) == f"{half} {half}"


def test_a_loop_is_decoded_again_and_what_it_hid_is_found(transcribe):
    texts = {8: "so " + "and then " * 200, 4: "It is a clear, plain sentence."}
    assert transcribe(8, texts.get) == f"{texts[4]} {texts[4]}"


def test_a_text_that_stops_early_is_completed_and_a_slow_one_is_kept(transcribe):
    sentence = "One of two sentences, each of them four seconds long."
    assert transcribe(8, {8: "One of two.", 4: sentence}.get) == f"{sentence} {sentence}"
    assert transcribe(8, lambda _: "Thank you.") == "Thank you."


def test_a_loop_that_stays_is_said_once_and_a_real_repetition_is_kept(transcribe):
    assert transcribe(1, lambda _: "Well, " + "yes " * 300).startswith("Well, yes")
    assert transcribe(1, lambda _: "Well, " + "yes " * 300).count("yes") == 1
    assert transcribe(6, lambda seconds: "go " * 2 * seconds).split() == ["go"] * 12


def test_a_model_with_random_weights_gives_no_loop(model):
    (text,) = model.transcribe([noise(16000)], [LanguageFollower()])
    assert text and not first_loop(text)


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("It is " + "Very, very. " * 6 + "good", "It is Very. good"),
        ("今日は" + "そうですね" * 9, "今日はそうですね"),
        ("I went to the shop. " * 3, "I went to the shop. "),
        ("Wait" + "." * 50, "Wait."),
        ("और " + "बहुत " * 12, "और बहुत "),
    ],
)
def test_loops_are_found_in_any_script(text, wanted):
    assert without_loops(text) == wanted


@pytest.mark.parametrize(
    "text",
    ["No, no, no, no!", "It cost 2,000,000,000,000.", "I have a dream. I have a dream.", GEORGIAN],
)
def test_what_people_say_is_no_loop(text):
    assert not first_loop(text)


def test_a_doubtful_word_keeps_the_language_and_a_sentence_changes_it():
    follower = LanguageFollower()
    heard = [(0.99, 5), (0.1, 1), (0.02, 5), (0.7, 1), (0.98, 4)]
    found = [follower.choose({"en": en, "fr": 1 - en}, seconds) for en, seconds in heard]
    assert found == ["en", "en", "fr", "fr", "en"]


@pytest.fixture
def device_for(monkeypatch):
    monkeypatch.setattr(recogniser, "_recogniser_on", lambda _, device: device)
    monkeypatch.setattr(gpu, "identity", lambda: "a card")
    monkeypatch.setattr(gpu, "why_unusable", lambda: None)
    return lambda backend: recogniser.recogniser_for(None, backend)


def test_whisper_follows_the_backend(device_for):
    backends = ("auto", "cuda+fp16", "onnx-cuda", "native", "onnx", "torch")
    assert list(map(device_for, backends)) == ["cuda"] * 3 + ["cpu"] * 3


def test_auto_leaves_a_card_that_does_not_work_and_says_why(device_for, monkeypatch):
    monkeypatch.setattr(gpu, "why_unusable", lambda: "it is too old")
    with pytest.warns(hopline.HoplineWarning, match="runs on the CPU.*it is too old"):
        assert device_for("auto") == "cpu"


def test_the_node_passes_on_the_backend(folder, monkeypatch):
    asked = []
    monkeypatch.setattr(
        "hopline.nodes.speech.captions.recogniser_for", lambda _, x: asked.append(x)
    )
    hopline.load("captions", model=str(folder)).open(16000, backend="native").close()
    assert asked == ["native"]
