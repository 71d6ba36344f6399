import pytest

from hopline.media.targets import shown, shown_url


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("rtmp://example.com/live/SECRET", "rtmp://example.com"),
        ("rtsp://admin:p@SECRET@10.0.0.2:554/cam?token=SECRET#SECRET", "rtsp://10.0.0.2:554"),
        ("srt://[::1]:9000?passphrase=SECRET", "srt://[::1]:9000"),
        ("udp://@:5000", "udp://:5000"),
        ("icecast://source:SECRET@host/mount", "icecast://host"),
        ("rtsp://SECRET:12/SECRET@host/cam", "rtsp://…"),
        ("rtsp://admin:SECRET?x@host/cam", "rtsp://…"),
        ("rtsp://admin:SECRET", "rtsp://…"),
        ("rtmp://host SECRET", "rtmp://…"),
        ("rtmp://host/app?next=http://SECRET/", "rtmp://host"),
        ("rtmp:/host/live/SECRET", "rtmp:/host"),
        ("rtmp//host/live/SECRET", "rtmp//host"),
        ("main=rtmp://host/live/SECRET", "main=rtmp://host"),
        ("camera:rtsp://admin:SECRET@host/cam", "camera:rtsp://host"),
        ("takes/me@home #2.wav", "takes/me@home #2.wav"),
        ("mic:USB", "mic:USB"),
    ],
)
def test_only_the_scheme_host_and_port_of_a_url_are_shown(url, expected):
    assert shown(url) == expected


def test_a_url_needs_no_scheme_to_be_shortened():
    assert shown_url("me:SECRET@host:8000/stream?token=SECRET") == "host:8000"
