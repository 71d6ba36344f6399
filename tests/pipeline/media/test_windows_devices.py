"""The choice of device, on a stand-in for PortAudio that lists devices as Windows does."""

from unittest import mock

import pytest

from hopline.media import devices

SYSTEMS = [
    {"name": "MME", "default_input_device": 0},
    {"name": "Windows WASAPI", "default_input_device": 3},
]
NAMES = ["Microphone (USB Audio)", "Microphone Array (Realtek High "]
NAMES += ["Microphone Array (Realtek High Definition Audio)", "Microphone (USB Audio)"]


@pytest.fixture
def library(monkeypatch):
    library = mock.Mock(PortAudioError=OSError)
    library.default.hostapi = 0
    library.query_hostapis = lambda index=None: SYSTEMS if index is None else SYSTEMS[index]
    library.query_devices.return_value = [
        {"index": index, "name": name, "hostapi": index // 2, "max_input_channels": 2}
        | {"default_samplerate": 48000, "default_low_input_latency": 0.003}
        for index, name in enumerate(NAMES)
    ]
    library.InputStream.return_value.latency = 0.01
    monkeypatch.setattr(devices, "portaudio", lambda: library)
    return library


@pytest.mark.parametrize(
    ("name", "index"), [("", 3), ("usb", 3), ("Microphone (USB Audio)", 3), ("array", 2), ("0", 0)]
)
def test_wasapi_is_taken_unless_a_number_says_otherwise(name, index, library):
    assert devices.find(name, "input")["index"] == index


def test_wasapi_is_asked_to_convert_the_rate(library):
    devices.Microphone("mic", 16000).start(0.005)
    library.WasapiSettings.assert_called_once_with(auto_convert=True)
    assert library.InputStream.call_args.kwargs["extra_settings"] is library.WasapiSettings()
