"""The `degrade` policy: fewer solver steps under load, and more again when there is room."""

from __future__ import annotations

from collections import deque

_OVERRUNS_TO_FALL, _RECENT_HOPS = 3, 8
# The seconds that there must be room before it climbs. They double if it soon has to fall again.
_FIRST_PATIENCE, _MOST_PATIENCE = 2.0, 60.0
_ROOM = 0.8  # there is room if more steps would take under this share of the limit


class Governor:
    """Chooses the number of solver steps from how long the recent hops took."""

    def __init__(self, costs: dict[int, float], limit: float, crossfades: bool = False) -> None:
        """`costs` are the usual seconds at each number of steps. Hops over `limit` are overruns.

        With `crossfades`, the old number of steps runs beside the new one for a while.
        """
        self._crossfades = crossfades
        self._costs, self._levels, self._limit = costs, list(costs), limit
        self._level, self._overruns = 0, deque[bool](maxlen=_RECENT_HOPS)
        self._patience, self._roomy_since, self._climbed_at = _FIRST_PATIENCE, 0.0, -_MOST_PATIENCE
        self._tight = deque[bool](
            maxlen=_RECENT_HOPS
        )  # whether more steps would have been too many

    @property
    def steps(self) -> int:
        return self._levels[self._level]

    def observe(self, now: float, seconds: float, in_use: int) -> None:
        """One slow hop is a hiccup, which fewer steps would not cure. Several are load.

        `in_use` is under `steps` if the user has lowered them. A fall then goes below that.
        """
        self._overruns.append(seconds > self._limit)
        is_loaded = sum(self._overruns) >= _OVERRUNS_TO_FALL
        if is_loaded and (lower := [x for x in self._levels if x < min(in_use, self.steps)]):
            self._fall_to(lower[0], now)
        elif self._level:
            self._climb_if_there_is_room(now, seconds)

    def _fall_to(self, steps: int, now: float) -> None:
        if now - self._climbed_at < 2 * self._patience:  # that climb came too soon
            self._patience = min(2 * self._patience, _MOST_PATIENCE)
        else:
            self._patience = _FIRST_PATIENCE
        self._move_to(self._levels.index(steps), now)

    def _climb_if_there_is_room(self, now: float, seconds: float) -> None:
        dearer = self._costs[self._levels[self._level - 1]] / self._costs[self.steps]
        while_fading = seconds * (dearer + 1) if self._crossfades else 0
        self._tight.append(max(seconds * dearer / _ROOM, while_fading) > self._limit)
        if sum(self._tight) >= _OVERRUNS_TO_FALL:
            self._roomy_since = now
        elif now - self._roomy_since >= self._patience:
            self._climbed_at = now
            self._move_to(self._level - 1, now)

    def _move_to(self, level: int, now: float) -> None:
        self._level, self._roomy_since = level, now
        self._overruns.clear()
        self._tight.clear()
