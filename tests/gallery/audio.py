"""Enhancers, vocoders, codecs, amplifiers and analysers."""

import functools
import json

import torch

from hopline.tools.bench.race import published

from gallery.cases import Case, entry, folder_of, speech, without_training_tools
from support.saved_models import PIPER_CUT, piper_voice, run_onnx, run_onnx_part
from support.streams import Net


@entry("DeepFilterNet3, the network", "`deepfilternet`")
def deepfilternet():
    without_training_tools(["df"])
    from df.config import config
    from df.deepfilternet3 import init_model

    # The published model's settings, where they differ from the package's defaults.
    network = {
        "conv_ch": 64, "conv_lookahead": 2, "df_num_layers": 2, "emb_num_layers": 3, "df_gru_skip": "groupedlinear",
        "df_pathway_kernel_size_t": 5, "linear_groups": 16, "enc_linear_groups": 32,
    }  # fmt: skip
    config.use_defaults()
    config.parser.read_dict({"df": {"df_lookahead": 2}, "deepfilternet": network})
    spectrum, bands = torch.randn(1, 1, 301, 481, 2), torch.randn(1, 1, 301, 32)
    inputs = (spectrum, bands, spectrum[..., :96, :].clone())
    return Case(init_model(), inputs, 32, 100, time_axis=2, output_axis=2, options={"output": 0})


@entry("Conv-TasNet, with cumulative norm", "`asteroid`")
def conv_tasnet():
    without_training_tools(
        ["asteroid", "asteroid.models", "asteroid.dsp"], ["soundfile", "asteroid.separate"]
    )
    from asteroid.models.conv_tasnet import ConvTasNet

    model = ConvTasNet(n_src=2, norm_type="cLN", causal=True)
    return Case(model, (speech(8000, 3),), 2048, 8000, options={"hop": 64})


@entry("Demucs, as published", "`denoiser`", is_refused=True)
def demucs():
    from denoiser.demucs import Demucs

    return Case(Demucs(hidden=48), (speech(16000, 2)[None],), 4096, 16000)


@entry("Demucs, with `normalize=False`", "`denoiser`")
def demucs_unnormalised():
    case = demucs()
    case.model.normalize = False
    return case


@entry("Vocos", "`vocos`")
def vocos():
    return Case(published.vocos(), (torch.randn(1, 100, 201),), 64, 24000 / 256)


@entry("Piper's `flow` and `dec`, cut from its ONNX file", "`rhasspy/piper-voices`", "published")
def piper():
    path = piper_voice()
    inputs = (torch.randn(1, 192, 173), torch.ones(1, 1, 173))

    def offline(_, *inputs):
        return run_onnx_part(path, PIPER_CUT, "output", *inputs)

    return Case(path, inputs, 64, 22050 / 256, options={"inputs": PIPER_CUT}, offline=offline)


@entry("RAVE v2, causal, without its filter bank", "`acids-rave`")
def rave():
    without_training_tools(["rave"], ["rave.core", "torchaudio.transforms"])
    import cached_conv
    from rave.blocks import EncoderV2, GeneratorV2

    cached_conv.get_padding = functools.partial(cached_conv.get_padding, mode="causal")
    sizes = {
        "data_size": 16,
        "capacity": 96,
        "ratios": [4, 4, 4, 2],
        "latent_size": 128,
        "kernel_size": 3,
    }
    sizes["dilations"] = [[1, 3, 9]] * 3 + [[1, 3]]
    model = Net(
        lambda encode, decode, bands: decode(encode(bands).chunk(2, 1)[0]),
        EncoderV2(**sizes, n_out=2),
        GeneratorV2(**sizes, amplitude_modulation=True),
    )
    return Case(model, (torch.randn(1, 16, 40 * 128),), 1024, 44100 / 16)


def _amplifier(model):
    return Case(model, (speech(48000, 1),), 4096, 48000, options={"hop": 64})


@entry("Neural Amp Modeler, WaveNet", "`neural-amp-modeler`")
def amplifier_wavenet():
    without_training_tools(["nam", "nam.models"], ["nam.data"])
    from nam.models.wavenet import WaveNet

    published = json.loads(
        (folder_of("nam") / "train/_resources/config_model_packed.json").read_text()
    )
    return _amplifier(
        WaveNet.init_from_config(published["net"]["config"]["submodels"][-1]["config"])
    )


@entry("Neural Amp Modeler, LSTM", "`neural-amp-modeler`")
def amplifier_lstm():
    without_training_tools(["nam", "nam.models"], ["nam.data"])
    from nam.models.recurrent import LSTM

    return _amplifier(LSTM(hidden_size=24))


@entry("Mimi", "`kyutai/mimi`", "published")
def mimi():
    from transformers import MimiModel

    model = MimiModel.from_pretrained("kyutai/mimi")
    return Case(model, (speech(24000, 3)[None],), 7680, 24000, options={"output": "audio_values"})


@entry("DAC, 16 kHz", "`transformers`")
def dac():
    from transformers import DacConfig, DacModel

    model = DacModel(
        DacConfig(sampling_rate=16000, downsampling_ratios=[2, 4, 5, 8], n_codebooks=12)
    )
    return Case(model, (speech(16000, 1)[None],), 3200, 16000, options={"output": "audio_values"})


@entry("SNAC, 24 kHz, with its noise fixed", "`snac`")
def snac():
    from snac import SNAC

    from hopline.compiler import verification

    model = SNAC(
        sampling_rate=24000, encoder_dim=48, encoder_rates=[2, 4, 8, 8], decoder_dim=1024,
        decoder_rates=[8, 8, 4, 2], attn_window_size=None, vq_strides=[4, 2, 1],
    )  # fmt: skip

    def with_the_streams_noise(stream, audio):
        return verification.offline(
            stream.compilation.analysis, [audio], stream.hop, substituted=True
        )[0]

    audio = speech(24000, 1)[None]
    return Case(model, (audio,), 4096, 24000, options={"output": 0}, offline=with_the_streams_noise)


@entry("CREPE, full", "`torchcrepe`", "published")
def crepe():
    without_training_tools(unused=["librosa", "resampy", "torchaudio"])
    from torchcrepe import Crepe

    model = Crepe("full")
    model.load_state_dict(torch.load(folder_of("torchcrepe") / "assets/full.pth", "cpu"))

    def each_window(_, audio):
        return torch.stack([model(window) for window in audio.unfold(-1, 1024, 160).unbind(-2)], -1)

    audio = speech(16000, 1.5)[:, 16000:]
    options = {"sliding": True, "hop": 160}
    return Case(model, (audio / audio.std(),), 1024, 16000, options=options, offline=each_window)


@entry("Silero VAD, from its ONNX file", "`silero-vad`", "published")
def silero_vad():
    path = folder_of("silero_vad") / "data/silero_vad_16k_sequence.onnx"
    inputs = (
        speech(16000, 4)[0].unfold(0, 576, 512),
        torch.zeros(1, 1, 128),
        torch.zeros(1, 1, 128),
    )
    return Case(
        path, inputs, 32, 16000 / 512, time_axis=0, static_inputs=2,
        options={"outputs": "speech_probs"}, offline=lambda _, *inputs: run_onnx(path, *inputs)[0],
    )  # fmt: skip


@entry("openWakeWord's embedding, from its ONNX file", "`openwakeword`", "published")
def openwakeword():
    folder = folder_of("openwakeword") / "resources/models"
    path = folder / "embedding_model.onnx"
    (decibels,) = run_onnx(folder / "melspectrogram.onnx", speech(16000, 4) * 32768)
    bands = torch.from_numpy(decibels / 10 + 2).reshape(1, -1, 32, 1)

    def each_window(_, bands):  # the file takes 76 frames, and openWakeWord moves them on by 8
        (embeddings,) = run_onnx(path, bands[0].unfold(0, 76, 8).permute(0, 3, 1, 2))
        return torch.from_numpy(embeddings).movedim(0, -1)[None]

    options = {"sliding": True, "hop": 8}
    return Case(path, (bands,), 76, 100, time_axis=1, options=options, offline=each_window)


@entry("Moonshine Streaming tiny, the encoder", "`transformers`")
def moonshine():
    from transformers.models.moonshine_streaming import modeling_moonshine_streaming as moonshine

    model = moonshine.MoonshineStreamingEncoder(moonshine.MoonshineStreamingEncoderConfig())
    audio = speech(16000, 3)[:, :48000]  # it takes only whole frames
    # Without a mask, it leaves out its sliding windows.
    inputs = (audio, torch.ones_like(audio, dtype=torch.int64))
    return Case(model, inputs, 3200, 16000, output_axis=1, options={"output": "last_hidden_state"})


@entry("Emformer, as in torchaudio's RNN-T", "`torchaudio`", is_refused=True)
def emformer(layers=20):
    without_training_tools(["torchaudio", "torchaudio.models"])
    from torchaudio.models.emformer import Emformer

    model = Emformer(
        512, 8, 2048, layers, 4, activation="gelu", left_context_length=30, right_context_length=1
    )
    inputs = (torch.randn(1, 81, 512), torch.tensor([81]))
    return Case(
        model, inputs, 33, 25, time_axis=1, output_axis=1, static_inputs=1, options={"output": 0}
    )


@entry("Emformer, 2 of its 20 layers, as a loop over its `infer`", "`torchaudio`")
def emformer_in_blocks():
    case = emformer(layers=2)  # its turns differ until its context is full, so it compiles slowly
    model, frames = case.model, case.inputs[0]

    def in_blocks(model, frames):
        states, outputs = None, []
        for block in frames.unfold(1, 5, 4).unbind(1):  # a segment, and its right context
            output, _, states = model.infer(block.mT, torch.tensor([5]), states)
            outputs.append(output)
        return torch.cat(outputs, 1)

    return Case(
        Net(in_blocks, model), (frames,), 33, 25, time_axis=1, output_axis=1,
        offline=lambda *_: model(*case.inputs)[0],
    )  # fmt: skip
