"""Text on its way to a voice: phrases, phonemes and the places of words."""

import random
import subprocess
import textwrap

import pytest

import hopline
from hopline.media import text_reader
from hopline.models.voice import espeak
from hopline.models.voice.config import read_config
from hopline.models.voice.phonemes import pronounce
from hopline.models.voice.phrases import MOST_PHRASE_CHARACTERS, PhraseCutter
from hopline.models.voice.wording import as_said
from hopline.text import END_OF_TEXT

from support.programs import require
from support.voices import SYMBOLS, write_config

CUTS = [
    "Dr. Smith paid 1,000 for 3.5 kg.|Then he left.",
    "Mr. J. K. Brown saw the U.S. Army, e.g. Fort Knox.|So did I.|Good.",
    "Apples, pears etc. are in Fig. 3 at approx. ten.|It was 5 p.m.|We left in 1984.|Why?",
    'She said "Stop!"|He asked (why?)|Wait...|What?!|no capitals here.today.|none at all',
    "1. Open it.|2. See example.com/a.b?c=1 at 10:30.|I am 25.|Yes.",
    "A short one, with commas, stays whole.|But a sentence that goes on for as long as this one does,|is cut, at a comma.",
]


def phrases(*tokens, language="en"):
    cutter = PhraseCutter(language, comma_after=40)
    return [phrase for token in (*tokens, END_OF_TEXT) for phrase in cutter.add(token)][:-1]


@pytest.mark.parametrize("marked", CUTS)
def test_where_text_is_cut(marked):
    text, wanted = marked.replace("|", " "), marked.split("|")
    assert phrases(text) == phrases(*text) == wanted
    for width in (12, 30):
        assert (
            phrases("\ufeff  ", *"\r\n   ".join(textwrap.wrap(text, width, break_long_words=False)))
            == wanted
        )


def test_other_languages_and_layouts():
    assert phrases("Am 3. Mai kam er. Gut.", language="de") == ["Am 3. Mai kam er.", "Gut."]
    assert phrases("你好。「好吗？」好，谢谢") == ["你好。", "「好吗？」", "好，谢谢"]
    assert phrases("Title\r\n\r\nwell-\r\nknown so\u00adft\ttab\x01x") == [
        "Title",
        "well-known soft tab x",
    ]
    assert phrases(*"\x1b[1;32mDr.\x1b[0m No\x1b[m, [1m") == ["Dr. No, [1m"]
    assert phrases("cafe\u0301") == ["caf\u00e9"]


@pytest.mark.parametrize("line_break", ["\n", "\r\n"])
def test_items_headings_and_rows_are_phrases_of_their_own(line_break):
    lines = ["# Plan", "Do this:", "1. Open it", "2. Wait.", "  - a bit", "3) Go", "* Stay",
             "| a | b |", "| 1 | 2 |", "The end"]  # fmt: skip
    text = line_break.join(lines)
    assert phrases(text) == phrases(*text) == [line.strip() for line in lines]
    wrapped = "- One that\n  wraps\n\nI am\n25. It is\n-5 in\n#3".replace("\n", line_break)
    assert phrases(wrapped) == ["- One that wraps", "I am 25.", "It is -5 in #3"]


@pytest.mark.parametrize(
    ("written", "said"),
    [
        ("$5, $1 or $3.50.", "5 dollars,|1 dollar|or|3 dollars and 50 cents."),
        ("£0.01 €1,200.00 $.99 $0.00", "1 penny|1,200 euros|99 cents|0 dollars"),
        ("$2.50 million $5k-$1.5M US$4", "2.50|million dollars|5 thousand to 1.5 million dollars|US 4 dollars"),
        ("-$5 $5-10 $ 7 $PATH", "minus 5 dollars|5 to 10 dollars||7 dollars|$PATH"),
        ("9:00, 9:00 a.m. 3:05pm 14:00 10:30 1:02:03", "9 o'clock,|9|a.m.|3 oh 5pm|14 hundred|10:30|1:02:03"),
        ("9:00-5:30 8:00–9:00 $2each", "9 o'clock to 5:30|8 o'clock to 9 o'clock|2 dollars each"),
        ("10–20 2^8 5 - 3 = 2", "10 to 20|2 to the power of 8|5|minus|3|=|2"),
        ("> a < b > 5 <$1 <b>5</b>", ">|a|less than|b|greater than|5|less than 1 dollar|<b>5</b>"),
        ("2. 𝐛𝐨𝐥𝐝 ｗ１ | ❤️👍🏽.", "2,|bold|w1,||❤ 👍 ."),
    ],
)  # fmt: skip
def test_what_espeak_would_misread_is_written_out(written, said):
    assert as_said(written.split(), "en-us") == said.split("|")


def test_each_word_keeps_a_wording_of_its_own():
    rng = random.Random(0)
    parts = [*"$€-–<>^|.,:015km  ", "million", "00", "👍", "\ufe0f"]
    for _ in range(2000):
        words = ("a " + "".join(rng.choices(parts, k=12))).split()
        assert len(as_said(words, "en")) == len(words)
    assert as_said(["$5", "9:00"], "de") == ["$5", "9:00"]


def test_a_sentence_is_given_up_as_soon_as_its_end_is_sure():
    cutter = PhraseCutter("en", 120)
    assert cutter.add("It is 3.") == cutter.add("5 degrees.") == []
    assert cutter.add(" ") == ["It is 3.5 degrees."]


def test_any_text_gives_bounded_phrases_that_hold_all_of_it():
    rng = random.Random(0)
    for alphabet in ('ab .,!\n-1A"。', "a", "abcde ", "😀", ".", "\u0958"):
        text = "".join(rng.choices(alphabet, k=1500))
        found = phrases(text)
        assert found == phrases(*text)
        assert max(len(phrase.encode()) for phrase in found) <= 4 * MOST_PHRASE_CHARACTERS
        assert len("".join("".join(found).split())) >= len("".join(text.split()))


def test_a_short_first_line_of_a_pipe_does_not_wait_for_the_next(monkeypatch):
    parts = iter([b"Hi\n", b"Later"])
    monkeypatch.setattr(text_reader, "_standard_input", lambda: parts)
    assert next(filter(None, text_reader.read_text("-"))) == "Hi\n"
    parts = (bytes([each]) for each in "Hi".encode("utf-16-le"))
    assert "".join(text_reader.read_text("-")) == "Hi"


@pytest.fixture
def voice(tmp_path):
    require("espeak-ng")
    return lambda **changes: read_config(str(write_config(tmp_path / "v.onnx", **changes)))


def symbols(ids):
    return "".join(SYMBOLS[number] for number in ids)


def test_punctuation_is_put_back_and_each_phoneme_is_followed_by_a_gap(voice):
    said = symbols(pronounce("No, Dr. Smith; why?", voice()).ids)
    assert set(said[1::2]) == {"_"}
    assert said[::2] == "^nˈoʊ, dˈɑːktɚ smˈɪθ; wˈaɪ?$"
    for dash in (" - ", " – ", "—", " -- "):
        assert pronounce(f"No{dash}why?", voice()).ids == pronounce("No, why?", voice()).ids


def test_words_are_found_where_spaces_do_not_tell(voice):
    phrase = pronounce("- 1,000 in the box — no, no", voice())
    assert [(text, symbols(phrase.ids[first:end:2])) for text, first, end in phrase.words] == [
        ("- 1,000", "wˈʌn θˈaʊzənd"), ("in", "ɪn"), ("the", "ðə"), ("box —", "bˈɑːks"), ("no,", "nˈoʊ"), ("no", "nˈoʊ"),
    ]  # fmt: skip
    assert not pronounce("... --- ()", voice()).words


def test_words_stay_as_written_where_they_are_said_otherwise(voice):
    phrase = pronounce("Pay $2 million now", voice())
    said = pronounce("Pay 2 million dollars now", voice())
    assert phrase.ids == said.ids
    assert phrase.words[2] == ("million", said.words[2][1], said.words[3][2])
    assert [text for text, _, _ in phrase.words] == ["Pay", "$2", "million", "now"]


def test_being_suspended_while_espeak_runs_is_no_failure(monkeypatch):
    require("espeak-ng")
    wanted = espeak.to_ipa(["a"], "en-us")

    def time_out_once(command, **options):
        monkeypatch.undo()
        raise subprocess.TimeoutExpired(command, options["timeout"])

    monkeypatch.setattr(subprocess, "run", time_out_once)
    assert espeak.to_ipa(["a"], "en-us") == wanted


def test_text_is_never_an_option_a_command_or_markup(tmp_path, monkeypatch):
    require("espeak-ng")
    monkeypatch.chdir(tmp_path)
    pairs = {
        "--version": "version",
        "-w out.wav": "w out.wav",
        "[[hello]] world": "hello world",
        "[[[hello": "hello",
        "a\x0150S b\x00c\nd": "a 50S b c d",
        espeak._SEPARATOR: "kptkp",
    }
    assert espeak.to_ipa([*pairs], "en-us") == espeak.to_ipa([*pairs.values()], "en-us")
    assert "bɹˈeɪk" in espeak.to_ipa(['<break time="9s"/>'], "en-us")[0]
    assert not list(tmp_path.iterdir())


def test_other_languages_and_alphabets(voice):
    french = pronounce(
        "Bon weekend !", voice(espeak={"voice": "fr"}, phoneme_map={"b": ["p", "h"]})
    )
    assert symbols(french.ids[::2]) == "^phˈɔ\u0303 wiːkˈɛnd!$"  # without espeak-ng's "(en)"
    letters = pronounce("Ab, 7 c_$", voice(phoneme_type="text"))
    assert symbols(letters.ids[::2]) == "^ab,  c$" and letters.unknown == {"7"}
    assert [text for text, _, _ in letters.words] == ["Ab, 7", "c_$"]


def test_what_is_wrong_with_espeak_or_a_voice_is_named(voice, monkeypatch):
    with pytest.raises(hopline.HoplineError, match=r"(?s)language 'qq-none'.*--voices"):
        pronounce("a", voice(espeak={"voice": "qq-none"}))
    for changes, said in [
        ({"espeak": {"voice": "--stdout"}}, "espeak.voice"),
        ({"espeak": {"voice": "../../x"}}, "espeak.voice"),
        ({"audio": {}}, "audio.sample_rate"),
        ({"phoneme_type": "pinyin"}, "phoneme_type"),
        ({"phoneme_id_map": {"_": [0], "$": [2]}}, r"no number for \^"),
    ]:
        with pytest.raises(hopline.HoplineError, match=said):
            voice(**changes)
    monkeypatch.setenv("PATH", "")
    with pytest.raises(hopline.HoplineError, match="apt install espeak-ng"):
        pronounce("a", voice())
