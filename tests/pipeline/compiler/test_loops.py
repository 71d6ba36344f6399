"""Python loops over time, in the spellings that people use."""

import collections

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hopline

from support.streams import Net, assert_close, assert_streams, every_backend, run_chunked

pytestmark = pytest.mark.usefixtures("short_loop_searches")


def over_unbind(x):
    h, out = torch.zeros_like(x[..., 0]), []
    for frame in x.unbind(-1):
        h = torch.tanh(0.5 * h + frame)
        out.append(h)
    return torch.stack(out, -1)


def from_the_first_step(x):
    out = [x[..., 0]]
    for t in range(1, x.shape[-1]):
        out.append(0.9 * out[-1] + 0.1 * x[..., t])
    return torch.stack(out, -1)


def from_no_state(x):
    h = out = None
    for t in range(x.shape[-1]):
        frame = x[..., t : t + 1]
        h = frame.cos() if h is None else (h + frame).tanh()
        out = h if out is None else torch.cat([out, h], -1)
    return out


def into_a_buffer(x):
    y, h = torch.empty_like(x), x.new_ones(x.shape[:2])
    for t in range(x.shape[-1]):
        h = 0.8 * h + x[..., t]
        y[..., t] = h
    return y


def reading_its_buffer(x):
    y = torch.zeros_like(x)
    for t in range(2, x.shape[-1]):
        y[..., t] = x[..., t] - x[..., t - 1] + 0.5 * y[..., t - 1] - 0.2 * y[..., t - 2]
    return y


def in_place(x):
    y = x.clone()
    for t in range(1, x.shape[-1]):
        y[..., t] += 0.7 * y[..., t - 1]
    return y


def with_a_delay_line(x):
    line, out = collections.deque([x.new_zeros(x.shape[:2])] * 3, 3), []
    for frame in x.unbind(-1):
        line.append(frame + 0.5 * line[0])
        out.append(line[-1])
    return torch.stack(out, -1)


def looking_ahead(x):
    h, out = x.new_zeros(x.shape[:2]), []
    for t in range(x.shape[-1] - 2):
        h = 0.5 * h + x[..., t].sin() * x[..., t + 2]
        out.append(h)
    return torch.stack(out, -1)


def with_its_first_state(x):
    out = [x.new_ones(x.shape[:2])]
    for frame in x.unbind(-1):
        out.append(0.5 * out[-1] + frame)
    return torch.stack(out, -1)


def keeping_the_first_step(x):
    frames = x.unbind(-1)
    return torch.stack([frame - frames[0] for frame in frames], -1) + 1


def by_position(x):
    counts, mean, out = torch.arange(1.0, x.shape[-1] + 1), x.new_zeros(x.shape[:2]), []
    for t in range(x.shape[-1]):
        mean = mean + (x[..., t] - mean) / counts[t]
        out.append(mean)
    return torch.stack(out, -1)


def counting_in_a_tensor(x):
    count, total, out = torch.zeros(()), x.new_zeros(x.shape[:2]), []
    for t in range(x.shape[-1]):
        count, total = count + 1, total + x[..., t] * torch.ones(x.shape[-1])[t]
        out.append(total / count.sqrt())
    return torch.stack(out, -1)


def around_a_scan(x):
    h, out = x.new_zeros(x.shape[:2]), []
    for frame in x.unbind(-1):
        h = hopline.scan(lambda s, value: (s + value,) * 2, torch.zeros(1), frame + 0.1 * h)
        out.append(h)
    return torch.stack(out, -1)


def for_each_channel(x):
    rows = []
    for channel in range(x.shape[1]):
        h, out = x.new_zeros(()), []
        for t in range(x.shape[-1]):
            h = 0.5 * h + x[0, channel, t]
            out.append(h)
        rows.append(torch.stack(out))
    return torch.stack(rows)


def through_lists(x):
    frames = x.unbind(-1)
    for decay in (0.5, -0.3):
        h, out = torch.zeros_like(frames[0]), []
        for frame in frames:
            h = (decay * h + frame).tanh()
            out.append(h)
        frames = out
    return torch.stack(frames, -1)


def between_other_layers(x):
    late = F.avg_pool1d(x, 5, 2, 2)
    return over_unbind(F.avg_pool1d(over_unbind(late), 3, 1, 1)) + late


def of_complex_numbers(x):
    z = torch.complex(x, x.cos())
    h, out = torch.zeros_like(z[..., 0]), []
    for frame in z.unbind(-1):
        h = h * (0.3 + 0.6j) + frame
        out.append(h)
    return torch.stack(out, -1).abs()


def every_third_turn(x):
    h, out = x.new_zeros(x.shape[:2]), []
    for t in range(x.shape[-1]):
        h = h + x[..., t] if t % 3 else 0.5 * h
        out.append(h * x[..., t])
    return torch.stack(out, -1)


def in_blocks(step, size=8):
    def model(x):
        memory, out = x.new_zeros(*x.shape[:2], 1), []
        for block in x.split(size, -1):
            out.append(step(block) + memory)
            memory = (memory + block.mean(-1, keepdim=True)).tanh()
        return torch.cat(out, -1)

    return model


def in_clipped_blocks(x):
    memory, out, steps = x.new_zeros(*x.shape[:2], 1), [], x.shape[-1]
    for start in range(0, steps, 300):
        out.append(x[..., start : min(start + 300, steps)].cumsum(-1) + memory)
        memory = out[-1][..., -1:].tanh()
    return torch.cat(out, -1)


def one_result_a_block(x):
    h, out = x.new_zeros(x.shape[:2]), []
    for start in range(0, x.shape[-1] - 9, 4):
        h = 0.5 * h + x[..., start : start + 10].amax(-1)
        out.append(h)
    return torch.stack(out, -1)


def with_a_short_first_block(x):
    """As video autoencoders take one frame, and then four at a time."""
    out = past = x[..., :1]
    for index in range((x.shape[-1] - 1) // 4):
        block = x[..., 1 + 4 * index : 5 + 4 * index]
        out = torch.cat([out, F.avg_pool1d(torch.cat([past, block], -1), 3, 2)], -1)
        past = block[..., -1:]
    return out


def attention_within(block):
    return block @ (block.mT @ block).softmax(-1).mT


LOOPS = {
    **{
        loop.__name__: loop
        for loop in (
            from_the_first_step,
            from_no_state,
            into_a_buffer,
            reading_its_buffer,
            in_place,
            with_a_delay_line,
            looking_ahead,
            with_its_first_state,
            keeping_the_first_step,
            by_position,
            counting_in_a_tensor,
            around_a_scan,
            for_each_channel,
            through_lists,
            between_other_layers,
            of_complex_numbers,
            every_third_turn,
            in_clipped_blocks,
            one_result_a_block,
            with_a_short_first_block,
        )
    },
    "blocks with statistics": in_blocks(lambda b: b * b.var(-1, False, True) - b.amax()),
    "blocks with attention": in_blocks(attention_within),
    "blocks longer than the example": in_blocks(lambda b: b.cumsum(-1), size=200),
    "a loop within blocks": in_blocks(over_unbind, size=3),
}


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_streams_exactly_at_any_length(name):
    stream = hopline.streamify(LOOPS[name], torch.randn(1, 2, 16))
    for length in (11, 12, 13, 14, 403):
        x = torch.randn(1, 2, length)
        assert_close(run_chunked(stream, x, seed=length), LOOPS[name](x))


@every_backend
def test_a_loop_runs_on_every_backend_with_several_turns_a_hop(backend):
    stream = assert_streams(from_no_state, torch.randn(1, 2, 50), backend, hop=4)
    assert stream.delay == 0


def test_a_loop_over_audio_samples_is_probed_briefly():
    lengths = []

    def model(x):
        y = over_unbind(x)
        if torch.is_inference_mode_enabled():  # as it is only while tracing
            lengths.append(x.shape[-1])
        return y

    stream = hopline.streamify(model, torch.randn(1, 1, 4096))
    assert (stream.hop, stream.delay) == (1, 0)
    assert max(lengths) < 64


def test_the_last_state_is_no_output_of_a_stream():
    def model(cell, x):
        state, hidden, cells = None, [], []
        for frame in x.unbind(1):
            state = cell(frame, state)
            hidden.append(state[0])
            cells.append(state[1])
        return torch.stack(hidden, 1), torch.stack(cells, 1), state[0]

    net, x = Net(model, nn.LSTMCell(3, 4)), torch.randn(2, 40, 3)
    with pytest.warns(hopline.HoplineWarning, match="None"):
        stream = hopline.streamify(net, x, 1)
    *found, last = stream(x)
    assert last is None
    for y, wanted in zip(found, net(x), strict=False):
        assert_close(y, wanted.detach())


@pytest.mark.long
def test_a_head_on_the_last_state_answers_for_the_signal_so_far():
    def model(cell, head, x):
        h = None
        for frame in x.unbind(1):
            h = cell(frame, h)
        return head(h).softmax(-1)

    net, x = Net(model, nn.GRUCell(3, 4), nn.Linear(4, 2)), torch.randn(1, 30, 3)
    stream = hopline.streamify(net, x, 1)
    with torch.no_grad():
        stream(x[:, :9])
        assert_close(stream.latest, net(x[:, :9]))
        stream(x[:, 9:])
        assert_close(stream.flush(), net(x))


def test_a_loop_starts_from_a_static_input_and_reads_signals_of_two_rates():
    def model(audio, gains, h):
        out = []
        for index in range(gains.shape[-1]):
            h = (0.5 * h + gains[:, index : index + 1]).tanh()
            out.append(audio[:, 4 * index : 4 * index + 4] * h)
        return torch.cat(out, -1)

    inputs = torch.randn(2, 80), torch.randn(2, 20), torch.randn(2, 1)
    stream = hopline.streamify(model, inputs, (-1, -1, None))
    assert_close(stream(*inputs), model(*inputs))


def test_a_table_that_a_loop_reads_by_turn_ends_as_it_does_offline():
    table = torch.randn(100, 2)

    def model(x):
        return torch.stack([x[..., t] + table[t] for t in range(x.shape[-1])], -1)

    x = torch.randn(1, 2, 100)
    stream = hopline.streamify(model, x[..., :16])
    assert_close(stream(x), model(x))
    with pytest.raises(hopline.HoplineError, match="100"):
        stream(x)


@pytest.mark.parametrize("batch", [1, 2])
def test_a_recurrent_layer_in_each_block_starts_from_a_memory_of_earlier_blocks(batch):
    def model(first, memory, second, x):
        blocks = F.pad(x, (0, 0, 0, -x.shape[1] % 5)).reshape(-1, 5, 3)
        hidden, last = first(blocks)
        remembered = memory(last.reshape(batch, -1, 3))[0]
        earlier = F.pad(remembered, (0, 0, 1, 0))[:, :-1].reshape(1, -1, 3)
        return second(hidden, earlier)[0].reshape(batch, -1, 3)[:, : x.shape[1]]

    net = Net(model, *(nn.GRU(3, 3, batch_first=True) for _ in range(3)))
    assert_streams(net, torch.randn(batch, 63, 3), axis=1)


def test_a_recurrent_layer_in_a_loop_over_blocks_starts_from_a_memory_of_earlier_ones():
    def model(within, across, x):
        memory, out = (x.new_zeros(1, 3),) * 2, []
        for block in x.split(5, 1):
            y, (last, _) = within(block, tuple(each[None] for each in memory))
            memory = across(last[0], memory)
            out.append(y)
        return torch.cat(out, 1)

    net = Net(model, nn.LSTM(3, 3, batch_first=True), nn.LSTMCell(3, 3))
    assert assert_streams(net, torch.randn(1, 63, 3), axis=1).hop == 5


@pytest.mark.parametrize(("hands_on", "hop"), [(True, 1), (False, 50)])
def test_blocks_that_make_no_difference_add_no_wait(hands_on, hop):
    def model(rnn, head, x):
        state, out = (x.new_ones(1, 1, 4),) * 2, []
        for start in range(0, x.shape[1], 50):
            y, last = rnn(x[:, start : start + 50].tanh(), state)
            state = last if hands_on else state
            out.append(head(y))
        return torch.cat(out, 1)

    net = Net(model, nn.LSTM(3, 4, batch_first=True), nn.Linear(4, 2))
    assert assert_streams(net, torch.randn(1, 163, 3), axis=1).hop == hop


def changing(step):
    def model(x):
        h, out = x.new_zeros(x.shape[:2]), []
        for t in range(x.shape[-1]):
            h = step(0.5 * h + x[..., t], t, x)
            out.append(h)
        return torch.stack(out, -1)

    return model


class Forgetting(nn.Module):
    def __init__(self, period):
        super().__init__()
        self.period = period

    def is_due(self, t):
        return t % self.period == self.period - 1

    def forward(self, x):
        h, out = x.new_zeros(x.shape[:2]), []
        for t, frame in enumerate(x.unbind(-1)):
            h = frame if self.is_due(t) else 0.9 * h + frame
            out.append(h)
        return torch.stack(out, -1)


RATE, SETTINGS = 1000, {"turn": 15000}  # past the usual length of the long check


def louder_if_long(x):
    if x.shape[-1] > 15000:
        x = 2 * x
    return over_unbind(x)


def backwards(x):
    h, out = x.new_zeros(x.shape[:2]), []
    for frame in reversed(x.unbind(-1)):
        h = 0.5 * h + frame
        out.insert(0, h)
    return torch.stack(out, -1)


def over_all_so_far(x):
    seen, out = x[..., :1], []
    for t in range(x.shape[-1]):
        seen = torch.cat([seen, x[..., t : t + 1]], -1)
        out.append(seen.median(-1).values)
    return torch.stack(out, -1)


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (changing(lambda h, t, x: h / (t + 1)), "not alike"),
        (changing(lambda h, t, x: h * torch.tensor(0.99**t)), "not alike"),
        (changing(lambda h, t, x: -h if t == 20 else h), "not alike"),
        (changing(lambda h, t, x: -h if t == x.shape[-1] - 1 else h), "not alike"),
        (changing(lambda h, t, x: h / x.shape[-1]), "depends on the input's length"),
        (changing(lambda h, t, x: -h if t > 1500 else h), "every turn"),
        (Forgetting(1500), "every turn"),
        (changing(lambda h, t, x: -h if h.sum() > 0 else h), "left torch"),
        (changing(lambda h, t, x: h + x.sum(-1)), "whole signal"),
        (changing(lambda h, t, x: h + x[..., : t + 1].sum(-1)), "whole signal"),
        (backwards, "backwards"),
        (over_all_so_far, "so far"),
        (lambda x: x + over_unbind(x).unbind(-1)[-1][..., None], "signal"),
        (in_blocks(lambda block: block.flip(-1)), "whole blocks"),
        (in_blocks(lambda block: -block if block.shape[-1] == 5 else block, 16), "whole blocks"),
    ],
)
def test_a_loop_that_cannot_stream_is_refused(model, words):
    with pytest.raises(hopline.NotStreamable, match=words):
        hopline.streamify(model, torch.randn(1, 2, 16))


@pytest.mark.long
@pytest.mark.parametrize(
    "model",
    [
        changing(lambda h, t, x: -h if t > 15 * RATE else h),
        changing(lambda h, t, x: -h if t == SETTINGS["turn"] else h),
        louder_if_long,
    ],
)
def test_a_change_past_the_usual_check_is_found_from_the_numbers_in_the_loop(model):
    with pytest.raises(hopline.NotStreamable, match="every turn"):
        hopline.streamify(model, torch.randn(1, 2, 16))
