"""One WebSocket, from its query to its close."""

from __future__ import annotations

import asyncio
import contextlib
import json
import logging
import time
from concurrent.futures import Future
from typing import Any

from starlette.websockets import WebSocket, WebSocketDisconnect

from hopline.errors import HoplineError
from hopline.events import events_in
from hopline.graph.spec import Spec
from hopline.serve import limits, messages, parameters, wire
from hopline.serve.batcher import Batcher
from hopline.serve.caller import Caller, Ending, Packet, Setting
from hopline.serve.deadlines import StreamClock
from hopline.serve.refusals import Close, Refusal, for_clients
from hopline.serve.service import Service

log = logging.getLogger("hopline")
GONE = (WebSocketDisconnect, OSError, RuntimeError)
"""What a socket raises once its client has gone."""


async def attend(socket: WebSocket, service: Service) -> None:
    reason = "vanished"
    with contextlib.suppress(*GONE):
        await socket.accept()
        try:
            form, wire_format = messages.read_query(
                socket.query_params, service.kinds, service.settings
            )
            batcher, caller = await service.admit(form, wire_format)
        except Refusal as refusal:
            reason = refusal.reason
            await refuse(socket, refusal)
        else:
            reason = await _Connection(socket, batcher, caller, service.settings.idle_seconds).run()
    service.metrics.closed.labels(reason).inc()


async def refuse(socket: WebSocket, refusal: Refusal) -> None:
    await socket.send_text(json.dumps(refusal.as_message()))
    await socket.close(refusal.code, refusal.close_reason())


def _ready(batcher: Batcher, caller: Caller) -> dict[str, Any]:
    """The first message of a stream."""

    def described(spec: Spec) -> dict[str, Any]:
        if spec.kind == "audio":
            return {"rate": int(spec.rate), "channels": spec.channels}
        return {"rate": float(spec.rate), "width": spec.size[0], "height": spec.size[1]}

    engine = batcher.engine
    media = [name for name, spec in engine.output_specs.items() if spec.kind != "events"]
    return {
        "type": "ready",
        **described(batcher.spec),
        "format": caller.wire_format,
        "output": described(engine.output_specs[media[0]]) if media else None,
        "events": len(media) < len(engine.output_specs),
        "delay": caller.feed.delays[media[0]] if media else 0,
        "hop_ms": round(batcher.hop * 1000, 3),
        "latency_ms": engine.plan.latency.as_milliseconds(),
        "parameters": parameters.described(caller.feed.controls),
    }


class _Connection:
    """Reads an admitted client's messages into its inbox, and writes its outbox to the socket."""

    def __init__(self, socket: WebSocket, batcher: Batcher, caller: Caller, idle: float) -> None:
        self._socket, self._batcher, self._caller = socket, batcher, caller
        self._idle = idle
        self._heard_at = time.monotonic()
        self._allowance = float(limits.MESSAGE_BURST)
        self._is_video = batcher.spec.kind == "video"
        self._step_bytes = wire.SAMPLE_BYTES.get(caller.wire_format, 0) * batcher.spec.channels
        self._partial_sample = b""  # a message of audio may end anywhere
        self._reason = "vanished"
        self._clock = StreamClock(batcher.stalls, self._heard_at)

    async def run(self) -> str:
        """Returns why it ended."""
        caller = self._caller
        caller.send(_ready(self._batcher, caller))
        writing, reading = asyncio.create_task(self._write()), asyncio.create_task(self._read())
        watching = asyncio.create_task(self._end_when_idle())
        try:
            await caller.is_released.wait()
            await asyncio.wait(
                [writing, reading], timeout=limits.LINGER_SECONDS, return_when="FIRST_COMPLETED"
            )
        finally:
            caller.drop()
            for task in (writing, reading, watching):
                task.cancel()
        return self._reason

    async def _end_when_idle(self) -> None:
        while (left := self._heard_at + self._idle - time.monotonic()) > 0 or self._caller.inbox:
            await asyncio.sleep(max(left, 0.1))
        problem = f"nothing came for {self._idle:g} s. Send something sooner, or connect again."
        self._caller.put(Ending(Refusal(Close.REFUSED, "idle", problem)))

    async def _read(self) -> None:
        caller = self._caller
        try:
            while (message := await self._socket.receive())["type"] == "websocket.receive":
                try:
                    if not caller.is_ending:
                        self._take(message.get("bytes"), message.get("text") or "")
                except Refusal as refusal:
                    caller.put(Ending(refusal))
                except HoplineError as error:
                    problem = for_clients(error)
                    caller.send({"type": "error", "reason": "bad_message", "message": problem})
                await asyncio.sleep(0)  # or one client's burst would hold up all the others
                if not caller.has_room.is_set():
                    await caller.has_room.wait()
                    self._clock.resume(time.monotonic())
            if message.get("code") == Close.TOO_LARGE and self._reason == "vanished":
                self._reason = "too_large"
        except GONE:
            pass
        finally:
            caller.drop()

    def _pay(self, weight: float, now: float) -> None:
        """Limits the rate of messages: each spends from an allowance, which time refills."""
        earned = (now - self._heard_at) * limits.MESSAGES_A_SECOND
        self._allowance = min(self._allowance + earned - weight, limits.MESSAGE_BURST)
        self._heard_at = now
        if self._allowance < 0:
            problem = f"over {limits.MESSAGES_A_SECOND} messages a second came."
            raise Refusal(Close.REFUSED, "too_fast", f"{problem} Send packets of 2 ms or more.")

    def _take(self, data: bytes | None, text: str) -> None:
        now = time.monotonic()
        if data is None:
            self._pay(limits.TEXT_WEIGHT, now)
            self._obey(messages.read_text(text), now)
        elif self._is_video:
            self._pay(0, now)
            self._put(data, 1, self._clock.due(now, 1 / self._batcher.rate))
        else:
            self._take_audio(data, now)

    def _take_audio(self, data: bytes, now: float) -> None:
        if len(data) > limits.MESSAGE_BYTES:
            problem = f"a message is over {limits.MESSAGE_BYTES >> 20} MiB. Send shorter packets."
            raise Refusal(Close.TOO_LARGE, "too_large", problem)
        joined = memoryview(self._partial_sample + data)
        steps = len(joined) // self._step_bytes
        earned = steps / self._batcher.rate * limits.MESSAGES_A_SECOND  # audio pays as time does
        self._pay(1 - earned, now)
        self._partial_sample = bytes(joined[steps * self._step_bytes :])
        self._put_in_slices(joined, steps, now)

    def _put_in_slices(self, data: memoryview | None, steps: int, now: float) -> None:
        most, size = self._batcher.slice_steps, self._step_bytes
        due = self._clock.due(now, steps / self._batcher.rate)
        for start in range(0, steps, most):
            count = min(steps - start, most)
            part = None if data is None else data[start * size : (start + count) * size]
            self._put(part, count, due)

    def _put(self, data: bytes | memoryview | None, steps: int, due: float) -> None:
        is_live = self._clock.keeps_real_time(due, steps / self._batcher.rate)
        self._caller.put(Packet(data, steps, due if is_live else None))

    def _obey(self, message: dict[str, Any], now: float) -> None:
        caller = self._caller
        if message["type"] == "end":
            caller.put(Ending())
        elif message["type"] == "set":
            name = message["name"][:200]
            caller.put(Setting(caller.feed.controls.checked(name, message["value"])))
        elif message["type"] == "gap":
            most = 0 if self._is_video else int(limits.GAP_SECONDS * self._batcher.rate)
            if not 0 <= message["samples"] <= most:
                raise HoplineError(f"a gap may have 0 to {most} samples. Send several.")
            self._put_in_slices(None, message["samples"], now)
        else:
            times = [round(seconds * 1000, 3) for seconds in caller.hop_times]
            caller.hop_times.clear()
            counts = {
                "hops": caller.hops,
                "late_hops": caller.late_hops,
                "bad_samples": caller.feed.bad_samples,
                "slow_node_drops": caller.feed.slow_node_drops,
            }
            caller.send({"type": "stats", **counts, "hop_ms": times})

    async def _write(self) -> None:
        caller, socket = self._caller, self._socket
        try:
            while not isinstance(message := await caller.outbox.get(), Ending):
                if isinstance(message, bytes):
                    await socket.send_bytes(message)
                elif isinstance(message, dict):
                    await socket.send_text(json.dumps(message))
                else:
                    await self._send_events(message)
                caller.unread_bytes -= caller.weight(message)
            if message.refusal:
                self._reason = message.refusal.reason
                await refuse(socket, message.refusal)
            elif not caller.is_dropped:
                self._reason = "end"
                await socket.send_text(json.dumps({"type": "end"}))
                await socket.close(Close.DONE)
        except GONE:
            pass
        finally:
            caller.drop()

    async def _send_events(self, steps: Any) -> None:
        waiting = [each for held in filter(None, steps.flat) for each in held]
        try:
            for future in (each for each in waiting if isinstance(each, Future)):
                await asyncio.wrap_future(future)
        except Exception as error:
            log.warning("A stream failed: %s", error)
            self._caller.drop(Refusal(Close.FAILED, "failed", "the graph failed on this stream."))
            return
        for event in events_in(steps):
            message = {"type": "event", "event": wire.event_record(event)}
            await self._socket.send_text(json.dumps(message))
