"""A wrong first guess is answered with the command that works."""

import shlex
import subprocess
import sys

import pytest
import typer

import hopline
from hopline.graph import other_words, reader, registry
from hopline.tools import guesses
from hopline.tools.cli import app

from support.commands import invoke
from support.graphs import load, noise
from support.programs import decode, encode, hopline_command

COMMANDS = typer.main.get_group(app).commands


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in (
        "in.wav",
        "far.wav",
        "my talk.MP3",
        "film.mp4",
        "film.ts",
        "far-denoise.wav",
        "book.txt",
    ):
        (tmp_path / name).touch()
    (tmp_path / "takes").mkdir()
    for name in ("1.wav", "2.wav"):
        (tmp_path / "takes" / name).touch()


def corrected(typed):
    meant = guesses.corrected(shlex.split(typed), COMMANDS)
    return meant and meant.removeprefix("hopline ")


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("enhance in.wav", "run denoise -i in.wav -o in-denoise.wav"),
        ("denoise in.wav out.wav", "run denoise -i in.wav -o out.wav"),
        ("run denoise in.wav out.wav", "run denoise -i in.wav -o out.wav"),
        ("run in.wav denoise out.wav", "run denoise -i in.wav -o out.wav"),
        ("run denoise in.wav -o out.wav", "run denoise -i in.wav -o out.wav"),
        ("run denoise 'my talk.MP3'", "run denoise -i 'my talk.MP3' -o 'my talk-denoise.mp3'"),
        ("run denoise film.mp4", "run denoise -i film.mp4 -o film-denoise.mp4"),
        ("run denoise takes", "run denoise -i takes -o takes-denoise"),
        ("run denoise mic", "run denoise -i mic -o speaker"),
        ("run denoise far.wav", "run denoise -i far.wav -o far-denoise-2.wav"),
        ("run denoise -i in.wav -o o.wav --strength 0.5", "run denoise -i in.wav -o o.wav --set strength=0.5"),
        ("run denoise -i in.wav -o o.wav --gain -6 --bypass", "run denoise -i in.wav -o o.wav --set gain=-6 --set bypass=true"),
        ("run denoise -i in.wav -o o.wav strength=0.5", "run denoise -i in.wav -o o.wav --set strength=0.5"),
        ("run denoise -i in.wav -o o.wav --set link=false", "run denoise -i in.wav -o o.wav --set flow.link=false"),
        ("run podcast -i in.wav -o o.wav --set link=false", "run podcast -i in.wav -o o.wav --set clean/flow.link=false"),
        ("run denoise --in in.wav --out o.wav --thread 1", "run denoise -i in.wav -o o.wav --threads 1"),
        ("run transcribe", "run captions -i FILE"),
        ("transcribe in.wav --language en", "run captions -i in.wav --set language=en"),
        ("aec in.wav far.wav o.wav", "run cancel-echo -i near=in.wav -i far=far.wav -o o.wav"),
        ("server denoice --strength=0.5", "serve denoise --set strength=0.5"),
        ("device", "devices"),
        ("in.wav", "run denoise -i in.wav -o in-denoise.wav"),
        ("run -i in.wav -o out.wav", "run denoise -i in.wav -o out.wav"),
        ("run film.mp4 film.srt", "run captions -i film.mp4 -o film.srt"),
        ("book.txt", "run speak -i book.txt -o book-speak.wav"),
        ("webcam", "run video-denoise -i camera -o window"),
        ("studio", "serve denoise"),
        ("serve denoise 8080", "serve denoise --port 8080"),
        ("run denoise -i in.wav", "run denoise -i in.wav -o in-denoise.wav"),
        ("run denoise -i microphone -o speakers", "run denoise -i mic -o speaker"),
        ("run video-denoise webcam screen", "run video-denoise -i camera -o window"),
        ("run denoise -i takes/1.wav takes/2.wav -o clean/", "run denoise -i takes -o clean/"),
        ("run denoise takes clean", "run denoise -i takes -o clean"),
        ("run denoise -i in.wav -o o.wav --set strength 0.5", "run denoise -i in.wav -o o.wav --set strength=0.5"),
        ("run denoise -i in.wav -o o.wav --strength 50%", "run denoise -i in.wav -o o.wav --set strength=0.5"),
        ("run denoise -i in.wav -o o.wav --device cpu", "run denoise -i in.wav -o o.wav --backend native"),
        ("run denoise -i in.wav -o o.wav --gpu", "run denoise -i in.wav -o o.wav --backend cuda"),
        ("run captions -i in.wav --lang en --set prompt=50%", "run captions -i in.wav --set language=en --set prompt=50%"),
        ("export denoise", "export denoise -o denoise.onnx"),
        ("export denoise --format ladspa", "export denoise -o denoise.so --format ladspa"),
        ("demo microphone", "demo mic"),
        ("demo cam", "demo webcam"),
        ("run net.py:Net", "check net.py:Net"),
        ("model.onnx", "check model.onnx"),
        ("denoise mic:pulse", "run denoise -i mic:pulse -o speaker"),
        ("run film.ts", "run denoise -i film.ts -o film-denoise.ts"),
        ("-i in.wav denoise -o o.wav", "run denoise -i in.wav -o o.wav"),
        ("demo in.wav", "run denoise -i in.wav -o in-denoise.wav"),
        ("run denoise.yaml -i in.wav -o o.wav", "run denoise -i in.wav -o o.wav"),
        ("graphs denoise", "plan denoise"),
        ("-v", "--version"),
        ("run --gpu dereverb -i in.wav -o o.wav", "run dereverb -i in.wav -o o.wav --backend cuda"),
        ("run denoise --gpu mic speaker", "run denoise -i mic -o speaker --backend cuda"),
        ("run denoise --inpt in.wav --outpt o.wav", "run denoise --input in.wav --output o.wav"),
        ("run denoise -i later.wav -o o.wav --strength 0.5", "run denoise -i later.wav -o o.wav --set strength=0.5"),
        ("help", "--help"),
        ("help run", "run --help"),
        ("version", "--version"),
    ],
)  # fmt: skip
def test_a_guess_is_corrected_in_one_go(typed, meant):
    assert corrected(typed) == meant
    assert corrected(meant) is None


@pytest.mark.parametrize(
    "typed",
    [
        "run denoise -i missing.wav -o out.wav",
        "run denoise missing.wav out.wav",
        "run denoise -i in.wav -o out.wav --colour red",
        "run denoise in.wav far.wav film.mp4",
        "run denoise -i in.wav -o out.wav 0.5",
        "run denoise -i in.wav 0.5",
        "run denoise in.wav out.wav --strength lots",
        "run denoise in.wav out.wav --set strength",
        "run denoise -i in.wav takes/1.wav -o clean/",
        "run speak -i missing.txt -o out.wav",
        "plan denoise --no-measure",
        "run denoise in.wav far.wav -o clean/ --force",
        "run denoise -i in.wav -o far.wav --no-force",
        "run copy -i takes -f flac -o clean",
        "run --bypass dereverb -i in.wav -o out.wav",
        "run copy -i in.wav -o out.wav --quiet",
        "run copy -i in.wav -o",
        "run copy -i missing.wav",
        "run cancel-echo -i in.wav",
        "run speak -i missing.md -o hi.wav",
        "run speak book.txt hi",
        "run captions in.wav book.txt",
        "frobnicate in.wav",
        "frobnicate",
    ],
)
def test_nothing_is_proposed_that_would_fail_too(typed):
    assert corrected(typed) is None


@pytest.mark.parametrize(
    "typed", [r"say it\'s $HOME -o hi.wav", 'run speak -i "it\'s $HOME" -o hi.wav']
)
def test_text_that_was_typed_is_piped_in_as_it_is(typed):
    echo, _, command = corrected(typed).partition(" | ")
    assert command == "hopline run speak -i - -o hi.wav"
    assert subprocess.check_output(echo, shell=True) == b"it's $HOME\n"


@pytest.mark.parametrize("text", ["I like the screen", "word " * 80 + "= x"])
def test_any_words_may_be_text(text):
    assert corrected(f"say {text} hi.wav") == f"echo '{text}' | hopline run speak -i - -o hi.wav"
    assert corrected(f"say '{text}' -o hi.wav") == corrected(f"say {text} hi.wav")
    assert corrected(f"say --text '{text}' -o hi.wav") is None


@pytest.mark.parametrize(
    "source",
    [
        r"rtsp://user:it\'s-secret@127.0.0.1/x",
        "-i rtsp:/user:secret@127.0.0.1/x",
        "-i https://127.0.0.1/x.mp3?token=secret",
        "-i input=rtsp://127.0.0.1/x?token=secret",
    ],
)
def test_a_proposal_repeats_no_url(source):
    assert "secret" not in (corrected(f"run encode {source}") or "")
    assert corrected("encode rtsp://a:secret@127.0.0.1/x") == "run encode -i URL -o live-encode.hop"


@pytest.mark.parametrize(("word", "kind"), [("in.wav", "recording"), ("net.py:Net", "model")])
def test_what_was_given_in_place_of_a_graph_is_named(word, kind):
    with pytest.raises(hopline.HoplineError, match=f"{word} is a {kind}, not a graph"):
        invoke("run", word)


def test_naming_a_graph_loads_no_media_library():
    program = "import sys; from hopline.tools.commands.options import load_graph; load_graph('gate', ()); print('av' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program]) == b"False\n"


def test_a_file_that_exists_is_never_proposed_as_the_output():
    assert corrected("denoise in.wav far.wav") == "run denoise -i in.wav -o in-denoise.wav"


@pytest.mark.parametrize(
    "typed",
    [
        "enhance in.wav --strength 0.5 --set link=false",
        "run denoise -i in.wav -o in-denoise.wav --rate 8000 --reconnect",
        "run in.wav --set strength 50% --cpu",
    ],
)
def test_the_proposed_command_works(typed):
    encode("in.wav", noise(4000), 16000)
    said = hopline_command(*shlex.split(typed), status=2).stderr
    program, *words = shlex.split(said.splitlines()[-1].removeprefix("Try:"))
    invoke(*words)
    assert program == "hopline" and decode("in-denoise.wav").shape == (1, 4000)


def test_another_word_for_a_graph_is_no_name_for_it():
    assert set(other_words.FOR_GRAPHS) <= set(reader.shipped())
    assert set(other_words.FOR_NODE_TYPES) <= set(registry.node_types())
    with pytest.raises(hopline.HoplineError, match="Did you mean 'captions'"):
        hopline.load("transcribe")


@pytest.mark.parametrize(
    ("node", "fix"),
    [
        ("{type: denoise}", "Write {type: graph, path: denoise}"),
        ("{type: gain, input: input}", "write `from:` in place of `input:`"),
        ("{type: mix, inputs: [input, input]}", "write `from:` in place of `inputs:`"),
        ("{type: graph, path: denoise, input: input}", "write `from:` in place of `input:`"),
        ("{type: gain, params: {db: -6}}", "Write db beside `type`"),
        ("gain", "expected level: {type: gain}"),
        ("{type:gain}", "Put a space after the colon"),
        ("{graph: denoise}", "Write {type: graph, path: denoise}"),
        ("{type: enhance}", "Write {type: graph, path: denoise}"),
        ("{type: video-denoise}", "Write {type: graph, path: video-denoise}"),
        ("{type: loudnes}", "Did you mean 'loudness'"),
        ("{type: normalize}", "Did you mean 'loudness'"),
        ("{type: resample, to: 8000}", "Did you mean 'rate'"),
        ("{type: mic}", "Did you mean 'audio_in'"),
        ("{type: volume}", "Did you mean 'gain'"),
        ("{type: gain, gain: 3}", "Did you mean 'db'"),
        ("{type: gain, to: output}", "those that its `from:` names"),
        ("{type: onnx, model: net.onnx}", "Did you mean 'path'"),
        ("{type: resample, sample_rate: 8000}", "Did you mean 'rate'"),
    ],
)
def test_a_guess_in_yaml_gets_what_to_write(node, fix, tmp_path):
    with pytest.raises(hopline.HoplineError) as caught:
        load(tmp_path, f"level: {node}")
    assert fix in str(caught.value)


@pytest.mark.parametrize(
    ("text", "fix"),
    [
        ("nodes: [{type: audio_in}]", "Write each as `input: {type: audio_in}`"),
        ("nodes: {a: {type: gain}}", "Add before it:  input: {type: audio_in}"),
        ("nodes: {a: {type: gain}}\nedges: []", "those that its `from:` names"),
    ],
)
def test_a_guess_at_the_file_s_form_gets_what_to_write(text, fix, tmp_path):
    (path := tmp_path / "graph.yaml").write_text(f"version: 1\n{text}")
    with pytest.raises(hopline.HoplineError) as caught:
        hopline.load(path)
    assert fix in str(caught.value)
