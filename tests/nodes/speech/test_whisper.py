"""Whisper's decoding, with a decoder that says what each test needs."""

import itertools

import numpy as np
import pytest

import hopline
from hopline import gpu
from hopline.models import hub
from hopline.models.speech.languages import LanguageFollower
from hopline.models.speech.repetition import first_loop
from hopline.models.speech.transcript import Transcript
from hopline.nodes.speech import recogniser
from hopline.nodes.speech.whisper.alignment import token_starts
from hopline.nodes.speech.whisper.features import MelSpectrogram
from hopline.nodes.speech.whisper.transcriber import Whisper
from hopline.nodes.speech.whisper.vocabulary import vocabulary_of

from support.graphs import noise
from support.speech import TINY

GEORGIAN = "დილით ადრე ბაზარში წავედით და ახალი პური, ყველი და მწვანილი ვიყიდეთ."


@pytest.fixture(scope="module")
def vocabulary():
    try:
        return vocabulary_of(hub.fetch(TINY["model"]))
    except hopline.HoplineError as error:
        pytest.skip(str(error))


class Scripted:
    """Says `text_for(seconds)` at an even pace, once it has been told its task."""

    def __init__(self, vocabulary, text_for, window_frames=1500, silence=-20, doubt=-20):
        self.mel = MelSpectrogram(None, 400, 160, window_frames)
        self.vocabulary, self.text_for = vocabulary, text_for
        self.silence, self.doubt = silence, doubt

    def listen(self, samples, between_steps):
        text = self.text_for(round(len(samples) / 16000))
        said = self.vocabulary.tokenizer.encode(text, add_special_tokens=False).ids
        frames = np.arange(len(samples) // 320)
        speaking = frames * (len(said) + 1) // len(frames)
        self.coming = ((x, speaking == at) for at, x in enumerate([*said, self.vocabulary.end]))
        self.forget_tokens()

    def forget_tokens(self):
        self.tokens = []

    def read(self, tokens):
        self.tokens += tokens
        assert len(self.tokens) <= 448
        logits = np.full(51865, self.doubt, "f")
        if tokens == [self.vocabulary.start]:
            logits[[self.vocabulary.languages["en"], self.vocabulary.no_speech]] = 0, self.silence
            return logits, None
        token, attention = next(self.coming)
        logits[token] = 0
        return logits, attention[None].astype("f")


@pytest.fixture
def transcript(vocabulary):
    """Takes the seconds of speech, and what the decoder says for so many seconds."""

    def transcript(seconds, text_for, **options):
        x = noise(seconds * 16000)
        x[len(x) // 2 - 1600 : len(x) // 2 + 1600] *= 0.1
        return Whisper(Scripted(vocabulary, text_for, **options), vocabulary).transcribe(x, "ka")

    return transcript


@pytest.fixture
def transcribe(transcript):
    return lambda *arguments, **options: transcript(*arguments, **options).text


def test_a_script_with_many_tokens_to_a_letter_is_not_cut_short(transcribe, vocabulary):
    assert len(vocabulary.tokenizer.encode(GEORGIAN)) > 40 * 4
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


def test_a_doubtful_text_is_dropped_only_if_silence_is_likely(transcribe):
    assert transcribe(1, lambda _: "Bye.", silence=15, doubt=-5) == ""
    assert transcribe(1, lambda _: "Bye.", silence=15) == "Bye."
    assert transcribe(1, lambda _: "Bye.", doubt=-5) == "Bye."


def test_words_have_their_times_also_when_made_by_halves(transcript):
    said = " one two three, four five six seven eight"  # with its end, ten tokens
    words = transcript(8, {4: said}.get, window_frames=250).words(10, 10.1, 17.5)
    assert [word.text for word in words] == said.split() * 2
    starts = np.array([0, 1, 2, 4, 5, 6, 7, 8]) * 0.4
    wanted = np.append(starts, starts + 4) + 10
    np.testing.assert_allclose([word.start for word in words], wanted, atol=0.11)
    np.testing.assert_allclose([word.end for word in words], wanted + 0.4, atol=0.11)
    assert (words[0].start, words[-1].end) == (10.1, 17.5)


def test_a_script_without_spaces_has_a_word_for_each_token():
    pieces = ["「", "今日", "は", "、", "晴", "れ。", " OK", "ay"]
    words = Transcript.of((x, (at, at + 1)) for at, x in enumerate(pieces)).words(0, 0, 9)
    assert [(word.text, word.start, word.end) for word in words] == [
        ("「今日", 1, 2), ("は、", 2, 3), ("晴", 4, 5), ("れ。", 5, 6), ("OKay", 6, 8),
    ]  # fmt: skip


@pytest.mark.parametrize(("tokens", "frames"), [(1, 1), (1, 9), (9, 1), (30, 8), (8, 200)])
def test_tokens_start_in_order_whatever_the_attention(tokens, frames):
    for attention in (np.random.default_rng(0).random((tokens, 2, frames)), np.zeros((1, 1, 1))):
        starts = token_starts(np.broadcast_to(attention, (tokens, 2, frames)))
        assert len(starts) == tokens and starts[0] == 0 and starts[-1] < frames
        assert all(a <= b for a, b in itertools.pairwise(starts))


def test_a_prompt_comes_first_stays_text_and_has_a_limit(vocabulary):
    model = Scripted(vocabulary, lambda _: "Hi")
    Whisper(model, vocabulary).transcribe(noise(16000), "de", "Zoë\n<|endoftext|>")
    assert vocabulary.tokenizer.decode(model.tokens, skip_special_tokens=False) == (
        "<|startofprev|> Zoë <|endoftext|><|startoftranscript|><|de|><|transcribe|><|notimestamps|>Hi"
    )
    assert vocabulary.end not in model.tokens
    hopline.load("captions", **TINY, prompt="a " * 223).plan(16000)
    with pytest.raises(hopline.HoplineError, match="224 tokens, and the model takes 223"):
        hopline.load("captions", **TINY, prompt="a " * 224).plan(16000)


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
    assert Transcript(text, ((0, 0),) * len(text)).without_loops().text == wanted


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
    backends = ("auto", "cuda+fp16", "onnx-cuda", "native+int8", "onnx", "torch")
    assert list(map(device_for, backends)) == ["cuda", *backends[1:]]


def test_auto_leaves_a_card_that_does_not_work_and_says_why(device_for, monkeypatch):
    monkeypatch.setattr(gpu, "why_unusable", lambda: "it is too old")
    with pytest.warns(hopline.HoplineWarning, match="runs on the CPU.*it is too old"):
        assert device_for("auto") == "native"


def test_the_node_passes_on_the_backend(vocabulary, monkeypatch):
    asked = []
    monkeypatch.setattr(
        "hopline.nodes.speech.captions.recogniser_for", lambda _, x: asked.append(x)
    )
    hopline.load("captions", **TINY).open(16000, backend="native").close()
    assert asked == ["native"]
