"""The adaptive filter that predicts the echo from the loudspeaker's signal."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import hopline
from hopline.models.echo.config import BINS, DELAY_FRAMES, HOP, WINDOW
from hopline.models.spectral import power

_PARTITIONS = 10  # of one hop each: the filter is 160 ms long
_TAPS = _PARTITIONS * HOP
_LEAD = 96  # taps before the strongest path, for those that arrive sooner
_LONGEST = DELAY_FRAMES * HOP
_EMPHASIS = 0.9  # flattens speech, so that its low notes do not leak into every bin
_ROOM_DECAY = 0.45  # the power that a partition is expected to have, over that of the one before

# Pairs are for the steady filter and the quick one.
_PATH_CHANGE = (5e-4, 3e-2)  # the share of the path's power that may change in a hop
_UNEXPLAINED_CHANGE = (3e-4, 1e-2)  # the same, for a path that would explain the whole error
_LEARNED = 0.25  # the share of a full Kalman update that the uncertainty falls by
_ERROR_MEMORY = 0.5
_CONTEST_MEMORY = 0.85
_QUICK_WINS, _QUICK_LOSES = 0.88, 1.4  # its error, over that of the steady filter
_FIRST_UNCERTAINTY = 0.7  # of a path that would explain the whole error

_TIMING_GAIN, _DRIFT_GAIN = 0.4, 0.02
_TIMING_DOUBT = 100.0  # 1 / samples²: a measurement this exact is taken at half its size
_MOST_DRIFT = 2e-3 * HOP  # samples a hop
_JUMP, _OFF_CENTRE = 3, 32  # samples


class _State(NamedTuple):
    """Filters have the axes (batch, filter, loudspeaker, partition, taps or bins)."""

    taps: Tensor
    uncertainty: Tensor
    """The expected power of each filter's own error."""
    error_power: Tensor
    contest: Tensor
    """Each filter's recent error, as one number."""
    far_level: Tensor
    offset: Tensor
    """The samples by which `far` is delayed before the filters, with their fraction."""
    drift: Tensor
    """The samples that `offset` grows by in each hop."""
    delay: Tensor
    """The estimator's last answer."""
    is_started: Tensor


class Prediction(NamedTuple):
    echoes: Tensor
    """(batch, frames, 2, window): the echo in each frame, by the steady and the quick filter."""
    residual: Tensor
    """(batch, frames, bins): the power of the echo that the steady filter expects to miss."""
    drift: Tensor
    """(batch, frames): how fast the delay grows, in samples for each sample."""


def _emphasised(signal: Tensor) -> Tensor:
    return signal - _EMPHASIS * F.pad(signal, (1, 0))[..., :-1]


def _block_spectrum(block: Tensor) -> Tensor:
    """As overlap-save needs it: in the second half of a window. An offset (DC) is left out."""
    spectrum: Tensor = torch.fft.rfft(F.pad(block - block.mean(-1, keepdim=True), (HOP, 0)))
    return spectrum


class AdaptiveFilter(nn.Module):
    """Two partitioned Kalman filters in the frequency domain, behind a delay that follows drift.

    A Kalman filter slows down by itself when the near voice makes its error large, so it needs no
    double-talk detector. It mistakes a changed echo path for such a voice, though. So a quick
    filter runs beside the steady one, and whichever does clearly better replaces the other.
    """

    radians: Tensor
    room: Tensor
    path_change: Tensor
    unexplained_change: Tensor
    is_quick: Tensor

    def __init__(self) -> None:
        super().__init__()
        room = _ROOM_DECAY ** torch.arange(_PARTITIONS)[:, None]
        constants = {
            "radians": torch.linspace(0, math.pi, BINS),
            "room": room / room.sum(),
            "path_change": torch.tensor(_PATH_CHANGE).view(2, 1, 1, 1),
            "unexplained_change": torch.tensor(_UNEXPLAINED_CHANGE).view(2, 1, 1, 1),
            "is_quick": torch.tensor([False, True]).view(2, 1, 1, 1),
        }
        for name, value in constants.items():
            self.register_buffer(name, value, persistent=False)

    def forward(self, near: Tensor, far: Tensor, delay: Tensor, is_found: Tensor) -> Prediction:
        """`near` is (batch, samples), and `far` is (batch, loudspeakers, samples).

        `delay`, `is_found` and the results have a step for each frame that `Stft` makes of them.
        """
        blocks = F.pad(_emphasised(near), (0, WINDOW - 1)).unfold(-1, HOP, HOP)
        past = F.pad(_emphasised(far), (_LONGEST + _TAPS, WINDOW - 1))
        past = past.unfold(-1, _LONGEST + _TAPS + HOP, HOP).transpose(1, 2)
        start = self._start(len(near), far.shape[1])
        echoes, residual, drift = hopline.scan(
            self._step, tuple(start), (blocks, past, delay, is_found), time_axis=1
        )
        emphasis = 1 - _EMPHASIS * torch.polar(torch.ones_like(self.radians), -self.radians)
        plain = torch.fft.irfft(torch.fft.rfft(self._with_previous(echoes)) / emphasis)[..., HOP:]
        return Prediction(self._with_previous(plain), residual / (HOP * power(emphasis)), drift)

    @staticmethod
    def _with_previous(blocks: Tensor) -> Tensor:
        return torch.cat([F.pad(blocks, (0, 0, 0, 0, 1, 0))[:, :-1], blocks], -1)

    def _start(self, batch: int, speakers: int) -> _State:
        zeros = self.radians.new_zeros
        return _State(
            taps=zeros(batch, 2, speakers, _PARTITIONS, HOP),
            uncertainty=zeros(batch, 2, speakers, _PARTITIONS, BINS),
            error_power=zeros(batch, 2, BINS),
            contest=zeros(batch, 2),
            far_level=zeros(batch, BINS),
            offset=zeros(batch),
            drift=zeros(batch),
            delay=zeros(batch),
            is_started=zeros(batch),
        )

    def _step(
        self, carried: tuple[Tensor, ...], frame: tuple[Tensor, ...]
    ) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
        block, past, delay, is_found = frame
        state = self._realign(_State(*carried), delay, is_found)
        far = self._partitions(past, state.offset)
        responses = torch.fft.rfft(state.taps, WINDOW)
        echoes = torch.fft.irfft((responses * far[:, None]).sum((2, 3)))[..., HOP:]
        error = _block_spectrum(block[:, None] - echoes)
        state, residual = self._adapt(state, far, responses, error)
        state = self._follow_drift(state, _block_spectrum(echoes), error)
        state = self._keep_better(state, error)
        return tuple(state), (echoes, residual, state.drift / HOP)

    def _realign(self, state: _State, delay: Tensor, is_found: Tensor) -> _State:
        """Moves the filters' window to the estimated delay.

        After a jump, either the whole path has moved or another reflection is now the strongest.
        The quick filter tries the first explanation, and the steady one the second.
        """
        jump = delay - state.delay
        has_jumped = (jump.abs() > _JUMP) | (is_found > state.is_started)
        off_centre = (delay - _LEAD - state.offset).round()
        move = torch.where(has_jumped | (off_centre.abs() > _OFF_CENTRE), off_centre, 0)
        shifts = torch.stack([move, move - jump * has_jumped], 1)

        restarts = has_jumped.view(-1, 1, 1, 1, 1)
        taps = torch.where(restarts, state.taps[:, :1], state.taps).flatten(3)
        places = torch.arange(_TAPS, device=taps.device) + shifts.long()[:, :, None, None]
        # Places outside the filter read the zero at either end.
        taps = F.pad(taps, (1, 1)).gather(-1, (places + 1).clamp(0, _TAPS + 1).expand_as(taps))
        return state._replace(
            taps=taps.unflatten(-1, (_PARTITIONS, HOP)),
            offset=state.offset + move,
            delay=delay,
            is_started=is_found,
        )

    def _partitions(self, past: Tensor, offset: Tensor) -> Tensor:
        """The spectra of `far` that each partition filters, delayed by `offset`."""
        whole = offset.round()
        places = torch.arange(_TAPS + HOP, device=past.device) + (_LONGEST - whole.long())[:, None]
        # With a short delay, the first taps reach samples that are still to come. They read zeros.
        places = places.clamp(0, past.shape[-1])[:, None].expand(-1, past.shape[1], -1)
        windows = F.pad(past, (0, 1)).gather(-1, places).unfold(-1, WINDOW, HOP).flip(2)
        angles = (whole - offset)[:, None] * self.radians
        spectra: Tensor = torch.fft.rfft(windows)
        return spectra * torch.polar(torch.ones_like(angles), angles)[:, None, None]

    def _adapt(
        self, state: _State, far: Tensor, responses: Tensor, error: Tensor
    ) -> tuple[_State, Tensor]:
        """One Kalman update. Also gives the power that the steady filter expected to miss."""
        far_power = power(far)
        error_power = torch.lerp(power(error), state.error_power, _ERROR_MEMORY)
        # The level is held through pauses, in which there is nothing to learn.
        playing = (far_power * self.room).sum((1, 2)) * state.is_started[:, None]
        activity = playing / (playing + 0.03 * state.far_level + 1e-10)
        far_level = torch.maximum(state.far_level * (1 - 0.03 * activity), playing)

        # Scaling by the signals' own levels makes the filter the same at any volume.
        level = far_level + 3e-3 * far_level.mean(-1, keepdim=True) + 1e-8
        unexplained = (error_power / level[:, None])[:, :, None, None] * self.room
        change = self.path_change * power(responses) + self.unexplained_change * unexplained
        # A bin that is far louder than ever before has yet to be learned.
        novelty = ((far_level - state.far_level).clamp(min=0) / level) ** 8
        uncertainty = (
            state.uncertainty
            + change * activity[:, None, None, None]
            + unexplained * (_FIRST_UNCERTAINTY * novelty)[:, None, None, None]
        )

        missed = uncertainty * far_power[:, None]
        residual = missed.sum((2, 3))
        weight = (1 / (residual + error_power + 1e-10))[:, :, None, None]
        update = uncertainty * (far.conj()[:, None] * (weight * error[:, :, None, None]))
        state = state._replace(
            taps=state.taps + torch.fft.irfft(update)[..., :HOP],
            uncertainty=uncertainty * (1 - missed * (_LEARNED * weight)),
            error_power=error_power,
            far_level=far_level,
        )
        return state, residual[:, 0]

    def _follow_drift(self, state: _State, echoes: Tensor, error: Tensor) -> _State:
        """A phase-locked loop. An echo that comes late leaves its own slope in the error."""
        weights = self.radians / (state.error_power + 1e-3 * power(echoes) + 1e-10)
        evidence = (weights * (echoes * error.conj()).imag).mean(1).sum(-1)
        precision = (weights * self.radians * power(echoes)).mean(1).sum(-1)
        late = evidence / (precision + _TIMING_DOUBT)
        drift = (state.drift + _DRIFT_GAIN * late).clamp(-_MOST_DRIFT, _MOST_DRIFT)
        return state._replace(offset=state.offset + drift + _TIMING_GAIN * late, drift=drift)

    def _keep_better(self, state: _State, error: Tensor) -> _State:
        # Magnitudes, so that a few loud bins do not decide alone.
        contest = torch.lerp(power(error).sqrt().mean(-1), state.contest, _CONTEST_MEMORY)
        steady, quick = contest.unbind(1)
        is_replaced = torch.stack([quick < _QUICK_WINS * steady, quick > _QUICK_LOSES * steady], 1)
        replaces = is_replaced[:, :, None, None, None]
        return state._replace(
            taps=torch.where(replaces, state.taps.flip(1), state.taps),
            uncertainty=torch.where(
                replaces & ~self.is_quick, state.uncertainty[:, 1:], state.uncertainty
            ),
            contest=torch.where(is_replaced, contest.flip(1), contest),
        )
