import itertools
import textwrap

import numpy as np

import hopline


def graph_file(folder, nodes, name="graph.yaml", head=""):
    """`nodes` go between an input and an output, unless they bring their own."""
    lines = textwrap.dedent(nodes).strip().splitlines()
    lines = ["input: {type: audio_in}"] * ("_in" not in nodes) + lines
    lines += ["output: {type: audio_out}"] * ("_out" not in nodes)
    path = folder / name
    path.write_text(f"version: 1\n{head}nodes:\n" + "".join(f"  {line}\n" for line in lines))
    return path


def load(folder, nodes, head="", **settings):
    return hopline.load(graph_file(folder, nodes, head=head), **settings)


def fixed_denoiser():
    """For making test speech, which should not change whenever `denoise` gets a better model."""
    return hopline.load("denoise", model="denoise-16k", steps=1)


def noise(*shape, seed=0, level=0.1):
    return level * np.random.default_rng(seed).standard_normal(shape, np.float32)


def tone(hertz, rate, seconds=1.0, level=0.3):
    return (level * np.sin(2 * np.pi * hertz * np.arange(int(seconds * rate)) / rate)).astype("f")


def streamed(graph, x, rate, cuts=None, **options):
    from support.streams import random_cuts  # it imports torch, which some scripts do without

    bounds = random_cuts(x.shape[-1], 0) if cuts is None else [*cuts, x.shape[-1]]
    with graph.open(rate, 1 if x.ndim == 1 else len(x), **options) as stream:
        parts = [stream.push(x[..., a:b]) for a, b in itertools.pairwise(bounds)]
        return np.concatenate([*parts, stream.flush()], -1)


def decibels(x):
    return 10 * np.log10(np.mean(np.square(x, dtype=float)) + 1e-30)
