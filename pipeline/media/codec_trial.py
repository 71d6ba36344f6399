"""Tries an output's lossy codec on an excerpt, to learn what a listener will get."""

from __future__ import annotations

import tempfile
from contextlib import closing
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from hopline.graph.spec import Spec
from hopline.media.containers import open_container
from hopline.media.formats import Destination
from hopline.media.reader import MediaReader
from hopline.media.sound_decoder import SoundDecoder
from hopline.media.sound_encoder import SoundEncoder
from hopline.media.timeline import Timed
from hopline.program.value import Array


@dataclass(frozen=True)
class CodecTrial:
    """The arguments of an output's `SoundEncoder`, from which a second one like it is made."""

    to: Destination
    spec: Spec
    like: SoundDecoder | None

    def decoded(self, samples: Array) -> tuple[Array, Spec]:
        """The samples after encoding and decoding, and their spec, whose rate may be another."""
        with tempfile.TemporaryDirectory() as folder:
            path = f"{folder}/excerpt"
            with open_container(f"file:{path}", "w", format=self.to.form.container) as container:
                encoder = SoundEncoder(container, self.to, self.spec, self.like)
                container.mux(encoder.encode(Timed("audio", samples, Fraction(0))))
                container.mux(encoder.flush())
            with closing(MediaReader(path)) as reader:
                spec = reader.decode_sound()
                return np.concatenate([item.data for item in reader.items()], 1), spec
