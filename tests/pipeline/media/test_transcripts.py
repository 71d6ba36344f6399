"""Events written as subtitles, JSON and terminal lines."""

import dataclasses
import json

import pytest

from hopline import Event, Word
from hopline.events import event_steps
from hopline.media.timeline import Timed
from hopline.media.transcripts import TranscriptWriter, cues

from support.programs import ffmpeg

HOSTILE = "a --> b <i>c</i> {\\an8} &amp; \x1b[31m\n\n7\x9b"


def written(target, capsys=None):
    writer = TranscriptWriter(str(target))
    writer.write(
        Timed(
            "events",
            event_steps(
                1, [Event("partial", 1, 2, "so far"), Event("final", 3601, 3602.5, HOSTILE)]
            ),
            0,
        )
    )
    writer.finish()
    return capsys.readouterr().out if capsys else target.read_text("utf-8")


@pytest.mark.parametrize("suffix", ["srt", "vtt"])
def test_text_stays_text_in_subtitles(suffix, tmp_path):
    content = written(path := tmp_path / f"a.{suffix}")
    assert content.count("-->") == 1 and "\x1b" not in content and "so far" not in content
    (cue,) = [
        line
        for line in ffmpeg("-i", path, "-f", "ass", "-").decode().splitlines()
        if line.startswith("Dialogue")
    ]
    assert "1:00:01.00,1:00:02.50" in cue and "{\\i1}" not in cue and "{\\an8}" not in cue
    assert "a --> b <i>c</i>" in cue.replace("\u2060", "").replace("\\N", " ")


def test_text_stays_text_in_a_terminal_and_in_json(tmp_path, capsys):
    assert (
        written("terminal", capsys)
        == "01:00:01.00  01:00:02.50  a --> b <i>c</i> {\\an8} &amp; [31m 7\n"
    )
    lines = written(tmp_path / "a.jsonl").splitlines()
    assert [json.loads(line)["text"] for line in lines] == ["so far", HOSTILE] and "".join(
        lines
    ).isprintable()


def test_a_cue_lasts_until_the_next_one_is_said():
    words = tuple(Word(f"word{n:02}", n**2 / 10, n**2 / 10 + 0.1) for n in range(30))
    event = Event("final", 0, 90, " ".join(word.text for word in words), words=words)
    starts, ends, lines = zip(*cues(event), strict=True)
    times = {word.text: word.start for word in words}
    assert len(starts) > 2 and list(starts) == [times[pair[0].split()[0]] for pair in lines]
    assert ends == (*starts[1:], 90)
    # A text that a node has changed no longer fits its words.
    changed = dataclasses.replace(event, text=event.text.replace("word", "Begriff"))
    assert list(cues(changed)) == list(cues(dataclasses.replace(changed, words=None)))
