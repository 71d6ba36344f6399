"""Causal video autoencoders. The layers have their full size, and the pictures are small."""

import torch

from gallery.cases import Case, entry
from support.streams import Net


def _frames(count):
    return torch.rand(1, 3, count, 32, 32) * 2 - 1


def _encoding(autoencoder):
    return Net(lambda model, frames: model.encode(frames).latent_dist.mode(), autoencoder)


@entry("Wan 2.1's VAE, the encoder, at 32×32", "`diffusers`")
def wan_encoder():
    from diffusers import AutoencoderKLWan

    return Case(_encoding(AutoencoderKLWan()), (_frames(25),), 9, 16, time_axis=2, output_axis=2)


@entry("Wan 2.1's VAE, the decoder, at 32×32", "`diffusers`")
def wan_decoder():
    from diffusers import AutoencoderKLWan

    model, latents = (
        Net(lambda model, z: model.decode(z).sample, AutoencoderKLWan()),
        torch.randn(1, 16, 7, 4, 4),
    )
    return Case(model, (latents,), 3, 4, time_axis=2, output_axis=2)


@entry("LTX-Video's VAE, the encoder, at 32×32", "`diffusers`")
def ltx_encoder():
    from diffusers.models.autoencoders.autoencoder_kl_ltx import LTXVideoEncoder3d

    return Case(LTXVideoEncoder3d(), (_frames(41),), 9, 24, time_axis=2, output_axis=2)
