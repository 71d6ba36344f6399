"""The LADSPA plug-in, in our own small host and in real ones."""

import re
import subprocess

import numpy as np
import pytest

import hopline
from hopline.export import toolchain
from hopline.export.plugin_host import Plugin
from hopline.tools.bench import loopback
from hopline.tools.commands.demo import CLIP
from hopline.tools.recordings import read_mono

from support.commands import invoke
from support.exported import chunks
from support.graphs import graph_file, noise
from support.programs import ROOT, decode, encode, require
from support.streams import assert_close

SOUND = noise(2, 30011)


@pytest.fixture(scope="module")
def plugin_file(own):
    invoke("export", own.path, "--format", "ladspa", "-o", path := own.path.with_name("own.so"), *own.options)  # fmt: skip
    return path


def test_it_has_a_fixed_latency_for_any_blocks_and_starts_at_its_controls(own, plugin_file):
    with Plugin(plugin_file, own.rate) as plugin:
        assert plugin.descriptor.label.decode() == own.path.stem
        assert b"export format 1" in plugin.descriptor.copyright
        defaults = {name: control.value for name, control in plugin.controls.items()}
        assert defaults == pytest.approx({"gain": -7, "bypass": 0, "é.größe": 2.5, "latency": 0})
        for given, meant, blocks in [(-7, -7, [x for _, x in chunks(SOUND)]), (-1000, -120, [SOUND]), (np.nan, -120, [SOUND])]:  # fmt: skip
            plugin.controls["gain"].value = given
            plugin.activate()
            made = np.concatenate([plugin.run(block) for block in blocks], 1)
            latency = int(plugin.controls["latency"].value)
            wanted = hopline.load(own.path, gain=meant).process(SOUND, own.rate)
            assert not made[:, :latency].any()
            assert_close(made[:, latency:], wanted[:, :-latency])


SCALE = """
import hopline


class Scale(hopline.TensorNode):
    factor: hopline.Live[float] = 0.0003

    def build(self, inputs):
        return lambda x: 1000 * x * self.live("factor", x)
"""


def test_a_small_default_without_limits_survives_the_hosts_rounding(tmp_path):
    (tmp_path / "scale.py").write_text(SCALE)
    path = graph_file(tmp_path, "a: {type: 'scale.py:Scale'}", "by-scale.yaml")
    invoke("export", path, "-o", plugin := tmp_path / "a.so")
    for host in ("ffmpeg", "sox"):
        assert_hosted(host, plugin, "by-scale", hopline.load(path), SOUND[:1], 48000, tmp_path)


def hosts(plugin, label, source, target):
    """The commands that apply it with its default controls, and take its latency out."""
    require("ffmpeg", "sox")
    effect = f"ladspa=file={plugin}:plugin='{label}':latency=1"
    floats = ["-e", "floating-point", "-b", "32"]
    return {
        "ffmpeg": ["ffmpeg", "-y", "-i", source, "-af", effect, "-c:a", "pcm_f32le", target],
        "sox": ["sox", source, *floats, target, "ladspa", "-l", plugin, label],
    }


def assert_hosted(host, plugin, label, graph, x, rate, folder):
    source = encode(folder / "in.wav", x, rate, "-c:a", "pcm_f32le")
    subprocess.run(hosts(plugin, label, source, folder / "out.wav")[host], check=True, capture_output=True)  # fmt: skip
    # A plug-in is never told of the end, so its host goes on with silence.
    wanted = graph.process(np.pad(x, [(0, 0), (0, rate // 4)]), rate)[:, : x.shape[1]]
    assert_close(decode(folder / "out.wav", len(x)), wanted)


@pytest.mark.parametrize("host", ["ffmpeg", "sox"])
def test_a_real_host_gives_what_process_does(host, own, plugin_file, tmp_path):
    assert_hosted(host, plugin_file, own.path.stem, own.graph, SOUND, own.rate, tmp_path)


@pytest.mark.parametrize("host", ["ffmpeg", "sox"])
def test_a_host_at_another_rate_is_refused(host, own, plugin_file, tmp_path):
    source = encode(tmp_path / "in.wav", SOUND, 48000)
    command = hosts(plugin_file, own.path.stem, source, tmp_path / "out.wav")[host]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode > 0 and "for 44100 Hz, but its host runs at 48000 Hz" in done.stderr


def test_a_graph_that_changes_the_rate_is_no_plugin(tmp_path):
    path = graph_file(tmp_path, "a: {type: resample, rate: 16000}")
    with pytest.raises(hopline.HoplineError, match=r"at its input's rate.*\n.*--format c"):
        invoke("export", path, "-o", tmp_path / "a.so")
    assert [*tmp_path.iterdir()] == [path]


@pytest.mark.long
@pytest.mark.parametrize("rate", [16000, 48000])
def test_denoise_in_real_hosts(rate, tmp_path):
    invoke("export", "denoise", "-o", plugin := tmp_path / "denoise.so", "--rate", rate)
    for host in ("ffmpeg", "sox"):
        assert_hosted(host, plugin, "denoise", hopline.load("denoise"), SOUND[:1], rate, tmp_path)


@pytest.mark.long
def test_the_extra_links_where_the_system_has_no_compiler(tmp_path, monkeypatch):
    pytest.importorskip("ziglang")
    monkeypatch.setattr(toolchain, "_compiles_for", lambda command, target: False)
    invoke("export", graph_file(tmp_path, "a: {type: gain, db: -20}"), "-o", tmp_path / "a.so")
    with Plugin(tmp_path / "a.so", 48000) as plugin:
        assert_close(plugin.run(SOUND[:1]), 0.1 * SOUND[:1])


@pytest.mark.loopback
def test_the_manuals_lines_clean_the_microphone_of_a_real_sound_server(tmp_path):
    require("pulseaudio", "pactl")
    (tmp_path / ".ladspa").mkdir()
    invoke("export", "denoise", "-o", tmp_path / ".ladspa/denoise.so", "--no-check")
    lines = re.findall(r"^pactl .*", (ROOT / "docs/shipping.md").read_text(), re.MULTILINE)
    server = loopback.Loopback()

    def share_heard(signal):
        """Of its energy. A busy machine may drop some of it, but adds none."""
        with server.recording("clean_microphone") as heard, server.speaking(signal) as player:
            player.wait()
        return np.sum(heard[0] ** 2) / np.sum(signal**2)

    try:
        server.pactl("set-default-source", "mic")
        script = "\n".join(lines).replace("$HOME", str(tmp_path))
        subprocess.run(["sh", "-ec", script], env=server.environment, check=True)
        assert "Description: Clean microphone" in server.pactl("list", "sources")
        assert share_heard(noise(2 * loopback.RATE, level=0.03)) < 0.05
        assert share_heard(read_mono(CLIP, loopback.RATE)[: 3 * loopback.RATE]) > 0.3
    finally:
        server.close()
