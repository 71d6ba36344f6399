import h5py
import numpy as np

from hopline.models.spatial.sofa import direction_of

RATE = 48000


def write_sofa(path, form="spherical"):
    """A head that only delays and shades, measured every 30 degrees at 1.5 m."""
    elevations = [0] if form == "turning head" else [-30, 0, 30]
    places = np.array(
        [(azimuth, elevation, 1.5) for elevation in elevations for azimuth in range(0, 360, 30)],
        float,
    )
    toward, rate = direction_of(places[:, 0], places[:, 1]).T, 44100 if form == "44100" else RATE
    sides = toward[:, 1:2] * (1, -1)
    delays = (0.001 - 0.0003 * sides) * rate
    offsets = np.arange(128) - (20 if form == "delays" else delays[..., None])
    responses = np.sinc(offsets) * np.exp(-((offsets / 9) ** 2)) * (1 + 0.5 * sides[..., None])
    with h5py.File(path, "w") as file:
        file["Data.IR"], file["Data.SamplingRate"] = responses, [rate]
        file["Data.Delay"] = delays - 20 if form == "delays" else [[0, 0]]
        source, view = {
            "cartesian": (1.5 * toward, [[1, 0, 0]]),
            "turning head": ([[1.5, 0, 0]], toward * (1, -1, 1)),
        }.get(form, (places, [[1, 0, 0]]))
        file["SourcePosition"], file["ListenerView"] = source, view
        file["SourcePosition"].attrs["Type"] = np.bytes_(
            "spherical" if source is places else "cartesian"
        )
    return path
