"""Chooses whether a run's frames stay in their planes. It is one choice for the whole graph."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from hopline.errors import HoplineError
from hopline.graph.definition import Definition
from hopline.graph.spec import Spec
from hopline.media.camera import Camera
from hopline.media.picture_decoder import PictureDecoder
from hopline.plan.bound import bind


def use_planes_if_possible(
    definition: Definition, sources: Mapping[str, Any], specs: Mapping[str, Spec]
) -> dict[str, Spec]:
    """Sets the inputs of pictures to give planes, and returns their new specs. Or it returns none.

    Nothing is ever converted on the way, so every input and every node must agree.
    """
    givers: dict[str, Camera | PictureDecoder] = {
        port: source if isinstance(source, Camera) else source.pictures
        for port, source in sources.items()
        if specs[port].kind == "video"
    }
    offered = {
        port: spec
        for port, giver in givers.items()
        if getattr(definition.nodes[port].node, "colour", None) != "rgb"
        if (spec := giver.spec_in_planes)
    }
    if not givers or len(offered) < len(givers):
        return {}
    try:
        bind(definition, {**specs, **offered})
    except HoplineError:  # if the graph has a mistake, planning it for the other form names that
        return {}
    for port, giver in givers.items():
        giver.spec = offered[port]
    return offered
