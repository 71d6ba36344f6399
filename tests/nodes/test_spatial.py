import json
import random

import h5py
import numpy as np
import pytest
from scipy.signal import fftconvolve
from scipy.spatial.transform import Rotation

import hopline
from hopline.models import poses
from hopline.models.spatial.sofa import HeadResponses, direction_of
from hopline.models.spatial.trajectory import Trajectory
from hopline.testing import check
from hopline.tools.scoring.binaural import level_difference, time_difference

from support.graphs import decibels, load, noise, streamed, tone
from support.programs import DATA, needs_data
from support.sofa import RATE, write_sofa
from support.streams import assert_close

PATH = "time,azimuth,distance,listener_yaw\n0,350,1.5,0\n1.5,10.5,2,-45\n"


@pytest.fixture
def sofa(tmp_path):
    return str(write_sofa(tmp_path / "head.sofa"))


def placed(sofa, x, rate=RATE, **settings):
    return hopline.load("hrtf", sofa=sofa, **settings).process(x, rate)


def test_a_measured_direction_gives_exactly_its_convolution(sofa):
    with h5py.File(sofa) as file:
        (azimuth, elevation, radius), response = file["SourcePosition"][17], file["Data.IR"][17]
    x, place = noise(3001), {"azimuth": azimuth, "elevation": elevation}
    wanted = fftconvolve(x[None], response)[:, :3001]
    assert_close(placed(sofa, x, **place, **{"ears.distance": False}), wanted)
    far = placed(sofa, x, **place, distance=343 * 500 / RATE)
    assert_close(far[:, 500:], wanted[:, :-500] * radius * RATE / (343 * 500), 1e-3)


def test_between_measurements_the_delay_moves_and_no_comb_appears(sofa):
    click = np.zeros(1000, "f")
    click[0] = 1
    near, between, far = (placed(sofa, click, azimuth=azimuth) for azimuth in (30, 45, 60))
    assert time_difference(near) + 30 < time_difference(between) < time_difference(far) - 30
    gains = abs(np.fft.rfft(between))[:, 5:300]
    assert (gains.min(1) > 0.8 * gains.max(1)).all()


def test_motion_makes_no_clicks_and_streams_exactly(sofa):
    graph = hopline.load("hrtf", sofa=sofa, orbit=360, elevation=10)
    y = streamed(graph, tone(500, RATE), RATE)[:, 4800:-4800]
    spectrum = abs(np.fft.rfft(y * np.hanning(y.shape[1])))
    assert decibels(spectrum[:, 2400:]) < decibels(spectrum[:, :2400]) - 60
    assert level_difference(y[:, :14400]) > 3 > -3 > level_difference(y[:, -14400:])
    assert "within" in check(graph)["offline"]


def test_a_source_that_approaches_rises_in_pitch(sofa, tmp_path):
    (path := tmp_path / "pass.csv").write_text("time,x\n0,70\n2,1.4\n")
    y = placed(sofa, tone(1000, RATE, 2), trajectory=path)[0, RATE:]
    assert abs(np.fft.rfft(y * np.hanning(RATE))).argmax() == pytest.approx(1100, abs=2)


def test_a_moving_stream_is_saved_in_mid_turn(sofa):
    graph, x = hopline.load("hrtf", sofa=sofa, orbit=90), noise(4000)
    with graph.open(RATE) as first, graph.open(RATE) as second:
        first.set("azimuth", 80)
        first.push(x[:1001])
        second.load_state(first.save_state())
        assert_close(second.push(x), first.push(x))


@pytest.mark.parametrize("form", ["cartesian", "turning head", "delays", "44100"])
def test_other_ways_to_write_a_sofa_file_sound_the_same(form, sofa, tmp_path):
    x = tone(700, RATE, 0.2)
    wanted, found = (
        placed(str(path), x, azimuth=60)[:, 2000:]
        for path in (sofa, write_sofa(tmp_path / "b.sofa", form))
    )
    assert_close(found, wanted, 0.03)


def test_what_is_no_sofa_file_is_refused(tmp_path):
    (text := tmp_path / "text.sofa").write_text("hello")
    for given, words in (
        (text, "cannot be read"),
        (tmp_path / "none.sofa", "does not exist"),
        (None, "the setting sofa="),
    ):
        with pytest.raises(hopline.HoplineError, match=words):
            hopline.load("hrtf", sofa=given).plan()


@needs_data
@pytest.mark.parametrize("name", ["listen-1002", "mit-kemar", "surrey-room-a-16k"])
def test_measured_sets_put_left_on_the_left(name):
    left, right = (
        placed(str(DATA / f"hrtf/{name}.sofa"), noise(12000), azimuth=x) for x in (62, -62)
    )
    if name.startswith("surrey"):  # its own azimuths run clockwise, against the standard
        left, right = right, left
    assert level_difference(left) > 3 > -3 > level_difference(right)
    assert time_difference(left) > 350 > -350 > time_difference(right)


@needs_data
def test_a_blend_comes_close_to_a_measurement_that_was_left_out():
    heads = HeadResponses.read(DATA / "hrtf/mit-kemar.sofa", RATE)
    index = int((heads.directions @ direction_of(50, 10)).argmax())
    blend = heads.only(np.arange(len(heads.directions)) != index).toward(heads.directions[index])
    assert abs(level_difference(blend) - level_difference(heads.responses[index])) < 1


def test_turns_agree_with_scipy(tmp_path):
    (path := tmp_path / "a.csv").write_text(
        "t,x,y,z,listener_x,listener_yaw,listener_pitch,listener_roll\n0,1,2,3,-1,40,25,-70\n"
    )
    direction, distance, _ = poses.relative(Trajectory.read(path).at(np.zeros(1)))
    head = Rotation.from_euler("ZYX", [40, -25, -70], degrees=True)  # pitch is upwards
    assert_close(np.ravel(direction) * distance, head.inv().apply([2, 2, 3]))


def read(tmp_path, content):
    name = "path.json" if content[:1] in ("[", "{") else "path.csv"
    (path := tmp_path / name).write_bytes(
        content if isinstance(content, bytes) else content.encode()
    )
    return Trajectory.read(path).at(np.linspace(-1, 2, 13))


@pytest.mark.parametrize(
    "content",
    [
        PATH.replace("\n", "\r\n").encode("utf-8-sig"),
        PATH.replace(",", "\t").encode("utf-16"),
        PATH.replace(",", ";").replace(".", ","),
        "My walk, take 2\n\n" + PATH.replace("\n", ",\n,,,\n") + "# the end\n",
        PATH.replace(",", ", ").upper(),
        "```csv\n" + PATH.replace("\n", ",\n").replace("yaw,", "yaw,elevation") + "```\n",
        ',Note,time,azimuth,distance,listener_yaw,Note\n1,"Tür,\noffen",0,350,1.5,0\n#2,,1.5,10.5,2,-45,a\n'.encode(
            "cp1252"
        ),
        '"Time (ms)","Source Azimuth [deg]",Distance (cm),Listener Yaw\n0,-10,150,0\n1.5e3,"10,5",200,−45',
        json.dumps(
            [
                {"time": 0, "azimuth": 350, "distance": 1.5, "listener_yaw": 0, "take": [1]},
                {"time": 1.5, "azimuth": 10.5, "distance": 2, "listener_yaw": -45},
            ]
        ),
    ],
    ids=[
        "Windows",
        "UTF-16 tabs",
        "decimal commas",
        "title and blanks",
        "capitals",
        "fenced, with an empty column",
        "other columns",
        "units",
        "JSON",
    ],
)
def test_pose_files_as_people_write_them(content, tmp_path):
    wanted = read(tmp_path, PATH)
    assert (wanted[0] > 1.4).all()  # from 350 to 10 degrees is the short way round
    np.testing.assert_allclose(read(tmp_path, content), wanted, atol=1e-9)


@pytest.mark.parametrize(
    ("content", "seconds"),
    [
        ("time;x\n1,500;2", 1.5),
        ("time\tx\n1,500\t0,25", 1.5),
        ("time,x\n1.500,2", 1.5),
        ("time;x\n1.500;0.000", 1.5),
        ('time,x\n"1,500.5",2', 1500.5),
        ("time;x\n1.500,5;2", 1500.5),
        ("time;x\n1\N{NO-BREAK SPACE}500;2", 1500),
    ],
)
def test_a_number_s_marks_are_read_as_the_file_uses_them(content, seconds, tmp_path):
    (path := tmp_path / "path.csv").write_text(content, "utf-8")
    assert Trajectory.read(path).columns["time"] == [seconds]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("time,azimut\n0,1", "path.csv:2.*\nDid you mean 'azimuth'"),
        ("time,x,Head Yaw\n0,1,2", "no column 'Head Yaw'"),
        ("time,azimuth,elev\n0,1,2", "no column 'elev'"),
        ("time,x,note\n0,1,\n1,500,2,", "path.csv:3.*4 values for 3"),
        ("time,x,note\n0,1\n1,500,2", "path.csv:3.*another row has fewer"),
        ('time,x,note\n0,1,"open\n1,2,b', "Check its quotes"),
        ('time (ms),x\n0,1\n"1,500",2', "path.csv:3: time is '1,500', which is ambiguous"),
        ("time\tx\n0\t1\n1,500\t2", "ambiguous"),
        ("time;x\n0;0.5\n1,500;2", "ambiguous"),
        ("time (ms);x\n0;0,5\n1.500;2", "ambiguous"),
        ('[{"time": "1,500", "x": 1}]', "ambiguous"),
        ("time,x\n0,1,5", "path.csv:2.*3 values for 2"),
        ("time,x\n0,1\n0,2", "path.csv:3: the time does not rise"),
        ("time,x\n0,nan", "x is 'nan'"),
        ("time,x,X\n0,1,1", "comes twice"),
        ("time,x,azimuth\n0,1,1", "both x, y, z and angles"),
        ("time,qx\n0,1", "Give all of qx, qy, qz, qw"),
        ("time,x (ft)\n0,1", "no unit 'ft'"),
        ("0,1,2", "no row of headings"),
        ("time,x\n", "holds no poses"),
        ("time,x\n# a remark\n#VALUE!,1", "csv:3: time is '#VALUE!'"),
        ('{"time": 0}', "not a list of poses"),
    ],
)
def test_mistakes_in_a_pose_file_are_named(content, words, tmp_path):
    with pytest.raises(hopline.HoplineError, match=words):
        read(tmp_path, content)


def test_a_damaged_pose_file_is_read_or_refused(tmp_path):
    rng, read_count = random.Random(0), 0
    for turn in range(600):
        text = list(PATH if turn % 2 else '[{"time": 0, "x": 1}, {"time": 1, "x": 2}]')
        for _ in range(rng.randint(1, 3)):
            text[rng.randrange(len(text))] = rng.choice(
                [*'0,;.\n"[{}()e-\0\t', "", "1e999", "null"]
            )
        try:
            assert np.isfinite(read(tmp_path, "".join(text))).all()
            read_count += 1
        except hopline.HoplineError as error:
            assert str(tmp_path / "path.") in str(error)
    assert 5 < read_count < 500


def test_stereo_or_the_wrong_clock_is_refused(tmp_path):
    with pytest.raises(hopline.HoplineError, match="type: downmix"):
        load(tmp_path, "p: {type: pose}\nd: {type: distance, from: [input, p]}").plan(channels=2)
    with pytest.raises(hopline.HoplineError, match="a pose for each step"):
        load(
            tmp_path, "s: {type: stft}\np: {type: pose}\nd: {type: distance, from: [input, p]}"
        ).plan()
