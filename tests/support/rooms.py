"""Made-up pictures for `blur`: a red disc for the person, before a wall of text."""

import numpy as np
from PIL import Image, ImageDraw, ImageFont


def wall(width, height, words="PIN 4711 secret ", letter_share=0.1):
    """RGB bytes. The letters' size is a share of the shorter side."""
    size = max(letter_share * min(width, height), 4)
    picture = Image.new("RGB", (width, height), (200, 210, 220))
    lines = "\n".join([words * 12] * int(height / size + 1))
    ImageDraw.Draw(picture).text((0, 0), lines, (20, 30, 40), ImageFont.load_default(size))
    return np.asarray(picture)


def disc(width, height, across=0.5, radius=0.3):
    """Its opacity. `across` is a share of the width, and `radius` one of the shorter side."""
    y, x = np.mgrid[:height, :width] + 0.5
    distance = np.hypot(x - across * width, y - height / 2)
    return (radius * min(width, height) - distance + 0.5).clip(0, 1).astype(np.float32)


def in_front(opacity, room):
    """The person has stripes, which show whether they stay sharp."""
    stripes = np.arange(opacity.shape[-1])[:, None] % 2 * 30
    share = opacity[..., None]
    return np.rint(share * (stripes + np.array([190, 40, 30])) + (1 - share) * room).astype("u1")


def detail(frames):
    """How much each pixel differs from its neighbours, in levels of green."""
    green = frames[..., 1].astype(np.float32)
    return sum(abs(np.gradient(np.gradient(green, axis=a), axis=a)) for a in (-1, -2))
