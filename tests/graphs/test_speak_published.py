"""`speak` with the published voice that it takes by default."""

import numpy as np
import pytest

import hopline
from hopline.models.voice.config import model_file, read_config
from hopline.models.voice.phonemes import pronounce
from hopline.tools.bench.speak import SENTENCE
from hopline.tools.scoring.transcripts import Transcriber, word_errors

from support.programs import require
from support.voices import whole_sentence

pytestmark = pytest.mark.long
VOICE = "en_US-ljspeech-medium"
# Whisper writes numbers and titles in ways of its own, so these have none.
TEXT = """Thank you for calling. Your parcel left our warehouse this morning, and should
reach you before the weekend. Would you like me to send a message when it arrives?
The weather will stay cold and windy, with some rain in the west. Please remember
to close the windows! If you want to speak to a person, just say so, and I will
find someone who can help you. My brother keeps bees behind the old school."""


@pytest.fixture(autouse=True)
def voice():
    require("espeak-ng")
    try:
        return model_file(VOICE)
    except hopline.HoplineError as error:
        pytest.skip(str(error))


def test_without_noise_it_equals_onnx_runtimes_whole_sentence(voice):
    with hopline.load("speak", noise_scale=0, noise_w=0).open() as stream:
        pieces = [piece["speech"] for piece in stream.say(SENTENCE)]
    wanted = whole_sentence(voice, pronounce(SENTENCE, read_config(VOICE)).ids, 1)
    assert len(wanted) > 4.5 * 22050 and wanted.std() > 0.03 and len(pieces[0]) < 0.1 * 22050
    np.testing.assert_allclose(np.concatenate(pieces), wanted, atol=1e-4)


def test_whisper_reads_it_back_and_hears_words_at_their_times():
    spoken = hopline.load("speak").process(TEXT, 16000, threads=1)
    listen = Transcriber(language="en")
    errors, count = word_errors(TEXT, listen(spoken["speech"], 16000))
    print(f"{errors} errors in {count} words")
    assert count > 70 and errors < 0.1 * count
    words = spoken["words"][1].words[2:7]  # from the middle of a sentence
    part = spoken["speech"][round(words[0].start * 16000) : round(words[-1].end * 16000)]
    assert word_errors("left our warehouse this morning", listen(part, 16000))[0] <= 1
