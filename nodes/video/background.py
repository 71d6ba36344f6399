"""The node that hides the room behind a person."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from PIL import Image, ImageColor, ImageOps
from pydantic import AfterValidator, Field, ValidationInfo

from hopline.errors import HoplineError
from hopline.files import digest
from hopline.graph import planes
from hopline.graph.node import Live, Mismatch, Specs, locate, require
from hopline.graph.roles import BlocksTransparency, HidesRoom, NeedsSameFrames
from hopline.graph.spec import RGB, Spec
from hopline.media.colours import recoloured_floats
from hopline.nodes.base import BuiltIn
from hopline.program.value import Array

if TYPE_CHECKING:
    from torch import Tensor


def _colour_or_file(given: str | Path, info: ValidationInfo) -> str | Path:
    if isinstance(given, str):
        try:
            ImageColor.getrgb(given)
        except ValueError:
            pass
        else:
            return given
    if not (path := locate(given, info)).is_file():
        raise ValueError(
            "there is no such file or colour. Name a picture, or write green or #204060"
        )
    return path


def _read_picture(path: Path, spec: Spec) -> Image.Image:
    """Upright, and scaled and cut so that it fills the frame as a player shows it."""
    width, height = spec.size
    shown = (max(round(width * spec.pixel_aspect), 1), height)
    try:
        with Image.open(path) as file:
            picture = ImageOps.exif_transpose(file)
            if picture.mode.startswith("I;16"):  # which `convert` would clip to white
                picture = picture.point(lambda level: level / 257)
            picture = picture.convert("RGBA")
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise HoplineError(
            f"cannot read the picture {path}: {error}\nGive a JPEG, PNG or WebP file."
        ) from None
    on_black = Image.alpha_composite(Image.new("RGBA", picture.size, "black"), picture)
    return ImageOps.fit(on_black.convert("RGB"), shown).resize(spec.size)


def _scenery(replace: str | Path, spec: Spec) -> tuple[Array, Array]:
    """Its luma and chroma, in the frames' colour. A plain colour is a single pixel."""
    is_file = isinstance(replace, Path)
    picture = (
        _read_picture(Path(replace), spec) if is_file else Image.new("RGB", (1, 1), str(replace))
    )
    rgb = np.asarray(picture, np.float32).transpose(2, 0, 1) / 255
    pixels = np.ascontiguousarray(recoloured_floats(rgb, RGB, spec.colour or RGB))
    chroma = pixels[1:]
    if is_file and spec.in_planes:
        chroma = chroma.reshape(2, picture.height // 2, 2, -1, 2).mean((2, 4))
    return pixels[:1], chroma


class Background(BuiltIn, BlocksTransparency, HidesRoom, NeedsSameFrames):
    """Blurs or replaces all but the person that `mask` shows.

    The mask is features of (1, height, width) at any size: 1 for the person, and 0 or NaN for the
    room. It is steadied in time and fitted to the picture's edges. Port `mask` gives the result.
    """

    input_ports = ("in", "mask")
    strength: Live[Annotated[float, Field(ge=0, le=2)]] = 1.0
    """The blur's width, in proportion to the frame. Below 1, more of the room can be made out, and
    a replacement lets the blur through. 0 changes nothing."""
    replace: Annotated[str | Path, AfterValidator(_colour_or_file)] | None = None
    """A picture's file, or a colour such as `green` or `"#204060"`, in place of the room."""
    refine: bool = True
    """Turn it off for a model whose matte is already steady and fine. That is then only scaled."""

    def takes_planes(self, inputs: Specs) -> bool:
        return True

    def output_specs(self, inputs: Specs) -> Specs:
        spec, mask = require(inputs, "in", "video"), inputs["mask"]
        is_one_plane = len(mask.shape) >= 2 and mask.shape[:-2] in ((), (1,))
        if mask.kind != "features" or not is_one_plane or mask.dtype == "complex64":
            fix = "Connect a `person_mask`, or a model that gives one channel for each pixel."
            raise Mismatch("mask", "features of (1, height, width)", mask.form, fix)
        if mask.rate != spec.rate:
            fix = "Make it from the same frames: an older mask would show the room."
            raise Mismatch("mask", "a mask for every frame", str(mask), fix)
        return {"out": spec, "mask": Spec("features", spec.rate, (1, *spec.size[::-1]))}

    def build(self, inputs: Specs) -> Callable[..., Any]:
        import torch

        from hopline.models.background.compositor import Frames, composite

        spec, scenery = inputs["in"], None
        if self.replace:
            scenery = Frames(*map(torch.from_numpy, _scenery(self.replace, spec)))

        def hide(frames: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
            given = Frames(*(x.movedim(-1, 0) for x in planes.split(frames, spec)))
            mask = (mask if mask.ndim == 4 else mask[None]).movedim(-1, 0).float()
            strength = self.live("strength", frames)
            made, opacity = composite(
                given, mask, strength, spec.colour == RGB, scenery, self.refine
            )
            luma, chroma, opacity = (x.movedim(0, -1) for x in (*made, opacity))
            return planes.joined(luma, chroma, spec), opacity

        return hide

    def fingerprint(self) -> str:
        return digest(self.replace) if isinstance(self.replace, Path) else ""
