import os
import random
import subprocess
import warnings
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch

import hopline
from hopline.files import digest
from hopline.media.bitstream import BitstreamReader, BitstreamWriter
from hopline.media.timeline import Timed
from hopline.models import hub, storage
from hopline.models.header import shipped_models
from hopline.models.speech.codec import _MAKE_UP
from hopline.nodes.speech.codec import describe
from hopline.tools import scoring
from hopline.tools.commands.demo import CLIP
from hopline.tools.recordings import read_mono
from hopline.tools.scoring.measures import si_sdr

from support.graphs import decibels, fixed_denoiser, streamed
from support.programs import HOPLINE, decode, encode, hopline_command, needs_data
from support.published import encodec, mimi
from support.streams import assert_close
from support.video import run, tracks

GOLDEN = Path(__file__).with_name("tokens-1.hop")


@pytest.fixture(scope="module")
def speech():
    return fixed_denoiser().process(read_mono(CLIP, 16000)[4000:52123], 16000)


@pytest.fixture
def stream_file(speech, tmp_path):
    return run(
        "encode",
        encode(tmp_path / "speech.wav", speech, 16000, "-c:a", "pcm_f32le"),
        tmp_path / "speech.hop",
    )


def tokens_of(path):
    with closing(BitstreamReader(str(path))) as reader:
        return np.concatenate(
            [np.zeros((*reader.spec.shape, 0), int), *(item.data for item in reader.items())], -1
        )


def envelope(x):
    return np.log(np.square(x[: len(x) // 512 * 512]).reshape(-1, 512).mean(1) + 1e-6)


def test_the_stream_gives_the_offline_models_tokens_and_spectra(speech):
    model = storage.load(shipped_models()["codec"])
    tokens = streamed(hopline.load("encode"), speech, 16000)
    with torch.no_grad():
        wanted = model.encode(model.mel.stft(torch.tensor(speech)[None]))[0].T.numpy()
        sound = model.decode(torch.tensor(tokens).T[None])[0].numpy()
    assert (tokens[6:] == -1).all()
    assert np.mean(tokens[:6] == wanted[:6, : tokens.shape[1]]) > 0.98  # near-ties may flip
    # Rounding changes the phase that the vocoder settles on, and hardly the spectrum.
    decoded = hopline.load("decode").process(tokens, 16000)
    assert abs(envelope(decoded) - envelope(sound)).mean() < 0.1


@pytest.mark.parametrize(
    ("rate", "denoise", "latency_ms"),
    [
        (16000, False, 32),
        pytest.param(16000, True, 32, marks=pytest.mark.long),
        pytest.param(48000, False, 35.75, marks=pytest.mark.long),
    ],
)
def test_its_latency_with_and_without_denoising(rate, denoise, latency_ms):
    plan = hopline.load("codec", denoise=denoise).plan(rate)
    assert plan["latency_ms"]["algorithmic"] == latency_ms


@pytest.mark.long
def test_denoising_in_the_same_pass_takes_the_noise():
    def coded(denoise):
        tokens = streamed(hopline.load("encode", denoise=denoise), noisy, 16000)
        return hopline.load("decode").process(tokens, 16000)

    noisy = read_mono(CLIP, 16000)[:24000]
    plain, cleaned = coded(denoise=False), coded(denoise=True)
    assert decibels(cleaned[1600:5600]) < decibels(plain[1600:5600]) - 15
    assert decibels(cleaned) > decibels(plain) - 4


def test_the_rate_changes_while_it_runs(speech):
    with hopline.load("encode").open(16000) as stream:
        low = stream.push(speech[:8000])
        stream.set("kbps", 12)
        high = stream.push(speech[8000:16000])[:, 4:]
    assert set((low >= 0).sum(0)) == {6} and set((high >= 0).sum(0)) == {24}
    with pytest.raises(hopline.HoplineError, match="Give 3 to 12"):
        hopline.load("encode", kbps=20).plan()


def test_a_file_holds_its_rate_and_gives_back_the_length(speech, stream_file, tmp_path):
    assert 3000 < (stream_file.stat().st_size - 160) * 8 / (len(speech) / 16000) < 3250
    assert (
        np.mean(tokens_of(stream_file)[0] == hopline.load("encode").process(speech, 16000)) > 0.99
    )
    back = decode(run("decode", stream_file, tmp_path / "back.wav"))[0]
    assert len(back) == len(speech) and np.corrcoef(envelope(back), envelope(speech))[0, 1] > 0.97


@pytest.mark.long
def test_a_file_keeps_the_channel_layout(speech, tmp_path):
    layout = ("-af", "channelmap=channel_layout=2.1")
    source = encode(tmp_path / "a.wav", np.tile(speech[:4000], (3, 1)), 16000, *layout)
    back = run("decode", run("encode", source, tmp_path / "a.hop"), tmp_path / "b.wav")
    assert tracks(back)[0]["channel_layout"] == "2.1"


@pytest.mark.long
def test_it_goes_through_a_pipe(stream_file, speech, tmp_path):
    with subprocess.Popen(
        [*HOPLINE, "run", "encode", "-i", tmp_path / "speech.wav", "-o", "-"],
        stdout=subprocess.PIPE,
    ) as sender:
        hopline_command(
            "run", "decode", "-i", "-", "-o", tmp_path / "back.wav", stdin=sender.stdout
        )
    assert len(decode(tmp_path / "back.wav")[0]) == len(speech)


def test_format_1_still_opens():
    tokens = np.arange(2 * 3 * 30).reshape(2, 3, 30) * 11 % 2048
    tokens[:, 2, 7:12] = -1
    assert np.array_equal(tokens_of(GOLDEN), tokens)


def test_a_cut_file_gives_what_it_has(stream_file, tmp_path):
    whole = tokens_of(stream_file)
    stream_file.write_bytes(stream_file.read_bytes()[:700])
    with pytest.warns(hopline.HoplineWarning, match="is cut off at 1.20 s"):
        assert np.array_equal(tokens_of(stream_file), whole[..., :75])
        assert decode(run("decode", stream_file, tmp_path / "back.wav")).shape == (1, 75 * 256)


def test_a_damaged_packet_is_lost_and_the_rest_keep_their_time(stream_file):
    whole, content = tokens_of(stream_file), bytearray(stream_file.read_bytes())
    del content[500:520]
    stream_file.write_bytes(content)
    whole[..., 50:75] = -1
    with pytest.warns(hopline.HoplineWarning, match="lost 0.40 s, first at 0.80 s"):
        assert np.array_equal(tokens_of(stream_file), whole)


def test_a_short_loss_is_bridged_and_a_long_one_fades(speech):
    """It checks one frame, so its tokens are kept free of the encoder's make-up gain."""
    tokens = hopline.load("encode").process(speech / _MAKE_UP, 16000)
    decoder = hopline.load("decode")
    whole = decoder.process(tokens, 16000)
    at = int(np.convolve(np.square(speech[:20000:256]), np.ones(6), "valid").argmax()) + 2
    tokens[:, at : at + 2] = tokens[:, 100:150] = -1
    heard = decoder.process(tokens, 16000)
    assert abs(decibels(heard[at * 256 :][:256]) - decibels(whole[at * 256 :][:256])) < 6
    assert decibels(heard[135 * 256 : 148 * 256]) < -75
    assert abs(envelope(heard[170 * 256 :]) - envelope(whole[170 * 256 :])).mean() < 0.3


def test_any_damage_is_survived_or_refused(stream_file):
    rng, content, read = random.Random(0), stream_file.read_bytes(), 0
    for _ in range(300):
        damaged = bytearray(content)
        for _ in range(rng.randint(1, 4)):
            at = rng.randrange(len(damaged))
            damaged[at : at + rng.randint(0, 9)] = rng.choice([b"\xa7" * 5, rng.randbytes(3), b""])
        stream_file.write_bytes(damaged)
        try:
            with warnings.catch_warnings(action="ignore"):
                read += tokens_of(stream_file).max(initial=0) < 256
        except hopline.HoplineError as error:
            assert "speech.hop" in str(error)
    assert 150 < read < 300


def test_another_models_stream_or_a_newer_format_is_refused(stream_file, tmp_path):
    with pytest.raises(hopline.HoplineError, match="the setting model=example"):
        run("decode", GOLDEN, tmp_path / "a.wav")
    stream_file.write_bytes(b"HOPL\x02" + stream_file.read_bytes()[5:])
    with pytest.raises(hopline.HoplineError, match="Upgrade Hopline"):
        run("decode", stream_file, tmp_path / "a.wav")


@pytest.mark.parametrize("kind", ["encodec", pytest.param("mimi", marks=pytest.mark.long)])
def test_published_codecs_stream_from_their_own_classes(kind, tmp_path):
    """With random weights, saved as the hub keeps them."""
    model = (
        encodec(pad_mode="constant", target_bandwidths=[1.5])
        if kind == "encodec"
        else mimi(sliding_window=20)
    )
    model.save_pretrained(folder := tmp_path / kind)
    x = np.random.default_rng(0).standard_normal(30 * 1920, np.float32)
    encoder = hopline.load("encode", kbps={"encodec": 1.5, "mimi": 0.25}[kind], model=str(folder))
    tokens = streamed(encoder, x, 24000)
    with torch.no_grad():
        wanted = model.encode(torch.tensor(x)[None, None]).audio_codes.squeeze()
        codes = torch.tensor(tokens[:3])[None]
        sound = model.decode(codes[None], [None]) if kind == "encodec" else model.decode(codes)
    assert len(np.unique(tokens)) > 5 and np.mean(tokens == wanted.numpy()) > 0.98
    tokens[3:] = -1
    decoder = hopline.load("decode", model=str(folder))
    assert_close(decoder.process(tokens, 24000), sound.audio_values.ravel(), 1e-3)
    tokens[:, 10:] = -1
    faded = decoder.process(tokens, 24000)
    assert si_sdr(sound.audio_values.ravel().numpy()[:3000], faded[:3000]) > 40
    assert decibels(faded[-500:]) < decibels(faded[:3000]) - 40


@pytest.mark.long
def test_a_file_still_decodes_after_its_model_has_changed_on_the_hub(tmp_path, monkeypatch):
    """The hub's cache holds two commits, each with other weights, and `main` moves on."""
    root, old, new = tmp_path / "models--our--codec", "a" * 40, "b" * 40
    for commit, size in ((old, "1GB"), (new, "20KB")):
        model = encodec(pad_mode="constant", target_bandwidths=[1.5])
        model.save_pretrained(root / "snapshots" / commit, max_shard_size=size)
    (root / "refs").mkdir()
    (root / "refs/main").write_text(old)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))

    def stored(name, spec):
        writer = BitstreamWriter(str(tmp_path / name), spec)
        writer.write(
            Timed("tokens", np.arange(spec.shape[1] * 20).reshape(*spec.shape, 20) % 32, 0)
        )
        writer.finish()
        return tmp_path / name

    def decoded(path):
        return np.load(
            run(hopline.load("decode", model="our/codec"), path, tmp_path / "a.npy", force=True)
        )

    spec = describe("our/codec").tokens(1)
    assert spec.codebooks.model == f"our/codec@{old}"
    wanted = decoded(with_commit := stored("new.hop", spec))
    (root / "refs/main").write_text(new)
    assert describe("our/codec").books.digest != spec.codebooks.digest
    assert wanted.any() and np.array_equal(decoded(with_commit), wanted)

    # The first release stored the bare name, and the digest of the one file of weights.
    weights = digest(root / "snapshots" / old / "model.safetensors")[:16]
    bare = stored(
        "old.hop", spec.but(codebooks=spec.codebooks._replace(model="our/codec", digest=weights))
    )
    with pytest.raises(hopline.HoplineError, match="the setting model=our/codec@REVISION"):
        decoded(bare)
    monkeypatch.setitem(hub.PINNED_REVISIONS, "our/codec", old)
    assert np.array_equal(decoded(bare), wanted)


def test_a_model_that_cannot_be_fetched_is_explained(tmp_path):
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path)}
    said = hopline_command(
        "plan", "codec", "--set", "model=kyutai/mimi", status=2, env=offline
    ).stderr
    assert "cannot fetch kyutai/mimi" in said and "give a folder" in said


@needs_data
@pytest.mark.long
def test_at_3_kbps_it_beats_opus_at_6_and_gets_better_with_the_rate(some_speech):
    def pesq_at(kbps):
        cases = scoring.cases(hopline.load("codec", kbps=kbps), some_speech)
        return scoring.means(list(cases))["output"]["pesq"]

    assert 2.12 < pesq_at(3) < pesq_at(6) < pesq_at(12)
