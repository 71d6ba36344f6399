"""One signal passing through a graph, in the forms that callers have."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from hopline.engine.engine import Engine
from hopline.engine.feed import CheckedChunks, Feed
from hopline.engine.samples import as_chunks, as_given
from hopline.errors import HoplineError
from hopline.runtime import saved_state
from hopline.runtime.closing import Closing
from hopline.text import END_OF_TEXT


class Stream(Closing):
    """One signal passing through a graph. It converts what it is given, and hands it to a `Feed`.

    Samples are float32 (channels, n) in -1..1, or dicts of them where there are several ports.
    Frames are uint8 RGB of (n, height, width, 3), and events come as a list. Text is a str.

    Use a stream from one thread at a time. `set` and `load_weights` may be called from any.
    """

    def __init__(self, feed: Feed) -> None:
        self.feed = feed
        self.is_flat = feed.engine.plan.takes_text
        """Whether the last chunk came without a channel axis."""
        self._cancels = 0

    @property
    def delay(self) -> Any:
        """The most samples that output lags input by. With `constant=True`, exactly this many."""
        delays = self.feed.delays
        return dict(delays) if len(delays) > 1 else next(iter(delays.values()))

    @property
    def rate(self) -> int:
        """The sample rate of the sound that it gives. With several such outputs, of the first."""
        for spec in self.feed.engine.output_specs.values():
            if spec.kind == "audio":
                return int(spec.rate)
        raise HoplineError("this graph gives no sound.\n`graph.check()` has its outputs' rates.")

    @property
    def bad_samples(self) -> int:
        """How many NaN or infinite values, pushed or made by a node, were taken as zeros."""
        return self.feed.bad_samples

    def push(self, samples: Any) -> Any:
        """Add samples, any number, and return the output that is ready."""
        if type(samples) is np.ndarray and (ready := self.feed.bypass_queues(samples)) is not None:
            self.is_flat = samples.ndim == 1
            return ready
        chunks, self.is_flat = as_chunks(samples, self.feed.engine.plan.inputs)
        return self.as_given(self.feed.push_through_queues(chunks))

    def queue(self, samples: Any) -> None:
        """Add samples without stepping. A pool's `step` then takes all its streams at once."""
        self.feed.put_checked(self.checked(samples))

    def checked(self, samples: Any) -> CheckedChunks:
        """The samples as the feed takes them. Raises what `queue` would, and queues nothing."""
        chunks, self.is_flat = as_chunks(samples, self.feed.engine.plan.inputs)
        return self.feed.checked(chunks)

    def take(self) -> Any:
        """Return the output that is ready."""
        return self.as_given(self.feed.take())

    def flush(self) -> Any:
        """End the signal and return the rest: in all, the output lasts as long as the input."""
        return self.as_given(self.feed.flush())

    @property
    def has_more(self) -> bool:
        """Whether text waits to be spoken. Each push makes one piece of it, so push "" for more."""
        return self.feed.has_more

    def end_phrase(self) -> None:
        """The text so far is whole, so its last words need not wait. The stream stays open."""
        self.feed.end_phrase()

    def cancel(self) -> Any:
        """Drop the text that has not been spoken, and return a short fade. It stays open."""
        self._cancels += 1
        return self.as_given(self.feed.cancel())

    def say(self, text: str | Iterable[str]) -> Iterator[Any]:
        """The output for a whole text or for its tokens, piece by piece as it is made.

        It ends early, and takes no more tokens, if `cancel` is called meanwhile.
        """

        def pieces(token: str) -> Iterator[dict[str, Any]]:
            yield self.feed.push(as_chunks(token, self.feed.engine.plan.inputs)[0])
            while self.has_more:
                yield self.feed.push({})

        cancels = self._cancels
        for token in itertools.chain([text] if isinstance(text, str) else text, [END_OF_TEXT]):
            if self._cancels != cancels:  # by the code that made the token
                return
            for ready in pieces(token):
                if any(steps.size for steps in ready.values()):
                    yield self.as_given(ready)
                if self._cancels != cancels:
                    return

    def set(self, name: str, value: float | str) -> None:
        """Move a live parameter to `value` over 50 ms. `name` is the graph's, or `node.param`."""
        self.feed.controls.set(name, value)

    def load_weights(self, node: str, path: str | Path) -> None:
        """From its next hop on, the node runs with the weights in this file, of the same shapes.

        Call it on another thread, and the hops go on until the weights are ready.
        """
        self.feed.load_weights(node, path)

    def save_state(self) -> bytes:
        """What `load_state` needs to go on from here, on any backend."""
        saved = self.feed.snapshot()
        for name, array in saved.items():
            if array.dtype.hasobject:  # steps of events
                if any(array.flat):
                    raise HoplineError(
                        "this stream has events waiting.\nTake them, and then save it."
                    )
                saved[name] = np.zeros(array.shape, bool)
        return saved_state.pack(saved, self.feed.engine.plan.as_version_1)

    def load_state(self, state: bytes) -> None:
        """Go on from a state that a stream of the same graph, weights, rate and channels saved."""
        self.feed.require_open()
        saved = saved_state.unpack(state)
        plan = self.feed.engine.plan.in_form(saved.as_version_1)
        if plan is self.feed.engine.plan:
            self.feed.restore(saved)
            return
        # The state belongs to the graph as an earlier release ran it, which needs its own engine.
        if plan.taps:
            raise HoplineError(
                "this state is of an earlier release, and its edges may differ from those that "
                "are tapped.\nOpen the stream without taps."
            )
        feed = Feed(Engine(plan, threads=self.feed.engine.threads), self.feed.constant)
        try:
            feed.restore(saved)
        except BaseException:
            feed.close()
            raise
        replaced, self.feed = self.feed, feed
        replaced.close()

    def close(self) -> None:
        """Release the stream's nodes and its slot. Output that was not taken is dropped."""
        self.feed.close()

    def as_given(self, ready: dict[str, Any]) -> Any:
        """The feed's output in the form that `take` returns."""
        return as_given(ready, self.feed.engine.output_specs, self.is_flat)
